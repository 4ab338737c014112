"""Rounding, moving and cutting weights in their portable form."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nybble import _core
from nybble._core import Weight, WeightShape


def arrays(weight: Weight) -> tuple[Tensor, Tensor, Tensor]:
    return weight.codes, weight.block_scales, weight.row_scales


def with_arrays(like: Weight, given: Sequence[Tensor], shape: WeightShape | None = None) -> Weight:
    codes, block_scales, row_scales = given
    return Weight(shape or like.shape, codes, block_scales, row_scales, like.divide)


def with_codes(weight: Weight, codes: Tensor) -> Weight:
    return with_arrays(weight, [codes, weight.block_scales, weight.row_scales])


def split_rows(weight: Weight, heights: Sequence[int]) -> list[Weight]:
    """For a format in which no two rows share a scale."""
    parts = (
        array.split(list(heights)) if array.numel() else [array] * len(heights) for array in arrays(weight)
    )
    return [
        with_arrays(weight, own, WeightShape(weight.shape.format, rows, weight.shape.cols))
        for rows, *own in zip(heights, *parts, strict=True)
    ]


def moved(weight: Weight, device: torch.device | str) -> Weight:
    """Contiguous, too."""
    return with_arrays(weight, [array.to(device).contiguous() for array in arrays(weight)])


def dense(weight: Weight) -> Tensor:
    return weight.dequantize(torch.float32)


def shared_maximum(sources: Sequence[Tensor], format: str) -> float:
    """Engines merge the layers of one input, and then want one tensor scale. Zero if the format has none."""
    return max(map(_core.max_abs, sources)) if _core.Format(format).has_tensor_scale else 0


def quantize_together(sources: Sequence[Tensor], format: str, search: bool = False) -> list[Weight]:
    largest = shared_maximum(sources, format)
    return [_core.quantize(source, format, largest, search) for source in sources]


def round_trip(source: Tensor, format: str, search: bool = False) -> Tensor:
    """The values that rounding would store, in float32."""
    return dense(_core.quantize(source, format, 0, search))
