"""Rounds a model's own weights behind the rotations of a ParoQuant checkpoint, whose codes are not read."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from nybble import _core
from nybble._base import hub
from nybble._base.errors import naming
from nybble._base.terminal import counted
from nybble._core import Error, Recipe
from nybble._ops.weight import dense
from nybble._quantize.packing import Outcome, packed_linear
from nybble._quantize.rounding import transforms
from nybble._quantize.rounding.weights import Rounded

_PARTS = ("pairs", "theta", "channel_scales")


def _tables_in(place: str) -> dict[str, dict[str, Tensor]]:
    """By the layers' names, without the prefixes that loaders add and remove."""
    tables: dict[str, dict[str, Tensor]] = {}
    for file in sorted(Path(place).glob("*.safetensors")) if os.path.isdir(place) else [Path(place)]:
        for stored in _core.tensors_in(str(file)):
            module, _, part = stored.name.rpartition(".")
            if part in _PARTS:
                tables.setdefault(_core.unwrapped(module), {})[part] = stored.read()
    if not tables:
        raise Error(
            f"{place}: expected the theta, pairs and channel_scales of ParoQuant's layers, found none"
        )
    return tables


def _transform(table: dict[str, Tensor], cols: int, device: torch.device) -> transforms.Transform:
    if missing := [part for part in _PARTS if part not in table]:
        raise Error(f"expected its {missing[0]}, found none")
    pairs, angles, scales = (table[part] for part in _PARTS)
    count, group = len(pairs), transforms.GROUP
    found = [list(one.shape) for one in (pairs, angles, scales.flatten())]
    if cols % group or found != [[count, cols], [count, cols // 2], [cols]]:
        raise Error(f"expected rotations of {cols} channels in groups of {group}, found shapes {found}")
    pairs = pairs.long().view(count, -1, group)
    if not (pairs.sort().values == torch.arange(group, device="cpu")).all():
        raise Error(f"expected pairs that name each channel of a group of {group} once, found others")
    angles, scales = angles.half().view(count, -1, group // 2), scales.half().flatten()
    if not (angles.isfinite().all() and scales.isfinite().all() and scales.all()):
        raise Error("expected finite angles and scales, and no scale of zero")
    return transforms.rotations(*(one.to(device) for one in (pairs, angles, scales)))


def apply_rotations(
    recipes: Mapping[str, Recipe],
    tensor_of: Callable[[str], Tensor],
    checkpoint: str | os.PathLike[str],
    search: bool,
    device: str | None,
) -> Outcome:
    tables, outcome = _tables_in(place := hub.resolve(checkpoint)), Outcome()
    rotated = [name for name in recipes if _core.unwrapped(name) in tables]
    if not rotated:
        raise Error(
            f"{place}: expected rotations for this model's layers, found {_core.some_of(list(tables))}"
        )
    for name in counted(rotated, "applying rotations"):
        with naming(f"{place}: {name}"):
            recipe, like = recipes[name], tensor_of(f"{name}.weight").detach()
            if recipe.has_options or recipe.format != "mxfp4":
                raise Error(f"expected mxfp4 without options to go with its rotations, found {recipe.format}")
            source = like.to(device)
            transform = _transform(tables[_core.unwrapped(name)], like.shape[1], source.device)
            weight = _core.quantize(transform.of_weight(source.float()), recipe.format, 0, search)
            rounded = Rounded(weight, transform.extras, transform.undone(dense(weight)))
            outcome.layers[name] = packed_linear(name, like, source, rounded, recipe)
    if bare := [name for name in recipes if name not in outcome.layers]:
        outcome.notes.append(f"the rotations' checkpoint has none for these layers: {_core.some_of(bare)}")
    if unused := sorted(tables.keys() - set(map(_core.unwrapped, rotated))):
        outcome.notes.append(f"these layers' rotations are not used: {_core.some_of(unused)}")
    return outcome
