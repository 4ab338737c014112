"""The dialects whose codecs are in Transformers, both ways: gpt-oss and block FP8."""

from types import SimpleNamespace

import nybble
import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support import (
    converted,
    dense_weights,
    gpt_oss,
    llama,
    logits,
    quantized,
    relative_error,
    tensors_of,
    write_checkpoint,
)

STACKS = {
    "model.layers.0.mlp.experts.gate_up_proj": (3, 192, 4),
    "model.layers.0.mlp.experts.down_proj": (3, 128, 3),
}


def random_stack(shape):
    return torch.randint(256, (*shape, 16), dtype=torch.uint8), torch.randint(
        118, 123, shape, dtype=torch.uint8
    )


def test_gpt_oss(tmp_path):
    model = gpt_oss()
    tensors = {key: value for key, value in model.state_dict().items() if key not in STACKS}
    for key, shape in STACKS.items():
        tensors[f"{key}_blocks"], tensors[f"{key}_scales"] = random_stack(shape)
    quantization = {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"],
    }
    folder = write_checkpoint(
        tmp_path / "theirs", tensors, model.config.to_dict() | {"quantization_config": quantization}
    )
    ours = dense_weights(folder)
    for key in STACKS:
        assert torch.equal(
            ours[key],
            convert_moe_packed_tensors(
                tensors[f"{key}_blocks"], tensors[f"{key}_scales"], dtype=torch.float32
            ),
        )

    # Through NVFP4 and back, stock Transformers finds the same model.
    again = converted(converted(folder, "modelopt"), "gpt-oss")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        again, quantization_config=transformers.Mxfp4Config(dequantize=True), dtype=torch.bfloat16
    )
    assert torch.equal(
        logits(theirs), logits(nybble.from_pretrained(converted(folder, "bf16"), dtype=torch.bfloat16))
    )
    packed = nybble.from_pretrained(folder, dtype=torch.float32)
    assert relative_error(logits(packed), logits(theirs.float())) < 1e-5


def test_the_original_gpt_oss_release(tmp_path):
    key, (blocks, scales) = "block.0.mlp.mlp1_weight", random_stack((2, 64, 3))
    folder = write_checkpoint(tmp_path / "original", {f"{key}.blocks": blocks, f"{key}.scales": scales}, {})
    assert torch.equal(
        dense_weights(folder)[key], convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    )
    assert torch.equal(tensors_of(converted(converted(folder, "nybble"), "gpt-oss"))[f"{key}.blocks"], blocks)


def stock_dequantised(folder):
    config = transformers.FineGrainedFP8Config(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.float32
    )


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_we_decode_and_run_its_block_fp8(tmp_path, scale_fmt):
    model, config = llama(), transformers.FineGrainedFP8Config(scale_fmt=scale_fmt)
    weights = {key: value for key, value in model.state_dict().items() if key.endswith("_proj.weight")}
    tensors = model.state_dict() | Fp8Quantize(SimpleNamespace(quantization_config=config)).convert(weights)
    folder = write_checkpoint(
        tmp_path / "theirs", tensors, model.config.to_dict() | {"quantization_config": config.to_dict()}
    )
    theirs, ours = stock_dequantised(folder), dense_weights(folder)
    assert all(torch.equal(ours[key], theirs.get_parameter(key)) for key in weights)
    assert relative_error(logits(nybble.from_pretrained(folder, dtype=torch.float32)), logits(theirs)) < 1e-5
    mode = nybble.from_pretrained(folder, activations="checkpoint").model.layers[0].mlp.up_proj.activations
    assert mode == ("fp8_block" if scale_fmt == "float" else "fp8_block_e8m0")


def test_it_decodes_our_block_fp8(tiny_llama, tmp_path):
    folder = quantized(tiny_llama, tmp_path, "fp8_block", "block-fp8")
    theirs = stock_dequantised(folder)
    assert all(
        torch.equal(weight.float(), theirs.get_parameter(key))
        for key, weight in dense_weights(folder).items()
    )
