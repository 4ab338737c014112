"""Transforms and corrections: from the parts that a checkpoint has to what the kernels read."""

import ctypes
import hashlib
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from nybble import _core

Extras = dict[str, Tensor]  # On the CPU, by the names of `_core.extra_names()`.

# Equal transforms are one tensor. That saves memory, and is how a fused layer knows to transform only once.
_transforms: WeakValueDictionary[Any, Tensor] = WeakValueDictionary()


def packed_transform(
    shape: _core.WeightShape, extras: Extras, of_output: bool, device: torch.device
) -> tuple[Tensor | None, list[int]]:
    """Its data and its geometry."""
    if (transform := _core.packed_transform(shape, extras, of_output)) is None:
        return None, []
    data = (ctypes.c_char * transform.data.nbytes).from_address(transform.data.data_ptr())
    key = device, *transform.geometry, hashlib.sha256(data).digest()
    if (tensor := _transforms.get(key)) is None:
        tensor = _transforms[key] = transform.data.to(device)
    return tensor, transform.geometry


def are_equal(first: Extras, second: Extras) -> bool:
    return first.keys() == second.keys() and all(
        tensor.dtype == second[name].dtype and torch.equal(tensor, second[name])
        for name, tensor in first.items()
    )
