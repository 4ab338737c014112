"""Between the names in a model's files and those in the model, by Transformers' own rules.

Beside renaming, those may join the rows of several weights into one, or cut one into several. Packed layers
can follow both.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Chunk,
    Concatenate,
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from nybble._core import Error, Layer


class Route(NamedTuple):
    """Where a weight goes: cut into `modules`, or as the one at `place` of `parts` into one."""

    modules: list[str]
    place: int = 0
    parts: int = 1


def _route(key: str, pattern: str | None, converters: Sequence[Any]) -> Route | None:
    """For a key that has been renamed, perhaps by a converter's `pattern`.

    None if that does more than move rows.
    """
    if pattern is None:
        return Route([key.removesuffix(".weight")])
    rule = next(rule for rule in converters if pattern in rule.source_patterns)
    (operation, *more), targets = rule.operations, rule.target_patterns
    if (
        more
        or type(operation) not in (Chunk, Concatenate)
        or operation.dim != 0
        or "*" in pattern + targets[0]
    ):
        return None
    modules = [key.replace(targets[0], target).removesuffix(".weight") for target in targets]
    return Route(modules, rule.source_patterns.index(pattern), len(rule.source_patterns))


def follow(routes: Iterable[tuple[Layer, Route]]) -> dict[str, Layer]:
    """The layers by the modules at which they arrive."""
    arriving: dict[str, list[Layer | None]] = {}
    for layer, (modules, index, parts) in routes:
        for place, name in enumerate(modules):
            slots = arriving.setdefault(name, [None] * parts)
            if len(slots) != parts or slots[index] is not None:
                raise Error(f"{name}: expected one packed weight, found two under different prefixes")
            slots[index] = layer if len(modules) == 1 else layer.chunk(name, place, len(modules))
    layers = {}
    for name, slots in arriving.items():
        found = [layer for layer in slots if layer is not None]
        if len(found) < len(slots):
            raise Error(
                f"{name}: expected all {len(slots)} of its parts packed, found only {found[0].module}"
            )
        layers[name] = found[0] if len(found) == 1 else Layer.concatenate(name, found)
    return layers


def _kinds(rules: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    return [r for r in rules if isinstance(r, WeightRenaming)], [
        r for r in rules if isinstance(r, WeightConverter)
    ]


class Names:
    """From the file to the model, as that is now."""

    def __init__(self, model: Any) -> None:
        self._renamings, self._converters = _kinds(get_model_conversion_mapping(model))
        self._prefix, self._keys = model.base_model_prefix, dict.fromkeys(model.state_dict(), True)
        self.followed: list[Any] = []  # The converters that routes have gone through.

    def before_converting(self, key: str) -> str:
        """As a converter sees it."""
        return rename_source_key(key, self._renamings, [])[0]

    def renamed(self, key: str) -> str | None:
        """None unless the model has the tensor as it is."""
        found = self._find(key, [])
        return found and found[0]

    def of_experts(self, owner: str) -> str | None:
        key = self.renamed(f"{owner}.down_proj")
        return key and key.removesuffix(".down_proj")

    def is_used(self, key: str) -> bool:
        return self._find(key, self._converters) is not None

    def route(self, module: str) -> Route | None:
        found = self._find(f"{module}.weight", self._converters)
        if not found or not found[0].endswith(".weight"):
            return None
        self.followed += [
            r for r in self._converters if found[1] in r.source_patterns and r not in self.followed
        ]
        return _route(*found, self._converters)

    def _find(self, key: str, converters: list[Any]) -> tuple[str, str | None] | None:
        for rules in ((self._renamings, converters), ([], [])):
            found = rename_source_key(key, *rules, self._prefix, self._keys)
            if found[0] in self._keys:
                return found
        return None


def layers_in_file(model: Any, layers: list[Layer], original_format: bool) -> list[Layer]:
    """From layers under the model's names."""
    rules = getattr(model, "_weight_conversions", None)
    if rules is None:
        rules = get_model_conversion_mapping(model, add_legacy=False)
        rules = [rule for rule in rules if not isinstance(rule, PrefixChange)]
    renamings, converters = _kinds([rule.reverse_transform() for rule in rules[::-1] if original_format])

    def route(layer: Layer) -> Route:
        key, pattern = rename_source_key(f"{layer.module}.weight", [], converters, reverse=True)
        found = _route(key, pattern, converters) or Route([layer.module])
        renamed = (
            rename_source_key(f"{name}.weight", renamings, [], reverse=True)[0] for name in found.modules
        )
        return found._replace(modules=[name.removesuffix(".weight") for name in renamed])

    return [layer.renamed(name) for name, layer in follow((layer, route(layer)) for layer in layers).items()]
