"""The modules in which Transformers keeps a block's experts as stacks: `gate_up_proj` or `up_proj`, and
`down_proj`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nybble._core import Error
from nybble._ops.gating import Gating, recognise, recognise_alone


def holds_experts(module: nn.Module) -> bool:
    down = module._parameters.get("down_proj")
    return down is not None and down.dim() == 3


def takes_every_token(module: nn.Module) -> bool:
    """Llama 4's experts each get all tokens, times their routing weights, which are mostly zero."""
    return type(module).__name__ == "Llama4TextExperts"


def is_transposed(module: nn.Module) -> bool:
    """Whether its stacks are [experts, inputs, outputs]."""
    return takes_every_token(module) or getattr(module, "is_transposed", False)


def routed_call(module: Any, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
    """The arguments with which a packed module gives what this one gives for these."""
    if not takes_every_token(module):
        return arguments
    (x,) = arguments
    ids = torch.arange(module.num_experts, device=x.device).repeat_interleave(len(x) // module.num_experts)
    return x, ids.where(x.any(1), -1)[:, None], x.new_ones(len(x), 1)


def _first_stack(module: nn.Module) -> str:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"


@torch.no_grad()
def _gating_of(module: Any) -> Gating | None:
    def apply(gate: Tensor, up: Tensor) -> Tensor:
        """With two channels, so that it would show if the module took them in another order."""
        order = [gate, -gate, up, up] if module.is_concatenated else [gate, up, -gate, up]
        result: Tensor = module._apply_gate(torch.cat(order, -1))
        return result[..., :1]

    if takes_every_token(module):
        return recognise(lambda gate, up: module.act_fn(gate) * up)
    return recognise(apply) if module.has_gate else recognise_alone(module.act_fn)


def _checked_gating(module: Any) -> Gating | str:
    """Or else why the module may compute something else than Experts does."""
    kind = type(module).__name__
    # These flags come with Transformers' promise of what the module's forward takes and computes.
    if not holds_experts(module) or not (hasattr(module, "is_concatenated") or takes_every_token(module)):
        return f"expected experts that are called with ids and weights, found a {kind}"
    names = [_first_stack(module), "down_proj"]
    names += [f"{name}_bias" for name in names] if getattr(module, "has_bias", False) else []
    if others := [name for name in module.state_dict() if name not in names]:
        return f"expected only the experts' weights and biases in a {kind}, found {others[0]} too"
    if getattr(module, "has_post_expert_norm", False):  # It may have no weight.
        return f"expected each expert's output as it is from a {kind}, found that it is normalised"
    return (
        _gating_of(module)
        or f"expected SwiGLU or GeGLU, plain or clamped, in a {kind}; found another function"
    )


def why_not_plain_experts(module: nn.Module) -> str:
    return found if isinstance(found := _checked_gating(module), str) else ""


class DenseExperts:
    """Views of such a module's tensors: gate's, if it has one, up's and down's."""

    def __init__(self, module: Any) -> None:
        if isinstance(gating := _checked_gating(module), str):
            raise Error(gating)
        self.gating, self._first, self._transposed = gating, _first_stack(module), is_transposed(module)
        self.is_gated, self.interleaved = (
            self._first != "up_proj",
            not getattr(module, "is_concatenated", True),
        )
        self.weights, self.biases = self.views(module.get_parameter), None
        if getattr(module, "has_bias", False):
            self.biases = [*self._halves(getattr(module, f"{self._first}_bias")), module.down_proj_bias]

    def views(self, stack_named: Callable[[str], Tensor]) -> list[Tensor]:
        """As [experts, outputs, inputs], of tensors like the module's."""
        first, down = stack_named(self._first), stack_named("down_proj")
        return [*self._halves(first.mT), down.mT] if self._transposed else [*self._halves(first), down]

    def _halves(self, first: Tensor) -> Sequence[Tensor]:
        if not self.is_gated:
            return [first]
        middle = first.shape[1] // 2
        return (
            (first[:, 0::2], first[:, 1::2]) if self.interleaved else (first[:, :middle], first[:, middle:])
        )
