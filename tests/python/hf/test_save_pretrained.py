import copy
import json

import nybble
import pytest
import torch
import transformers

from support import converted, llama, logits, quantized, relative_error, tensors_of, write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*(own runtime expects|own loader expects)")

RUNNABLE = [
    ("compressed-tensors", "nvfp4"), ("compressed-tensors", "fp8_block"), ("modelopt", "nvfp4"),
    ("modelopt", "fp8"), ("comfyui", "nvfp4"), ("comfyui", "mxfp8"), ("mage-vl", "nvfp4"),
    ("mage-vl", "fp8_tensor"), ("s2-pro", "mxfp8"), ("quark", "mxfp4"), ("paroquant", "mxfp4"),
    ("block-fp8", "fp8_block"), ("nybble", "nvfp4"),
]  # fmt: skip


def assert_same_bytes(found, expected):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        assert torch.equal(found[key].flatten().view(torch.uint8), value.flatten().view(torch.uint8)), key


@pytest.mark.parametrize(("dialect", "format"), RUNNABLE)
def test_every_dialect_loads_saves_and_reloads(tiny_llama, tmp_path, dialect, format, device):
    folder = quantized(tiny_llama, tmp_path, format, dialect)
    model = nybble.from_pretrained(folder, device_map=device)
    assert sum(isinstance(module, nybble.Linear) for module in model.modules()) == 14
    assert relative_error(logits(model), logits(nybble.from_pretrained(converted(folder, "f32")))) < 0.03
    assert model.lm_head.weight is model.model.embed_tokens.weight

    model.save_pretrained(tmp_path / "saved")
    assert_same_bytes(tensors_of(tmp_path / "saved"), tensors_of(folder))
    assert {file.name for file in (tmp_path / "saved").iterdir()} == {file.name for file in folder.iterdir()}
    assert torch.equal(logits(nybble.from_pretrained(tmp_path / "saved", device_map=device)), logits(model))


def test_a_packed_head_over_tied_embeddings(tiny_llama, tmp_path):
    folder = quantized(tiny_llama, tmp_path, "mxfp8")
    head = {
        "lm_head.weight": torch.randn(96, 256).to(torch.float8_e4m3fn),
        "lm_head.weight_scale": torch.ones(96, 1).bfloat16(),
    }
    write_checkpoint(folder, tensors_of(folder) | head)
    with pytest.warns(UserWarning, match="lm_head"):
        model = nybble.from_pretrained(folder)
    assert torch.equal(model.lm_head.dequantize(), head["lm_head.weight"].float())
    model.save_pretrained(tmp_path / "saved")
    assert_same_bytes(tensors_of(tmp_path / "saved"), tensors_of(folder))
    assert torch.equal(logits(nybble.from_pretrained(tmp_path / "saved")), logits(model))


def test_scales_that_the_model_does_not_use_are_saved(tiny_llama, tmp_path):
    folder = quantized(tiny_llama, tmp_path, "nvfp4", "modelopt")
    tensors = tensors_of(folder)
    tensors |= {
        key.replace("weight_scale_2", "input_scale"): torch.rand(()) for key in tensors if key.endswith("_2")
    }
    tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(0.3)
    write_checkpoint(
        folder,
        tensors,
        hf_quant_config={"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}},
    )
    nybble.from_pretrained(folder).save_pretrained(tmp_path / "saved")
    assert_same_bytes(tensors_of(tmp_path / "saved"), tensors)


def test_saving_over_its_own_folder_keeps_other_files(tiny_llama, tmp_path):
    folder = quantized(tiny_llama, tmp_path, "mxfp4", "modelopt")
    (folder / "tokenizer.json").write_text("{}")
    model = copy.deepcopy(nybble.from_pretrained(folder))
    model.model.norm.weight.data += 1
    model.save_pretrained(folder, dialect="quark", max_shard_size="300KB")
    names = {file.name for file in folder.iterdir()}
    assert {"tokenizer.json", "model.safetensors.index.json"} <= names
    assert not {"model.safetensors", "hf_quant_config.json"} & names
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"] == "quark"
    assert torch.equal(logits(nybble.from_pretrained(folder)), logits(model))


def test_what_the_dialect_cannot_hold_is_saved_in_our_own(tiny_llama, tmp_path):
    model = nybble.from_pretrained(quantized(tiny_llama, tmp_path, "nvfp4"))
    layer = model.model.layers[0].mlp.up_proj
    layer.load_state_dict(layer.state_dict() | {"weight_row_divisors": torch.rand(384) + 5000})
    with pytest.raises(nybble.Error, match="up_proj: modelopt cannot hold it"):
        model.save_pretrained(tmp_path / "saved", dialect="modelopt")
    assert not (tmp_path / "saved").exists()
    with pytest.warns(UserWarning, match="saved in nybble's own dialect"):
        model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(nybble.from_pretrained(tmp_path / "saved")), logits(model))
    with pytest.raises(ValueError, match="quant_method"):  # Not a model with random weights.
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")


def test_a_single_file_of_any_name(tmp_path):
    llama().save_pretrained(tmp_path / "in")
    folder = quantized(tmp_path / "in", tmp_path, "nvfp4", "comfyui")
    expected = logits(nybble.from_pretrained(folder))
    file = (folder / "model.safetensors").rename(folder / "llama-nvfp4.safetensors")
    assert torch.equal(logits(nybble.from_pretrained(file)), expected)
