"""Every fused family in a real engine, under requests that join, leave, share prefixes and are preempted."""

import shutil
import subprocess

import peft
import pytest
import torch
from engines import FUSED, HERE, LAYERED, ON_GPU, PLAIN_PAGES, PYTHON, check, route_in, served
from fused_families import CASES, HYBRID, telling

import architectures
from support import converted, quantized

pytestmark = pytest.mark.vllm

SECTIONS = {
    "rope_parameters": HYBRID["rope_parameters"] | {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
}
TRITON = {"attention_backend": "TRITON_ATTN"} if ON_GPU else {}
FAMILIES = {
    "llama": ("llama", {"attention_bias": True}),
    "mistral": ("mistral", {"sliding_window": 40}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    **CASES,
    "gemma4_experts": ("gemma4_text", CASES["gemma4_experts"][1] | {"num_global_key_value_heads": 2}),
    "gemma4_shared": ("gemma4_text", CASES["gemma4_shared"][1] | {"num_experts": None}),
    # vLLM keeps the states of the first in 16 bits, and of these two in 32.
    "qwen3_next": ("qwen3_next", HYBRID),
    "qwen3_5": ("qwen3_5_text", HYBRID | SECTIONS | {"mamba_ssm_dtype": "float32"}),
    "qwen3_5_moe": ("qwen3_5_moe_text", HYBRID | SECTIONS | {"mamba_ssm_dtype": "float32"}),
}
del FAMILIES["qwen3_moe_renormalised"]


def made(case, folder, format=None):
    """A checkpoint, and Transformers' own model on its dequantised weights."""
    name, changes = FAMILIES[case]
    telling(architectures.build(name, **changes)).save_pretrained(folder / "plain")
    packed = quantized(folder / "plain", folder, format or ("mxfp4" if name == "gpt_oss" else "nvfp4"))
    return packed, architectures.stock(name, converted(packed, "f32"))


def assert_fused(log):
    assert route_in(log), log[-6000:]
    assert all(line.startswith(FUSED) for line in route_in(log)), route_in(log)


@pytest.mark.parametrize("case", FAMILIES)
def test_a_family(case, tmp_path):
    backend = TRITON if case in ("mistral", "gemma4_shared") else {}
    answer, log = check(*made(case, tmp_path), enable_prefix_caching=True, **backend, **PLAIN_PAGES)
    assert_fused(log)
    assert answer["counts"]["vllm:num_preemptions"] > 0
    if case != "gemma4_shared":  # Its heads differ so much in size that a window's page can pass the prefix.
        assert answer["counts"]["vllm:prefix_cache_hits"] > 0


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_the_language_model_of_a_vision_language_model(name, tmp_path):
    telling(architectures.build(name)).save_pretrained(tmp_path / "plain")
    packed = quantized(tmp_path / "plain", tmp_path, "nvfp4")
    reference = architectures.stock(name, converted(packed, "f32"))
    assert_fused(check(packed, reference, language_model_only=True, **PLAIN_PAGES)[1])


def test_a_token_of_an_image_has_three_positions():
    result = subprocess.run([PYTHON, HERE / "angles_of_images.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["llama", "qwen3_moe", "qwen3_5"])
def test_under_the_default_compilation_and_graphs(case, tmp_path):
    assert_fused(check(*made(case, tmp_path), compilation_config={})[1])


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("case", "by_expert"), [("llama", False), ("gpt_oss", False), ("qwen3_5_moe", False), ("glm4_moe", True)]
)
def test_two_ranks(case, by_expert, tmp_path):
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": by_expert}
    assert_fused(check(*made(case, tmp_path), **options, **PLAIN_PAGES)[1])


def test_drafts_are_verified_on_the_fused_decoder(tmp_path):
    packed, reference = made("qwen3", tmp_path)
    drafts = {"method": "draft_model", "model": str(tmp_path / "plain"), "num_speculative_tokens": 3}
    answer, log = check(packed, reference, speculative_config=drafts, **PLAIN_PAGES)
    assert_fused(log)
    counts = answer["counts"]
    assert 0 < counts["vllm:spec_decode_num_accepted_tokens"] < counts["vllm:spec_decode_num_draft_tokens"]


def test_an_adapter_runs_layer_by_layer(tmp_path):
    packed, reference = made("qwen3", tmp_path)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    (adapted := peft.get_peft_model(reference, config)).save_pretrained(tmp_path / "adapter")
    _, log = check(packed, adapted, adapter=tmp_path / "adapter", enable_lora=True)
    assert route_in(log) == [LAYERED + "the engine has --enable-lora"]


@pytest.mark.gpu
def test_an_fp8_cache_runs_layer_by_layer(tmp_path):
    _, log = check(*made("qwen3", tmp_path), kv_cache_dtype="fp8", allowed=0.15, **TRITON)
    assert route_in(log) == [LAYERED + "expected a KV cache in the model's type, found fp8"]


@pytest.mark.parametrize(("case", "format"), [("qwen3_moe", "nvfp4"), ("gpt_oss", "mxfp4")])
def test_dummy_weights_need_only_the_config(case, format, tmp_path):
    (folder := tmp_path / "config").mkdir()
    shutil.copy(made(case, tmp_path, format)[0] / "config.json", folder)
    answer, log = served(folder, load_format="dummy", **PLAIN_PAGES)
    assert answer, log[-12000:]
    assert_fused(log)
    assert all(torch.tensor(own["best"][-1]).isfinite().all() for own in answer["requests"])


def test_a_setting_that_the_decoder_lacks_is_not_fused(tmp_path):
    scaling = {"llama_4_scaling": {"beta": 0.5, "original_max_position_embeddings": 16}}
    _, log = served(made("mistral", tmp_path)[0], hf_overrides=scaling, **PLAIN_PAGES)
    assert route_in(log) == [
        LAYERED + "expected queries that are not scaled by their position, found llama_4_scaling"
    ]
