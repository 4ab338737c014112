"""The experts operation on tensors, and its registration with PyTorch's dispatcher."""

from typing import Any

import torch
from torch import Tensor

from nybble import _core
from nybble._ops.dispatcher import as_rows, register, register_gradient
from nybble._ops.gating import Gating, gated
from nybble._ops.linear import dequantize


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate: Tensor | None,
    up: Tensor,
    down: Tensor,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    input_scales: Tensor | None,
    formats: str,
    inner: int,
    spreads: list[int],
    first_expert: int,
    function: str,
    constants: list[float],
    activations: str,
    exact_tokens: int,
) -> Tensor:
    """`formats` is those of up and down, with a space between."""
    y = x.new_empty(x.shape)
    first, _, second = _shapes(formats, x.shape[-1], inner)

    def stack(
        packed: Tensor, shape: tuple[str, int, int], spread: int, bias: Tensor | None
    ) -> _core.ExpertStack:
        return _core.ExpertStack(_core.PackedWeight(_core.WeightShape(*shape), packed, spread), bias)

    gating, options = (
        _core.Gating(function, *constants),
        _core.ActivationOptions(activations, 0, exact_tokens),
    )
    layer = _core.ExpertsLayer(
        None if gate is None else stack(gate, first, spreads[0], gate_bias),
        stack(up, first, spreads[1], up_bias),
        stack(down, second, spreads[2], down_bias),
        gating,
        options,
        input_scales,
    )
    _core.experts(as_rows(x), y, ids.contiguous(), as_rows(weights), first_expert, layer)
    return y


def _shapes(formats: str, hidden: int, inner: int) -> list[tuple[str, int, int]]:
    up, down = formats.split()
    return [(up, inner, hidden), (up, inner, hidden), (down, hidden, inner)]


def _gradients(grad: Tensor, x: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """The weights are frozen, and one expert's are dense at a time. Gradients ignore any rounding."""
    stacks, biases, (_, formats, inner, _, first_expert, function, constants, *_) = (
        rest[:3],
        rest[3:6],
        rest[6:],
    )
    shapes, gating = _shapes(formats, x.shape[-1], inner), Gating(function, *constants)
    rows, grad, choices, factors = (as_rows(t) for t in (x, grad, ids - first_expert, weights))
    grad_x, grad_weights = (t.new_zeros(t.shape, dtype=torch.float32) for t in (rows, factors))
    for expert in set(choices.unique().tolist()).intersection(range(len(stacks[1]))):
        gate: Any
        up: Any
        down: Any
        gate, up, down = (
            None if s is None else dequantize(s[expert], *shape, x.dtype)
            for s, shape in zip(stacks, shapes, strict=True)
        )
        added = [0 if bias is None else bias[expert].float() for bias in biases]
        tokens, slots = (choices == expert).nonzero(as_tuple=True)
        gates = None if gate is None else (rows[tokens] @ gate.T).float() + added[0]
        value, by_gate, by_up = gated(gating, gates, (rows[tokens] @ up.T).float() + added[1])
        grad_value = (grad[tokens] @ down).float()
        grad_weights[tokens, slots] = (grad_value * value).sum(1) + (grad[tokens].float() * added[2]).sum(1)
        grad_value *= factors[tokens, slots, None]
        for slope, weight in ((by_gate, gate), (by_up, up)):
            if weight is not None:
                grad_x.index_add_(0, tokens, ((grad_value * slope).to(x.dtype) @ weight).float())
    return grad_x.to(x.dtype).view(x.shape), grad_weights.to(weights.dtype).view(weights.shape)


_ARGUMENTS = (
    "Tensor x, Tensor ids, Tensor weights, Tensor? gate, Tensor up, Tensor down, Tensor? gate_bias, "
    "Tensor? up_bias, Tensor? down_bias, Tensor? input_scales, str formats, int inner, int[] spreads, "
    "int first_expert, str function, float[] constants, str activations, int exact_tokens"
)
_TENSORS = 10


def _fake_experts(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


def _fake_gradients(
    grad: Tensor, x: Tensor, ids: Tensor, weights: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weights.new_empty(weights.shape)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:_TENSORS])
    ctx.settings = inputs[_TENSORS:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_x, grad_weights = torch.ops.nybble._experts_backward(grad, *ctx.saved_tensors, *ctx.settings)
    return grad_x, None, grad_weights, *[None] * (len(ctx.needs_input_grad) - 3)


register(f"_experts({_ARGUMENTS}) -> Tensor", experts, _fake_experts)
register(
    f"_experts_backward(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor)",
    _gradients,
    _fake_gradients,
    waits=True,
)
register_gradient("_experts", _save_for_backward, _backward)
