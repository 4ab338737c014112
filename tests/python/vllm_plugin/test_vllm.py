"""Real vLLM engines against from_pretrained. scripts/vllm-check sets NYBBLE_TEST_VLLM and runs these."""

import json
import os
import subprocess
from pathlib import Path

import nybble
import pytest
import torch
import transformers

import architectures
from support import converted, llama, model_of, quantized, run, with_extras

PYTHON = os.environ.get("NYBBLE_TEST_VLLM")
PROMPT = [index * 7 % 96 for index in range(1, 33)]

pytestmark = pytest.mark.vllm


def served(folder, prompt=PROMPT, **options):
    """The answer, or None, and the engine's log."""
    options = {"model": str(folder), "quantization": "nybble", "skip_tokenizer_init": True} | options
    answer, script = folder.with_name("answer.json"), Path(__file__).with_name("vllm_engine.py")
    command = [PYTHON, script, json.dumps({"options": options, "prompt": prompt}), answer]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900)
    return json.loads(answer.read_text()) if result.returncode == 0 else None, result.stdout


def check(folder, prompt=PROMPT, activations="auto", allowed=0.03, **options):
    """Both the prompt's scores, and that each new token is the best but for rounding."""
    answer, log = served(
        folder, prompt, additional_config={"nybble": {"activations": activations}}, **options
    )
    assert answer, log[-12000:]
    ids = torch.tensor(prompt + answer["tokens"])
    with torch.no_grad():
        model = nybble.from_pretrained(folder, activations=activations, dtype=torch.float32)
        everything = model(ids[None]).logits[0, :-1].log_softmax(-1)
    scores, given = everything.gather(1, ids[1:, None])[:, 0], len(prompt) - 1
    assert (scores[:given] - torch.tensor(answer["scores"])).abs().mean() < allowed
    assert (everything.amax(1) - scores)[given:].max() < 5 * allowed
    return answer, log


def saved(model, folder):
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.2)
    model.save_pretrained(folder / "plain")
    return folder / "plain"


@pytest.mark.network
@pytest.mark.parametrize("ranks", [1, 3])
def test_the_demo_model(ranks, language_model, tmp_path):
    folder = quantized(language_model, tmp_path, "nvfp4")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        question, add_generation_prompt=True, return_dict=False
    )
    answer, _ = check(folder, prompt, allowed=0.1, tensor_parallel_size=ranks, skip_tokenizer_init=False)
    assert "Paris" in answer["text"]


@pytest.mark.network
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_real_model_with_biases(ranks, distilgpt2, tmp_path):
    folder = quantized(distilgpt2, tmp_path, "nvfp4")
    prompt = transformers.AutoTokenizer.from_pretrained(folder)("Monday, Tuesday, Wednesday,").input_ids
    answer, _ = check(folder, prompt, allowed=0.1, tensor_parallel_size=ranks, skip_tokenizer_init=False)
    assert "Thursday" in answer["text"]


def test_paroquant_needs_no_flag_and_splits_its_rotations(tmp_path):
    model = llama()
    nybble.quantize_(model, format="mxfp4", policy=[{"modules": "*.v_proj", "format": "keep"}, {}])
    for layer in model.modules():
        if isinstance(layer, nybble.Linear):
            with_extras(layer)
    model.save_pretrained(tmp_path / "packed")
    check(converted(tmp_path / "packed", "paroquant"), quantization=None, tensor_parallel_size=2)


def test_a_packed_head_biases_and_shared_key_heads_under_compilation(tmp_path):
    plain = saved(llama(attention_bias=True, num_key_value_heads=1), tmp_path)
    (policy := tmp_path / "policy.json").write_text('{"rules": [{"modules": "lm_head"}, {}]}')
    assert run("quantize", plain, tmp_path / "packed", "--dialect", "modelopt", "--policy", policy) == 0
    check(tmp_path / "packed", tensor_parallel_size=2, enforce_eager=False)


@pytest.mark.parametrize("family", ["Bloom", "GPTNeoX"])
def test_rows_reordered_on_loading_and_transformers_own_classes(family, tmp_path):
    """vLLM reorders Bloom's q, k and v, and has no class of its own for NeoX."""
    plain = saved(model_of(family, hidden_size=256, intermediate_size=384, num_key_value_heads=4), tmp_path)
    check(quantized(plain, tmp_path, "fp8"), activations="fp8", allowed=0.06)


@pytest.mark.parametrize("by_expert", [False, True])
def test_experts(by_expert, tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 96, "num_experts": 4, "num_experts_per_tok": 4}
    plain = saved(model_of("Qwen2Moe", shared_expert_intermediate_size=64, **sizes), tmp_path)
    check(quantized(plain, tmp_path, "mxfp4"), tensor_parallel_size=2, enable_expert_parallel=by_expert)


def test_gpt_oss(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 96, "num_local_experts": 4, "num_experts_per_tok": 4}
    plain = saved(model_of("GptOss", num_hidden_layers=2, **sizes), tmp_path)
    check(quantized(plain, tmp_path, "mxfp4", "gpt-oss"), tensor_parallel_size=2)


def test_nothing_is_taken_over_unasked(tmp_path):
    plain = saved(llama(), tmp_path)
    assert (
        "quantization=compressed-tensors" in served(quantized(plain, tmp_path, "fp8"), quantization=None)[1]
    )
    answer, log = served(plain)
    assert answer is None
    assert "expected a quantised checkpoint" in log


# vLLM has experts without a gate only on GPUs.
@pytest.mark.parametrize(
    "name",
    [pytest.param("nemotron_h", marks=pytest.mark.gpu), "llama4_text", "gemma4_text", "granitemoe", "gpt2"],
)
def test_other_ways_to_hold_weights(name, tmp_path):
    check(quantized(architectures.save(name, tmp_path / "plain"), tmp_path, "nvfp4"), allowed=0.06)
