"""Producers, and layers that share a launch. They are for inference: none has a gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor, nn

from nybble import _core
from nybble._base.errors import refuse
from nybble._base.modules import has_hooks, pickled
from nybble._core import ActivationOptions, Error, Projection
from nybble._layers.linear import Linear, QuantizedInput
from nybble._ops.dispatcher import as_rows, never_compiled, refuse_gradients


@pickled
class Norm(NamedTuple):
    """An RMSNorm. The styles "llama", "torch" and "gemma" round differently; "gemma" adds 1 to the weight."""

    weight: Tensor
    eps: float = 1e-6
    style: str = "llama"


def norm_value(norm: Norm | None) -> _core.Norm | None:
    return None if norm is None else _core.Norm(*norm)


def _only_observes(hook: Any) -> bool:
    return getattr(hook, "only_observes", False)


def why_not_fusable(layer: nn.Module) -> str:
    """A fused launch reads the layer's tensors, and never calls it."""
    is_plain = type(layer) is nn.Linear and type(layer.weight.data) is Tensor
    if type(layer) is not Linear and not is_plain:
        return f"expected a nybble.Linear or a plain torch.nn.Linear, found {type(layer).__name__}"
    return (
        "expected a layer without hooks, which a fused launch would skip"
        if has_hooks(layer, _only_observes)
        else ""
    )


def projection(layer: Any, dtype: torch.dtype) -> Projection:
    refuse(why_not_fusable(layer))
    return (
        layer.projection(dtype)
        if isinstance(layer, Linear)
        else Projection.dense(as_rows(layer.weight), layer.bias)
    )


def _rows_like(other: Tensor | None, shape: Sequence[int]) -> Tensor | None:
    if other is not None and other.shape != tuple(shape):
        raise Error(f"expected a second tensor of shape {list(shape)}, found {list(other.shape)}")
    return None if other is None else as_rows(other)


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
    own = (parameter for layer in layers for parameter in layer.parameters(recurse=False))
    refuse_gradients(x, residual, norm.weight if norm else None, *own)
    return launch(x, parts, swiglu, residual, norm)


def launch(
    x: Tensor,
    parts: Sequence[Projection],
    swiglu: bool,
    residual: Tensor | None = None,
    norm: Norm | None = None,
    draft_tokens: int = 1,
) -> Tensor:
    outputs = sum(part.outputs for part in parts)
    y = x.new_empty((*x.shape[:-1], outputs // 2 if swiglu else outputs))
    _core.fused_linear(
        as_rows(x), y, parts, swiglu, _rows_like(residual, y.shape), norm_value(norm), draft_tokens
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
    rows, options, transform = as_rows(x), ActivationOptions(), None
    if into is not None:
        refuse(why_not_fusable(into))
        if isinstance(into, Linear) and not into.needs_plain_input:
            options, transform = into.activation_options(len(rows)), into.input_transform
    y = x.new_empty(x.shape) if options.mode == "auto" else None
    quantized = _core.produce(
        kind, rows, _rows_like(other, x.shape), norm_value(norm), sum, transform, options, y
    )
    data = quantized if y is None else y
    assert data is not None
    if y is not None and transform is None:
        return y
    return QuantizedInput(
        x.new_empty(x.shape, device="meta"),
        data,
        options.mode,
        options.scale,
        transform.data if transform else None,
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
