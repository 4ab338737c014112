"""From weights and a recipe to their codes, scales, transforms and corrections."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nybble import _core
from nybble._core import Error, Recipe, Weight
from nybble._ops.extras import Extras
from nybble._ops.weight import dense, shared_maximum, split_rows
from nybble._quantize.rounding import corrections, transforms
from nybble._quantize.rounding.feedback import Feedback
from nybble._quantize.rounding.moments import Moments
from nybble._quantize.rounding.sensitivity import Sensitivity

_CLIP_RUN = 128


class Rounded(NamedTuple):
    weight: Weight
    extras: Extras
    dense: Tensor  # What the layer computes, in float32.


def clipped(weight: Tensor, ratio: float) -> Tensor:
    """Limits each run of 128 columns to `ratio` of its largest magnitude."""
    runs = functional.pad(weight, (0, -weight.shape[1] % _CLIP_RUN)).reshape(len(weight), -1, _CLIP_RUN)
    limit = runs.abs().amax(2, keepdim=True) * ratio
    return runs.clamp(-limit, limit).flatten(1)[:, : weight.shape[1]]


def _tensor_max(parts: Sequence[Tensor], format: str, agreed: float, headroom: float = 1) -> float:
    own = shared_maximum(parts, format)
    if 0 < agreed < own:
        raise Error(
            f"expected weights up to {agreed:.3g}, under the tensor scale that they share with layers that "
            "engines fuse; "
            f"found {own:.3g}. Give those layers the same rule"
        )
    return agreed or headroom * own


def round_together(
    weights: Sequence[Tensor],
    recipe: Recipe,
    search: bool,
    moments: Moments | None = None,
    agreed_max: float = 0,
    sensitivity: Sensitivity | None = None,
) -> list[Rounded]:
    """The weights share their input, and so a transform and a tensor scale.

    Other layers may have set that: see SharedMaxima.
    """
    format = recipe.format

    def one_by_one(parts: Sequence[Tensor]) -> list[Weight]:
        largest = _tensor_max(parts, format, agreed_max)
        return [_core.quantize(part, format, largest, search) for part in parts]

    if not moments and not recipe.has_options:
        return [Rounded(weight, {}, dense(weight)) for weight in one_by_one(weights)]

    heights, target = [len(weight) for weight in weights], torch.cat([weight.float() for weight in weights])
    hessian, target = (moments.hessian(), moments.target(target)) if moments else (None, target)
    values = target if recipe.clip == 1 else clipped(target, recipe.clip)
    transform = None
    if recipe.hadamard:
        transform = transforms.hadamard(recipe.hadamard, target.device)
    elif recipe.rotations:
        transform = transforms.learned_rotations(values, hessian, recipe.rotations, format)
    values = transform.of_weight(values) if transform else values
    parts = values.split(heights)
    if hessian is None:
        stored = one_by_one(parts)
    else:
        feedback = Feedback(transform.of_hessian(hessian) if transform else hessian, format)
        largest = _tensor_max(parts, format, agreed_max, 2)  # Feedback and the search both need room above.
        round_rows = partial(feedback.round, tensor_max=largest)
        if _core.Format(format).scale_tile[0] > 1:  # Rows that share scales must stay together.
            stored = list(map(round_rows, parts))
        else:  # A GPU takes as long for a few rows as for many.
            whole = sensitivity.round(values, round_rows) if sensitivity else round_rows(values)
            stored = split_rows(whole, heights)

    results = []
    for weight, wanted in zip(stored, target.split(heights), strict=True):
        computed, extras = dense(weight), {}
        if transform:
            computed, extras = transform.undone(computed), dict(transform.extras)
        for fit, size in (
            (corrections.sparse, recipe.sparse_channels),
            (corrections.low_rank, recipe.low_rank),
        ):
            if size:
                terms, correction = fit(wanted - computed, hessian, size)
                computed, extras = computed + correction, extras | terms
        results.append(Rounded(weight, extras, computed))
    return results
