"""Layers that engines run as one product are saved with one scheme and one tensor scale, or not at all."""

import json

import nybble
import pytest
import torch

from support import llama, logits, packed_llama, relative_error, run, tensors_of

BLOCK = "model.layers.0"
UNEQUAL_RULES = [{"modules": ["*.q_proj", "*.up_proj"], "clip": 0.9}, {"modules": "*"}]
WINDOWS = torch.arange(256).view(4, 64) * 7 % 96


def assert_scales_are_shared(folder):
    tensors = tensors_of(folder)
    for group in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
        assert len({tensors[f"{BLOCK}.{name}_proj.weight_global_scale"].item() for name in group}) == 1


def uneven_llama():
    model = llama()
    model.get_parameter(f"{BLOCK}.self_attn.v_proj.weight").data *= 5
    return model


@pytest.mark.parametrize("policy", [None, UNEQUAL_RULES])
@pytest.mark.parametrize("method", ["rtn", "search", "calibrated"])
def test_in_python(method, policy, tmp_path):
    model = uneven_llama()
    expected = logits(model)
    nybble.quantize_(
        model, method=method, policy=policy, calibration=WINDOWS if method == "calibrated" else None
    )
    model.save_pretrained(tmp_path)
    assert_scales_are_shared(tmp_path)
    assert relative_error(logits(nybble.from_pretrained(tmp_path)), expected) < 0.4
    groups = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["config_groups"]
    assert [group.get("input_activations") for group in groups.values()] == [None]


@pytest.mark.parametrize("method", [["rtn"], ["calibrated", "--tokens", 64]])
def test_in_the_command(method, tmp_path):
    uneven_llama().save_pretrained(tmp_path / "bf16")
    (tmp_path / "rules.json").write_text(json.dumps({"rules": UNEQUAL_RULES}))
    options = [
        "--format",
        "nvfp4",
        "--policy",
        tmp_path / "rules.json",
        "--device",
        "cpu",
        "--method",
        *method,
    ]
    assert run("quantize", tmp_path / "bf16", tmp_path / "out", *options) == 0
    assert_scales_are_shared(tmp_path / "out")


@pytest.mark.parametrize(
    "options",
    [{"ignore": "*.q_proj"}, {"policy": [{"modules": "*.up_proj", "format": "fp8"}, {"modules": "*"}]}],
)
def test_a_split_group_is_saved_only_in_our_own_dialect(options, tmp_path):
    model = packed_llama(**options)
    with pytest.raises(nybble.Error, match=r"engines fuse.*dialect nybble"):
        model.save_pretrained(tmp_path / "out")
    assert not list(tmp_path.iterdir())
    model.save_pretrained(tmp_path / "out", dialect="nybble")
    assert torch.equal(logits(nybble.from_pretrained(tmp_path / "out")), logits(model))
