"""Prompt lookup: the draft is what followed the last few tokens when they occurred before."""

import torch
from torch import Tensor

from nybble._runtime.prompts import Prompts
from nybble._runtime.speculation.drafter import Drafter, DraftMemory, Pick
from nybble._runtime.speculation.text import Text


class Lookup(Drafter):
    """Its evidence is the length of the match."""

    def __init__(self, ngram: int, device: torch.device) -> None:
        self._ngram, self._device = ngram, device
        self.priors = [(length + 0.2) / (length + 2.5) for length in range(ngram + 1)]

    def attach(self, memory: DraftMemory, prompts: Prompts) -> object:
        self._match = memory.tensor("match", (len(prompts.sequences), 1), torch.int64, self._device)
        return self._ngram

    def begin(self, text: Text, outputs: list[Tensor], kept: int, has_followed: bool) -> None:
        """The text is all that it needs."""

    def catch_up(self, text: Text, rounds: int) -> None:
        """It never falls behind."""

    def guess(self, text: Text, length: int, pick: Pick) -> Tensor:
        """A copy that reaches the end of the text goes round again, as a repetition would."""
        first = self._match + 1
        return text.at(first + text.counting(length + 1) % (text.lengths - first))

    def observe(self, text: Text, hidden: Tensor, first: Tensor) -> Tensor:
        """Each equal token is a bit of a score, the newest highest.

        So the longest match wins. Between equals, the tokens before the difference decide, which finds the
        place again after one word was replaced.
        """
        newest, ngrams = text.lengths - 1, text.ngrams(self._ngram)
        equal = ngrams == ngrams.take_along_dim(newest[..., None], 1)
        scores = (equal << text.counting(self._ngram)).sum(2).masked_fill_(text.counting() >= newest, -1)
        torch.argmax(scores, 1, keepdim=True, out=self._match)
        return equal.take_along_dim(self._match[..., None], 1).flip(2).cumprod(2).sum(2)
