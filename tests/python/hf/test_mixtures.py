"""Whole models with experts: quantising, loading, saving, placing and generating."""

import copy
import json
import subprocess
import sys

import nybble
import pytest
import torch
import transformers
from nybble._layers.input_mode import InputMode

from support import (
    converted,
    gpt_oss,
    logits,
    model_of,
    quantized,
    relative_error,
    run,
    tensors_of,
    write_checkpoint,
)

EXPERTS = "model.layers.0.mlp.experts"
ROUTED = {"hidden_size": 128, "num_experts_per_tok": 2}


def deepseek(**options):
    ranks = {
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    }
    sizes = (
        {"moe_intermediate_size": 64, "n_routed_experts": 4, "n_group": 1, "topk_group": 1} | ROUTED | options
    )
    return model_of("DeepseekV3", first_k_dense_replace=0, num_key_value_heads=4, **ranks, **sizes)


def biased_gpt_oss():
    model = gpt_oss()
    for name, parameter in model.get_submodule(EXPERTS).named_parameters():
        parameter.data = torch.randn_like(parameter) * (1 if name.endswith("bias") else 0.3)
    return model


FAMILIES = {
    "qwen3": lambda **more: model_of(
        "Qwen3Moe", **{"moe_intermediate_size": 128, "num_experts": 12} | ROUTED | more
    ),
    "mixtral": lambda: model_of("Mixtral", intermediate_size=96, num_local_experts=3, **ROUTED),
    "deepseek": deepseek,
    "gpt_oss": biased_gpt_oss,
}


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def assert_is_its_dequantised_copy(model, folder):
    """In float32 on the CPU, where no rounding can change a router's choice."""
    assert isinstance(model.get_submodule(EXPERTS), nybble.Experts)
    dense = transformers.AutoModelForCausalLM.from_pretrained(converted(folder, "f32"), dtype=torch.float32)
    assert relative_error(logits(model), logits(dense)) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_the_command_and_from_pretrained(tmp_path, family):
    original = FAMILIES[family]()
    folder = quantized(saved(original, tmp_path / "bf16"), tmp_path, "nvfp4")
    model = nybble.from_pretrained(folder, dtype=torch.float32)
    assert_is_its_dequantised_copy(model, folder)
    ours, theirs = model.get_submodule(EXPERTS).dequantize()[2], original.get_submodule(EXPERTS).down_proj
    assert relative_error(ours, theirs.mT if family == "gpt_oss" else theirs) < 0.11
    assert run("verify", folder, "--against", tmp_path / "bf16") == 0
    again = tensors_of(saved(nybble.from_pretrained(folder), tmp_path / "again"))
    assert again.keys() == tensors_of(folder).keys()
    assert torch.equal(logits(nybble.from_pretrained(tmp_path / "again", dtype=torch.float32)), logits(model))


@pytest.mark.filterwarnings("ignore:.*own dialect")
@pytest.mark.parametrize("family", FAMILIES)
def test_quantize_in_place(tmp_path, family):
    source = saved(FAMILIES[family](), tmp_path / "bf16")
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    report = nybble.quantize_(model, "mxfp4")
    assert EXPERTS in [layer.name for layer in report.layers]
    assert_is_its_dequantised_copy(model, saved(model, tmp_path / "saved"))
    assert torch.equal(logits(nybble.from_pretrained(tmp_path / "saved")), logits(model))


@pytest.mark.parametrize("stacked", [False, True])
def test_every_format(tmp_path, format, stacked):
    source = saved(FAMILIES["qwen3"](num_experts=2), tmp_path / "bf16", save_original_format=not stacked)
    assert (f"{EXPERTS}.down_proj" in tensors_of(source)) == stacked
    folder = quantized(source, tmp_path, format)
    assert_is_its_dequantised_copy(nybble.from_pretrained(folder, dtype=torch.float32), folder)


def test_stacks_that_are_left_are_reported(tmp_path, capfd):
    source = saved(gpt_oss(), tmp_path / "bf16")
    for options, reason in (
        (["--ignore", "*.experts"], "ignored by request"),
        (["--ignore", "*.down_proj"], "ignored by request"),
    ):
        assert run("quantize", source, tmp_path / "out", "--format", "nvfp4", "--overwrite", *options) == 0
        assert reason in capfd.readouterr().err
        assert not isinstance(nybble.from_pretrained(tmp_path / "out").get_submodule(EXPERTS), nybble.Experts)
    model = model_of("Mixtral", intermediate_size=32, num_local_experts=2, hidden_act="relu", **ROUTED)
    assert "expected SwiGLU or GeGLU" in nybble.quantize_(model).skipped[EXPERTS]


def test_the_gpt_oss_dialect_holds_only_experts(tmp_path):
    folder = quantized(saved(biased_gpt_oss(), tmp_path / "bf16"), tmp_path, "mxfp4", "gpt-oss")
    model = nybble.from_pretrained(folder, dtype=torch.float32)
    assert_is_its_dequantised_copy(model, folder)
    assert not any(isinstance(module, nybble.Linear) for module in model.modules())
    assert tensors_of(saved(model, tmp_path / "again")).keys() == tensors_of(folder).keys()


def naive_layout(tmp_path, **sizes):
    """ModelOpt's NVFP4 on the experts alone, in a model of DeepSeek's blocks with no shared expert."""
    original = deepseek(**sizes)
    options = [f"--ignore={pattern}" for pattern in ("*self_attn*", "*shared_experts*")]
    source, folder = saved(original, tmp_path / "bf16"), tmp_path / "naive"
    assert run("quantize", source, folder, "--format", "nvfp4", "--dialect", "modelopt", *options) == 0
    return original.config, folder


def rewrite(folder, changes):
    tensors = {key: value for key, value in (tensors_of(folder) | changes).items() if value is not None}
    write_checkpoint(folder, tensors)


def test_load_into_with_scales_that_differ_between_gate_and_up(tmp_path):
    config, folder = naive_layout(tmp_path)
    key = f"{EXPERTS}.1.up_proj.weight_scale_2"
    rewrite(folder, {key: tensors_of(folder)[key] * 2.14})
    model = nybble.load_into(transformers.DeepseekV3ForCausalLM(config).float().eval(), folder)
    assert_is_its_dequantised_copy(model, folder)
    assert torch.equal(logits(nybble.load_into(copy.deepcopy(model), folder)), logits(model))


def test_unusable_input_scales_are_fitted_with_one_warning(tmp_path):
    _, folder = naive_layout(tmp_path)
    scales, roles = [0.004, None, 0.0, 1e-42], ("gate_proj", "up_proj", "down_proj")
    weight_only = logits(nybble.from_pretrained(folder))
    given = {f"{EXPERTS}.{e}.{role}.input_scale": s for e, s in enumerate(scales) for role in roles}
    rewrite(folder, {key: None if scale is None else torch.tensor(scale) for key, scale in given.items()})
    for file in folder.glob("*config.json"):
        file.write_text(file.read_text().replace("W4A16_NVFP4", "NVFP4"))
    assert torch.equal(logits(nybble.from_pretrained(folder)), weight_only)

    with pytest.warns(UserWarning, match="no usable input scale") as caught:
        experts = nybble.from_pretrained(folder, activations="checkpoint").get_submodule(EXPERTS)
    assert len(caught) == 1
    state, x = experts.state_dict(), torch.randn(5, 128).bfloat16()
    for e, scale in enumerate(scales):
        gate, up, down = layers = [
            nybble.Linear(*sizes, False) for sizes in ((128, 64), (128, 64), (64, 128))
        ]
        for role, layer in zip(roles, layers, strict=True):
            layer.load_state_dict({k.partition(".")[2]: v[e] for k, v in state.items() if k.startswith(role)})
            layer.set_input_mode(InputMode("nvfp4", 0, [("nvfp4", scale if e == 0 else 0, False, 0)]))
        expected = down(nybble.silu_product(gate(x), up(x)))
        assert torch.equal(experts(x, torch.full((5, 1), e), torch.ones(5, 1)), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_routed_experts": 5}, "expected all of its experts packed, found nothing for 4.gate_proj"),
        ({"n_routed_experts": 3}, "experts.3.*expected the model's 3 experts"),
        ({"moe_intermediate_size": 32}, r"0.gate_proj: expected nvfp4 \[32, 128\]"),
    ],
)
def test_experts_that_do_not_fit_are_refused(tmp_path, change, message):
    _, folder = naive_layout(tmp_path)
    model = deepseek(**change)
    with pytest.raises(nybble.Error, match=message):
        nybble.load_into(model, folder)
    assert not isinstance(model.get_submodule(EXPERTS), nybble.Experts)


PEAK = """
import json, resource, sys, nybble, torch, transformers
def kilobytes(name):
    return int(next(line for line in open("/proc/self/status") if line.startswith(name)).split()[1])
with torch.device("meta"):
    config = transformers.AutoConfig.from_pretrained(sys.argv[1])
    model = transformers.AutoModelForCausalLM.from_config(config)
load, before = nybble.load_into, kilobytes("VmRSS")
load(model, sys.argv[1])
print(json.dumps([(kilobytes("VmHWM") - before) * 1024, model.get_memory_footprint()]))
"""


def test_loading_many_experts_takes_little_more_than_their_packed_size(tmp_path):
    config = FAMILIES["qwen3"]().config
    config.num_experts, config.moe_intermediate_size = 192, 4096
    tensors = {
        k: v
        for k, v in FAMILIES["qwen3"](num_experts=192, moe_intermediate_size=16).state_dict().items()
        if EXPERTS not in k
    }
    for name, shape in (("gate_up_proj", (192, 8192, 4)), ("down_proj", (192, 128, 128))):
        tensors[f"{EXPERTS}.{name}_blocks"] = torch.ones(*shape, 16, dtype=torch.uint8)
        tensors[f"{EXPERTS}.{name}_scales"] = torch.full(shape, 120, dtype=torch.uint8)
    folder = write_checkpoint(
        tmp_path / "many", tensors, config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    )
    peak, footprint = json.loads(
        subprocess.check_output([sys.executable, "-W", "ignore", "-c", PEAK, folder])
    )
    assert 160e6 < footprint < peak < footprint + 48e6


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_compiled_generation_with_a_static_cache(tmp_path, device, family):
    folder = quantized(saved(FAMILIES[family](), tmp_path / "bf16"), tmp_path, "nvfp4")
    model = nybble.from_pretrained(
        folder, device_map=device, dtype=torch.float32 if device == "cpu" else torch.float16
    )
    compiling = transformers.CompileConfig(
        fullgraph=True, **{"backend": "aot_eager", "mode": None} if device == "cpu" else {}
    )
    compiling._compile_all_devices = True
    options = {
        "max_new_tokens": 4,
        "min_new_tokens": 4,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    prompt = torch.tensor([[5, 9, 2]], device=device)
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    found = model.generate(prompt, cache_implementation="static", compile_config=compiling, **options)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    with torch.no_grad():
        expected = model(found.sequences[:, :-1]).logits[0, 2:]
    assert relative_error(torch.cat(found.logits), expected) < (1e-4 if device == "cpu" else 2e-2)


def test_a_planned_device_map_counts_packed_bytes(tmp_path):
    folder = quantized(saved(FAMILIES["qwen3"](num_hidden_layers=3), tmp_path / "bf16"), tmp_path, "nvfp4")
    whole = nybble.from_pretrained(folder)
    options = {"device_map": "auto", "offload_folder": tmp_path / "offload"}
    roomy = nybble.from_pretrained(folder, max_memory={"cpu": 2 * whole.get_memory_footprint()}, **options)
    assert torch.equal(logits(roomy), logits(whole))
    with pytest.warns(UserWarning, match="not left on the disk"):
        tight = nybble.from_pretrained(
            folder, max_memory={"cpu": whole.get_memory_footprint() * 3 // 4}, **options
        )
    assert torch.equal(logits(tight), logits(whole))


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_on_a_gpu(tmp_path, family):
    folder = quantized(saved(FAMILIES[family](), tmp_path / "bf16"), tmp_path, "mxfp4")
    dense = transformers.AutoModelForCausalLM.from_pretrained(converted(folder, "f32"), dtype=torch.float32)
    found, expected = (
        logits(nybble.from_pretrained(folder, device_map="cuda", dtype=torch.float16)).cpu(),
        logits(dense),
    )
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.flatten().sort().values[-3] < 0.01  # A token on the edge may go to another expert.


@pytest.mark.gpu
@pytest.mark.parametrize("placing", ["experts_device", "experts", "block", "auto"])
def test_a_gpu_and_the_cpu_together(tmp_path, placing):
    original = FAMILIES["qwen3"](num_hidden_layers=3, num_experts=2, attention_bias=True)
    for name, parameter in original.named_parameters():
        parameter.data += torch.randn_like(parameter) * name.endswith("bias")
    folder = quantized(saved(original, tmp_path / "bf16"), tmp_path, "nvfp4")
    whole = nybble.from_pretrained(folder, device_map="cuda", dtype=torch.float16)
    last = "model.layers.2"
    rest = dict.fromkeys(
        [
            "model.embed_tokens",
            "model.rotary_emb",
            "model.layers.0",
            "model.layers.1",
            "model.norm",
            "lm_head",
        ],
        0,
    )
    parts = dict.fromkeys(
        (
            f"{last}.{part}"
            for part in ("self_attn", "mlp.gate", "input_layernorm", "post_attention_layernorm")
        ),
        0,
    )
    options = {
        "experts_device": {"device_map": "cuda", "experts_device": "cpu"},
        "experts": {"device_map": rest | parts | {f"{last}.mlp.experts": "cpu"}},
        "block": {"device_map": rest | {last: "cpu"}},
        "auto": {
            "device_map": "auto",
            "max_memory": {0: whole.get_memory_footprint() * 3 // 4, "cpu": 1 << 30},
        },
    }[placing]
    model = nybble.from_pretrained(folder, dtype=torch.float16, **options)
    block = model.get_submodule(last)
    assert relative_error(logits(model), logits(whole)) < 0.01
    assert block.mlp.experts.down_proj._packed.is_cpu
    assert block.self_attn.q_proj._packed.is_cuda == placing.startswith("experts")
    assert model.generate(
        torch.tensor([[5, 9]], device="cuda"), min_new_tokens=3, max_new_tokens=3
    ).shape == (1, 5)


def test_experts_that_normalise_their_outputs_stay_plain():
    """Transformers has this flag from 5.27 at the latest, and the norm need have no weight."""
    model = FAMILIES["qwen3"]()
    model.model.layers[0].mlp.experts.has_post_expert_norm = True
    assert "is normalised" in nybble.quantize_(model).skipped["model.layers.0.mlp.experts"]
