"""What one call of `generate` leaves for the next on the same model: its cache's memory, and its graph.

A session holds no weight, so it never keeps a model's memory alive. Each call describes the model anew, and
the graph is replayed only if every address and setting in it is still the same.
"""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from itertools import repeat
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from nybble import _core
from nybble._runtime.decoder import Decoder
from nybble._runtime.head import Head
from nybble._runtime.memory import DecoderMemory
from nybble._runtime.network import Network
from nybble._runtime.prompts import Prompts
from nybble._runtime.replay import Loop
from nybble._runtime.sampling import Sampler, Step
from nybble._runtime.settings import Settings
from nybble._runtime.speculation.drafter import Drafter, DraftMemory
from nybble._runtime.speculation.rounds import Parts, Rounds

_KEPT_BYTES = 256 << 20  # A larger cache is freed after its call, which took long enough to hide a capture.
_CAPACITY_STEP = 128  # So that calls of about the same length share a session.


class Job(NamedTuple):
    network: Network
    prompts: Prompts
    drafter: Drafter | None = None


class Session:
    def __init__(self, capacity: int, rollback: int, dtype: str) -> None:
        self.capacity, self.rollback, self.dtype = capacity, rollback, dtype
        self._memory = DecoderMemory(capacity, rollback, dtype)
        self._draft_memory = DraftMemory(capacity, rollback)
        self._signature: object = None

    @property
    def nbytes(self) -> int:
        return self._memory.nbytes + self._draft_memory.nbytes

    def can_keep(self, tokens: int) -> bool:
        return self._memory.cache is not None and self._memory.cache.can_keep([tokens])

    def steps(
        self, job: Job, input_ids: Tensor, settings: Settings, kept: int = 0
    ) -> Generator[Step, None, None]:
        yield from self._begin(job, input_ids, settings, kept)

    def _begin(
        self, job: Job, input_ids: Tensor, settings: Settings, kept: int
    ) -> Generator[Step, None, None]:
        """Runs the prompts, whose hidden states are freed before the steps that it returns."""
        network, prompts, drafter = job
        decoder = self._memory.decoder(network, len(prompts.sequences), prompts.continued(self.capacity))
        outputs = decoder.run_prompts([prompt.after(kept) for prompt in prompts.sequences], kept)
        logits = network.logits(torch.stack([hidden[-1] for hidden in outputs]))
        head = Head(network, settings, len(logits))
        signature = (
            *(self._memory.identity, decoder.signature, network.signature(), settings.choice),
            drafter and drafter.attach(self._draft_memory, prompts),
            *(torch.is_inference_mode_enabled(), torch.is_autocast_enabled(logits.device.type)),
            *(_core.is_batch_invariant(), head.signature),
        )
        if signature != self._signature:
            self._runner = (
                Rounds(settings, self.capacity, logits) if drafter else (Sampler(settings, logits), Loop())
            )
            self._signature = signature
        if isinstance(self._runner, Rounds):
            assert drafter is not None
            parts = Parts(network, decoder, head, drafter)
            self._runner.begin(parts, input_ids, outputs, kept, logits, settings)
            return self._runner.steps(parts)
        sampler, loop = self._runner
        sampler.begin(input_ids, logits)
        return _plain_steps(network, decoder, head, sampler, loop, settings.new_tokens)


def _plain_steps(
    network: Network, decoder: Decoder, head: Head, sampler: Sampler, loop: Loop, count: int
) -> Generator[Step, None, None]:
    def step() -> None:
        x = network.body.embed_tokens(sampler.tokens)
        sampler.choose(head.logits(decoder.step(x, network.side(x, sampler.tokens)), sampler.seen))

    with closing(loop.run(head.watching(repeat((None, step), count - 1)), sampler.outbox)) as outboxes:
        yield from map(sampler.read, outboxes)


_idle: WeakKeyDictionary[Any, Session] = WeakKeyDictionary()


@contextmanager
def kept_session(network: Network, capacity: int, settings: Settings) -> Iterator[Session]:
    """The model's last one, if it has about the right size. A thread that comes meanwhile makes another."""
    session = _idle.pop(network.model, None)
    rounded = min(capacity + -capacity % _CAPACITY_STEP, network.longest or 2**31)
    if (
        session is None
        or not capacity <= session.capacity <= 2 * rounded
        or (session.rollback, session.dtype) != (settings.rollback, settings.cache_dtype)
        or network.why_not_for(session.capacity)
    ):
        session = Session(rounded, settings.rollback, settings.cache_dtype)
    yield session
    if session.nbytes <= _KEPT_BYTES:
        _idle[network.model] = session
