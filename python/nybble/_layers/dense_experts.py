"""The modules in which Transformers keeps a block's experts: `gate_up_proj` and `down_proj`, stacked."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from nybble._base.errors import refuse
from nybble._ops.gating import Gating, recognise


class Layout(NamedTuple):
    """How a model's own class holds its experts."""

    transposed: bool = False  # As [experts, inputs, outputs].
    interleaved: bool = False  # Gate's and up's outputs alternate.


def holds_experts(module: nn.Module) -> bool:
    down = module._parameters.get("down_proj")
    return down is not None and down.dim() == 3


def _gating_of(module: Any) -> Gating | None:
    def apply(gate: Tensor, up: Tensor) -> Tensor:
        """With two channels, so that it would show if the module took them in another order."""
        order = [gate, -gate, up, up] if module.is_concatenated else [gate, up, -gate, up]
        result: Tensor = module._apply_gate(torch.cat(order, -1))
        return result[..., :1]

    with torch.no_grad():
        return recognise(apply)


def why_not_plain_experts(module: Any) -> str:
    """Why a module may compute something else than Experts does."""
    kind = type(module).__name__
    # These flags come with Transformers' promise of what the module's forward takes and computes.
    if not holds_experts(module) or not hasattr(module, "is_concatenated"):
        return f"expected experts that are called with ids and weights, found a {kind}"
    if not module.has_gate:
        return f"expected experts with a gate, found a {kind}"
    names = ["gate_up_proj", "down_proj"]
    names += [f"{name}_bias" for name in names] if module.has_bias else []
    if others := [name for name in module.state_dict() if name not in names]:
        return f"expected only the experts' weights and biases in a {kind}, found {others[0]} too"
    if _gating_of(module) is None:
        return f"expected SwiGLU or GeGLU, plain or clamped, in a {kind}; found another function"
    return ""


class DenseExperts:
    """Views of such a module's tensors."""

    def __init__(self, module: Any) -> None:
        refuse(why_not_plain_experts(module))
        self.layout = Layout(module.is_transposed, not module.is_concatenated)
        self.gating = cast(Gating, _gating_of(module))
        self.weights = self.views(module.gate_up_proj, module.down_proj)
        self.biases = (
            (*self.halves(module.gate_up_proj_bias), module.down_proj_bias) if module.has_bias else None
        )

    def views(self, gate_up: Tensor, down: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Gate, up and down as [experts, outputs, inputs], of two tensors like the module's."""
        return (
            (*self.halves(gate_up.mT), down.mT) if self.layout.transposed else (*self.halves(gate_up), down)
        )

    def halves(self, both: Tensor) -> tuple[Tensor, Tensor]:
        """Gate's and up's part of [experts, both's outputs, ...]."""
        gate, up = (both[:, 0::2], both[:, 1::2]) if self.layout.interleaved else both.chunk(2, 1)
        return gate, up
