"""Prompts that follow a kept cache, and prompts that are embeddings."""

import nybble
import pytest
import torch

from support import llama, model_of, relative_error

SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "eos_token_id": None}


def on(device, model):
    return model.to(device, torch.float32 if device == "cpu" else torch.float16)


@pytest.mark.parametrize("window", [None, 5])
def test_a_prompt_in_parts_is_the_whole(device, window, monkeypatch):
    monkeypatch.setattr("nybble._runtime.attention._QUERIES", 4)
    model = on(device, model_of("Mistral", sliding_window=window, **SIZES))
    x = torch.randn(2, 20, 128).to(model.lm_head.weight.detach())
    decoder, tolerance = (
        nybble.Decoder.from_model(model.model, capacity=20, sequences=2),
        1e-5 if device == "cpu" else 0.01,
    )
    with torch.no_grad():
        expected = model.model(inputs_embeds=x).last_hidden_state
        decoder.prefill([x[0, :9], torch.cat([x[1, :7], -x[1, :5]])])
        assert (
            relative_error(torch.stack(decoder.prefill(list(x[:, 7:19]), keep=7)), expected[:, 7:19])
            < tolerance
        )
        assert relative_error(decoder.step(x[:, 19]), expected[:, 19]) < tolerance
        decoder.reset()
        assert relative_error(decoder.step(x[:, 0]), expected[:, 0]) < tolerance
        with pytest.raises(nybble.Error, match="keep 0 to 1 tokens, found 2"):
            decoder.prefill(list(x[:, :1]), keep=2)


@pytest.mark.filterwarnings("ignore:generating with Transformers")
@pytest.mark.parametrize(
    ("family", "options", "appended", "edited"),
    [
        ("Llama", {}, 10, 4),
        ("Qwen3Moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}, 10, 4),
        ("Gemma2", {"sliding_window": 4, "head_dim": 32}, 10, 0),
        ("Qwen3Next", {"layer_types": ["linear_attention", "full_attention"], "num_experts": 0}, 10, 0),
    ],
)
def test_turns_give_the_same_tokens_and_run_only_what_is_new(device, family, options, appended, edited):
    model, cache = on(device, model_of(family, **SIZES, **options)), nybble.Cache()

    def turn(ids, reused, new_tokens=4):
        found = nybble.generate(model, ids, max_new_tokens=new_tokens, cache=cache)
        assert torch.equal(found, model.generate(ids, max_new_tokens=new_tokens))
        assert reused is None or cache.reused == reused
        return found

    first = turn(torch.randint(1, 90, (1, 7), device=device), 0)
    second = turn(torch.cat([first, first[:, :3]], 1), appended)
    second[0, 4] += 1
    turn(second, edited)
    turn(second, None, new_tokens=20)  # It outgrows the decoder.


def test_an_interrupted_turn_leaves_nothing_stale():
    model, cache, ids = llama(eos_token_id=None).float(), nybble.Cache(), torch.randint(96, (1, 9))
    expected = nybble.generate(model, ids, max_new_tokens=4, cache=cache)

    class Interrupting:
        def put(self, tokens):
            if tokens.dim() == 1:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        nybble.generate(model, (ids + 1) % 96, max_new_tokens=4, cache=cache, streamer=Interrupting())
    assert torch.equal(nybble.generate(model, ids, max_new_tokens=4, cache=cache), expected)
    with pytest.raises(nybble.Error, match="another has filled"):
        nybble.generate(llama(), ids, cache=cache)
    with pytest.raises(nybble.Error, match="one sequence"):
        nybble.generate(model, ids.repeat(2, 1), cache=cache)


def test_norms_may_lie_anywhere_in_a_mapped_file():
    model, ids = model_of("Qwen3", **SIZES).float(), torch.randint(96, (1, 5))
    for weight in (one for name, one in model.named_parameters() if "norm" in name):
        weight.data = torch.cat([torch.zeros(1), weight])[1:]
    assert torch.equal(nybble.generate(model, ids, max_new_tokens=3), model.generate(ids, max_new_tokens=3))


@pytest.mark.filterwarnings("error:generating with Transformers")
def test_a_prompt_of_embeddings(device):
    model = on(device, llama(eos_token_id=None))
    prompt = {
        "inputs_embeds": torch.randn(2, 6, 256).to(model.lm_head.weight.detach()),
        "attention_mask": torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]], device=device),
    }
    for settings in ({"max_new_tokens": 5}, {"max_length": 9}):
        assert torch.equal(nybble.generate(model, **prompt, **settings), model.generate(**prompt, **settings))
