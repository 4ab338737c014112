"""Which layers of a model get which recipe. The rules themselves are read by the library."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from nybble import _core
from nybble._core import Error
from nybble._layers.dense_experts import DenseExperts, holds_experts
from nybble._base.errors import naming

Policy = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


class Recipe(NamedTuple):
    format: str  # Empty keeps the layer.
    activations: str = ""  # Empty if nobody has chosen.
    exact_tokens: int = 0
    clip: float = 1.0
    hadamard: int = 0
    rotations: int = 0
    low_rank: int = 0
    sparse_channels: int = 0

    @property
    def has_options(self) -> bool:
        return self != Recipe(*self[:3])

    def stored_bytes(self, rows: int, cols: int) -> int:
        codes, scales = (height * width for height, width in _core.array_shapes((self.format, rows, cols)))
        floats = {"fp8_block": scales, "fp8": rows, "fp8_tensor": 1, "nvfp4": 1}.get(self.format, 0)
        rotations = (3 * self.rotations + 2) * cols if self.rotations else 0
        corrections = 2 * self.low_rank * (rows + cols) + self.sparse_channels * (2 * rows + 8)
        return codes + scales * (self.format != "fp8_block") + 4 * floats + rotations + corrections


class Selection(NamedTuple):
    recipes: dict[str, Recipe]  # In the model's order. A shared layer stands under its first name.
    skipped: dict[str, str]
    budget: float


def is_transformers_model(model: nn.Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__)


def names_of_layers(model: nn.Module) -> dict[nn.Module, list[str]]:
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear) or holds_experts(module):
            names.setdefault(module, []).append(name)
    return names


def weights_of(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: w for name, w in module.named_parameters(recurse=False) if not name.endswith("bias")}


def _as_json(policy: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, range | set):
            return sorted(value)
        raise Error(f"the policy: expected what JSON can hold, found a {type(value).__name__}")

    return json.dumps(policy if isinstance(policy, Mapping) else {"rules": policy}, default=plain)


def select(model: nn.Module, policy: Policy, defaults: Recipe, ignore: list[str]) -> Selection:
    names = names_of_layers(model)
    elsewhere = {p for module in model.modules() if module not in names for p in module.parameters(False)}
    for pattern in ignore:
        if not any(_core.matches(pattern, name) for aliases in names.values() for name in aliases):
            raise Error(f"no linear layer matches the pattern {pattern!r}")
    by_name = is_transformers_model(model)
    reserved = {first: _core.reason_to_keep(first) if by_name else "" for first, *_ in names.values()}
    recipes, budget = _core.assign(
        os.fspath(policy) if isinstance(policy, str | os.PathLike) else None,
        None if isinstance(policy, str | os.PathLike | None) else _as_json(policy),
        defaults,
        [(name, bool(reason)) for name, reason in reserved.items()],
    )

    def reason_to_keep(module: nn.Module, aliases: list[str], recipe: Recipe | None) -> str:
        if any(_core.matches(pattern, name) for pattern in ignore for name in aliases):
            return "ignored by request"
        if isinstance(module, nn.Linear) and type(module) is not nn.Linear:
            return f"a {type(module).__name__}, which may do more than a Linear"
        if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
            return "it has hooks, which a replacement would lose"
        if recipe is None:
            return reserved[aliases[0]] or "no rule of the policy matches it"
        if not recipe.format:
            return "kept by the policy"
        if not elsewhere.isdisjoint(weights_of(module).values()):
            return "its weight is tied to another module's"
        try:
            weights = [module.weight] if isinstance(module, nn.Linear) else DenseExperts(module).weights
        except Error as error:
            return str(error)
        block = _core.block_size(recipe.format)
        if any(weight.shape[-1] % block for weight in weights):
            return f"its width is not a multiple of {block}"
        with naming(aliases[0]):
            _core.check_recipe(recipe, weights[0].shape[-2], weights[0].shape[-1], len(weights) > 1)
        return ""

    selection = Selection({}, {}, budget)
    for (module, aliases), found in zip(names.items(), recipes, strict=True):
        recipe = None if found is None else Recipe(*found)
        if (reason := reason_to_keep(module, aliases, recipe)) or recipe is None:
            selection.skipped[aliases[0]] = reason
        else:
            selection.recipes[aliases[0]] = recipe
    return selection


def fused_groups(recipes: Mapping[str, Recipe]) -> list[list[str]]:
    """Layers that engines run as one product, as far as their recipes are equal."""
    groups: dict[tuple[str, Recipe], list[str]] = {}
    for name, recipe in recipes.items():
        groups.setdefault((_core.fusion_key(name), recipe), []).append(name)
    return list(groups.values())
