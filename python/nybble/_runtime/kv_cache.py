"""What a decoder remembers of its sequences: keys and values, and the states of gated delta nets."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nybble import _core
from nybble._base.modules import pickled
from nybble._core import Error
from nybble._runtime.spec import Attention, GatedDelta, Sublayer

_LOST = -(2**30)  # The length of a sequence that was cut back too far. It gives NaN until it is emptied.


@pickled
class Pages(NamedTuple):
    """Keys and values of [pages, KV heads, tokens, head_dim], with any strides that are multiples of 8.

    `table` is int32 [sequences, pages of each]. Without one, sequence i has page i alone.
    """

    keys: Tensor
    values: Tensor
    table: Tensor | None = None

    @property
    def slots(self) -> int:
        return self.keys.shape[2] * (1 if self.table is None else self.table.shape[1])

    def between(self, sequences: slice, first: int, end: int) -> tuple[Tensor, Tensor]:
        """Those of some positions, as [sequences, KV heads, positions, head_dim]."""
        if self.table is None and end <= self.slots:
            return self.keys[sequences, :, first:end], self.values[sequences, :, first:end]
        slots, tokens = torch.arange(first, end, device=self.keys.device) % self.slots, self.keys.shape[2]
        if self.table is None:
            return self.keys[sequences, :, slots], self.values[sequences, :, slots]
        pages, within = self.table[sequences, slots // tokens], slots % tokens
        return self.keys[pages, :, within].transpose(1, 2), self.values[pages, :, within].transpose(1, 2)


def _rounded(tokens: int) -> int:
    return tokens + -tokens % _core.PAGE_TOKENS


@pickled
class DecoderCache:
    """`Decoder.new_cache` makes one. `lengths` is on the device, and `attention` has each block's Pages."""

    def __init__(
        self,
        sublayers: Sequence[Sublayer],
        like: Tensor,
        sequences: int,
        capacity: int,
        rollback: int,
        chunk: int,
    ) -> None:
        if min(sequences, capacity, chunk) < 1 or rollback < 0:
            raise Error(
                "expected 1 or more sequences, tokens and tokens in a chunk, and a rollback of 0 or more; "
                f"found {sequences}, {capacity}, {chunk} and {rollback}"
            )
        self.capacity = capacity
        self.attention: list[Pages] = []
        self.delta: list[tuple[Tensor, Tensor]] = []
        self.longest = 0  # As far as the host knows.
        self._windows: list[int] = []
        with torch.inference_mode(False):  # It may be used in any mode later.
            for own in (sublayer.operation for sublayer in sublayers):
                if isinstance(own, Attention) and own.source != "cached":
                    window = min(own.window or capacity, capacity)
                    slots = _rounded(min(window - 1 + max(chunk, rollback), capacity))
                    self.attention.append(
                        Pages(*like.new_empty(2, sequences, own.kv_heads, slots, own.head_dim))
                    )
                    self._windows.append(window)
                elif isinstance(own, GatedDelta):
                    states = (sequences, rollback + 1, own.value_heads, own.value_dim, own.key_dim)
                    inputs = (sequences, rollback + _core.CONVOLUTION_TAPS, len(own.convolution))
                    self.delta.append((like.new_empty(states, dtype=torch.float32), like.new_empty(inputs)))
            self.lengths = like.new_zeros(sequences, dtype=torch.int32)
            self._reached = self.lengths.clone()  # The most that a sequence had before it was last cut.

    @property
    def nbytes(self) -> int:
        return sum(a.nbytes + b.nbytes for a, b in (*(pages[:2] for pages in self.attention), *self.delta))

    @property
    def chunk(self) -> int:
        """The most tokens of a sequence in one call. In a ring, more would overwrite what they see."""
        return min((slots - window + 1 for slots, window in self._rings()), default=self.capacity)

    def reset(self) -> None:
        """Empties every sequence. A CUDA graph can capture this."""
        self.lengths.zero_()
        if self.delta or self._rings():
            self._reached.zero_()
        self.longest = 0

    def truncate(self, lengths: Tensor) -> None:
        """Cuts each sequence back to its length. It runs on the device, and a CUDA graph can capture it.

        A sequence that is shorter than that, or whose earlier state is gone, gives NaN until it is emptied.
        """
        lengths = lengths.to(self.lengths).expand_as(self.lengths)
        reached = torch.maximum(self._reached, self.lengths)
        self.lengths.copy_(lengths.where(self._can_keep(lengths, self.lengths, reached), _LOST))
        self._reached.copy_(reached * (lengths != 0))
        self.longest = 0

    def can_keep(self, lengths: Sequence[int]) -> bool:
        """Whether `truncate` would leave every sequence whole. It waits for the device."""
        held, reached = torch.stack([self.lengths, torch.maximum(self._reached, self.lengths)]).cpu()
        return bool(self._can_keep(torch.tensor(lengths, device="cpu"), held, reached).all())

    def _can_keep(self, lengths: Tensor, held: Tensor, reached: Tensor) -> Tensor:
        whole = (lengths >= 0) & (lengths <= held)
        for slots, window in set(self._rings()):
            whole &= (reached <= slots) | (reached - lengths <= slots - window + 1)
        if self.delta:
            whole &= reached - lengths < self.delta[0][0].shape[1]
        return whole | (lengths == 0)

    def _rings(self) -> list[tuple[int, int]]:
        both = zip(self.attention, self._windows, strict=True)
        return [(pages.slots, window) for pages, window in both if pages.slots < self.capacity]

    def value(self) -> _core.Cache:
        return _core.Cache(self.attention, [(*own, None) for own in self.delta], self.lengths, self.capacity)
