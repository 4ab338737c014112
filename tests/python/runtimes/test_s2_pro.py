"""Fish Speech's own model and loop, from PyPI. That release has S2-Pro's modules, and an older sampler."""

import json
from types import SimpleNamespace

import nybble
import pytest
import torch
from fish_speech.models.text2semantic import inference
from fish_speech.models.text2semantic.llama import DualARModelArgs, DualARTransformer
from nybble._runtime.fish import _Draw, _likeliest, _Sampler

from support import relative_error, run, tensors_of, write_checkpoint

FIRST, LAST, END, CODEBOOKS = 384, 511, 7, 4
NO_AUDIO = {"audio_masks": None, "audio_parts": None}


def fish(**options):
    sizes = {
        "vocab_size": 512, "dim": 128, "n_layer": 2, "n_fast_layer": 2, "n_head": 4, "n_local_heads": 2,
        "head_dim": 64, "intermediate_size": 256, "codebook_size": 128, "num_codebooks": CODEBOOKS,
        "max_seq_len": 48, "attention_qk_norm": True, "fast_attention_qk_norm": False,
        "initializer_range": 0.08,
    }  # fmt: skip
    tokenizer = SimpleNamespace(
        semantic_begin_id=FIRST,
        semantic_end_id=LAST,
        semantic_id_to_token_id=dict(enumerate(range(FIRST, LAST + 1))),
        get_token_id=lambda _: END,
    )
    return DualARTransformer(DualARModelArgs(**sizes | options), tokenizer).eval()


def prompt_of(frames=6):
    """Text, and then sound."""
    prompt = torch.randint(128, (1 + CODEBOOKS, frames))
    prompt[0, frames // 2 :] = FIRST + prompt[1, frames // 2 :]
    return prompt


@torch.no_grad()
def their_logits(model, frames, start):
    """For each frame from `start` on, those of both stacks, given the frames' own codes."""
    with torch.device(frames.device):
        model.setup_caches(1, model.config.max_seq_len, model.embeddings.weight.dtype)
        for index in range(start, frames.shape[1]):
            output = model.forward_generate(frames[None, :, :index], torch.arange(index))
            inputs = [output.hidden_states, *model.fast_embeddings(frames[1:-1, index])[:, None]]
            fast = [model.forward_generate_fast(x, torch.tensor([at])) for at, x in enumerate(inputs)]
            yield output.logits.flatten(), [one.flatten() for one in fast[1:]]


@pytest.mark.parametrize(
    "options", [{"scale_codebook_embeddings": True}, {"tie_word_embeddings": False, "fast_dim": 256}]
)
def test_greedy_frames_are_those_of_its_own_modules(options, device):
    model = fish(**options).to(device, torch.float32 if device == "cpu" else torch.float16)
    nybble.quantize_(model, policy="w4a16_both_stacks")
    assert isinstance(model.fast_layers[1].feed_forward.w2, nybble.Linear)
    prompt, slack = prompt_of().to(device), 1e-4 if device == "cpu" else 0.03
    frames = nybble.FishDecoder(model).generate(
        model=model, prompt=prompt, max_new_tokens=12, top_k=1, **NO_AUDIO
    )
    assert frames.shape == (1 + CODEBOOKS, 18)
    assert torch.equal(frames[:, :6], prompt)
    for (token, first, *codes), (slow, fast) in zip(
        frames.T[6:], their_logits(model, frames, 6), strict=True
    ):
        assert first == token - FIRST
        assert slow[token] >= slow[[*range(FIRST, LAST + 1), END]].max() - slack
        assert all(scores[code] >= scores.max() - slack for code, scores in zip(codes, fast, strict=True))


def test_draws_have_the_distribution_of_its_sampler():
    logits, settings = 2 * torch.randn(12), torch.tensor([0.7, 0.8, 1])
    expected = inference.logits_to_probs(logits.clone(), *settings)
    sampler, likeliest = _Sampler(_Draw(0.7, 0.8, 12), 4001, logits.device), _likeliest(logits[None], 12)
    sampler.begin_frame()
    draws = torch.cat([sampler(likeliest, draw) for draw in range(4000)])
    found = torch.bincount(draws, minlength=12) / len(draws)
    assert 1 < (expected > 0).sum() < 12
    assert torch.equal(found > 0, expected > 0)
    assert (found - expected).abs().max() < 0.03


def test_it_stops_at_the_end_token_and_at_the_context():
    model, prompt = fish(), prompt_of()
    assert nybble.FishDecoder(model).generate(prompt=prompt, top_k=1).shape[1] == 48
    first = nybble.FishDecoder(model).generate(prompt=prompt, max_new_tokens=1, top_k=1)[0, -1]
    model.embeddings.weight.data[END] = 2 * model.embeddings.weight[first]
    assert nybble.FishDecoder(model).generate(prompt=prompt, top_k=1)[0, 6:].tolist() == [END]


def test_bad_arguments_are_named():
    decoder = nybble.FishDecoder(model := fish())
    for message, arguments in (
        ("a prompt of", {"prompt": prompt_of(48)}),
        ("codes below 128", {"prompt": prompt_of() + 128}),
        ("top_p up to 1", {"top_p": 2}),
        ("no audio_parts", {"audio_parts": torch.ones(1)}),
        ("no model", {"model": fish()}),
    ):
        with pytest.raises(nybble.Error, match=message):
            decoder.generate(**{"prompt": prompt_of()} | arguments)
    model.fast_output.weight.data[3, 3] = torch.nan
    with pytest.raises(nybble.Error, match="finite logits"):
        decoder.generate(prompt=prompt_of())


@pytest.mark.filterwarnings("ignore:.*own loader expects")
def test_a_calibrated_model_is_saved_and_runs_in_its_own_loop(tmp_path):
    model = fish().bfloat16()
    source = write_checkpoint(tmp_path / "bf16", model.state_dict(), {"model_type": "dual_ar"})
    (source / "codec.pth").write_bytes(b"the codec")
    inputs = [prompt_of(32)[None] for _ in range(4)]
    model.forward = model.forward_generate
    nybble.quantize_(model, policy="w4a16_slow_transformer", method="calibrated", calibration=inputs)
    model.setup_caches(1, 48)
    nybble.save(model, folder := tmp_path / "out", dialect="s2-pro", source=source)
    assert (folder / "codec.pth").read_bytes() == b"the codec"
    assert json.loads((folder / "config.json").read_text()) == {"model_type": "dual_ar"}
    assert not any("cache" in name for name in tensors_of(folder))

    (twin := fish().bfloat16()).setup_caches(1, 48)
    nybble.load_into(twin, folder, activations="checkpoint")  # A W4A16 preset rounds no activations.
    settings = {"max_new_tokens": 5, "temperature": 0.7, "top_p": 0.01, "repetition_penalty": 1} | NO_AUDIO
    prompt = prompt_of()
    assert torch.equal(*(inference.generate(model=one, prompt=prompt, **settings) for one in (model, twin)))


def test_w4a4_presets_still_round_activations(tmp_path):
    model, x = fish().bfloat16(), torch.randn(1, 128).bfloat16()
    source = write_checkpoint(tmp_path / "bf16", model.state_dict())
    errors = {}
    for policy in ("w4a4_all", "w4a16_all"):
        assert run("quantize", source, tmp_path / policy, "--policy", policy, "--dialect", "s2-pro") == 0
        layer = (
            nybble.load_into(fish().bfloat16(), tmp_path / policy, activations="checkpoint")
            .layers[0]
            .feed_forward.w1
        )
        errors[policy] = relative_error(layer(x), x.float() @ layer.dequantize().T)
    assert errors["w4a16_all"] < 0.005 < 0.05 < errors["w4a4_all"]


def test_a_budget_reads_its_dataclass():
    with torch.inference_mode():
        model, inputs = fish(), [prompt_of(16)[None]]
        model.forward = model.forward_generate
        policy = {"rules": [{"modules": ["layers.*"]}], "budget": 6.5}
        report = nybble.quantize_(model, policy=policy, calibration=inputs)
    assert {layer.format for layer in report.layers} == {"nvfp4", "fp8"}
