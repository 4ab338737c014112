"""The linear operation and its gradient.

PyTorch's dispatcher takes only tensors and scalars, so this is where those become the library's values.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nybble import _core
from nybble._core import ActivationOptions, Error, PackedWeight, Projection, Transform, WeightShape
from nybble._ops.dispatcher import as_rows, register, register_gradient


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
    before: Tensor | None = None,
    down: Tensor | None = None,
    up: Tensor | None = None,
    after: Tensor | None = None,
    before_geometry: Sequence[int] = (),
    after_geometry: Sequence[int] = (),
) -> Tensor:
    """`before` and `after` transform the input and the output, and `down` and `up` are a correction."""
    projection = Projection(
        PackedWeight(WeightShape(format, rows, cols), packed, spread),
        None if bias is None else bias.contiguous(),
        ActivationOptions(activations, scale, exact_tokens),
        transform_of(before, before_geometry),
        down,
        up,
        transform_of(after, after_geometry),
    )
    y = x.new_empty((*x.shape[:-1], rows))
    if before is None and down is None and after is None:
        _core.linear(x.contiguous(), y, projection, quantized)
    else:
        _core.fused_linear(as_rows(x), y, [projection])
    return y


def transform_of(data: Tensor | None, geometry: Sequence[int]) -> Transform | None:
    return None if data is None else Transform(data, *geometry)


def dequantize(packed: Tensor, format: str, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
    return PackedWeight(WeightShape(format, rows, cols), packed, 0).unpack().dequantize(dtype)


def _fake_linear(
    x: Tensor, packed: Tensor, bias: Tensor | None, format: str, rows: int, *rest: Any
) -> Tensor:
    return x.new_empty((*x.shape[:-1], rows))


def _fake_dequantize(packed: Tensor, format: str, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
    return packed.new_empty((rows, cols), dtype=dtype)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, packed, _, format, rows, cols, ctx.spread, *_, before, down, up, after, first, second = inputs
    ctx.save_for_backward(packed, before, down, up, after)
    ctx.shape, ctx.geometries = (format, rows, cols), (first, second)


def _dense_weight(ctx: Any, like: Tensor) -> Any:
    packed, *extras = ctx.saved_tensors
    if all(extra is None for extra in extras):
        return torch.ops.nybble._dequantize(packed, *ctx.shape, like.dtype)
    # Running the layer on an identity matrix gives its dense weight.
    identity = torch.eye(ctx.shape[2], dtype=like.dtype, device=like.device)
    return torch.ops.nybble._linear(
        identity, packed, None, *ctx.shape, ctx.spread, "auto", 0.0, 0, None, *extras, *ctx.geometries
    ).T


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The weight is frozen, and is dense only for the length of one product. Rounded activations pass
    their gradient straight through."""
    wants_x, _, wants_bias = ctx.needs_input_grad[:3]
    if wants_bias and ctx.saved_tensors[-1] is not None:
        raise Error("expected a frozen bias under an output transform, found one that wants its gradient")
    grad_x = grad @ _dense_weight(ctx, grad) if wants_x else None
    grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if wants_bias else None
    return grad_x, None, grad_bias, *[None] * (len(ctx.needs_input_grad) - 3)


register(
    "_linear(Tensor x, Tensor packed, Tensor? bias, str format, int rows, int cols, int spread, "
    "str activations='auto', float scale=0., int exact_tokens=0, Tensor? quantized=None, "
    "Tensor? before=None, Tensor? down=None, Tensor? up=None, Tensor? after=None, "
    "int[] before_geometry=[], int[] after_geometry=[]) -> Tensor",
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
