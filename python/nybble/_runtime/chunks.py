"""Cutting prompts into calls, which bounds the workspace and lets a window's cache be a ring."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nybble import _core
from nybble._core import Error
from nybble._runtime.attention import Chunk

CALL_TOKENS = 8192


class Prompt(NamedTuple):
    """[tokens, width] hidden states, with their side inputs.

    The tokens of an image may see each other. Then `masks` has [tokens, tokens] for each kind of attention.
    """

    hidden: Tensor
    side: Tensor | None = None
    masks: dict[str, Tensor] | None = None

    def cut_before(self, position: int) -> int:
        """The last place up to `position` where no token before it sees one after it."""
        for mask in (self.masks or {}).values():
            while position > 0 and (seeing := mask[:position, position:].any(1).nonzero()).numel():
                position = int(seeing[0])
        return position

    def after(self, kept: int) -> "Prompt":
        """Its masks keep their columns."""
        masks = self.masks and {kind: mask[kept:] for kind, mask in self.masks.items()}
        return Prompt(self.hidden[kept:], None if self.side is None else self.side[kept:], masks)


def _chunks(sequence: int, prompt: Prompt, kept: int, most: int) -> Iterator[Chunk]:
    start, last = kept, kept + len(prompt.hidden)
    while start < last:
        end = min(start + most, last)
        masks = {kind: mask[start - kept :] for kind, mask in (prompt.masks or {}).items()}
        ahead = prompt._replace(masks={kind: mask[:, start:] for kind, mask in masks.items()})
        if (end := start + ahead.cut_before(end - start)) == start:
            raise Error(f"expected images of at most {most} tokens, found a larger one at {start}")
        yield Chunk(sequence, start, end, {kind: mask[: end - start, :end] for kind, mask in masks.items()})
        start = end


def calls_for(prompts: Sequence[Prompt], kept: Sequence[int], chunk: int) -> Iterator[list[Chunk]]:
    """A call has at most one chunk of each sequence."""
    call: list[Chunk] = []
    tokens = 0
    for sequence, prompt in enumerate(prompts):
        for own in _chunks(sequence, prompt, kept[sequence], min(chunk, CALL_TOKENS)):
            if call and (call[-1].sequence == sequence or tokens + own.end - own.start > CALL_TOKENS):
                yield call
                call, tokens = [], 0
            call.append(own)
            tokens += own.end - own.start
    if call:
        yield call


def is_short(call: Sequence[Chunk], device: torch.device) -> bool:
    """Whether the library's attention for steps is faster than PyTorch's. It takes a token at a time."""
    if _core.is_batch_invariant():  # Which it is depends on the batch.
        return False
    each, in_all, scores = (16, 256, 1 << 17) if device.type == "cuda" else (8, 64, 1 << 12)
    counts = [chunk.end - chunk.start for chunk in call]
    return max(counts) <= each or (sum(counts) <= in_all and sum(counts) * max(c.end for c in call) <= scores)
