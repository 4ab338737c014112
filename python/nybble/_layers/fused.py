"""Producers, and layers that share a launch. They are for inference: none has a gradient."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast, overload

import torch
from torch import Tensor, nn

from nybble import _core
from nybble._ops import weight as _ops
from nybble._core import Error
from nybble._layers.linear import Linear, QuantizedInput

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Norm(NamedTuple):
    """An RMSNorm. The styles "llama", "torch" and "gemma" round differently; "gemma" adds 1 to the weight."""

    weight: Tensor
    eps: float = 1e-6
    style: str = "llama"


def never_compiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, with its types."""
    return cast(_Function, torch.compiler.disable(function))


def projection(layer: nn.Module, dtype: torch.dtype) -> "_core._Projection":
    if type(layer) is Linear:
        return layer._projection(dtype)
    if type(layer) is not nn.Linear or type(layer.weight.data) is not Tensor:
        raise Error(f"expected a nybble.Linear or a plain torch.nn.Linear, found {type(layer).__name__}")
    return _ops.as_rows(layer.weight), None, 0, layer.bias, ("auto", 0.0, 0), None, None, None, None


def refuse_gradients(*tensors: Tensor | None) -> None:
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        raise Error("expected inputs that need no gradient, found one that does: use torch.no_grad()")


def _rows_like(other: Tensor | None, shape: Sequence[int]) -> Tensor | None:
    if other is not None and other.shape != tuple(shape):
        raise Error(f"expected a second tensor of shape {list(shape)}, found {list(other.shape)}")
    return None if other is None else _ops.as_rows(other)


@never_compiled
def fused_linear(
    x: Tensor,
    layers: Sequence[nn.Module],
    *,
    norm: Norm | None = None,
    swiglu: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """The outputs of up to three layers side by side, from one product launch where their formats allow.

    `norm` comes first. With `swiglu` the result is silu(first) * second; `residual` is added to it.
    """
    parts = [projection(layer, x.dtype) for layer in layers]
    refuse_gradients(
        x,
        residual,
        norm.weight if norm else None,
        *(tensor for part in parts for tensor in (part[0], part[3])),
    )
    return launch(x, parts, swiglu, residual, norm)


def launch(
    x: Tensor,
    parts: list["_core._Projection"],
    swiglu: bool,
    residual: Tensor | None = None,
    norm: Norm | None = None,
) -> Tensor:
    rows = sum(len(weight) if shape is None else shape[1] for weight, shape, *_ in parts)
    y = x.new_empty((*x.shape[:-1], rows // 2 if swiglu else rows))
    _ops.with_workspace(
        _core.fused, x, _ops.as_rows(x), parts, y, swiglu, _rows_like(residual, y.shape), norm
    )
    return y


@never_compiled
def _produce(
    kind: str,
    x: Tensor,
    other: Tensor | None,
    into: Linear | None,
    norm: Norm | None = None,
    sum: Tensor | None = None,
) -> Tensor | QuantizedInput:
    refuse_gradients(x, other, norm.weight if norm else None)
    rows, others = _ops.as_rows(x), _rows_like(other, x.shape)
    rounding, transform = ("auto", 0.0, 0), None
    if into is not None:
        part = projection(into, x.dtype)
        if all(extra is None for extra in part[6:]):  # Otherwise the layer needs the plain values.
            rounding, transform = part[4] if len(rows) > part[4][2] else rounding, part[5]
    mode, scale, _ = rounding
    if mode == "auto":
        y = data = x.new_empty(x.shape)
        _ops.with_workspace(_core.produce, x, kind, rows, others, norm, sum, transform, y, rounding, None)
        if transform is None:
            return y
    else:
        data = x.new_empty(_core.quantized_bytes(rows, mode), dtype=torch.uint8)
        _ops.with_workspace(_core.produce, x, kind, rows, others, norm, sum, transform, None, rounding, data)
    return QuantizedInput(
        x.new_empty(x.shape, device="meta"), data, mode, scale, transform[0] if transform else None
    )


@overload
def rms_norm(x: Tensor, norm: Norm, *, into: Linear | None = None) -> Tensor | QuantizedInput: ...
@overload
def rms_norm(
    x: Tensor, norm: Norm, residual: Tensor, *, into: Linear | None = None
) -> tuple[Tensor | QuantizedInput, Tensor]: ...
def rms_norm(
    x: Tensor, norm: Norm, residual: Tensor | None = None, *, into: Linear | None = None
) -> Tensor | QuantizedInput | tuple[Tensor | QuantizedInput, Tensor]:
    """The norm of x. With `residual`: the norm of their sum, and that sum.

    With `into`, as for every producer, the same launch transforms and quantises the result for that layer.
    """
    if residual is None:
        return _produce("rms_norm", x, None, into, norm)
    total = x.new_empty(x.shape)
    return _produce("rms_norm", x, residual, into, norm, total), total


def silu_product(gate: Tensor, up: Tensor, *, into: Linear | None = None) -> Tensor | QuantizedInput:
    """silu(gate) * up."""
    return _produce("silu_product", gate, up, into)


def sigmoid_gate(x: Tensor, gate: Tensor, *, into: Linear | None = None) -> Tensor | QuantizedInput:
    """x * sigmoid(gate)."""
    return _produce("sigmoid_gate", x, gate, into)


def gated_rms_norm(
    x: Tensor, gate: Tensor, norm: Norm, *, into: Linear | None = None
) -> Tensor | QuantizedInput:
    """The norm of each 128 channels of x, all with the same 128 weights, times silu(gate). It rounds once."""
    if norm.style == "gemma":
        raise Error('expected a gated norm whose weight multiplies as it is, found the style "gemma"')
    return _produce("gated_norm", x, gate, into, norm)
