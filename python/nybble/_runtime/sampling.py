"""Choosing tokens by the generation settings, with operations that a graph can capture."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from nybble import _core
from nybble._ops.dispatcher import as_rows
from nybble._runtime.replay import generator_lock
from nybble._runtime.settings import Settings

Step = tuple[list[int], list[float]]  # Each sequence's token, and the score with which it won.


class Choice(NamedTuple):
    """Each row's token, and the score with which it won, which shows a NaN among the logits."""

    tokens: Tensor
    scores: Tensor
    scratch: Tensor

    @classmethod
    def empty(cls, rows: int, device: torch.device) -> Self:
        tokens = torch.empty(rows, dtype=torch.int64, device=device)
        return cls(tokens, torch.empty_like(tokens, dtype=torch.float32), tokens.new_zeros(rows, 2))


def choose(
    settings: Settings, logits: Tensor, seen: Tensor | None, out: Choice, noise: Tensor | None = None
) -> None:
    """`seen` marks the tokens to penalise, and `noise` is from draw_noise. Both are like `logits`."""
    if seen is not None:
        logits, penalty = logits.float(), settings.penalty
        logits = logits.where(~seen, torch.where(logits < 0, logits * penalty, logits / penalty))
    scores, order = logits, None
    if settings.samples:
        scores, order = _probabilities(settings, logits)
        if noise is None:
            noise = draw_noise(scores.shape, scores.device)
        elif order is not None:
            noise = noise.gather(1, order)
        scores /= noise
    _core.argmax(as_rows(scores), *out)
    if order is not None:
        out.tokens.copy_(order.gather(1, out.tokens[:, None])[:, 0])


def draw_noise(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """argmax(p / Exp(1)) is a draw from p, and needs no wait for the GPU."""
    return torch.empty(shape, dtype=torch.float32, device=device).exponential_().clamp_(min=1e-30)


def _probabilities(s: Settings, logits: Tensor) -> tuple[Tensor, Tensor | None]:
    """Not normalised; and their tokens, unless they are in the vocabulary's order."""
    order = None
    if 0 < s.top_k < logits.shape[1]:
        logits, order = logits.topk(s.top_k)
    elif s.top_p < 1:
        logits, order = logits.sort(descending=True)
    probabilities = (logits.float() / s.temperature).softmax(-1)
    if s.top_p < 1:
        probabilities[:, 1:] *= probabilities.cumsum(-1)[:, :-1] < s.top_p
    if s.min_p > 0:
        probabilities *= probabilities >= s.min_p * probabilities.amax(-1, keepdim=True)
    return probabilities, order


class Sampler:
    """Chooses each sequence's next token. One copy of `outbox` takes `tokens` and `scores` to the host."""

    def __init__(self, settings: Settings, like: Tensor) -> None:
        """`like` has the shape, type and device of the logits."""
        self._settings, self._count = settings, len(like)
        self._seen = torch.empty_like(like, dtype=torch.bool) if settings.penalty != 1 else None
        self.outbox = like.new_empty(self._count * (8 + 4), dtype=torch.uint8)
        self.tokens, self.scores = self._opened(self.outbox)
        self._choice = Choice(self.tokens, self.scores, self.tokens.new_zeros(self._count, 2))

    def begin(self, input_ids: Tensor, logits: Tensor) -> None:
        """Chooses the first tokens after a prompt."""
        if self._seen is not None:
            self._seen.zero_().scatter_(1, input_ids.to(logits.device, torch.int64), True)
        with generator_lock:
            self.choose(logits)

    def read(self, outbox: Tensor) -> Step:
        tokens, scores = self._opened(outbox)
        return tokens.tolist(), scores.tolist()

    def _opened(self, outbox: Tensor) -> tuple[Tensor, Tensor]:
        return outbox[: 8 * self._count].view(torch.int64), outbox[8 * self._count :].view(torch.float32)

    def choose(self, logits: Tensor) -> None:
        choose(self._settings, logits, self._seen, self._choice)
        if self._seen is not None:
            self._seen.scatter_(1, self.tokens[:, None], True)
