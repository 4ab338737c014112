"""Which way a call takes: `model.generate` and pipelines, adapters, kept graphs, and a model's own step."""

import copy
import gc
import logging
import weakref

import nybble
import peft
import pytest
import torch
import transformers
from nybble._runtime import own_step, replay, session

import architectures
from support import add_tokenizer, llama, quantized

pytestmark = pytest.mark.filterwarnings("error:generating with Transformers", "error:the model's step")

SHORT = {"max_new_tokens": 6, "eos_token_id": None}


def exact_type(device):
    return torch.float32 if device == "cpu" else torch.float16


def packed(device):
    nybble.quantize_(model := llama(num_hidden_layers=2).to(device, exact_type(device)))
    return model


def counted(monkeypatch, owner, name):
    """A list that grows with each call."""
    calls, stock = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(name) or stock(*args, **kwargs))
    return calls


def test_generate_and_pipelines_are_fused_unless_told_otherwise(
    tiny_llama, tmp_path, device, monkeypatch, caplog
):
    folder = add_tokenizer(quantized(tiny_llama, tmp_path, "nvfp4"))
    model = nybble.from_pretrained(folder, dtype=exact_type(device), device_map=device)
    pipeline = transformers.pipeline(
        "text-generation", model, tokenizer=transformers.AutoTokenizer.from_pretrained(folder)
    )
    ids, calls = torch.tensor([[5, 6, 7]], device=device), counted(monkeypatch, session.Session, "steps")
    expected, text = model.generate(ids, **SHORT), pipeline("Hello", max_new_tokens=6, do_sample=False)
    assert not calls

    monkeypatch.delenv("NYBBLE_FUSED")
    assert torch.equal(model.generate(ids, **SHORT), expected)
    assert torch.equal(
        model.generate(inputs=ids, generation_config=transformers.GenerationConfig(**SHORT)), expected
    )
    assert pipeline("Hello", max_new_tokens=6, do_sample=False) == text
    assert len(calls) == 3
    assert torch.equal(model.generate(ids, fused=False, **SHORT), expected)
    with caplog.at_level(logging.WARNING, "nybble"):
        assert torch.equal(model.generate(ids, return_dict_in_generate=True, **SHORT).sequences, expected)
    assert "no setting return_dict_in_generate" in caplog.text
    llama().generate(ids.cpu(), **SHORT)
    assert len(calls) == 3


@torch.no_grad()
def test_lora_adapters_are_followed(device):
    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear", init_lora_weights=False)
    model, ids = peft.get_peft_model(packed(device), config).eval(), torch.tensor([[5, 6, 7]], device=device)
    seen = []

    def check():
        seen.append(nybble.generate(model, ids, **SHORT).tolist())
        assert seen[-1] == model.generate(ids, **SHORT).tolist()
        assert seen[-1] not in seen[:-1]

    check()
    with model.disable_adapter():
        check()
    for name, parameter in model.named_parameters():
        parameter.data.mul_(-1 if "lora_B" in name else 1)
    check()
    model.add_adapter("second", config)
    model.base_model.set_adapter(["default", "second"])
    model.eval()
    check()


@torch.no_grad()
def test_what_is_kept_between_calls_never_goes_stale(device, monkeypatch):
    model, ids = packed(device), torch.tensor([[5, 6, 7]], device=device)
    graphs, block = counted(monkeypatch, replay.Graph, "__init__"), model.model.layers[0]

    def captures(prompt=ids, **settings):
        expected, before = nybble.generate(copy.deepcopy(model), prompt, **SHORT | settings), len(graphs)
        assert torch.equal(nybble.generate(model, prompt, **SHORT | settings), expected)
        return len(graphs) - before

    once = int(device == "cuda")
    assert captures() == once
    assert captures(ids[:, :2] + 9, max_new_tokens=9) == 0
    block.input_layernorm.weight.mul_(-2)
    model.model.rotary_emb.inv_freq.mul_(7)
    assert captures() == 0
    block.self_attn.scaling *= 8
    assert captures() == once
    block.mlp.down_proj = nybble.Linear.from_float(
        torch.nn.Linear(384, 256).to(model.lm_head.weight), "mxfp8"
    )
    assert captures() == once
    other = nybble.Linear.from_float(
        torch.nn.Linear(384, 256).to(model.lm_head.weight), "mxfp8", activations="fp8"
    )
    block.mlp.down_proj.load_state_dict(other.state_dict())
    assert captures() == once
    model.lm_head.weight.data = model.lm_head.weight.flip(0)
    assert captures() == once
    assert [captures(repetition_penalty=3.0), captures(ids + 1, repetition_penalty=3.0)] == [once, 0]
    with torch.inference_mode():
        assert captures(ids.repeat(2, 1)) == once
    assert captures(ids.repeat(2, 1)) == once


def test_what_is_kept_is_bounded_and_holds_no_weight(device, monkeypatch):
    model, ids = packed(device), torch.tensor([[5, 6, 7]], device=device)
    nybble.generate(model, ids, **SHORT)
    weight, kept = weakref.ref(model.model.layers[0].mlp), weakref.ref(session._idle[model])
    model.model.layers[0].mlp = model.model.layers[1].mlp
    gc.collect()
    assert weight() is None
    monkeypatch.setattr(session, "_KEPT_BYTES", kept().nbytes)
    nybble.generate(model, ids.repeat(2, 1), **SHORT)
    assert model not in session._idle
    nybble.generate(model, ids, **SHORT)
    kept = weakref.ref(session._idle[model])
    del model
    gc.collect()
    assert kept() is None


def unfused(name, device, **changes):
    model = architectures.build(name, **changes).to(device, exact_type(device))
    nybble.quantize_(model)
    mask = torch.tensor([[1] * 5, [0, 0, 1, 1, 1]], device=device)
    return model, {"input_ids": architectures.prompt(10).view(2, 5).to(device) * mask, "attention_mask": mask}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("deepseek_v3", {"n_routed_experts": 8, "n_group": 2}),
        ("granitemoe", {}),
        ("mistral", {"sliding_window": 8, "hidden_act": "relu"}),
        ("qwen3_5_text", {"hidden_act": "relu"}),
    ],
)
def test_other_models_replay_their_own_step(name, changes, device, monkeypatch):
    monkeypatch.setattr(own_step, "_DEVICES", ("cpu", "cuda"))
    (model, inputs), loops = unfused(name, device, **changes), counted(monkeypatch, replay.Loop, "repeated")
    for count in (1, 2, 3, 12):
        settings = inputs | SHORT | {"max_new_tokens": count}
        with pytest.warns(UserWarning, match="generating from a graph of Transformers' step"):
            assert torch.equal(nybble.generate(model, **settings), model.generate(**settings))
    assert len(loops) == 4


@pytest.mark.filterwarnings("ignore:generating from a graph")
@pytest.mark.parametrize("reason", ["needs the host", "change from step to step"])
def test_a_step_that_a_graph_would_get_wrong_is_not_replayed(reason, device, monkeypatch):
    monkeypatch.setattr(own_step, "_DEVICES", ("cpu", "cuda"))
    model, inputs = unfused("llama", device)

    class Odd(torch.nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * (x.abs().max().item() if reason == "needs the host" else (-1) ** self.calls)

    model.model.norm = Odd().eval()
    expected = model.generate(**inputs, **SHORT)
    with pytest.warns(UserWarning, match=f"cannot be replayed from a graph: .*{reason}"):
        assert torch.equal(nybble.generate(model, **inputs, **SHORT), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "is_fused"), [("llama", True), ("gpt_oss", False)])
def test_batch_invariance_leaves_plain_layers_to_transformers(name, is_fused, monkeypatch):
    (model, inputs), calls = unfused(name, "cuda"), counted(monkeypatch, session.Session, "steps")
    previous = nybble.set_batch_invariant(True)
    try:
        expected = model.generate(**inputs, **SHORT)
        assert torch.equal(model.generate(**inputs, **SHORT, fused=True), expected)
    finally:
        nybble.set_batch_invariant(previous)
    assert bool(calls) == is_fused
