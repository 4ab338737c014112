"""The library's operations on tensors, and their registration with PyTorch's dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble import _core
from nybble._ops.dispatcher import register, register_gradient

_core.attach_torch(torch, True)

Shape = tuple[str, int, int]  # Format, rows, columns.


class Weight(NamedTuple):
    """The portable form of a weight; docs/formats.md has its layout."""

    codes: Tensor
    block_scales: Tensor
    row_scales: Tensor
    divide: bool = False

    @property
    def arrays(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.codes, self.block_scales, self.row_scales

    def to(self, device: torch.device) -> "Weight":
        """Contiguous, too."""
        codes, block_scales, row_scales = (array.to(device).contiguous() for array in self.arrays)
        return Weight(codes, block_scales, row_scales, self.divide)


def empty_weight(shape: Shape, device: torch.device | str) -> Weight:
    codes, scales = _core.array_shapes(shape)
    return Weight(
        torch.empty(codes, dtype=torch.uint8, device=device),
        torch.empty(scales, dtype=torch.float32 if shape[0] == "fp8_block" else torch.uint8, device=device),
        torch.empty(shape[1], dtype=torch.float32, device=device),
    )


def quantize(source: Tensor, shape: Shape, tensor_max: float = 0, search: bool = False) -> Weight:
    weight, source = empty_weight(shape, source.device), source.detach().contiguous()
    return weight._replace(divide=_core.quantize(source, shape, weight.arrays, tensor_max, search))


def shared_maximum(sources: Sequence[Tensor], format: str) -> float:
    """Other engines fuse layers of one input, and then want one tensor scale. Zero if there is none."""
    if format not in ("nvfp4", "fp8_tensor"):
        return 0
    return max(_core.max_abs(source.detach().contiguous()) for source in sources)


def quantize_together(sources: Sequence[Tensor], format: str, search: bool = False) -> list[Weight]:
    largest = shared_maximum(sources, format)
    return [quantize(source, (format, len(source), source.shape[1]), largest, search) for source in sources]


def dense(weight: Weight, format: str) -> Tensor:
    """In float32."""
    rows, cols = len(weight.codes), weight.codes.shape[1] * (2 if format.endswith("fp4") else 1)
    values = weight.row_scales.new_empty(rows, cols)
    _core.dequantize((format, rows, cols), weight.arrays, weight.divide, values)
    return values


def pack(weight: Weight, shape: Shape) -> tuple[Tensor, int]:
    """Returns the packed bytes and their scale spread."""
    packed = torch.empty(_core.packed_bytes(shape), dtype=torch.uint8, device=weight.codes.device)
    return packed, _core.pack(shape, weight.arrays, weight.divide, packed)


def unpack(packed: Tensor, shape: Shape) -> Weight:
    weight = empty_weight(shape, packed.device)
    return weight._replace(divide=_core.unpack(packed, shape, weight.arrays))


def scale_tile(format: str) -> tuple[int, int]:
    """The rows and columns that share a block scale; 1 and 1 if there are none."""
    return (128, 128) if format == "fp8_block" else (1, _core.block_size(format))


def cut(weight: Weight, format: str, rows: Tensor, cols: range) -> Weight:
    """`rows` and `cols` hold whole tiles of scales, in order."""
    (height, width), per_byte = scale_tile(format), 2 if format.endswith("fp4") else 1
    codes, scales = weight.codes[rows, cols.start // per_byte : cols.stop // per_byte], weight.block_scales
    if scales.numel():
        scales = scales[rows[::height] // height, cols.start // width : -(-cols.stop // width)]
    return Weight(codes, scales, weight.row_scales[rows], weight.divide)


def half(rows: Tensor, index: int, interleaved: bool) -> Tensor:
    """Gate's rows, or with an index of 1 up's, of a matrix that has both."""
    return rows[index::2] if interleaved else rows[index * len(rows) // 2 :][: len(rows) // 2]


def halves(weight: Weight, interleaved: bool) -> list[Weight]:
    codes, scales, row_scales = ([half(array, i, interleaved) for i in (0, 1)] for array in weight.arrays)
    return [Weight(codes[i], scales[i], row_scales[i], weight.divide) for i in (0, 1)]


# The packed layout may change between releases, so whatever can reach a disk holds the portable form.


def state_keys(prefix: str, divide: bool) -> list[str]:
    row_scales = "weight_row_divisors" if divide else "weight_row_scales"
    return [prefix + name for name in ("weight_codes", "weight_block_scales", row_scales)]


def weight_in_state(
    state: dict[str, Any], prefix: str, shape: Shape, *leading: int
) -> tuple[list[str], Weight | None]:
    """The keys of a module's weight, and the weight unless one of them is missing."""
    divide = prefix + "weight_row_divisors" in state
    keys = state_keys(prefix, divide)
    if any(key not in state for key in keys):
        return keys, None
    for key, like in zip(keys, empty_weight(shape, "meta").arrays, strict=True):
        found, sizes = state[key], [*leading, *like.shape]
        if (found.dtype, list(found.shape)) != (like.dtype, sizes):
            expected = f"{like.dtype} {sizes} for {shape[0]}"
            raise _core.Error(f"{key}: expected {expected}, found {found.dtype} {list(found.shape)}")
    return keys, Weight(state[keys[0]], state[keys[1]], state[keys[2]], divide)


def stored_mode(mode: str) -> str:
    """To a checkpoint, w8a8 is only one way to run FP8 activations, and int8 one to run those of 16 bits."""
    return {"w8a8": "fp8", "int8": "auto"}.get(mode, mode)


def checked_mode(mode: str, exact_tokens: int, formats: set[str]) -> str:
    _core.check_activations(mode)
    if exact_tokens < 0:
        raise _core.Error(f"expected exact_tokens of 0 or more, found {exact_tokens}")
    return (
        "fp8" if mode == "w8a8" and "nvfp4" not in formats else mode
    )  # No other format needs rounding for that.


def linear(
    x: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    format: str,
    rows: int,
    cols: int,
    spread: int,
    activations: str = "auto",
    scale: float = 0.0,
    exact_tokens: int = 0,
    quantized: Tensor | None = None,
) -> Tensor:
    x = x.contiguous()
    if bias is not None:
        bias = bias.contiguous()
    y = x.new_empty((*x.shape[:-1], rows))
    shape, rounding = (format, rows, cols), (activations, scale, exact_tokens)
    if needed := _core.linear(x, packed, bias, y, shape, spread, rounding, quantized, None):
        # From PyTorch's allocator, so that it is private to the stream and stays valid in a captured graph.
        _core.linear(x, packed, bias, y, shape, spread, rounding, quantized, packed.new_empty(needed))
    return y


def linear_from_quantized(like: Tensor, quantized: Tensor, part: "_core._Projection") -> Tensor:
    """For an input whose values were never stored. `like` has its shape and type."""
    packed, shape, spread, bias, rounding = part[:5]
    assert shape is not None
    y = quantized.new_empty((*like.shape[:-1], shape[1]), dtype=like.dtype)
    with_workspace(_core.linear, y, None, packed, bias, y, shape, spread, rounding, quantized)
    return y


def with_workspace(operation: Callable[..., int], like: Tensor, *arguments: Any) -> None:
    if needed := operation(*arguments, None):
        operation(*arguments, like.new_empty(needed, dtype=torch.uint8))


def as_rows(x: Tensor) -> Tensor:
    """As a matrix, and without a copy if it is some columns of a wider one."""
    if x.dim() == 0:
        raise _core.Error("expected a tensor with a dimension, found a scalar")
    rows = x.detach().reshape(x.shape[:-1].numel(), x.shape[-1])
    return rows if rows.stride(1) == 1 and rows.stride(0) >= rows.shape[1] else rows.contiguous()


def quantize_input(x: Tensor, rounding: tuple[str, float, int]) -> Tensor:
    data = x.new_empty(_core.quantized_bytes(x, rounding[0]), dtype=torch.uint8)
    _core.quantize_input(x, rounding, data)
    return data


def dequantize(packed: Tensor, format: str, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
    weight = unpack(packed, (format, rows, cols))
    dense = packed.new_empty((rows, cols), dtype=dtype)
    _core.dequantize((format, rows, cols), weight.arrays, weight.divide, dense)
    return dense


def _fake_linear(
    x: Tensor, packed: Tensor, bias: Tensor | None, format: str, rows: int, *rest: Any
) -> Tensor:
    return x.new_empty((*x.shape[:-1], rows))


def _fake_dequantize(packed: Tensor, format: str, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
    return packed.new_empty((rows, cols), dtype=dtype)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.shape = inputs[3:6]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The weight is frozen, and is dense only for the length of one product. Rounded activations pass
    their gradient straight through."""
    wants_x, _, wants_bias = ctx.needs_input_grad[:3]
    grad_x = (
        grad @ torch.ops.nybble._dequantize(*ctx.saved_tensors, *ctx.shape, grad.dtype) if wants_x else None
    )
    grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if wants_bias else None
    return grad_x, None, grad_bias, *[None] * (len(ctx.needs_input_grad) - 3)


register(
    "_linear(Tensor x, Tensor packed, Tensor? bias, str format, int rows, int cols, int spread, "
    "str activations='auto', float scale=0., int exact_tokens=0, Tensor? quantized=None) -> Tensor",
    linear,
    _fake_linear,
)
register(
    "_dequantize(Tensor packed, str format, int rows, int cols, ScalarType dtype) -> Tensor",
    dequantize,
    _fake_dequantize,
    waits=True,
)
register_gradient("_linear", _save_for_backward, _backward)
