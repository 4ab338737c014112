"""Our codecs against ml_dtypes."""

import ml_dtypes
import nybble
import pytest
import torch


def values_of(codes, dtype):
    return torch.from_numpy(codes.numpy().view(dtype).astype("float32"))


def test_every_code_agrees_with_ml_dtypes():
    nibbles = torch.arange(32, dtype=torch.uint8) % 16
    exponents = torch.arange(253, dtype=torch.uint8)[:, None]  # 6 x 2^126 would overflow float32.
    layer = nybble.Linear(32, 253, bias=False, format="mxfp4")
    codes = (nibbles[::2] | nibbles[1::2] << 4).repeat(253, 1)
    layer.load_state_dict(
        {"weight_codes": codes, "weight_block_scales": exponents, "weight_row_scales": torch.ones(253)}
    )
    expected = values_of(nibbles, ml_dtypes.float4_e2m1fn) * values_of(exponents, ml_dtypes.float8_e8m0fnu)
    assert torch.equal(layer.dequantize(), expected)


@pytest.mark.parametrize(
    ("format", "dtype", "largest"),
    [("mxfp4", ml_dtypes.float4_e2m1fn, 6), ("mxfp8", ml_dtypes.float8_e4m3fn, 448)],
)
def test_every_bfloat16_rounds_as_in_ml_dtypes(format, dtype, largest):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int32).short().view(torch.bfloat16).float()
    values = values[values.abs() <= largest]
    dense = torch.nn.Linear(32, len(values), bias=False)
    dense.weight.data.fill_(largest)[:, 0] = values  # The other columns pin every scale at 1.
    found = nybble.Linear.from_float(dense, format).dequantize()[:, 0]
    assert torch.equal(found, torch.from_numpy(values.numpy().astype(dtype).astype("float32")))
