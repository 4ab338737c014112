"""torchao's MX tensors, both ways, in S2-Pro's artifact and in ParoQuant-MXFP4; and its MX activations."""

import hashlib
import json

import nybble
import pytest
import torch
import torchao.prototype.mx_formats.mx_tensor as mx
from torch import nn

from support import (
    assert_is_product,
    converted,
    dense_weights,
    quantized,
    relative_error,
    run,
    tensors_of,
    write_checkpoint,
)

ELEMENTS = {"mxfp8": torch.float8_e4m3fn, "mxfp4": torch.float4_e2m1fn_x2}


def encode(values, format, rule):
    scales, codes = mx.to_mx(values.contiguous(), ELEMENTS[format], 32, mx.ScaleCalculationMode[rule])
    return codes, scales.view(torch.uint8).reshape(len(values), -1)


def decode(codes, scales, format):
    return mx.to_dtype(codes, scales.view(torch.float8_e8m0fnu), ELEMENTS[format], 32, torch.float32)


def sums_of(folder):
    data = (folder / "model.safetensors").read_bytes()
    return {"model.safetensors": {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}}


def test_we_load_an_s2_pro_artifact(tmp_path):
    codes, scales = encode(
        torch.randn(128, 256).bfloat16() * 2.0 ** torch.randint(-4, 4, (128, 1)), "mxfp8", "RCEIL"
    )
    words = scales.view(torch.int32).T  # Four blocks to a word, and K before N.
    folder = write_checkpoint(
        tmp_path / "s2", {"layers.0.weight_fp8": codes, "layers.0.weight_scale_storage": words}
    )
    manifest = {
        "format": "fish-s2-pro-project-local-mxfp8",
        "policy": "slow_transformer",
        "checksums": sums_of(folder),
    }
    (folder / "quantization.json").write_text(json.dumps(manifest))

    def load():
        return nybble.load_into(
            nn.ModuleDict({"layers": nn.ModuleList([nn.Linear(256, 128, bias=False)])}),
            folder,
            activations="checkpoint",
        )

    layer = load().layers[0]
    assert torch.equal(layer.dequantize(), decode(codes, scales, "mxfp8"))
    x = torch.randn(1, 256).bfloat16()
    assert_is_product(layer(x), decode(*encode(x, "mxfp8", "RCEIL"), "mxfp8"), layer)

    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-1, 2)
        file.write(b"\x01")
    assert run("verify", folder) == 1
    with pytest.raises(nybble.Error, match="expected the manifest's SHA-256"):
        load()


def test_it_decodes_our_s2_pro_artifact(tmp_path):
    weight = torch.randn(128, 256).bfloat16()
    release = {
        "text_model.model.layers.0.attention.wo.weight": weight,
        "audio_decoder.norm.weight": torch.ones(4),
        "audio_decoder.codebook_embeddings.weight": torch.ones(4, 32),
    }
    folder = quantized(write_checkpoint(tmp_path / "bf16", release), tmp_path, "mxfp8", "s2-pro")
    stored, name = tensors_of(folder), "layers.0.attention.wo"
    assert stored.keys() == {
        f"{name}.weight_fp8",
        f"{name}.weight_scale_storage",
        "fast_norm.weight",
        "codebook_embeddings.weight",
    }
    scales = stored[f"{name}.weight_scale_storage"].T.contiguous().view(torch.uint8)
    assert torch.equal(
        decode(stored[f"{name}.weight_fp8"], scales, "mxfp8"),
        decode(*encode(weight, "mxfp8", "RCEIL"), "mxfp8"),
    )
    manifest = json.loads((folder / "quantization.json").read_text())
    assert manifest == {
        "format": "fish-s2-pro-project-local-mxfp8",
        "policy": "slow_transformer",
        "checksums": sums_of(folder),
    }
    assert run("verify", folder, "--against", tmp_path / "bf16") == 0


def rotate(values, pairs, theta):
    """ParoQuant's R, in float64."""
    values = values.double().clone()
    for layer, angles in zip(pairs.long(), theta.double(), strict=True):
        i, j = (layer + torch.arange(len(layer)) // 128 * 128).view(-1, 2).T
        a, b = values[:, i], values[:, j]
        values[:, i], values[:, j] = angles.cos() * a + angles.sin() * b, angles.cos() * b - angles.sin() * a
    return values


def test_paroquant_rotations_fold_and_run(tmp_path, device):
    weight, x = torch.randn(48, 256), torch.randn(5, 256).double()
    pairs = torch.stack([torch.cat([torch.randperm(128), torch.randperm(128)]) for _ in range(8)]).short()
    theta, channel_scales = torch.randn(8, 128).half(), (torch.rand(1, 256) + 0.5).half()
    codes, scales = encode(rotate(weight / channel_scales, pairs, theta).float(), "mxfp4", "FLOOR")
    tensors = {
        "weight": codes,
        "weight_scale": scales,
        "pairs": pairs,
        "theta": theta,
        "channel_scales": channel_scales,
    }
    config = {
        "quantization_config": {"quant_method": "paroquant_mxfp4", "bits": 4, "group_size": 128, "krot": 8}
    }
    folder = write_checkpoint(
        tmp_path / "paro", {f"fc.{key}": value for key, value in tensors.items()}, config
    )

    folded = dense_weights(folder)["fc.weight"].double()
    assert (
        relative_error(
            x @ folded.T, rotate(x * channel_scales, pairs, theta) @ decode(codes, scales, "mxfp4").double().T
        )
        < 1e-6
    )
    assert relative_error(folded, weight) < 0.15
    again = tensors_of(converted(converted(folder, "nybble"), "paroquant"))
    assert all(torch.equal(again.pop(f"fc.{key}"), value) for key, value in tensors.items())
    assert not again

    def loaded(activations):
        model = nn.ModuleDict({"fc": nn.Linear(256, 48, bias=False, device=device)})
        return nybble.load_into(model, folder, activations=activations)["fc"]

    x, stored = x.half(), decode(codes, scales, "mxfp4").double()
    rotated = rotate(x.double() * channel_scales, pairs, theta)
    assert relative_error(loaded("auto")(x.to(device)), rotated @ stored.T) < 5e-4
    step = rotated.abs().amax(1, keepdim=True) / 448
    in_fp8 = (rotated.half() / step).to(torch.float8_e4m3fn).double() * step
    assert relative_error(loaded("checkpoint")(x.to(device)), in_fp8 @ stored.T) < 6e-3


def test_it_decodes_our_paroquant_tensors(tmp_path):
    folder = quantized(
        write_checkpoint(tmp_path / "in", {"fc.weight": torch.randn(48, 256)}), tmp_path, "mxfp4", "paroquant"
    )
    stored = {key.removeprefix("fc."): value for key, value in tensors_of(folder).items()}
    inputs = rotate(torch.eye(256) * stored["channel_scales"], stored["pairs"], stored["theta"])
    assert torch.equal(
        decode(stored["weight"], stored["weight_scale"], "mxfp4") @ inputs.float().T,
        dense_weights(folder)["fc.weight"],
    )


@pytest.mark.parametrize(("mode", "rule"), [("mxfp8", "RCEIL"), ("mxfp4", "EVEN")])
def test_mx_activations(mode, rule, device):
    layer = nybble.Linear.from_float(nn.Linear(256, 40, device=device), "mxfp4", activations=mode)
    x = (torch.randn(90, 256) * 2.0 ** torch.randint(-6, 6, (90, 1))).bfloat16()
    assert_is_product(layer(x.to(device)), decode(*encode(x, mode, rule), mode).to(device), layer)
