"""Layers that engines merge into one product, such as q, k and v. They must have one tensor scale."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from nybble import _core
from nybble._core import Recipe

# For what transforms and feedback add to the largest weight. Block scales make up for what is not used.
_HEADROOM = 4


def rounded_together(recipes: Mapping[str, Recipe]) -> list[list[str]]:
    """The merged layers, as far as their recipes are equal."""
    by_key: dict[str, list[list[str]]] = {}
    for name, recipe in recipes.items():
        groups = by_key.setdefault(_core.merge_key(name), [])
        if (same := next((group for group in groups if recipes[group[0]].matches(recipe)), None)) is None:
            groups.append([name])
        else:
            same.append(name)
    return [group for groups in by_key.values() for group in groups]


class SharedMaxima:
    """For merged layers that are not rounded in one go, because their options, inputs or devices differ."""

    def __init__(self, recipes: Mapping[str, Recipe]) -> None:
        self._members: dict[str, list[str]] = {}
        for name, recipe in recipes.items():
            if recipe.format == "nvfp4":
                self._members.setdefault(_core.merge_key(name), []).append(name)
        self._maxima: dict[str, float] = {}

    def partners(self, name: str) -> list[str]:
        """It is among them, unless its format lets engines keep the scales apart."""
        members = self._members.get(_core.merge_key(name), [])
        return members if name in members else []

    def of(self, names: Sequence[str], weight_of: Callable[[str], Tensor]) -> float:
        """The magnitude that their tensor scale has to hold.

        Zero if they have no other partners, and can measure it.
        """
        key, partners = _core.merge_key(names[0]), self.partners(names[0])
        if len(partners) <= len(names):
            return 0
        if key not in self._maxima:
            self._maxima[key] = _HEADROOM * max(
                _core.max_abs(weight_of(f"{name}.weight")) for name in partners
            )
        return self._maxima[key]
