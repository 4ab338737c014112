"""From Experts to a checkpoint's layers, and the biases that go with them as plain tensors."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nybble import _core
from nybble._base.errors import naming
from nybble._core import Error, Layer, StoredActivations, WeightShape
from nybble._layers.experts import Experts
from nybble._layers.input_mode import by_role
from nybble._ops.weight import arrays, with_arrays

Saved = tuple[list[Layer], dict[str, Tensor]]


def saved_form(
    experts: Experts, owner: str, names: Sequence[str] | None, name_in_file: Callable[[str], str] = str
) -> Saved:
    """For each expert under the projections' `names`, or as two stacks. The biases keep the model's names."""
    stored = by_role([StoredActivations(*one) for one in experts.input_mode.stored])
    with naming(owner):
        if names is None:
            return _as_stacks(experts, owner, stored, name_in_file)
        layers, biases = [], {}
        for name, stack, activations in zip(names, experts.stacks, stored, strict=True):
            whole = stack.weight("cpu")
            for expert, parts in enumerate(zip(*arrays(whole), strict=True)):
                module = f"{owner}.{expert}.{name}"
                layers.append(
                    Layer(name_in_file(module), with_arrays(whole, parts), [activations[expert]], {})
                )
                if stack.bias is not None:
                    biases[f"{module}.bias"] = stack.bias[expert].clone()
        return layers, biases


def _as_stacks(
    experts: Experts,
    owner: str,
    activations: list[Sequence[StoredActivations]],
    name_in_file: Callable[[str], str],
) -> Saved:
    def joined(gate: Tensor, up: Tensor) -> Tensor:
        return torch.stack([gate, up], 2 if experts.layout.interleaved else 1).flatten(1, 2)

    gate, up, down = (stack.weight("cpu") for stack in experts.stacks)
    format, inner = gate.shape.format, gate.shape.rows
    if _core.shares_scale_tiles(format, inner, experts.layout.interleaved):
        raise Error(f"expected gate and up that one stack of {format} can hold, found them sharing tiles")
    if gate.divide != up.divide:
        raise Error("expected scales that all divide or all multiply in gate and up, found either")
    both = with_arrays(
        gate, list(map(joined, arrays(gate), arrays(up))), WeightShape(format, 2 * inner, gate.shape.cols)
    )
    layers = [
        Layer(
            name_in_file(f"{owner}.{name}"),
            weight,
            stored,
            {},
            is_stack=True,
            transposed=experts.layout.transposed,
        )
        for name, weight, stored in (
            ("gate_up_proj", both, activations[0]),
            ("down_proj", down, activations[2]),
        )
    ]
    gate_bias, up_bias, down_bias = (stack.bias for stack in experts.stacks)
    if gate_bias is None or up_bias is None or down_bias is None:
        return layers, {}
    return layers, {
        f"{owner}.gate_up_proj_bias": joined(gate_bias, up_bias),
        f"{owner}.down_proj_bias": down_bias,
    }
