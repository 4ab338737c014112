"""Some rows and columns of a checkpoint's layers, as one rank of tensor parallelism runs them.

A cut may fall inside a block of scales or of a transform. The shard then takes that block whole, and meets
it with zeros for the channels of other ranks, so that the partial sums add up to the layer's.
"""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from nybble import _core
from nybble._base.errors import naming
from nybble._files.source import Source
from nybble._layers.fused import launch, projection
from nybble._layers.linear import Linear
from nybble._ops.extras import Extras
from nybble._ops.weight import moved

Stored = _core.Layer | _core.StoredTensor  # Packed or plain.

_ROTATION_GROUP = 128


def sizes_of(stored: Stored) -> Sequence[int]:
    return (stored.shape.rows, stored.shape.cols) if isinstance(stored, _core.Layer) else stored.shape


class Shard(nn.Module):
    """The outputs of `layers` side by side, or those at `pick`. Zeros of `padding` surround the input."""

    _pick: Tensor | None

    def __init__(
        self,
        layers: Sequence[nn.Module],
        dtype: torch.dtype,
        pick: Tensor | None = None,
        padding: tuple[int, int] = (0, 0),
    ) -> None:
        super().__init__()
        self.layers, self._padding, self.swiglu = nn.ModuleList(layers), padding, False
        self.register_buffer("_pick", pick, persistent=False)
        self._parts = [projection(layer, dtype) for layer in layers]
        self._parts_without_bias = [part.without_bias() for part in self._parts]
        self.out_features = sum(part.outputs for part in self._parts) if pick is None else len(pick)

    @classmethod
    def read(
        cls,
        source: Source,
        parts: Sequence[tuple[Stored, Tensor]],
        cols: range,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Self:
        """`parts` gives, for each output in turn, its layer and its row there. All take the same `cols`."""
        step = math.lcm(*(_granules(stored)[1] for stored, _ in parts))
        wide = _widened(cols, step, sizes_of(parts[0][0])[1])
        layers, picks, outputs = [], [], 0
        for stored, wanted in parts:
            rows, pick = wanted, torch.arange(len(wanted), device="cpu")
            if (step := _granules(stored)[0]) > 1:
                span = _widened(range(int(wanted.min()), int(wanted.max()) + 1), step, sizes_of(stored)[0])
                rows, pick = torch.arange(span.start, span.stop, device="cpu"), wanted - span.start
            layers.append(_cut(source, stored, rows, wide, dtype, device))
            picks.append(pick + outputs)
            outputs += len(rows)
        pick = torch.cat(picks)
        is_whole = pick.tolist() == list(range(outputs))
        padding = cols.start - wide.start, wide.stop - cols.stop
        return cls(layers, dtype, None if is_whole else pick.to(device), padding)

    def projections(self, with_bias: bool) -> list[_core.Projection]:
        """For a decoder, which pads and picks nothing."""
        if self._pick is not None or any(self._padding):
            raise _core.Error("expected ranks that get whole blocks of scales, found one that is cut")
        return self._parts if with_bias else self._parts_without_bias

    def end_in_swiglu(self) -> bool:
        """From now on gives silu(first) * second, if it has two such parts."""
        if self._pick is None and len(self.layers) == 2 and len({m.out_features for m in self.layers}) == 1:
            self.out_features, self.swiglu = self.out_features // 2, True
        return self.swiglu

    def forward(self, x: Tensor, with_bias: bool = True) -> Tensor:
        """Of the ranks whose sums are added, one takes the bias."""
        if any(self._padding):
            x = functional.pad(x, self._padding)
        parts = self._parts if with_bias else self._parts_without_bias
        first, *others = (launch(x, parts[i : i + 3], self.swiglu) for i in range(0, len(parts), 3))
        y = torch.cat([first, *others], -1) if others else first
        pick = self._buffers["_pick"]
        return y if pick is None else y.index_select(-1, pick)


def _widened(span: range, step: int, most: int) -> range:
    return range(span.start - span.start % step, min(span.stop + -span.stop % step, most))


def _granules(stored: Stored) -> tuple[int, int]:
    """How many rows, and how many columns, stay together."""
    if not isinstance(stored, _core.Layer):
        return 1, 1
    rows, cols = _core.Format(stored.shape.format).scale_tile
    rotated = _ROTATION_GROUP if "rotation_pairs" in stored.extras else 1
    before, after = max(stored.input_block, 1), max(stored.output_block, 1)
    return math.lcm(rows, after), math.lcm(cols, before, rotated)


def _cut(
    source: Source, stored: Stored, rows: Tensor, cols: range, dtype: torch.dtype, device: torch.device
) -> nn.Module:
    layer: nn.Linear | Linear
    if isinstance(stored, _core.Layer):
        bias, mode = stored.bias, source.input_mode([stored.activations()])
        with naming(stored.module):
            weight = moved(source.weight_of(stored, rows.tolist(), cols), device)
            layer = Linear.from_weight(weight, dtype, mode, _cut_extras(source.extras_of(stored), rows, cols))
    else:
        bias = source.plain.get(stored.name.removesuffix("weight") + "bias")
        layer = nn.Linear(len(cols), len(rows), False, device="meta")
        layer.weight = nn.Parameter(
            source.mapped(stored)[rows, cols.start : cols.stop].to(device, dtype), False
        )
    if bias is not None:
        layer.bias = nn.Parameter(source.read(bias)[rows].to(device, dtype), False)
    return layer


def _cut_extras(extras: Extras, rows: Tensor, cols: range) -> Extras:
    own = dict(extras)
    for name, tensor in extras.items():
        if name in ("channel_scales", "rotation_pairs", "residual_down", "low_rank_down"):
            own[name] = tensor[..., cols.start : cols.stop]
        elif name == "rotation_angles":
            own[name] = tensor[..., cols.start // 2 : cols.stop // 2]
        elif name in ("residual_up", "low_rank_up", "sparse_weight"):
            own[name] = tensor[rows]
    if "sparse_indices" in own:
        indices, weight = own.pop("sparse_indices"), own.pop("sparse_weight")
        if (mine := (indices >= cols.start) & (indices < cols.stop)).any():
            own |= {"sparse_indices": indices[mine] - cols.start, "sparse_weight": weight[:, mine]}
    return {name: tensor.contiguous() for name, tensor in own.items()}
