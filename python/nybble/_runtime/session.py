"""What one call of `generate` leaves for the next on the same model: its cache's memory, and its graph.

A session holds no weight, so it never keeps a model's memory alive. Each call describes the model anew, and
the graph is replayed only if every address and setting in it is still the same.
"""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from nybble import _core
from nybble._runtime.decoder import Decoder
from nybble._runtime.kv_cache import DecoderCache
from nybble._runtime.network import Network
from nybble._runtime.prompts import Prompts
from nybble._runtime.replay import Loop
from nybble._runtime.sampling import Sampler, Settings, Step
from nybble._runtime.spec import Attention, GatedDelta, Rotary

_KEPT_BYTES = 256 << 20  # A larger cache is freed after its call, which took long enough to hide a capture.
_CAPACITY_STEP = 128  # So that calls of about the same length share a session.


class Session:
    def __init__(self, capacity: int, rollback: int = 0) -> None:
        self.capacity, self._rollback = capacity, rollback
        self._cache: DecoderCache | None = None
        self._rotary: dict[str, Rotary] = {}
        self._shape: object = None
        self._signature: object = None
        self._loop = Loop()

    @property
    def nbytes(self) -> int:
        return 0 if self._cache is None else self._cache.nbytes

    def can_keep(self, tokens: int) -> bool:
        return self._cache is not None and self._cache.can_keep([tokens])

    def steps(
        self, network: Network, prompts: Prompts, input_ids: Tensor, settings: Settings, kept: int = 0
    ) -> Generator[Step, None, None]:
        decoder = self._decoder(network, prompts)
        outputs = decoder.run_prompts([prompt.after(kept) for prompt in prompts.sequences], kept)
        logits = network.logits(torch.stack([hidden[-1] for hidden in outputs]))
        modes = torch.is_inference_mode_enabled(), torch.is_autocast_enabled(logits.device.type)
        signature = decoder.signature, network.signature(), settings.choice, modes, _core.is_batch_invariant()
        if signature != self._signature:
            self._signature, self._loop, self._sampler = signature, Loop(), Sampler(settings, logits)
        sampler = self._sampler
        sampler.begin(input_ids, logits)
        del outputs, logits

        def step() -> None:
            x = network.body.embed_tokens(sampler.tokens)
            sampler.choose(network.logits(decoder.step(x, network.side(x, sampler.tokens))))

        with closing(self._loop.repeated(step, sampler.outbox, settings.new_tokens)) as outboxes:
            yield from map(sampler.read, outboxes)

    def _decoder(self, network: Network, prompts: Prompts) -> Decoder:
        if (shape := _shape_of(network, prompts)) != self._shape:
            self._shape, self._cache, self._signature, self._rotary = shape, None, None, {}
        # The tables are made anew, since images and the model's settings change them, but keep their memory.
        for kind, (cos, sin, *_) in network.rotary(self.capacity, prompts.continued(self.capacity)).items():
            if kind not in self._rotary or self._rotary[kind].cos.shape != cos.shape:
                with torch.inference_mode(False):
                    self._rotary[kind] = Rotary(torch.empty_like(cos), torch.empty_like(sin))
            self._rotary[kind].cos.copy_(cos)
            self._rotary[kind].sin.copy_(sin)
        decoder = Decoder.of(network, self._rotary, self.capacity)
        self._cache = decoder.cache = self._cache or decoder.new_cache(
            len(prompts.sequences), rollback=self._rollback
        )
        return decoder


def _shape_of(network: Network, prompts: Prompts) -> list[object]:
    """All that the layout of a cache depends on, beside its capacity."""
    shape: list[object] = [network.like.device, network.like.dtype, len(prompts.sequences)]
    for own in (sublayer.operation for sublayer in network.sublayers):
        if isinstance(own, Attention):
            shape.append((own.cache, own.kv_heads, own.head_dim, own.window))
        elif isinstance(own, GatedDelta):
            shape.append((own.key_heads, own.value_heads, own.key_dim, own.value_dim))
    return shape


_idle: WeakKeyDictionary[Any, Session] = WeakKeyDictionary()


@contextmanager
def kept_session(network: Network, capacity: int) -> Iterator[Session]:
    """The model's last one, if it has about the right size. A thread that comes meanwhile makes another."""
    session = _idle.pop(network.model, None)
    rounded = min(capacity + -capacity % _CAPACITY_STEP, network.longest or 2**31)
    if (
        session is None
        or not capacity <= session.capacity <= 2 * rounded
        or network.why_not_for(session.capacity)
    ):
        session = Session(rounded)
    yield session
    if session.nbytes <= _KEPT_BYTES:
        _idle[network.model] = session
