"""The modules in which Transformers keeps a block's experts: `gate_up_proj` and `down_proj`, stacked."""

from typing import Any

import torch
from torch import Tensor, nn

from nybble._core import Error
from nybble._ops.gating import recognise


def holds_experts(module: nn.Module) -> bool:
    down = module._parameters.get("down_proj")
    return down is not None and down.dim() == 3


class DenseExperts:
    """Views of such a module's tensors. It raises if the module does anything that Experts does not."""

    def __init__(self, module: Any) -> None:
        kind = type(module).__name__
        # These flags come with Transformers' promise of what the module's forward takes and computes.
        if not holds_experts(module) or not hasattr(module, "is_concatenated"):
            raise Error(f"expected experts that are called with ids and weights, found a {kind}")
        if not module.has_gate:
            raise Error(f"expected experts with a gate, found a {kind}")
        self.transposed: bool = module.is_transposed
        self.interleaved: bool = not module.is_concatenated
        names = ["gate_up_proj", "down_proj"]
        names += [f"{name}_bias" for name in names] if module.has_bias else []
        if others := [name for name in module.state_dict() if name not in names]:
            raise Error(f"expected only the experts' weights and biases in a {kind}, found {others[0]} too")

        self.weights = self.views(module.gate_up_proj, module.down_proj)
        self.biases = (
            (*self.halves(module.gate_up_proj_bias), module.down_proj_bias) if module.has_bias else None
        )

        def apply(gate: Tensor, up: Tensor) -> Tensor:
            """With two channels, so that it would show if the module took them in another order."""
            order = [gate, up, -gate, up] if self.interleaved else [gate, -gate, up, up]
            result: Tensor = module._apply_gate(torch.cat(order, -1))
            return result[..., :1]

        with torch.no_grad():
            gating = recognise(apply)
        if gating is None:
            raise Error(f"expected SwiGLU or GeGLU, plain or clamped, in a {kind}; found another function")
        self.gating = gating

    def views(self, gate_up: Tensor, down: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Gate, up and down as [experts, outputs, inputs], of two tensors like the module's."""
        return (*self.halves(gate_up.mT), down.mT) if self.transposed else (*self.halves(gate_up), down)

    def halves(self, both: Tensor) -> tuple[Tensor, Tensor]:
        """Gate's and up's part of [experts, both's outputs, ...]."""
        gate, up = (both[:, 0::2], both[:, 1::2]) if self.interleaved else both.chunk(2, 1)
        return gate, up
