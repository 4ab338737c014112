"""Between the type names of safetensors and PyTorch's types."""

import torch

from nybble import _core

_DTYPES = {"BOOL": "bool", "BF16": "bfloat16"} | {
    f"{letter}{bits}": f"{kind}{bits}"
    for letter, kind in (("U", "uint"), ("I", "int"), ("F", "float"), ("C", "complex"))
    for bits in (8, 16, 32, 64)
}
_NAMES = {f"torch.{theirs}": ours for ours, theirs in _DTYPES.items()}


def torch_dtype(stored: _core.StoredTensor) -> torch.dtype:
    if stored.dtype not in _DTYPES:
        raise _core.Error(f"{stored.name}: expected plain floats or integers, found {stored.dtype}")
    dtype: torch.dtype = getattr(torch, _DTYPES[stored.dtype])
    return dtype


def stored_name(dtype: torch.dtype) -> str:
    if str(dtype) not in _NAMES:
        raise _core.Error(f"expected plain floats or integers, found {dtype}")
    return _NAMES[str(dtype)]
