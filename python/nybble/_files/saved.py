"""From a model's packed modules to a checkpoint's layers.

The library stacks experts where a dialect wants that.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from nybble import _core
from nybble._base.errors import naming
from nybble._base.modules import config_of
from nybble._core import Error, Layer, StoredActivations
from nybble._layers.experts import Experts
from nybble._layers.input_mode import by_role
from nybble._layers.linear import Linear
from nybble._layers.state import PlainState
from nybble._ops.weight import moved

Saved = tuple[list[Layer], dict[str, Tensor]]  # Biases are among the plain tensors.


def separate_layers(experts: Experts, names: Sequence[Sequence[str]]) -> Saved:
    """`names` has those of the gates, of the ups and of the downs."""
    layers, biases, count = [], {}, len(experts.stacks)
    modes = by_role(experts.input_mode.stored)
    for stack, of_role, stored in zip(experts.stacks, names[-count:], modes[-count:], strict=True):
        for expert, name in enumerate(of_role):
            layers.append(
                Layer(name, moved(stack.get(expert), "cpu"), StoredActivations(*stored[expert]), {})
            )
            if stack.bias is not None:
                biases[f"{name}.bias"] = stack.bias[expert].clone()
    return layers, biases


def split_state(model: nn.Module, given: Mapping[str, Tensor] | None) -> Saved:
    """Of the model's state or the given one, under the model's names."""
    modules = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, Linear | Experts)
    }
    states: dict[str, dict[str, Tensor]] = {name: {} for name in modules}
    layers, plain = [], {}
    for key, value in (model.state_dict(destination=PlainState()) if given is None else given).items():
        owner = next(
            (name for name in (key.rsplit(".", 1)[0], key.rsplit(".", 2)[0]) if name in modules), None
        )
        if owner is not None:
            states[owner][key.removeprefix(f"{owner}.")] = value
        if owner is None or key == f"{owner}.bias":
            plain[key] = value

    for name, module in modules.items():
        if given is not None:
            with naming(f"state_dict: {name}"):
                module = _with_state(module, states[name])
        if isinstance(module, Linear):
            layers.append(module.as_stored(name))
            continue
        with naming(name):
            names = _core.expert_modules(name, module.num_experts, config_of(model) or "{}")
            separate, biases = separate_layers(module, names)
        layers += separate
        plain |= biases
    return layers, plain


def _with_state(module: Linear | Experts, state: dict[str, Tensor]) -> Linear | Experts:
    """A module like it on the CPU, which has that state."""
    twin = module.without_values()
    result = twin.load_state_dict(
        {key: value.cpu() for key, value in state.items()}, strict=False, assign=True
    )
    if result.missing_keys or result.unexpected_keys:
        found = f"no {result.missing_keys[0]}" if result.missing_keys else result.unexpected_keys[0]
        raise Error(f"expected the state of a packed layer, found {found}")
    return twin
