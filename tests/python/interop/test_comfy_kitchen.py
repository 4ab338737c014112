"""comfy-kitchen, both ways, in the three dialects that store its tensors; and its activations."""

import json

import comfy_kitchen.tensor as kitchen
import nybble
import pytest
import torch
from safetensors import safe_open
from torch import nn

from support import (
    assert_is_product,
    converted,
    dense_weights,
    quantized,
    relative_error,
    tensors_of,
    write_checkpoint,
)

LAYOUTS = {
    "nvfp4": "TensorCoreNVFP4Layout",
    "mxfp8": "TensorCoreMXFP8Layout",
    "fp8_tensor": "TensorCoreFP8Layout",
}
NAMES = {
    "comfyui": ("weight", "weight_scale", "weight_scale_2"),
    "mage-vl": ("qdata", "weight_block_scale", "weight_scale"),
    "s2-pro": ("qdata", "weight_block_scale", "weight_scale"),
}


def encode(weight, format):
    """Codes, then block scales and the tensor scale where there are any."""
    codes, params = getattr(kitchen, LAYOUTS[format]).quantize(weight)
    return [codes, params.block_scale, params.scale] if format == "nvfp4" else [codes, params.scale]


def decode(arrays, format, shape):
    layout, (codes, *scales) = getattr(kitchen, LAYOUTS[format]), arrays
    if format == "mxfp8":
        scales = [scales[0].view(torch.float8_e8m0fnu)]
    blocks = {"block_scale": scales[0]} if format == "nvfp4" else {}
    params = layout.Params(scale=scales[-1], orig_dtype=torch.float32, orig_shape=tuple(shape), **blocks)
    return layout.dequantize(codes, params)[: shape[0], : shape[1]]


def names_in(dialect, format):
    names = NAMES[dialect]
    return names if format == "nvfp4" else (names[0], "weight_scale")


def comfy_file(folder, arrays, format, **others):
    tensors = {f"fc.{name}": array for name, array in zip(names_in("comfyui", format), arrays, strict=True)}
    layers = {"fc": {"format": "float8_e4m3fn" if format == "fp8_tensor" else format}}
    metadata = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers})}
    return write_checkpoint(folder, tensors | others, metadata=metadata) / "model.safetensors"


@pytest.mark.parametrize("format", LAYOUTS)
@pytest.mark.parametrize("shape", [(256, 128), (200, 96)])
def test_we_decode_its_comfyui_tensors(tmp_path, format, shape):
    arrays = encode(torch.randn(shape).bfloat16(), format)
    file = comfy_file(tmp_path / "theirs", arrays, format)
    assert torch.equal(dense_weights(file.parent)["fc.weight"][: shape[0]], decode(arrays, format, shape))
    model = nybble.load_into(nn.ModuleDict({"fc": nn.Linear(*shape[::-1], bias=False)}), file)
    assert torch.equal(model.fc.dequantize(), decode(arrays, format, shape))


def test_e5m2_converts(tmp_path):
    codes = torch.randn(8, 24).to(torch.float8_e5m2)
    mark = torch.tensor(list(b'{"format": "float8_e5m2"}'), dtype=torch.uint8)
    folder = write_checkpoint(
        tmp_path / "in", {"fc.weight": codes, "fc.weight_scale": torch.tensor(0.3), "fc.comfy_quant": mark}
    )
    assert torch.equal(dense_weights(folder)["fc.weight"], codes.float() * torch.tensor(0.3))


@pytest.mark.parametrize(
    ("dialect", "format"),
    [
        *(("comfyui", format) for format in LAYOUTS),
        ("mage-vl", "nvfp4"),
        ("mage-vl", "fp8_tensor"),
        ("s2-pro", "nvfp4"),
    ],
)
def test_it_decodes_what_we_write(tmp_path, dialect, format):
    shape = (200, 96) if dialect == "comfyui" else (256, 192)
    folder = quantized(
        write_checkpoint(tmp_path / "in", {"fc.weight": torch.randn(shape)}), tmp_path, format, dialect
    )
    stored = tensors_of(folder)
    arrays = [stored[f"fc.{name}"] for name in names_in(dialect, format)]
    assert [array.shape for array in arrays] == [array.shape for array in encode(torch.ones(shape), format)]
    assert torch.equal(decode(arrays, format, shape), dense_weights(folder)["fc.weight"])
    with safe_open(folder / "model.safetensors", "pt") as file:
        assert ("_quantization_metadata" in file.metadata()) == (dialect == "comfyui")


@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor"])
def test_mage_vl_applies_its_threshold_to_its_roles(tmp_path, format, device):
    roles, tensors = ("q_proj", "down_proj"), {}
    for role in roles:
        prefix = f"model.language_model.layers.0.{role}."
        arrays = encode(torch.randn(128, 192).bfloat16(), format)
        tensors |= {
            prefix + name: array for name, array in zip(names_in("mage-vl", format), arrays, strict=True)
        }
        tensors[prefix + "bias_bf16"] = torch.randn(128).bfloat16()
    hints = {
        "smallm_backend": "w4a16_gemv" if format == "nvfp4" else "w8a16_gemv",
        "smallm_threshold": 2,
        "smallm_roles": ["q_proj"],
        "fused_qkv": True,
    }
    config = {
        "mage_vl_quantization": {"format": "native_nvfp4_w4a4" if format == "nvfp4" else "scaled_fp8_w8a8"}
        | hints
    }
    folder = write_checkpoint(tmp_path / "mage", tensors, config)
    assert (
        json.loads((converted(converted(folder, "nybble"), "mage-vl") / "config.json").read_text()) == config
    )

    def load(activations):
        with torch.device("meta"):
            block = nn.ModuleDict({role: nn.Linear(192, 128, dtype=torch.bfloat16) for role in roles})
        model = nn.ModuleDict({"language_model": nn.ModuleDict({"layers": nn.ModuleList([block])})})
        return nybble.load_into(model, folder, device=device, activations=activations).language_model.layers[
            0
        ]

    as_stored, exact = load("checkpoint"), load("auto")
    assert torch.equal(exact.down_proj.dequantize().cpu(), decode(arrays, format, (128, 192)))
    assert torch.equal(exact.down_proj.bias.cpu(), tensors[prefix + "bias_bf16"])
    for role, tokens in ((role, tokens) for role in roles for tokens in (1, 2, 3, 100)):
        x = torch.randn(tokens, 192).bfloat16()
        y = as_stored[role](x.to(device))
        if role == "q_proj" and tokens <= 2:
            assert torch.equal(y, exact[role](x.to(device)))
        elif format == "nvfp4":
            assert_is_product(y, decode(encode(x, format), format, x.shape).to(device), exact[role])
        else:  # Its CPU backend rounds twice here; this is the rule of its CUDA one.
            scale = (x.abs().max() / 448).float()
            assert_is_product(
                y,
                ((x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale).to(device),
                exact[role],
            )
            assert (
                relative_error(y, exact[role](decode(encode(x, format), format, x.shape).to(device, x.dtype)))
                < 0.03
            )
