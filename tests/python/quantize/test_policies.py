"""Policies, options, budgets and reports, from Python and from the command."""

import copy
import json
import re
from types import SimpleNamespace

import nybble
import pytest
import torch
import transformers
from nybble._quantize.budget import _drawn_loss
from torch import nn

from support import logits, model_of, relative_error, run, s2_pro_like, tensors_of, write_checkpoint


def formats_of(model):
    return {
        name: (layer.format, layer.activations)
        for name, layer in model.named_modules()
        if isinstance(layer, nybble.Linear)
    }


MXFP8, W4A4, W4A16 = ("mxfp8", "mxfp8"), ("nvfp4", "nvfp4"), ("nvfp4", "auto")
ATTENTION, MLP = ("wqkv", "wo"), ("w1", "w2", "w3")


def on(kind, roles, layers=range(8), stack="layers"):
    return {
        f"{stack}.{i}.{'feed_forward' if r in MLP else 'attention'}.{r}": kind for i in layers for r in roles
    }


SLOW, FAST = on(MXFP8, ATTENTION + MLP), on(MXFP8, ATTENTION + MLP, range(2), "fast_layers")
PRESETS = {
    "mxfp8_slow_mlp": on(MXFP8, MLP),
    "mxfp8_slow": SLOW,
    "mxfp8_fast": FAST,
    "mxfp8_all": SLOW | FAST,
    "w4a4_mlp": on(W4A4, MLP),
    "w4a16_all": on(W4A16, ATTENTION + MLP),
    "w4a4_mlp_mxfp8_attention": SLOW | on(W4A4, MLP),
    "w4a16_down_mxfp8_rest": SLOW | on(W4A16, ["w2"]),
    "w4a4_gate_up_mxfp8_rest": SLOW | on(W4A4, ["w1", "w3"]),
    "w4a16_gate_up_middle6_mxfp8_rest": SLOW | on(W4A16, ["w1", "w3"], range(1, 7)),
    "w4a16_gate_up_layers0,3-4_mxfp8_rest": SLOW | on(W4A16, ["w1", "w3"], [0, 3, 4]),
}


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_in_both_of_s2_pros_namings(tmp_path, preset):
    model = s2_pro_like(8)
    released = {
        f"audio_decoder.{key[5:]}" if key.startswith("fast_") else f"text_model.model.{key}": value
        for key, value in model.state_dict().items()
    }
    assert (
        run("quantize", write_checkpoint(tmp_path / "bf16", released), tmp_path / "out", "--policy", preset)
        == 0
    )
    loaded = nybble.load_into(copy.deepcopy(model), tmp_path / "out", activations="checkpoint")
    nybble.quantize_(model, policy=preset)
    assert formats_of(model) == formats_of(loaded) == PRESETS[preset]
    for name in PRESETS[preset]:
        assert torch.equal(model.get_submodule(name).dequantize(), loaded.get_submodule(name).dequantize())


def test_rules_go_in_order_and_a_head_must_be_named():
    model = model_of("Llama", hidden_size=64, intermediate_size=64, num_hidden_layers=4)
    rules = [
        {"layers": [0, -1], "format": "keep"},
        {"modules": "*.down_proj", "format": "fp8", "activations": "fp8", "exact_tokens": 16},
        {"modules": ["*.mlp.*", "lm_head"], "except": "*.up_proj"},
    ]
    report = nybble.quantize_(model, "mxfp4", policy=rules)
    assert formats_of(model) == {"lm_head": ("mxfp4", "auto")} | {
        f"model.layers.{i}.mlp.{role}_proj": kind
        for i in (1, 2)
        for role, kind in (("down", ("fp8", "fp8")), ("gate", ("mxfp4", "auto")))
    }
    assert model.model.layers[1].mlp.down_proj._rounding == ("fp8", 0, 16)
    assert report.skipped["model.layers.3.mlp.up_proj"] == "kept by the policy"
    assert report.skipped["model.layers.2.mlp.up_proj"] == "no rule of the policy matches it"


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([{"modules": "*.typo"}], "rule 1: expected it to match a linear layer, found none"),
        ([{}, {"modules": "*.up_proj"}], "rule 2: .* only layers that earlier rules take"),
        ([{"modules": "lm_*"}], "rule 1: expected it to match"),
        ([{"layers": "1-2"}], "among the 2 that there are, found layer 2"),
        ([{"layers": -3}], "among the 2 that there are, found layer -3"),
        ([{"layers": "middle:3"}], "found the middle 3"),
        ([{"layers": "1-0"}], "expected layers such as"),
        ([{"layers": 0.5}], "expected layers such as"),
        ([{"layers": {"from": 1}}], "expected layers such as"),
        ([{"modules": []}], "expected a value for 'modules'"),
        ([{"fromat": "fp8"}], 'found "fromat"'),
        ([{"format": "int4"}], "found 'int4'"),
        ([{"format": "keep", "clip": 0.5}], "no settings for layers that are kept"),
        ([{"clip": 0}], "above 0 and at most 1"),
        ([{"clip": "0.5"}], "above 0 and at most 1"),
        ([{"hadamard": 24}], "a power of two"),
        ([{"hadamard": 256}], "down_proj: expected a multiple of 256 inputs .* found 384"),
        ([{"hadamard": 16, "rotations": 1}], "found both"),
        ([{"rotations": 9}], "at most 8"),
        ([{"low_rank": 129}], "k_proj: expected a low_rank of at most 128"),
        (["nvfp4"], "rule 1: expected an object"),
    ],
)
def test_bad_rules_are_named(tiny_llama, tmp_path, capfd, rules, message):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    with pytest.raises(nybble.Error, match=message):
        nybble.quantize_(model, policy=rules)
    assert not formats_of(model)
    (file := tmp_path / "policy.json").write_text(json.dumps({"rules": rules}))
    assert run("quantize", tiny_llama, tmp_path / "out", "--policy", file) == 1
    assert re.search(message, capfd.readouterr().err)
    assert not (tmp_path / "out").exists()


def test_bad_policies_and_usage(tiny_llama, tmp_path, capfd):
    (twice := tmp_path / "twice.json").write_text('{"rules": [{"format": "fp8", "format": "nvfp4"}]}')
    for code, message, *options in (
        (1, "expected a policy file, or a preset", "--policy", "w4a16_everything"),
        (1, "policy mxfp8_fast: rule 1", "--policy", "mxfp8_fast"),
        (1, "twice.json", "--policy", twice),
        (1, "more than 4", "--policy", "budget:nan"),
        (1, "at least 4.50", "--policy", "budget:4.3", "--tokens", 2),
        (1, "for the report", "--format", "fp8", "--report", tmp_path / "no" / "report.json"),
        (2, "--format or --policy"),
        (2, "only --method calibrated", "--format", "fp8", "--tokens", 9),
    ):
        assert run("quantize", tiny_llama, tmp_path / "out", *options) == code
        assert message in capfd.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("rule", "dialect"),
    [
        ({"format": "mxfp4", "hadamard": 32}, "compressed-tensors"),
        ({"clip": 0.8, "activations": "fp8"}, "compressed-tensors"),
        ({"activations": "nvfp4"}, "nybble"),
        ({"activations": "fp8", "exact_tokens": 8}, "nybble"),
        ({"low_rank": 4, "sparse_channels": 3}, "nybble"),
        ({"format": "mxfp4", "rotations": 2}, "paroquant"),
    ],
)
def test_options_reach_the_files(tiny_llama, tmp_path, capfd, rule, dialect):
    policy = {"rules": [rule | {"modules": "*.mlp.*", "layers": 0}]}
    (file := tmp_path / "policy.json").write_bytes(b"\xef\xbb\xbf" + json.dumps(policy).encode() + b"\r\n")
    out = tmp_path / "out"
    assert (
        run("quantize", tiny_llama, out, "--policy", file, "--device", "cpu", "--report", out / "r.json") == 0
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    original, report = copy.deepcopy(model), nybble.quantize_(model, policy=policy)
    loaded = nybble.from_pretrained(out, activations="auto" if dialect == "paroquant" else "checkpoint")
    assert loaded.hf_quantizer.dialect == dialect
    assert torch.equal(logits(loaded), logits(model))

    written = {layer["name"]: layer for layer in json.loads((out / "r.json").read_text())["layers"]}
    stored = tensors_of(out)
    for layer in report.as_dict()["layers"]:
        name = layer["name"]
        assert written.pop(name) == {
            k: v if isinstance(v, str) else pytest.approx(v, 1e-4) for k, v in layer.items()
        }
        error = relative_error(model.get_submodule(name).dequantize(), original.get_submodule(name).weight)
        assert layer["relative_error"] == pytest.approx(error, rel=1e-3)
        assert layer["probe_cosine"] == pytest.approx(1 - error**2 / 2, abs=0.002)
        if "hadamard" not in rule:  # compressed-tensors wants the matrix too.
            assert layer["bytes"] == sum(t.nbytes for key, t in stored.items() if key.startswith(name))
    assert not written


def test_a_dialect_that_lacks_an_option_refuses_or_says_so(tiny_llama, tmp_path, capfd):
    (file := tmp_path / "policy.json").write_text('{"rules": [{"low_rank": 2}]}')
    assert (
        run("quantize", tiny_llama, tmp_path / "out", "--policy", file, "--dialect", "compressed-tensors")
        == 1
    )
    assert "there is no place for its low_rank" in capfd.readouterr().err
    assert run("quantize", tiny_llama, tmp_path / "out", "--policy", "w4a4_all", "--dialect", "modelopt") == 0
    assert "modelopt has no nvfp4 activations without a calibrated scale" in capfd.readouterr().err


def test_each_option_mends_what_it_is_for():
    def error(weight, **rule):
        model = nn.Sequential(nn.Linear(256, 96))
        model[0].weight.data = weight
        return nybble.quantize_(model, "mxfp4", policy=[rule]).layers[0].relative_error

    spiky = torch.randn(96, 256) * torch.tensor([1.0] * 31 + [12.0]).repeat(8)
    assert error(spiky, rotations=4) < 0.7 * error(spiky)
    assert error(spiky, hadamard=32) < 0.8 * error(spiky)
    lopsided = torch.randn(96, 256) * torch.tensor([30.0] * 32 + [1.0] * 224)
    assert error(lopsided, sparse_channels=32) < 0.15 * error(lopsided)
    assert error(lopsided, low_rank=32) < 0.15 * error(lopsided)


def test_the_reports_totals():
    model = nn.Sequential(nn.Linear(64, 96), nn.Linear(96, 32))
    model[1].weight.data.zero_()
    report = nybble.quantize_(model, "mxfp4")
    first, second = report.layers
    assert (second.relative_error, second.probe_cosine) == (0, 1)
    assert report.as_dict()["total"] == pytest.approx(
        {
            "weights": 9216,
            "bytes": 4896,
            "bits_per_weight": 4.25,
            "relative_error": first.relative_error * (2 / 3) ** 0.5,
            "probe_cosine": first.probe_cosine,
        }
    )


class Branches(nn.Module):
    """Equal layers, of which the output feels some far more."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(256, 64) for _ in range(6))

    def forward(self, x):
        return sum(
            gain * branch(x) for gain, branch in zip([1, 1, 300, 1, 10, 1], self.branches, strict=True)
        )


@pytest.mark.parametrize(("bits", "finer", "kept"), [(4.6, [], []), (5.8, [2, 4], []), (9.8, [4], [2])])
def test_a_budget_goes_to_the_sensitive_layers(device, bits, finer, kept):
    model = Branches().to(device)
    report = nybble.quantize_(model, policy=f"budget:{bits}", calibration=[torch.randn(32, 256)])
    assert [i for i, layer in enumerate(model.branches) if getattr(layer, "format", "") == "fp8"] == finer
    assert report.skipped == {f"branches.{i}": "the budget leaves room for it" for i in kept}
    assert 8 * report.as_dict()["total"]["bytes"] + 32 * 256 * 64 * len(kept) <= bits * 6 * 256 * 64
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_budget_from_the_command_keeps_fused_layers_alike(tiny_llama, tmp_path):
    options = ["--policy", "budget:6", "--tokens", 24, "--report", tmp_path / "report.json"]
    assert run("quantize", tiny_llama, tmp_path / "out", *options) == 0
    assert 5.8 < json.loads((tmp_path / "report.json").read_text())["total"]["bits_per_weight"] <= 6
    for block in nybble.from_pretrained(tmp_path / "out").model.layers:
        assert block.self_attn.q_proj.format == block.self_attn.k_proj.format == block.self_attn.v_proj.format
        assert block.mlp.gate_proj.format == block.mlp.up_proj.format


def test_a_budget_goes_by_the_logits_of_any_kind_of_output():
    logits = torch.randn(3, 8, requires_grad=True)
    outputs = {"logits": logits}, SimpleNamespace(logits=logits, router_logits=2 * logits)
    assert torch.equal(*(_drawn_loss(output, torch.Generator().manual_seed(0)) for output in outputs))
