"""Packed weights in state dicts and pickles.

Those hold the portable form, since the packed layout may change between releases.
"""

import time
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from nybble import _core
from nybble._core import Error, Weight, WeightShape
from nybble._ops.weight import arrays

PickledWeight = tuple[Tensor, Tensor, Tensor, bool]


class PlainState(OrderedDict[str, Any]):
    """A destination for `state_dict` in which packed layers leave only their biases."""


def pickled_weight(weight: Weight) -> PickledWeight:
    return *arrays(weight), weight.divide


def _keys(prefix: str, divide: bool) -> list[str]:
    row_scales = "weight_row_divisors" if divide else "weight_row_scales"
    return [prefix + name for name in ("weight_codes", "weight_block_scales", row_scales)]


def weight_as_state(weight: Weight, prefix: str) -> dict[str, Tensor]:
    return dict(zip(_keys(prefix, weight.divide), arrays(weight), strict=True))


def take_weight(
    state: dict[str, Any], prefix: str, missing: list[str], shape: WeightShape, *leading: int
) -> Weight | None:
    """Removes a module's weight from `state`. If a part is not there, its key is added to `missing`."""
    divide = prefix + "weight_row_divisors" in state
    keys = _keys(prefix, divide)
    found = {key: state.pop(key) for key in keys if key in state}
    if absent := [key for key in keys if key not in found]:
        missing += absent
        return None
    for (key, array), like in zip(found.items(), arrays(Weight.empty(shape, "meta")), strict=True):
        sizes = [*leading, *like.shape]
        if (array.dtype, list(array.shape)) != (like.dtype, sizes):
            raise Error(
                f"{key}: expected {like.dtype} {sizes} for {shape.format}, found {array.dtype} "
                f"{list(array.shape)}"
            )
    codes, block_scales, row_scales = found.values()
    return Weight(shape, codes, block_scales, row_scales, divide)


def check_graphs(packed: Tensor, spread: int = 0, same_settings: bool = True) -> None:
    """A captured graph sees new bytes in `packed`, but keeps its kernels and their arguments.

    Raises if those would be wrong.
    """
    if not packed.is_cuda:
        return
    for pause in (0, 0.02, 0.2):
        if (
            pause
        ):  # A graph may have been deleted. CUDA reports that once it is idle, from a thread of its own.
            torch.cuda.synchronize(packed.device)
            time.sleep(pause)
        widest = _core.captured_spread(packed)
        if widest is None or (spread <= widest and same_settings):
            return
    found = (
        f"block scales that span {spread} octaves, where its kernels take {widest}"
        if same_settings
        else "other activations, transforms or corrections"
    )
    raise Error(
        f"expected a weight that suits the CUDA graph that reads this layer, found {found}: delete the "
        "graph, load, and capture again"
    )
