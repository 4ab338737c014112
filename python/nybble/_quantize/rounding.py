"""From weights and a recipe to their codes, scales, transforms and corrections."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nybble._quantize import corrections as _corrections
from nybble._ops import weight as _ops
from nybble._quantize import transforms as _transforms
from nybble._ops.extras import Portable
from nybble._quantize.feedback import Feedback
from nybble._quantize.moments import Moments
from nybble._quantize.selection import Recipe

_CLIP_RUN = 128


class Rounded(NamedTuple):
    weight: _ops.Weight
    extras: Portable
    dense: Tensor  # What the layer computes, in float32.


def clipped(weight: Tensor, ratio: float) -> Tensor:
    """Limits each run of 128 columns to `ratio` of its largest magnitude."""
    runs = functional.pad(weight, (0, -weight.shape[1] % _CLIP_RUN)).reshape(len(weight), -1, _CLIP_RUN)
    limit = runs.abs().amax(2, keepdim=True) * ratio
    return runs.clamp(-limit, limit).flatten(1)[:, : weight.shape[1]]


def round_together(
    weights: Sequence[Tensor], recipe: Recipe, search: bool, moments: Moments | None = None
) -> list[Rounded]:
    """The weights share their input, and so a transform and a tensor scale."""
    format = recipe.format
    if not moments and not recipe.has_options:
        stored = _ops.quantize_together(weights, format, search)
        return [Rounded(weight, {}, _ops.dense(weight, format)) for weight in stored]

    heights, target = [len(weight) for weight in weights], torch.cat([weight.float() for weight in weights])
    hessian, target = (moments.hessian(), moments.target(target)) if moments else (None, target)
    values = target if recipe.clip == 1 else clipped(target, recipe.clip)
    transform = None
    if recipe.hadamard:
        transform = _transforms.hadamard(recipe.hadamard, target.device)
    elif recipe.rotations:
        transform = _transforms.learned_rotations(values, hessian, recipe.rotations, format)
    parts = (transform.of_weight(values) if transform else values).split(heights)
    if hessian is None:
        stored = _ops.quantize_together(parts, format, search)
    else:
        feedback = Feedback(transform.of_hessian(hessian) if transform else hessian, format)
        largest = 2 * _ops.shared_maximum(parts, format)  # Feedback and the search both need room above.
        stored = [feedback.round(part, largest) for part in parts]

    results = []
    for weight, wanted in zip(stored, target.split(heights), strict=True):
        dense, extras = _ops.dense(weight, format), {}
        if transform:
            dense, extras = transform.undone(dense), dict(transform.extras)
        for fit, size in (
            (_corrections.sparse, recipe.sparse_channels),
            (_corrections.low_rank, recipe.low_rank),
        ):
            if size:
                terms, correction = fit(wanted - dense, hessian, size)
                dense, extras = dense + correction, extras | terms
        results.append(Rounded(weight, extras, dense))
    return results
