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

    def as_stored(self) -> "Pages":
        """FP8 as bytes, which every operation takes."""
        if self.keys.dtype != torch.float8_e4m3fn or self.values.dtype != torch.float8_e4m3fn:
            return self
        return Pages(self.keys.view(torch.uint8), self.values.view(torch.uint8), self.table)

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


def check_cache_dtype(dtype: str) -> None:
    if dtype not in ("auto", "fp8"):
        raise Error(f'expected a cache dtype of "auto" or "fp8", found {dtype!r}')


def _scales_of(attention: Attention, stored: dict[tuple[int, str], Tensor]) -> Tensor:
    """[2, KV heads]. They are 1 only for a checkpoint that has none at all."""
    rows = [
        stored.get((attention.cache, kind), torch.ones(0 if stored else 1, device="cpu")) for kind in "kv"
    ]
    for kind, row in zip("kv", rows, strict=True):
        if len(row) not in (1, attention.kv_heads) or not (row.isfinite() & (row > 0)).all():
            raise Error(
                f"cache {attention.cache}: expected a positive {kind}_scale, or one for each of "
                f"{attention.kv_heads} heads; found {row.tolist()}"
            )
    return torch.stack([row.expand(attention.kv_heads) for row in rows])


@pickled
class DecoderCache:
    """`Decoder.new_cache` makes one. `lengths` is on the device, and `attention` has each block's Pages.

    If those are in FP8, `scales` has their [2, KV heads] scales, the keys' first.
    """

    scales: Sequence[Tensor] = ()

    def __init__(
        self,
        sublayers: Sequence[Sublayer],
        like: Tensor,
        sequences: int,
        capacity: int,
        rollback: int,
        chunk: int,
        fp8_scales: dict[tuple[int, str], Tensor] | None,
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
        dtype = like.dtype if fp8_scales is None else torch.float8_e4m3fn
        with torch.inference_mode(False):  # It may be used in any mode later.
            for own in (sublayer.operation for sublayer in sublayers):
                if isinstance(own, Attention) and own.source != "cached":
                    window = min(own.window or capacity, capacity)
                    slots = _rounded(min(window - 1 + max(chunk, rollback), capacity))
                    shape = 2, sequences, own.kv_heads, slots, own.head_dim
                    self.attention.append(Pages(*like.new_empty(shape, dtype=dtype)))
                    if fp8_scales is not None:
                        self.scales = [
                            *self.scales,
                            _scales_of(own, fp8_scales).to(like.device, torch.float32),
                        ]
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

    @property
    def counts(self) -> tuple[Tensor, Tensor]:
        """For a kernel that cuts it back: the lengths, and the most that they were before a cut."""
        return self.lengths, self._reached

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
        pages, states = [own.as_stored() for own in self.attention], [(*own, None) for own in self.delta]
        return _core.Cache(pages, states, self.lengths, self.capacity, self.scales)

    def between(self, index: int, sequences: slice, first: int, end: int) -> tuple[Tensor, Tensor]:
        """The keys and values of some positions in one block, as Pages.between. FP8 comes as float32."""
        keys, values = self.attention[index].as_stored().between(sequences, first, end)
        if not self.scales:
            return keys, values
        keys, values = (
            codes.view(torch.float8_e4m3fn).float() * scales[:, None, None]
            for codes, scales in zip((keys, values), self.scales[index], strict=True)
        )
        return keys, values
