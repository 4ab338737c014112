"""The logits that a call of `generate` needs, through a screen where that pays.

A screen is an 8-bit copy of a plain head, which rules out nearly every token with certainty. Each call makes
its own: that costs a few steps' gain, but no copy can go stale, and none takes memory between calls.
"""

import math
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from nybble import _core
from nybble._ops.dispatcher import as_rows
from nybble._runtime.network import Network, draft_tokens
from nybble._runtime.replay import NamedStep
from nybble._runtime.settings import Settings

# The least bytes of a head, and the fewest new tokens, for which it pays.
_PAYS_FROM = {"cuda": (64 << 20, 8), "cpu": (4 << 20, 32)}
_MOST_UNDECIDED = 0.25  # Of the rows. Beyond that, reading them all is faster.


def _undecided(codes: Tensor) -> Tensor:
    """How many rows the screen has left to their own weights so far."""
    return codes[-8:].view(torch.int64)


class Head:
    """It lasts for one call."""

    def __init__(self, network: Network, settings: Settings, sequences: int) -> None:
        self._network, self._top_k = network, settings.top_k if settings.samples else 1
        self._codes: Tensor | None = None
        if not network.has_bare_head(sequences) or os.environ.get("NYBBLE_SCREEN") == "0":
            return
        head: Any = network.head
        self._weight: Tensor = head.weight
        least_bytes, least_tokens = _PAYS_FROM[self._weight.device.type]
        pays = self._weight.nbytes >= least_bytes and settings.new_tokens >= least_tokens
        size = _core.screen_bytes(self._weight, sequences)
        if pays and size and 0 < self._top_k <= _core.MAX_SCREENED_TOP_K:
            try:
                self._codes = self._weight.new_empty(size, dtype=torch.uint8)
            except torch.OutOfMemoryError:
                warnings.warn(
                    f"reading the whole head in each step: its screen needs {size} bytes", stacklevel=1
                )

    @property
    def signature(self) -> int:
        return 0 if self._codes is None else self._codes.data_ptr()

    @property
    def spared_bytes(self) -> int:
        return 0 if self._codes is None else self._weight.nbytes - self._codes.nbytes

    def prepare(self) -> None:
        if self._codes is not None:
            _core.make_screen(self._weight, self._codes)
            _undecided(self._codes).zero_()

    def watching(self, steps: Iterable[NamedStep]) -> Iterator[NamedStep]:
        """It prepares when the first step is drawn, so that the first token need not wait for that.

        Some heads have so large a common part that little is ruled out. Their screen is dropped.
        """
        self.prepare()
        look, counted = 4, None
        for done, (name, step) in enumerate(steps):
            if self._codes is not None and done == look:
                counted = _undecided(self._codes).to("cpu", non_blocking=True, copy=True)
            if counted is not None and done == look + 2:  # By now the host has waited for a later copy.
                if int(counted) > _MOST_UNDECIDED * look * len(self._weight):
                    self._codes = None
                look, counted = 4 * look, None
            yield (name, self._codes is None), step

    def logits(self, hidden: Tensor, seen: Tensor | None) -> Tensor:
        """Those that the settings could choose are exact. The others only stay below them."""
        if self._codes is None or not _core.screen_bytes(self._weight, math.prod(hidden.shape[:-1])):
            return self._network.logits(hidden)
        logits = hidden.new_empty(*hidden.shape[:-1], len(self._weight))
        _core.screened_logits(
            as_rows(hidden), self._weight, self._codes, seen, self._top_k, logits, draft_tokens(hidden)
        )
        return logits
