"""What a process that generates for days, from many threads, depends on."""

import math
from concurrent.futures import ThreadPoolExecutor

import nybble
import pytest
import torch
from nybble._runtime import attention

from support import fused_logits, model_of, packed_llama, relative_error

PROMPT = torch.arange(3, 9)[None]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_sample": True},
        {"do_sample": True, "top_k": 0, "top_p": 0.5},
        {"repetition_penalty": 1.5},
        {"num_beams": 2},
    ],
)
@pytest.mark.filterwarnings("ignore:generating with Transformers")
def test_one_nan_among_the_logits_is_an_error(device, settings):
    model = packed_llama().to(device)
    model.lm_head.weight.data[50, 0] = math.nan
    with pytest.raises(nybble.Error, match="found NaN"):
        nybble.generate(model, PROMPT.to(device), max_new_tokens=3, **settings)


def test_a_nan_in_a_later_step_is_an_error_and_the_next_call_works(device):
    model, prompt = packed_llama().to(device), PROMPT.to(device)
    expected = nybble.generate(model, prompt, max_new_tokens=6, eos_token_id=None)
    table = model.model.embed_tokens.weight.data
    token = next(token for token in expected[0, 6:-1].tolist() if token not in PROMPT)
    row, table[token] = table[token].clone(), math.nan
    with pytest.raises(nybble.Error, match="found NaN"):
        nybble.generate(model, prompt, max_new_tokens=6, eos_token_id=None)
    table[token] = row
    assert torch.equal(nybble.generate(model, prompt, max_new_tokens=6, eos_token_id=None), expected)


@pytest.mark.filterwarnings("ignore:Using the model-agnostic")
def test_the_default_length_is_as_in_transformers():
    model = model_of(
        "Llama", hidden_size=64, intermediate_size=64, max_position_embeddings=16, eos_token_id=None
    ).float()
    assert torch.equal(nybble.generate(model, PROMPT), model.generate(PROMPT))


def test_four_threads_generate_at_once(device):
    model = packed_llama().to(device)

    def answer(index):
        return nybble.generate(
            model,
            (PROMPT + index).to(device),
            max_new_tokens=12,
            do_sample=index % 2 == 1,
            top_p=0.0,
            eos_token_id=None,
        )

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(answer, range(0, 40 if device == "cuda" else 8)))
    assert all(torch.equal(tokens, answer(index)) for index, tokens in enumerate(found))


@pytest.mark.gpu
def test_calls_keep_no_memory():
    model, reserved = packed_llama().cuda(), []
    for call in range(40):
        with torch.inference_mode(call % 2 == 0):
            nybble.generate(model, PROMPT.cuda(), max_new_tokens=4, do_sample=True)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[3]


def sliding(window):
    return model_of("Mistral", hidden_size=64, intermediate_size=64, sliding_window=window)


@pytest.mark.parametrize("window", [1, 5, 8, 20])
def test_a_window_over_many_chunks_of_queries(window, monkeypatch):
    monkeypatch.setattr(attention, "_QUERIES", 8)
    model, ids = sliding(window).float(), torch.randint(96, (2, 30))
    assert relative_error(fused_logits(model, ids, prompt=29), model(ids).logits.detach()) < 1e-5


@pytest.mark.gpu
def test_a_windows_memory_grows_with_the_prompt_and_no_faster():
    model, peaks = sliding(256).cuda(), []
    for tokens in (8000, 80000):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        nybble.generate(model, torch.ones(1, tokens, dtype=torch.int64, device="cuda"), max_new_tokens=1)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] < 11 * peaks[0]


def test_a_decoder_follows_a_loaded_state(device):
    model, other = packed_llama().to(device), packed_llama(activations="fp8").to(device)
    decoder, x = nybble.Decoder.from_model(model, capacity=8), torch.randn(4, 256, device=device).bfloat16()
    model.load_state_dict(other.state_dict())
    assert torch.equal(decoder.prefill([x])[0], nybble.Decoder.from_model(other, capacity=8).prefill([x])[0])
