"""What an expert does between its projections, and how to read that off a model's own module."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nybble._base.modules import pickled


@pickled
class Gating(NamedTuple):
    """function(min(gate, limit)) * (clamp(up, -limit, limit) + shift). The default is SwiGLU.

    `function` is "silu", which is g sigmoid(alpha g), "gelu" or "gelu_tanh".
    gpt-oss has ("silu", 1.702, 7, 1). Experts without a gate compute function(up), and may also have "relu2".
    """

    function: str = "silu"
    alpha: float = 1.0
    limit: float = math.inf
    shift: float = 0.0


def gated(gating: Gating, gate: Tensor | None, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The value, and its derivatives by gate and by up."""
    function, alpha, limit, shift = gating
    if gate is None:
        value, slope, _ = gated(gating, up, torch.ones_like(up))
        return value, torch.zeros_like(up), slope
    g, u = gate.clamp(max=limit), up.clamp(-limit, limit) + shift
    if function == "relu2":
        value, slope = g.relu().square(), 2 * g.relu()
    elif function == "silu":
        share = torch.sigmoid(alpha * g)
        value, slope = g * share, share * (1 + alpha * g * (1 - share))
    else:
        kind = "tanh" if function == "gelu_tanh" else "none"
        value = functional.gelu(g, approximate=kind)
        slope = torch.ops.aten.gelu_backward(torch.ones_like(g), g, approximate=kind)
    return value * u, slope * u * (gate <= limit), value * (up.abs() <= limit)


def recognise(apply: Callable[[Tensor, Tensor], Tensor]) -> Gating | None:
    """Models write their gating as code. So this measures its constants, and then checks it all over."""

    def at(gate: float, up: float) -> float:
        return apply(*torch.tensor([[[gate]], [[up]]], dtype=torch.float64, device="cpu")).item()

    far = 2.0**20
    slope = (at(0.25, 0.25) - at(0.25, 0)) * 4  # function(1 / 4)
    if not 0.125 < slope < 0.25:
        return None
    shift = round(at(0.25, 0) / slope, 4)
    limit = at(0.25, far) / slope - shift
    limit = math.inf if limit > far / 2 else round(limit, 4)
    alpha = round(4 * math.log(slope / (0.25 - slope)), 4)

    points = torch.linspace(-2, 2, 41, dtype=torch.float64, device="cpu")
    gate, up = torch.cartesian_prod(*[points**7 + points] * 2).T[..., None]
    expected = apply(gate, up)
    for function, factor in (("silu", alpha), ("gelu", 1.0), ("gelu_tanh", 1.0)):
        gating = Gating(function, factor, limit, shift)
        if torch.allclose(gated(gating, gate, up)[0], expected, rtol=1e-5, atol=1e-4):
            return gating
    return None


def recognise_alone(apply: Callable[[Tensor], Tensor]) -> Gating | None:
    """The same for the function of experts without a gate."""
    points = torch.linspace(-8, 8, 65, dtype=torch.float64, device="cpu")
    if torch.allclose(apply(points), gated(Gating("relu2"), None, points)[0]):
        return Gating("relu2")
    return recognise(lambda gate, up: apply(gate) * up)
