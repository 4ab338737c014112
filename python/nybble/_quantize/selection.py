"""Which layers of a model get which recipe. The library decides; this describes the modules to it."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from nybble import _core
from nybble._base.errors import naming
from nybble._base.modules import config_of, why_not_replaceable
from nybble._core import Error, Recipe
from nybble._layers.dense_experts import holds_experts, is_transposed, why_not_plain_experts
from nybble._layers.dense_linear import why_not_only_product

Policy = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


class Selection(NamedTuple):
    recipes: dict[str, Recipe]  # In the model's order. A shared layer stands under its first name.
    skipped: dict[str, str]
    budget: float


def names_of_layers(model: nn.Module) -> dict[nn.Module, list[str]]:
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear) or holds_experts(module):
            names.setdefault(module, []).append(name)
    return names


def weights_of(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: w for name, w in module.named_parameters(recurse=False) if not name.endswith("bias")}


def check_values(name: str, module: nn.Module) -> None:
    for leaf, weight in weights_of(module).items():
        with naming(f"{name}.{leaf}"):
            if weight.is_meta:
                raise Error("expected a weight with values, found one on the meta device")
            _core.max_abs(weight)


def matrices_of(layer: nn.Module, weight: Tensor) -> Tensor:
    """One of the layer's weights, as [matrices, outputs, inputs]."""
    return weight[None] if weight.dim() == 2 else weight.mT if is_transposed(layer) else weight


def why_unsupported(model: nn.Module) -> dict[str, str]:
    """For each layer, what keeps it from being replaced under any recipe, or nothing."""
    names = names_of_layers(model)
    elsewhere = {p for module in model.modules() if module not in names for p in module.parameters(False)}

    def reason(module: nn.Module) -> str:
        if isinstance(module, nn.Linear) and (found := why_not_only_product(module)):
            return found
        if not elsewhere.isdisjoint(weights_of(module).values()):
            return "its weight is tied to another module's"
        return why_not_replaceable(module) or (
            "" if isinstance(module, nn.Linear) else why_not_plain_experts(module)
        )

    return {aliases[0]: reason(module) for module, aliases in names.items()}


def _as_json(policy: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, range | set):
            return sorted(value)
        raise Error(f"the policy: expected what JSON can hold, found a {type(value).__name__}")

    return json.dumps(policy if isinstance(policy, Mapping) else {"rules": policy}, default=plain)


def _rules(policy: Policy, defaults: Recipe) -> _core.Policy:
    if policy is None:
        return _core.Policy(defaults)
    if isinstance(policy, str | os.PathLike):
        return _core.Policy.load(os.fspath(policy), defaults)
    return _core.Policy.from_json(_as_json(policy), defaults)


def select(model: nn.Module, policy: Policy, defaults: Recipe, ignore: list[str]) -> Selection:
    rules, reasons = _rules(policy, defaults), why_unsupported(model)
    candidates = []
    for module, aliases in names_of_layers(model).items():
        is_stack = not isinstance(module, nn.Linear)
        rows, cols = matrices_of(module, getattr(module, "down_proj" if is_stack else "weight")).shape[1:]
        candidates.append(_core.Candidate(aliases, rows, cols, is_stack, reasons[aliases[0]]))
    choices = dict(
        zip(reasons, _core.select_layers(candidates, rules, ignore, config_of(model)), strict=True)
    )
    return Selection(
        {name: choice.recipe for name, choice in choices.items() if not choice.why_kept},
        {name: choice.why_kept for name, choice in choices.items() if choice.why_kept},
        rules.budget,
    )
