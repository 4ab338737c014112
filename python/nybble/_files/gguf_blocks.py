"""Puts MXFP4 blocks in the place of a GGUF file's plain matrices, where that changes no value.

llama.cpp's converter knows each family's names and reorders rows and heads, but packs MXFP4 for few of them.
An expanded MXFP4 matrix stays exact through all that, so it is found again by its values alone.
"""

import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from nybble import _core
from nybble._base.terminal import counted

_BLOCK, _BLOCK_BYTES = 32, 17
_PIECE = 1 << 24  # Values at a time.
_TYPES = {gguf.GGMLQuantizationType.BF16: torch.bfloat16, gguf.GGMLQuantizationType.F32: torch.float32}


def _blocks(values: Tensor) -> Tensor | None:
    """Each is a scale byte, then 16 bytes that hold value j below value j + 16. None unless that is exact."""
    if not values.isfinite().all():
        return None
    weight = _core.quantize(values, "mxfp4")
    if not torch.equal(weight.dequantize(torch.float32), values.float()):
        return None
    codes = torch.stack([weight.codes & 15, weight.codes >> 4], -1).view(-1, 2, _BLOCK // 2)
    scales = weight.block_scales.view(torch.uint8).view(-1, 1)
    return torch.cat([scales, codes[:, 0] | codes[:, 1] << 4], 1).view(len(values), -1)


def _packed(tensor: Any) -> Tensor | None:
    if tensor.tensor_type not in _TYPES or len(tensor.shape) < 2 or tensor.shape[0] % _BLOCK:
        return None
    cols, pieces = int(tensor.shape[0]), []
    rows = tensor.data.reshape(-1, tensor.data.shape[-1])
    for first in range(0, len(rows), step := max(_PIECE // cols, 1)):
        values = torch.from_numpy(rows[first : first + step].copy()).view(_TYPES[tensor.tensor_type])
        if (piece := _blocks(values)) is None:
            return None
        pieces.append(piece)
    return torch.cat(pieces).view(*tensor.data.shape[:-1], -1)


def repack(source: Path, destination: Path) -> None:
    """One tensor is in memory at a time, so each is packed twice."""
    reader = gguf.GGUFReader(source)
    chosen = {one.name for one in counted(reader.tensors, "finding MXFP4") if _packed(one) is not None}
    writer = gguf.GGUFWriter(destination, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name not in ("general.architecture", "general.file_type"):
            inner = field.types[-1] if field.types[0] == gguf.GGUFValueType.ARRAY else None
            writer.add_key_value(name, field.contents(), field.types[0], inner)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_MXFP4_MOE)
    if chosen:  # Or llama.cpp would round their activations to FP4 on Blackwell.
        writer.add_array("general.tensor_extra.name", sorted(chosen))
        writer.add_array("general.tensor_extra.prec_a4", [False] * len(chosen))

    for one in reader.tensors:
        shape, dtype, kind = one.data.shape, one.data.dtype, one.tensor_type
        if one.name in chosen:
            shape = (*shape[:-1], int(one.shape[0]) // _BLOCK * _BLOCK_BYTES)
            dtype, kind = np.dtype(np.uint8), gguf.GGMLQuantizationType.MXFP4
        writer.add_tensor_info(one.name, shape, dtype, math.prod(shape) * dtype.itemsize, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for one in counted(reader.tensors, "writing"):
        packed = _packed(one) if one.name in chosen else None
        writer.write_tensor_data(one.data if packed is None else packed.numpy())
    writer.close()
