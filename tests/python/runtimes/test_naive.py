"""A stand-in for Naive, as remote code."""

import json
import re
from collections import defaultdict

import nybble
import pytest
import torch
import transformers

from architectures import typical_error
from remote_code import SIZES, remote_model
from support import converted, logits, model_of, quantized, run, tensors_of

ROUTER = "model.layers.1.mlp.gate"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    routing = {
        "num_local_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "n_group": 1,
        "topk_group": 1, "routed_scaling_factor": 1.0, "norm_topk_prob": True, "num_hidden_layers": 3,
    }  # fmt: skip
    names = "modeling_naive", "NaiveConfig", "NaiveForCausalLM"
    folder = tmp_path_factory.mktemp("naive")
    model = remote_model(folder, *names, model_type="naive_n05_flash", **SIZES, **routing)
    for block in model.model.layers[1:]:
        for tensor in (*block.mlp.gate.float().state_dict().values(), *block.mlp.experts.parameters()):
            tensor.data.normal_(std=0.06)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def packed(source, tmp_path_factory):
    return quantized(source, tmp_path_factory.mktemp("packed"), "nvfp4")


def built(folder, device="meta"):
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    vars(config).pop("quantization_config", None)
    model = transformers.AutoModelForCausalLM.from_config(
        config, trust_remote_code=True, dtype=torch.bfloat16
    )
    for name, _ in model.named_parameters():
        owner, _, leaf = name.rpartition(".")
        module = model.get_submodule(owner)
        setattr(module, leaf, torch.nn.Parameter(getattr(module, leaf).to(device)))
    return model.eval()


def test_the_default_export_is_what_its_runtime_reads(packed):
    assert (
        json.loads((packed / "config.json").read_text())["quantization_config"]["quant_method"] == "modelopt"
    )
    files = json.loads((packed / "model.safetensors.index.json").read_text())["weight_map"]
    scaled = [name for name in files if name.endswith("weight_scale_2")]
    assert len(scaled) == 2 * 8 * 3
    assert all(".mlp.experts." in name for name in scaled)
    shards = defaultdict(set)
    for name, file in files.items():
        shards[(re.findall(r"layers\.(\d+)", name) or [None])[0]].add(file)
    assert [len(shards[block]) for block in "012"] == [1, 1, 1]
    assert sum(map(len, shards.values())) == len(set(files.values()))


def test_both_loaders_keep_its_router_in_float32(source, packed, device):
    stored = tensors_of(source)
    plain = nybble.from_pretrained(converted(packed, "bf16"), trust_remote_code=True)
    for model in (
        nybble.from_pretrained(packed, trust_remote_code=True, device_map=device),
        nybble.load_into(built(packed), packed, device_map=device),
        nybble.load_into(built(packed, "cpu"), packed, device_map={"": device}),
    ):
        assert isinstance(model.model.layers[1].mlp.experts, nybble.Experts)
        for leaf, tensor in model.get_submodule(ROUTER).state_dict().items():
            assert tensor.dtype == torch.float32
            assert torch.equal(tensor.cpu(), stored[f"{ROUTER}.{leaf}"])
        assert typical_error(logits(model).cpu(), logits(plain)) < 0.05


def test_a_router_that_cannot_take_float32_is_rounded(tmp_path):
    model = model_of(
        "Qwen3Moe", hidden_size=64, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64
    )
    expected = logits(model)
    model.model.layers[0].mlp.gate.float()
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(nybble.from_pretrained(tmp_path)), expected)


def test_a_device_map_is_planned_and_checked(packed):
    expected = logits(nybble.load_into(built(packed), packed))
    assert (
        typical_error(logits(nybble.load_into(built(packed), packed, device_map="auto")).cpu(), expected)
        < 0.05
    )
    for device_map, message in (
        ({"model": "cpu"}, "lm_head.weight: expected a device for it"),
        ({"": "cpu", "model.layers.2": "disk"}, "model.layers.2.* puts it on disk"),
    ):
        with pytest.raises(nybble.Error, match=message):
            nybble.load_into(model := built(packed), packed, device_map=device_map)
        assert all(parameter.is_meta for parameter in model.parameters())


@pytest.mark.gpu
def test_blocks_run_on_the_devices_of_a_map(packed):
    model = nybble.load_into(
        built(packed), packed, device_map={"": "cuda", "model.layers.1": "cpu", "model.layers.2": "cuda"}
    )
    assert model.get_submodule(ROUTER).weight.is_cpu
    assert typical_error(logits(model).cpu(), logits(nybble.load_into(built(packed), packed))) < 0.05


@pytest.mark.filterwarnings("ignore:generating with Transformers")
def test_gradients_pass_its_inference_mode(source, packed, tmp_path, capfd):
    options = ["--tokens", 64, "--context", 16, "--device", "cpu", "--trust-remote-code"]
    report = tmp_path / "report.json"
    assert (
        run("quantize", source, tmp_path / "out", "--policy", "budget:6.5", "--report", report, *options) == 0
    )
    assert {layer["format"] for layer in json.loads(report.read_text())["layers"]} == {"nvfp4", "fp8"}
    capfd.readouterr()
    assert run("eval", packed, "--against", source, "--json", *options) == 0
    assert all(layer["kl"] > 0 for layer in json.loads(capfd.readouterr().out)["layers"])
    with torch.inference_mode():
        assert torch.is_inference_mode_enabled()  # Which is as it was.
