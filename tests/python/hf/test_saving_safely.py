"""Saving loses nothing, and leaves the model alone.

The writer's own steps are failed one by one in the C++ tests.
"""

import gc
import json
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import nybble
import pytest
import torch
import transformers

from support import gpt_oss, llama, logits, packed_llama, run


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_only_the_old_checkpoint_is_replaced(tmp_path):
    packed_llama().save_pretrained(tmp_path, max_shard_size="100KB")
    (tmp_path / ".git").mkdir()
    mine = dict.fromkeys((".git/HEAD", "notes.txt", "lora.safetensors", "tokenizer.json"), b"mine")
    for name, data in mine.items():
        (tmp_path / name).write_bytes(data)
    (model := packed_llama()).save_pretrained(tmp_path)
    found = contents(tmp_path)
    assert mine.items() <= found.items()
    assert not [name for name in found if "-of-" in name or "index" in name or name.startswith(".nybble")]
    assert torch.equal(logits(nybble.from_pretrained(tmp_path)), logits(model))


def test_ctrl_c_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    packed_llama().save_pretrained(tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(
        transformers.GenerationConfig, "save_pretrained", lambda *_: signal.raise_signal(signal.SIGINT)
    )
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            packed_llama().save_pretrained(tmp_path)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert contents(tmp_path) == before


def test_a_model_serves_and_saves_from_several_threads(tmp_path):
    model = packed_llama()
    expected, config, during = logits(model), model.config.to_dict(), []
    model.register_state_dict_pre_hook(lambda *_: during.append(logits(model)))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(model.save_pretrained, [tmp_path / name for name in "abcc"]))
    assert len(during) == 4
    for found in (
        *during,
        logits(model),
        *(logits(nybble.from_pretrained(tmp_path / name)) for name in "abc"),
    ):
        assert torch.equal(found, expected)
    assert model.config.to_dict() == config


@pytest.mark.parametrize("make", [llama, gpt_oss])
def test_a_given_state_is_saved_in_place_of_the_model(make, tmp_path):
    model, best = make(), make()
    nybble.quantize_(model), nybble.quantize_(best)
    before, state = logits(model), best.state_dict()
    model.save_pretrained(tmp_path, state_dict=state)
    assert torch.equal(logits(nybble.from_pretrained(tmp_path)), logits(best))
    assert torch.equal(logits(model), before)
    del state["model.layers.0.self_attn.q_proj.weight_codes"]
    with pytest.raises(
        nybble.Error, match="q_proj: expected the state of a packed layer, found no weight_codes"
    ):
        model.save_pretrained(tmp_path, state_dict=state)


@pytest.mark.parametrize("part", ["model", "model.layers.0.mlp"])
def test_a_partly_quantised_model_is_saved_whole(part, tmp_path):
    model = llama()
    nybble.quantize_(model.get_submodule(part))
    model.save_pretrained(tmp_path)
    assert run("verify", tmp_path) == 0
    assert torch.equal(logits(nybble.from_pretrained(tmp_path)), logits(model))


def test_a_layer_swapped_by_hand_is_saved_whatever_was_imported_first(tmp_path):
    program = f"""
from nybble import Linear
import transformers
config = transformers.LlamaConfig(vocab_size=8, hidden_size=32, intermediate_size=32, num_hidden_layers=1)
model = transformers.LlamaForCausalLM(config)
model.model.layers[0].mlp.down_proj = Linear.from_float(model.model.layers[0].mlp.down_proj)
model.save_pretrained({str(tmp_path)!r})
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert (
        json.loads((tmp_path / "config.json").read_text())["quantization_config"]["quant_method"]
        == "compressed-tensors"
    )


def test_a_deleted_model_is_freed_at_once(tmp_path):
    packed_llama().save_pretrained(tmp_path)
    gc.disable()
    try:
        for make in (packed_llama, lambda: nybble.from_pretrained(tmp_path)):
            model = make()
            model.save_pretrained(tmp_path / "again")
            alive = weakref.ref(model), weakref.ref(model.model.layers[0].mlp.up_proj)
            del model
            assert [reference() for reference in alive] == [None, None]
    finally:
        gc.enable()
