"""The table of docs/models.md, on Transformers' own classes."""

import json
import re
from pathlib import Path

import nybble
import pytest
import torch
import transformers
from nybble import _core
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import architectures
from architectures import MODELS, logits_of, stock, typical_error
from support import converted, model_of, quantized, run, tensors_of, write_checkpoint

FORMATS = ("nvfp4", "mxfp4", "fp8")
PLAIN = (
    r"embed|wte|wpe|shared\.w|relative_|head\.|proj_out|\.gate\.|router|_gate\.|conv|bias|hc_|"
    r"visual|vision|projector|patch_merge|mtp|layers\.(46|61)|in_proj_(a|b|ba)\.|wo_a"
)


def documented():
    lines = (Path(__file__).parents[3] / "docs/models.md").read_text().splitlines()
    rows = [[cell.strip(" `") for cell in line.split("|")[2:6]] for line in lines if line.count("|") == 7]
    return {name: dict(zip(FORMATS, cells, strict=True)) for name, *cells in rows[2:]}


def verdict_on(folder, capfd, *options):
    capfd.readouterr()
    assert run("verify", folder, "--json", *options) == 0
    return json.loads(capfd.readouterr().out)


def runs_in_stock_transformers(name, folder, expected):
    try:
        return typical_error(logits_of(stock(name, folder, torch.bfloat16)), expected) < 0.1
    except (KeyError, RuntimeError, AttributeError):
        return False


def test_the_table_the_library_and_the_tests_name_the_same_models():
    assert set(documented()) == set(_core.tested_model_types()) == set(MODELS)


@pytest.mark.parametrize("name", MODELS)
def test_default_output(name, tmp_path, capfd):
    plain = architectures.save(name, tmp_path / "plain")
    before = tensors_of(plain)
    for format, cell in documented()[name].items():
        packed = quantized(plain, tmp_path, format)
        verdict, after = verdict_on(packed, capfd, "--against", plain), tensors_of(packed)
        assert (verdict["warnings"], verdict["engines"]["nybble"]["loads"]) == ([], True)
        assert max(layer["relative_error"] for layer in verdict["layers"]) < 0.15
        for key, value in before.items():
            is_kept = key in after and after[key].dtype == value.dtype
            stays = re.search(PLAIN, key) or (verdict["dialect"] == "gpt-oss" and "attn" in key)
            assert value.dim() < 2 or is_kept == bool(stays) or key.endswith("_proj_bias"), key

        expected = logits_of(stock(name, converted(packed, "f32")))
        model = nybble.from_pretrained(packed, dtype=torch.float32)
        assert typical_error(logits_of(model), expected) < 1e-4
        model.save_pretrained(tmp_path / "again")
        again = tensors_of(tmp_path / "again")
        assert again.keys() == after.keys()
        assert all(torch.equal(again[key].float(), value.float()) for key, value in after.items())

        says = {engine: found["loads"] for engine, found in verdict["engines"].items()}
        assert (says["stock vLLM"], says["stock Transformers"]) == ("V" in cell, "T" in cell)
        assert bool(verdict["engines"]["stock vLLM"]["option"]) == ("¹" in cell)
        if verdict["dialect"] != "quark":  # Importing Quark compiles for half a minute.
            assert runs_in_stock_transformers(name, packed, expected) == ("T" in cell)


@pytest.mark.parametrize("name", ["nemotron_h", "llama4_text", "gpt2", "falcon", "granitemoe", "gpt_oss"])
@pytest.mark.parametrize("method", ["search", "calibrated"])
def test_in_memory_as_from_files(name, method, tmp_path, device):
    model = architectures.build(name).to(device)
    original, samples = logits_of(model), [architectures.prompt(96).to(device)]
    report = nybble.quantize_(model, method=method, calibration=samples if method == "calibrated" else None)
    assert set(report.skipped.values()) <= {"an output head", "a router"}
    assert not report.uncalibrated
    assert 0.01 < typical_error(logits_of(model), original) < 0.4
    model.save_pretrained(tmp_path / "saved")
    assert (
        typical_error(logits_of(model), logits_of(stock(name, converted(tmp_path / "saved", "f32")))) < 0.03
    )
    if method == "search":
        ours, theirs = (
            tensors_of(tmp_path / "saved"),
            tensors_of(quantized(architectures.save(name, tmp_path / "plain"), tmp_path, "nvfp4")),
        )
        assert ours.keys() == theirs.keys()
        assert all(torch.equal(ours[key].float(), value.float()) for key, value in theirs.items())


def test_classes_that_read_only_stacks_get_stacks(tmp_path):
    """For every family of Transformers whose experts nybble can run."""
    tensors = {f"m.experts.0.{name}_proj.weight": torch.randn(32, 32) for name in ("gate", "up", "down")}
    sources = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    families = [file.parent.name for file in sources if "@use_experts_implementation" in file.read_text()]
    assert len(families) > 40
    wrong = []
    for family in families:
        types = [family, f"{family}_text"]
        patterns = [
            p
            for kind in types
            for rule in get_checkpoint_conversion_mapping(kind) or ()
            for p in rule.source_patterns
        ]
        if family not in transformers.CONFIG_MAPPING or family in ("ernie4_5_vl_moe", "longcat_flash"):
            continue
        plain = write_checkpoint(tmp_path / "plain", tensors, {"model_type": family})
        assert run("quantize", plain, tmp_path / "packed", "--format", "fp8", "--overwrite") == 0
        is_separate = "m.experts.0.down_proj.weight" in tensors_of(converted(tmp_path / "packed", "bf16"))
        if is_separate != any(re.search(r"experts\\?\.\*", pattern) for pattern in patterns):
            wrong.append(family)
    assert wrong == []


@pytest.mark.parametrize(
    ("family", "sizes", "kept", "reason"),
    [
        ("Mamba", {"state_size": 16, "time_step_rank": 16}, "dt_proj", "its class reads the weight itself"),
        (
            "Olmoe",
            {"num_experts": 4, "num_experts_per_tok": 2, "hidden_act": "relu"},
            "experts",
            "expected SwiGLU",
        ),
    ],
)
def test_an_unknown_class_is_asked_before_the_work(family, sizes, kept, reason, tmp_path, capfd):
    model_of(family, hidden_size=64, intermediate_size=128, **sizes).save_pretrained(tmp_path / "plain")
    packed = quantized(tmp_path / "plain", tmp_path, "nvfp4")
    assert re.search(rf"not quantised \({reason}.*{kept}", capfd.readouterr().err)
    ids = torch.arange(8)[None]
    found, expected = (
        logits_of(nybble.from_pretrained(folder, dtype=torch.float32), ids)
        for folder in (packed, converted(packed, "f32"))
    )
    assert typical_error(found, expected) < 1e-4


def test_a_rule_takes_reserved_layers_only_by_their_word(tmp_path):
    plain, policy = architectures.save("qwen3_5", tmp_path / "plain"), tmp_path / "policy.json"

    def packed_under(*rules):
        policy.write_text(json.dumps({"rules": rules}))
        assert run("quantize", plain, tmp_path / "out", "--policy", policy, "--overwrite") == 0
        return " ".join(key for key in tensors_of(tmp_path / "out") if key.endswith("packed"))

    assert not re.search("visual|mtp|in_proj_[ab]", packed_under({"modules": "*"}))
    names = packed_under({"modules": ["*.visual.blocks.*", "mtp.*", "*.in_proj_a", "*.in_proj_b"]})
    assert all(word in names for word in ("visual.blocks", "mtp", "in_proj_a"))
    assert "merger" not in names
    nybble.from_pretrained(tmp_path / "out").save_pretrained(tmp_path / "again")
    assert tensors_of(tmp_path / "again").keys() == tensors_of(tmp_path / "out").keys()

    plain = architectures.save("deepseek_v3", tmp_path / "deepseek")
    assert set(re.findall(r"layers\.(\d+)", packed_under({"layers": -1}))) == {"1"}


@pytest.mark.parametrize("name", ["gemma3", "llama"])
def test_a_packed_head_and_mixed_formats_load_in_stock_transformers(name, tmp_path):
    model = architectures.build(name, tie_word_embeddings=False)
    model.save_pretrained(tmp_path / "plain")
    head = next(key for key in tensors_of(tmp_path / "plain") if "lm_head" in key).removesuffix(".weight")
    rules = [
        {"modules": head},
        {"modules": "*.down_proj", "layers": 0, "format": "keep"},
        {"modules": "*.mlp.*", "format": "fp8"},
        {},
    ]
    (policy := tmp_path / "policy.json").write_text(json.dumps({"rules": rules}))
    assert run("quantize", tmp_path / "plain", tmp_path / "packed", "--policy", policy) == 0
    assert runs_in_stock_transformers(
        name, tmp_path / "packed", logits_of(stock(name, converted(tmp_path / "packed", "f32")))
    )


@pytest.mark.parametrize("format", ["fp8", "fp8_tensor"])
def test_quarks_fp8_has_the_activations_that_vllm_needs(format, tiny_llama, tmp_path, capfd):
    assert run("quantize", tiny_llama, tmp_path / "out", "--format", format, "--dialect", "quark") == 0
    config = json.loads((file := tmp_path / "out/config.json").read_text())
    scheme = config["quantization_config"]["global_quant_config"]
    assert (scheme["input_tensors"]["dtype"], scheme["input_tensors"]["is_dynamic"]) == ("fp8_e4m3", True)
    assert verdict_on(tmp_path / "out", capfd)["engines"]["stock vLLM"]["loads"]
    scheme["input_tensors"] = None
    file.write_text(json.dumps(config))
    assert "weight-only" in verdict_on(tmp_path / "out", capfd)["engines"]["stock vLLM"]["why_not"]


def test_plain_stacks_are_ignored_under_the_names_that_vllm_asks_for(tmp_path):
    plain = architectures.save("qwen3_5_moe", tmp_path / "plain")
    assert run("quantize", plain, tmp_path / "out", "--format", "fp8", "--ignore", "*.0.mlp.experts") == 0
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]

    def matches(entries, name):
        return any(
            re.match(entry[3:], name) if entry.startswith("re:") else entry == name for entry in entries
        )

    (experts,) = (group for group in config["config_groups"].values() if group["input_activations"])
    for leaf in ("0.gate_proj", "gate_up_proj"):
        assert matches(config["ignore"], f"language_model.model.layers.0.mlp.experts.{leaf}")
        assert not matches(config["ignore"], f"language_model.model.layers.1.mlp.experts.{leaf}")
        assert matches(experts["targets"], f"language_model.model.layers.1.mlp.experts.{leaf}")
    assert not matches(experts["targets"], "language_model.model.layers.1.mlp.shared_expert.up_proj")
    assert matches(config["ignore"], "visual.blocks.0.attn.qkv_proj")
