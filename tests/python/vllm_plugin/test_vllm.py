"""How the plugin loads checkpoints into real vLLM engines, and what it refuses."""

import nybble
import pytest
import torch
import transformers
from engines import LAYERED, ON_GPU, check, route_in, served
from safetensors.torch import save_file

import architectures
from support import converted, llama, model_of, quantized, run, tensors_of, with_extras

pytestmark = pytest.mark.vllm

RANKS = {count: pytest.param(count, marks=pytest.mark.ranks) for count in (2, 3)}


def asking(prompt):
    return [{"step": 0, "prompt": prompt, "tokens": 12}]


def saved(model, folder):
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.2)
    model.save_pretrained(folder / "plain")
    return folder / "plain"


@pytest.mark.network
@pytest.mark.parametrize("ranks", [1, RANKS[3]])
def test_the_demo_model(ranks, language_model, tmp_path):
    folder = quantized(language_model, tmp_path, "nvfp4")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        question, add_generation_prompt=True, return_dict=False
    )
    answer, _ = check(
        folder, requests=asking(prompt), allowed=0.15, tensor_parallel_size=ranks, skip_tokenizer_init=False
    )
    assert "Paris" in answer["requests"][0]["text"]


@pytest.mark.network
@pytest.mark.parametrize("ranks", [1, RANKS[2]])
def test_a_real_model_with_biases(ranks, distilgpt2, tmp_path):
    folder = quantized(distilgpt2, tmp_path, "nvfp4")
    prompt = transformers.AutoTokenizer.from_pretrained(folder)("Monday, Tuesday, Wednesday,").input_ids
    answer, _ = check(
        folder, requests=asking(prompt), allowed=0.15, tensor_parallel_size=ranks, skip_tokenizer_init=False
    )
    assert "Thursday" in answer["requests"][0]["text"]


@pytest.mark.ranks
def test_paroquant_needs_no_flag_and_splits_its_rotations(tmp_path):
    model = llama()
    nybble.quantize_(model, format="mxfp4", policy=[{"modules": "*.v_proj", "format": "keep"}, {}])
    for layer in model.modules():
        if isinstance(layer, nybble.Linear):
            with_extras(layer)
    model.save_pretrained(tmp_path / "packed")
    check(converted(tmp_path / "packed", "paroquant"), quantization=None, tensor_parallel_size=2)


@pytest.mark.ranks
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


@pytest.mark.ranks
@pytest.mark.parametrize("by_expert", [False, True])
def test_experts(by_expert, tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 96, "num_experts": 4, "num_experts_per_tok": 4}
    plain = saved(model_of("Qwen2Moe", shared_expert_intermediate_size=64, **sizes), tmp_path)
    check(quantized(plain, tmp_path, "mxfp4"), tensor_parallel_size=2, enable_expert_parallel=by_expert)


@pytest.mark.ranks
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


def test_falcon_h1_scales_its_gate_before_the_activation(tmp_path):
    mamba = {"mamba_d_ssm": 256, "mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 128}
    sizes = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "mamba_chunk_size": 64}
    plain = saved(model_of("FalconH1", mlp_multipliers=[4.0, 0.5], **sizes, **mamba), tmp_path)
    # On the CPU, vLLM's Mamba fails where it saves a state for its prefix cache.
    _, log = check(quantized(plain, tmp_path, "nvfp4"), enable_prefix_caching=ON_GPU)
    assert route_in(log) == [LAYERED + "FalconH1ForCausalLM is of no family that the fused decoder runs"]


def test_a_models_own_drafter_expands_nothing(tmp_path):
    folder = quantized(architectures.save("glm4_moe", tmp_path / "plain"), tmp_path, "nvfp4")
    tensors = {key.replace("layers.46.", "layers.2."): value for key, value in tensors_of(folder).items()}
    torch.manual_seed(0)
    norms = {
        f"model.layers.2.{name}.weight": torch.ones(256) for name in ("enorm", "hnorm", "shared_head.norm")
    }
    reference = nybble.from_pretrained(folder, dtype=torch.float32)
    joining = {"model.layers.2.eh_proj.weight": torch.randn(256, 512) / 20}
    save_file(tensors | norms | joining, folder / "model.safetensors")
    answer, log = check(folder, reference, speculative_config={"method": "mtp", "num_speculative_tokens": 1})
    assert answer["counts"]["vllm:spec_decode_num_draft_tokens"] > 0
    assert "they are expanded" not in log


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_lora": True}, "cannot run a mixture of experts with --enable-lora"),
        ({"cpu_offload_gb": 1}, "cannot run with --cpu-offload-gb"),
        ({"load_format": "sharded_state"}, "cannot run with --load-format sharded_state"),
        ({"additional_config": {"nybble": {"exact_tokens": "all"}}}, "a count for exact_tokens"),
    ],
)
def test_what_cannot_work_is_refused_by_name(options, message, tmp_path):
    answer, log = served(
        quantized(architectures.save("qwen3_moe", tmp_path / "plain"), tmp_path, "nvfp4"), **options
    )
    assert answer is None
    assert message in log


@pytest.mark.parametrize("name", ["qwen3", "deepseek_v3"])
def test_attention_gets_the_checkpoints_cache_scales(name, tmp_path):
    latent = (
        {"topk_method": "noaux_tc", "kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128}
        if name == "deepseek_v3"
        else {}
    )
    architectures.build(name, **latent).save_pretrained(tmp_path / "plain")
    folder = quantized(tmp_path / "plain", tmp_path, "nvfp4", "modelopt")
    scales = {
        f"model.layers.{index}.self_attn.{cache}_proj.{cache}_scale": torch.tensor(scale)
        for index in range(2)
        for cache, scale in (("k", 0.25), ("v", 0.5))
    }
    save_file(tensors_of(folder) | scales, folder / "model.safetensors")
    _, log = served(folder, asking([5, 6, 7]))
    assert log.count("cache scales: 0.25 0.5") == 2, log[-6000:]


@pytest.mark.parametrize("ranks", [1, RANKS[2]])
def test_a_mamba_mixer_deals_its_rows_with_its_own_loader(ranks, tmp_path):
    blocks = {"layers_block_type": ["mamba", "attention", "mlp"], "num_hidden_layers": 3}
    architectures.build("nemotron_h", **blocks).save_pretrained(tmp_path / "plain")
    folder = quantized(tmp_path / "plain", tmp_path, "nvfp4")
    _, log = check(folder, enable_prefix_caching=ON_GPU, tensor_parallel_size=ranks)
    assert "they are expanded" not in log
