"""Choosing tokens by the generation settings, with operations that a graph can capture."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from nybble import _core
from nybble._ops.dispatcher import as_rows
from nybble._runtime.replay import generator_lock
from nybble._runtime.settings import Settings

Step = list[int]  # Each sequence's token, or NOT_FINITE.
NOT_FINITE = -1


class Choice(NamedTuple):
    """Each row's token, and its highest score, which shows a NaN among the logits."""

    tokens: Tensor
    scores: Tensor
    scratch: Tensor

    @classmethod
    def empty(cls, scratch: Tensor) -> Self:
        """`scratch` is [rows, 2] zeros in int64, and stays so."""
        return cls(
            scratch.new_empty(len(scratch)), scratch.new_empty(len(scratch), dtype=torch.float32), scratch
        )


def choose(settings: Settings, logits: Tensor, seen: Tensor | None, keys: Tensor | None, out: Choice) -> None:
    """`seen` is like `logits`, and marks the tokens to penalise. A row's noise depends on its key alone."""
    if not settings.samples and seen is None:
        _core.argmax(as_rows(logits), *out)
        return
    temperature, top_k = settings.temperature if settings.samples else 0, min(settings.top_k, logits.shape[1])
    rules = _core.SamplingRules(settings.penalty, temperature, top_k, settings.top_p, settings.min_p)
    _core.sample(rules, as_rows(logits), seen, keys, out.tokens, out.scores)


def draw_keys(keys: Tensor) -> None:
    """Those of each sequence's first new token. Each further token adds 1, with drafts or without."""
    with generator_lock:
        keys.random_(2**62)


class Sampler:
    """Chooses each sequence's next token. One copy of `outbox` takes `tokens` and `scores` to the host."""

    def __init__(self, settings: Settings, like: Tensor) -> None:
        """`like` has the shape, type and device of the logits."""
        self._settings, self._count = settings, len(like)
        self.seen = like.new_empty(like.shape, dtype=torch.bool) if settings.penalty != 1 else None
        self.outbox = like.new_empty(self._count * (8 + 4), dtype=torch.uint8)
        self.tokens, self.scores = self._opened(self.outbox)
        self._keys = torch.empty_like(self.tokens) if settings.samples else None
        self._choice = Choice(self.tokens, self.scores, self.tokens.new_zeros(self._count, 2))

    def begin(self, input_ids: Tensor, logits: Tensor) -> None:
        """Chooses the first tokens after a prompt."""
        if self.seen is not None:
            self.seen.zero_().scatter_(1, input_ids.to(logits.device, torch.int64), True)
        if self._keys is not None:
            draw_keys(self._keys)
        self.choose(logits)

    def read(self, outbox: Tensor) -> Step:
        both = zip(*(part.tolist() for part in self._opened(outbox)), strict=True)
        return [token if math.isfinite(score) else NOT_FINITE for token, score in both]

    def _opened(self, outbox: Tensor) -> tuple[Tensor, Tensor]:
        return outbox[: 8 * self._count].view(torch.int64), outbox[8 * self._count :].view(torch.float32)

    def choose(self, logits: Tensor) -> None:
        choose(self._settings, logits, self.seen, self._keys, self._choice)
        if self.seen is not None:
            self.seen.scatter_(1, self.tokens[:, None], True)
        if self._keys is not None:
            self._keys += 1
