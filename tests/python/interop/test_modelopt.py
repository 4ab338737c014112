"""NVIDIA ModelOpt, both ways."""

import copy
import json

import modelopt.torch.quantization as mtq
import nybble
import pytest
import torch
import transformers

from support import (
    converted,
    dense_weights,
    gpt_oss,
    llama,
    logits,
    model_of,
    quantized,
    relative_error,
    run,
    tensors_of,
)

pytestmark = pytest.mark.filterwarnings("ignore")

RECIPES = [
    "NVFP4_DEFAULT", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_2D_BLOCKWISE_WEIGHT_ONLY", "MXFP8_DEFAULT", "MXFP4_DEFAULT", "MXFP4_MLP_WEIGHT_ONLY",
    "W4A8_MXFP4_FP8", "mixed",
]  # fmt: skip


def export(model, recipe, folder, before_export=lambda model: None):
    from modelopt.torch.export import export_hf_checkpoint

    config = copy.deepcopy(getattr(mtq, f"{recipe}_CFG", mtq.NVFP4_DEFAULT_CFG))
    if recipe == "mixed":
        for side in ("weight", "input"):
            config["quant_cfg"].append(
                {"quantizer_name": f"*self_attn*{side}_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}}
            )
        config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    model = copy.deepcopy(model)
    mtq.quantize(model, config, logits)
    before_export(model)
    export_hf_checkpoint(model, export_dir=folder)
    return folder


def decode(codes, scale, tensor_scale=None):
    """With ModelOpt's own dequantisers."""
    from modelopt.torch.quantization import qtensor

    fp4 = codes.dtype == torch.uint8
    shape = torch.Size([*codes.shape[:-1], codes.shape[-1] * (2 if fp4 else 1)])
    if scale.is_floating_point() and not fp4:
        tiles = {-1: 128, -2: 128} if scale.ndim == 4 else None
        scale = scale[:, 0, :, 0] if tiles else scale.reshape(-1, 1)
        return qtensor.FP8QTensor(shape, torch.float32, codes).dequantize(scale=scale, block_sizes=tiles)
    kind = (
        qtensor.NVFP4QTensor
        if tensor_scale is not None
        else qtensor.MXFP4QTensor
        if fp4
        else qtensor.MXFP8QTensor
    )
    blocks = {-1: shape[-1] // scale.shape[-1]}
    return kind(shape, torch.float32, codes).dequantize(
        scale=scale, double_scale=tensor_scale, block_sizes=blocks
    )


def assert_same_weights(folder, count):
    stored, ours = tensors_of(folder), dense_weights(folder)
    modules = [key.removesuffix("_scale") for key in stored if key.endswith(".weight_scale")]
    assert len(modules) == count
    for key in modules:
        assert torch.equal(
            ours[key], decode(stored[key], stored[f"{key}_scale"], stored.get(f"{key}_scale_2"))
        ), key


def quantization_of(folder):
    return json.loads((folder / "hf_quant_config.json").read_text())["quantization"] | {
        "exclude_modules": None
    }


@pytest.mark.parametrize("recipe", RECIPES)
def test_we_decode_run_and_rewrite_what_it_exports(tmp_path, recipe, capfd):
    model = llama()
    folder = export(model, recipe, tmp_path / "theirs")
    assert_same_weights(folder, 3 if "MLP" in recipe else 7)
    model.save_pretrained(tmp_path / "original")
    capfd.readouterr()
    assert run("verify", folder, "--against", tmp_path / "original", "--json") == 0
    report = json.loads(capfd.readouterr().out)
    assert report["warnings"] == []
    assert 0.01 < report["layers"][0]["relative_error"] < 0.13

    dense = transformers.AutoModelForCausalLM.from_pretrained(converted(folder, "f32"))
    packed = nybble.from_pretrained(folder, dtype=torch.float32)
    assert relative_error(logits(packed), logits(dense)) < 1e-5

    again = converted(converted(folder, "nybble"), "modelopt")
    theirs, ours = tensors_of(folder), tensors_of(again)
    assert ours.keys() == theirs.keys()
    for key, value in theirs.items():
        assert (ours[key].dtype, ours[key].shape) == (value.dtype, value.shape)
        assert torch.equal(ours[key].flatten().view(torch.uint8), value.flatten().view(torch.uint8)), key
    assert quantization_of(again) == quantization_of(folder)

    # Older exports have only hf_quant_config.json, and some newer ones only config.json.
    (again / "hf_quant_config.json").unlink()
    (folder / "config.json").write_text(model.config.to_json_string())
    for source in (folder, again):
        assert torch.equal(logits(nybble.from_pretrained(source, dtype=torch.float32)), logits(packed))


def test_it_decodes_what_we_write(tiny_llama, tmp_path, format):
    assert_same_weights(quantized(tiny_llama, tmp_path, format, "modelopt"), 14)


@pytest.mark.parametrize("rank", [0, 4])
def test_smoothing_and_svd_fold_as_its_layers_compute(tmp_path, rank):
    """Its searches for them need a GPU, so the test sets them on the quantised model."""
    from modelopt.torch.quantization.conversion import create_and_replace_svdquant_linear_on_the_fly

    x, expected = torch.randn(3, 384).bfloat16(), []

    def smooth(model):
        layer = model.model.layers[0].mlp.down_proj
        layer.input_quantizer.pre_quant_scale = (torch.rand(384) + 0.5).bfloat16()
        if rank:
            create_and_replace_svdquant_linear_on_the_fly(model)
            layer.weight_quantizer.svdquant_lora_a = (torch.randn(rank, 384) / 4).bfloat16()
            layer.weight_quantizer.svdquant_lora_b = (torch.randn(256, rank) / 4).bfloat16()
        for quantizer in (layer.weight_quantizer, layer.input_quantizer):
            quantizer.disable_quant()
        expected.extend([layer(x), layer(x) - (x * layer.input_quantizer.pre_quant_scale) @ layer.weight.T])
        for quantizer in (layer.weight_quantizer, layer.input_quantizer):
            quantizer.enable_quant()

    folder = export(llama(), "NVFP4_DEFAULT", tmp_path / "theirs", smooth)
    name, stored = "model.layers.0.mlp.down_proj", tensors_of(folder)
    found = x.float() @ dense_weights(folder)[f"{name}.weight"].T
    assert relative_error(found, expected[0]) < 0.12
    weight = decode(*(stored[f"{name}.weight{suffix}"] for suffix in ("", "_scale", "_scale_2")))
    assert (
        relative_error(found, (x.float() * stored[f"{name}.pre_quant_scale"]) @ weight.T + expected[1]) < 0.01
    )
    again = tensors_of(converted(converted(folder, "nybble"), "modelopt"))
    assert again.keys() == {key.replace("weight_quantizer._", "") for key in stored}
    layer = nybble.from_pretrained(folder, dtype=torch.float32).get_submodule(name)
    assert relative_error(layer(x.float()), found) < 1e-5


def assert_runs_packed(folder):
    packed, dense = (
        nybble.from_pretrained(f, dtype=torch.float32) for f in (folder, converted(folder, "f32"))
    )
    assert isinstance(packed.model.layers[0].mlp.experts, nybble.Experts)
    assert relative_error(logits(packed), logits(dense)) < 1e-5
    rounding = nybble.from_pretrained(folder, dtype=torch.float32, activations="checkpoint")
    assert 1e-3 < relative_error(logits(rounding), logits(dense)) < 0.5
    rounding.save_pretrained(folder.with_name("saved"))
    again = nybble.from_pretrained(folder.with_name("saved"), activations="checkpoint")
    assert torch.equal(logits(again), logits(rounding))


def test_separate_experts(tmp_path):
    model = model_of(
        "Qwen3Moe", hidden_size=128, moe_intermediate_size=64, num_experts=3, num_experts_per_tok=2
    )
    folder = export(model, "NVFP4_DEFAULT", tmp_path / "theirs")
    assert_same_weights(folder, 4 + 9)
    assert relative_error(logits(nybble.from_pretrained(converted(folder, "bf16"))), logits(model)) < 0.4
    assert_runs_packed(folder)


@pytest.mark.parametrize("recipe", ["NVFP4_DEFAULT", "FP8_DEFAULT"])
def test_stacked_experts(tmp_path, recipe):
    model = gpt_oss()
    folder = export(model, recipe, tmp_path / "theirs")
    stored, ours, again = (
        tensors_of(folder),
        dense_weights(folder),
        tensors_of(converted(converted(folder, "comfyui"), "modelopt")),
    )
    for key in ("model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.mlp.experts.down_proj"):
        scale = stored[f"{key}_weight_scale"]
        theirs = decode(
            stored[key].mT.contiguous(),
            scale.mT.contiguous() if scale.ndim else scale,
            stored.get(f"{key}_weight_scale_2"),
        )
        assert torch.equal(ours[key], theirs.mT)
        assert relative_error(ours[key], model.get_parameter(key)) < 0.11
        assert torch.equal(again[key].view(torch.uint8), stored[key].view(torch.uint8))
    assert again.keys() == stored.keys()
    assert_runs_packed(folder)


def test_its_mx_stacks_with_blocks_along_the_outputs_are_refused(tmp_path, capfd):
    assert run("inspect", export(gpt_oss(), "MXFP4_DEFAULT", tmp_path / "theirs")) == 1
    assert "whose blocks run along the outputs" in capfd.readouterr().err
