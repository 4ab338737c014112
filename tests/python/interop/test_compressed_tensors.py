"""compressed-tensors, both ways."""

import json

import compressed_tensors
import nybble
import pytest
import torch
import transformers
from safetensors.torch import load_file

from support import (
    converted,
    dense_weights,
    fused_logits,
    llama,
    logits,
    quantized,
    relative_error,
    write_checkpoint,
)


def test_compressed_tensors_decodes_our_output_to_the_same_values(tiny_llama, tmp_path, format):
    folder = quantized(tiny_llama, tmp_path, format)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    scheme = compressed_tensors.QuantizationConfig.model_validate(config).config_groups["group_0"]
    compressor = compressed_tensors.BaseCompressor.get_value_from_registry(config["format"])
    stored = load_file(folder / "model.safetensors")
    ours = {to: load_file(converted(folder, to) / "model.safetensors") for to in ("f32", "bf16")}
    modules = [key.removesuffix(".weight_scale") for key in stored if key.endswith(".weight_scale")]
    assert len(modules) == 14
    for module in modules:
        state = {
            key.rpartition(".")[2]: value
            for key, value in stored.items()
            if key.startswith(module + ".weight")
        }
        theirs = compressor.decompress(state, scheme)["weight"]
        assert torch.equal(
            theirs, ours["f32" if theirs.dtype == torch.float32 else "bf16"][module + ".weight"]
        )


def test_stock_transformers_runs_our_output(tiny_llama, tmp_path, format):
    folder = quantized(tiny_llama, tmp_path, format)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ours = transformers.AutoModelForCausalLM.from_pretrained(converted(folder, "bf16"))
    tokens = torch.randint(96, (1, 12))
    with torch.no_grad():
        assert torch.equal(theirs(tokens).logits, ours(tokens).logits)


def compress(model, preset):
    """Calibrates by minimum and maximum, as llm-compressor's simplest recipe does.

    That gives merged layers one tensor scale; here all layers have the same.
    """
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    largest = max(
        module.weight.abs().max() for module in model.modules() if hasattr(module, "weight_scale")
    ).detach()
    for module in model.modules():
        if (scheme := getattr(module, "quantization_scheme", None)) is None:
            continue
        weight, arguments = module.weight.data, scheme.weights
        if arguments.strategy == "block":
            top = weight.abs().unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).amax((1, 3))
        else:
            top = weight.abs().reshape(*module.weight_scale.shape, -1).amax(-1)
        divisor = None
        if hasattr(module, "weight_global_scale"):
            divisor = module.weight_global_scale.data.copy_(generate_gparam(-largest, largest))
        module.weight_scale.data.copy_(calculate_qparams(-top, top, arguments, divisor)[0])
        for name, value in (("input_scale", 0.03125), ("input_global_scale", 256.0)):
            if hasattr(module, name):
                getattr(module, name).data.fill_(value)
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


@pytest.mark.parametrize("preset", ["NVFP4", "NVFP4A16", "MXFP4", "MXFP8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_we_decode_and_run_what_it_writes(tmp_path, preset, recwarn):
    model, folder = llama(), tmp_path / "theirs"
    compressor = compress(model, preset)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = logits(theirs)  # This decompresses it, and quantises activations.
    for name, weight in dense_weights(folder, "bf16").items():
        assert torch.equal(weight, theirs.get_parameter(name)), name

    # By way of another dialect, the package still finds the same model, with its activation scales.
    again = converted(converted(folder, "nybble"), "compressed-tensors")
    assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(again)), expected)

    recwarn.clear()
    ours = nybble.from_pretrained(folder, activations="checkpoint")
    assert not recwarn.list
    x = torch.randn(5, 384).bfloat16()
    found, wanted = (m.model.layers[0].mlp.down_proj(x) for m in (ours, theirs))
    exact = nybble.from_pretrained(folder).model.layers[0].mlp.down_proj(x)
    # It rounds scales and quotients to bfloat16, and has another rule for MXFP8's scales.
    assert relative_error(found, wanted) < 0.03
    assert torch.equal(found, exact) == (preset == "NVFP4A16")


@pytest.mark.parametrize(
    ("kind", "size", "randomize"),
    [
        ("hadamard", 32, False),
        ("hadamard", 64, True),
        ("random-hadamard", 128, True),
        ("random-matrix", 16, False),
    ],
)
def test_its_transforms_fold_and_run(tmp_path, kind, size, randomize, device):
    from compressed_tensors import transform

    sides = [("input", False), ("weight_input", True), ("weight_output", False), ("output", True)]
    uses = [
        transform.TransformArgs(targets=["Linear"], ignore=["lm_head"], location=location, inverse=inverse)
        for location, inverse in sides[: 2 if kind == "random-matrix" else 4]
    ]
    scheme = transform.TransformScheme(type=kind, head_dim=size, randomize=randomize, apply=uses)
    config = transform.TransformConfig(config_groups={"u": scheme})
    model = llama(attention_bias=True).float()
    model.model.layers[0].self_attn.q_proj.bias.data.normal_()
    transform.apply_transform_config(model, config)

    # Its weights become values that MXFP8 holds, so that only the transforms are under test.
    tensors = {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.weight.data = (codes := (module.weight * 16).to(torch.float8_e4m3fn)).float() / 16
            tensors[f"{name}.weight"] = codes
            tensors[f"{name}.weight_scale"] = torch.full(
                (len(codes), codes.shape[1] // 32), 123, dtype=torch.uint8
            )
    model.save_pretrained(tmp_path / "plain")  # This keeps one copy of each matrix.
    quantization = {
        "quant_method": "compressed-tensors",
        "transform_config": json.loads(config.model_dump_json()),
    }
    folder = write_checkpoint(
        tmp_path / "theirs",
        load_file(tmp_path / "plain/model.safetensors") | tensors,
        model.config.to_dict() | {"quantization_config": quantization, "dtype": "float32"},
    )
    again = converted(converted(folder, "nybble"), "compressed-tensors")
    written = json.loads((again / "config.json").read_text())["quantization_config"]["transform_config"]
    transform.TransformConfig.model_validate(written)
    for source in (folder, again):
        folded = transformers.AutoModelForCausalLM.from_pretrained(converted(source, "f32"))
        assert relative_error(logits(folded), logits(model)) < 1e-3

    dtype, allowed = (torch.float32, 1e-3) if device == "cpu" else (torch.float16, 2e-2)
    packed = nybble.from_pretrained(folder, device_map=device, dtype=dtype)
    assert relative_error(logits(packed), logits(model)) < allowed
    assert relative_error(fused_logits(packed), logits(model)) < allowed
    packed.save_pretrained(tmp_path / "saved")
    assert json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]["transform_config"]
    assert torch.equal(
        logits(nybble.from_pretrained(tmp_path / "saved", device_map=device, dtype=dtype)), logits(packed)
    )
