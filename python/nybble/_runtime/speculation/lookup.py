"""Prompt lookup: the draft is what followed the last few tokens when they occurred before."""

import torch
from torch import Tensor

from nybble import _core
from nybble._runtime.prompts import Prompts
from nybble._runtime.settings import MAX_DRAFT
from nybble._runtime.speculation.drafter import Drafter, DraftMemory, Pick
from nybble._runtime.speculation.text import Text


class Lookup(Drafter):
    """Its evidence is the length of the match."""

    def __init__(self, ngram: int, device: torch.device) -> None:
        self._ngram, self._device = ngram, device
        self.priors = [(length + 0.2) / (length + 2.5) for length in range(ngram + 1)]

    def attach(self, memory: DraftMemory, prompts: Prompts) -> object:
        self._draft = memory.tensor(
            "draft", (len(prompts.sequences), MAX_DRAFT + 2), torch.int64, self._device
        )
        return self._ngram

    def begin(self, text: Text, outputs: list[Tensor], kept: int, has_followed: bool) -> None:
        """The text is all that it needs."""

    def catch_up(self, text: Text, rounds: int) -> None:
        """It never falls behind."""

    def guess(self, text: Text, length: int, pick: Pick) -> Tensor:
        return self._draft[:, : length + 2]

    def keep(self, text: Text, hidden: Tensor) -> None:
        """It needs no hidden state."""

    def look_ahead(self, text: Text, levels: Tensor) -> None:
        _core.look_up(text.tokens, text.lengths, self._ngram, self._draft, levels)
