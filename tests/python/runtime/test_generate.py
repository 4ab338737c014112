"""`nybble.generate`, beside Transformers' own."""

import nybble
import pytest
import torch
import transformers
from nybble import _core

from support import llama, model_of

pytestmark = pytest.mark.filterwarnings("error:generating with Transformers")


@pytest.fixture
def model(device):
    model = llama(num_hidden_layers=2, eos_token_id=None).to(
        device, torch.float32 if device == "cpu" else torch.float16
    )
    nybble.quantize_(model)
    return model


def padded(model, lengths=(7, 1, 4)):
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    return (torch.randint(1, 96, mask.shape) * mask).to(model.device), mask.long().to(model.device)


class Recorder:
    def __init__(self):
        self.calls = []

    def put(self, value):
        self.calls.append(value.tolist())

    def end(self):
        self.calls.append("end")


@torch.no_grad()
def test_each_greedy_token_is_the_models_best(model):
    """A near tie may go either way in 16 bits, so this asks for the best but for rounding."""
    ids, mask = padded(model)
    tokens = nybble.generate(model, ids, attention_mask=mask, max_new_tokens=20)
    assert tokens.shape == (3, 27)
    assert torch.equal(tokens[:, :7], ids)
    for row, length in zip(tokens, mask.sum(1), strict=True):
        scores = model(row[None, 7 - length : -1]).logits[0, -20:]
        assert (scores.amax(1) - scores.gather(1, row[7:, None])[:, 0]).max() < 0.02


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_length": 11}, {"max_new_tokens": 1}, {"max_new_tokens": 9, "repetition_penalty": 1.7}],
)
def test_lengths_and_penalties_are_those_of_transformers(settings):
    model = llama(eos_token_id=None, pad_token_id=0).float()
    ids, _ = padded(model)
    assert torch.equal(nybble.generate(model, ids, **settings), model.generate(ids, **settings))


def test_stop_tokens_and_streaming(model):
    ids, mask = padded(model)
    free = nybble.generate(model, ids, attention_mask=mask, max_new_tokens=30)[:, 7:].tolist()
    stops, streamer = [free[0][2], free[1][5], free[2][3]], Recorder()
    found = nybble.generate(
        model,
        ids,
        attention_mask=mask,
        max_new_tokens=30,
        eos_token_id=stops,
        pad_token_id=0,
        streamer=streamer,
    )
    ends = [next(i for i, token in enumerate(row) if token in stops) + 1 for row in free]
    assert found[:, 7:].tolist() == [
        row[:end] + [0] * (max(ends) - end) for row, end in zip(free, ends, strict=True)
    ]
    assert streamer.calls == [ids.tolist(), *found[:, 7:].T.tolist(), "end"]


@pytest.mark.parametrize(
    "settings", [{"top_k": 5}, {"top_k": 0, "top_p": 0.6}, {"top_k": None, "min_p": 0.3}]
)
@torch.no_grad()
def test_samples_follow_the_distribution_of_transformers(model, settings):
    ids = torch.full((3000, 1), 5, device=model.device)
    found = nybble.generate(model, ids, max_new_tokens=1, do_sample=True, temperature=0.5, **settings)[:, 1]
    name, value = list(settings.items())[-1]
    warper = {
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }[name](value)
    expected = warper(ids, model(ids[:1]).logits[0].float() / 0.5).softmax(-1)[0]
    assert torch.equal(found.unique(), expected.nonzero()[:, 0])
    assert (found.bincount(minlength=96) / 3000 - expected).abs().max() < 0.03


def test_a_seed_repeats_and_every_step_draws_anew(model):
    def sample(seed):
        torch.manual_seed(seed)
        ids = torch.ones(2, 3, dtype=torch.int64, device=model.device)
        return nybble.generate(model, ids, max_new_tokens=40, do_sample=True, temperature=1e6, top_k=0)

    assert torch.equal(sample(1), sample(1))
    assert not torch.equal(sample(1), sample(2))
    assert len(sample(1)[0].unique()) > 20


def hooked():
    model = llama()
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: -output)
    return model


@pytest.mark.parametrize(
    ("make", "settings", "reason"),
    [
        (lambda: model_of("Gemma", hidden_size=64, intermediate_size=64), {}, "found GemmaForCausalLM"),
        (lambda: llama(hidden_act="gelu"), {}, "found GELUActivation at model.layers.0.mlp.act_fn"),
        (lambda: llama(head_dim=40), {}, "found 40"),
        (
            lambda: llama(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}),
            {},
            "found dynamic",
        ),
        (hooked, {}, "found some at model.layers.0.mlp"),
        (llama, {"num_beams": 2}, "no setting num_beams"),
        (llama, {"logits_processor": []}, "no setting logits_processor"),
        (llama, {"attention_mask": torch.tensor([[1, 1, 0]])}, "padding on the left"),
    ],
)
def test_anything_else_goes_to_transformers_and_says_so(make, settings, reason):
    model, ids = make(), torch.tensor([[5, 6, 7]])
    with pytest.warns(UserWarning, match=f"generating with Transformers, not the fused decoder: .*{reason}"):
        found = nybble.generate(model, ids, max_new_tokens=4, **settings)
    assert torch.equal(found, model.generate(ids, max_new_tokens=4, **settings))


def test_bad_tokens_are_refused():
    with pytest.raises(nybble.Error, match="from 0 to 95, found 96"):
        nybble.generate(llama(), torch.tensor([[5, 96]]))
    with pytest.raises(nybble.Error, match=r"found \[1, 0\]"):
        nybble.generate(llama(), torch.zeros(1, 0, dtype=torch.int64))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("choices", [1, 96, 50257])
def test_the_first_highest_score_wins(device, dtype, choices):
    scores = torch.randn(5, choices, device=device).to(dtype)
    scores[1], scores[2], scores[3, -1], scores[4, choices // 2] = (
        -torch.inf,
        -scores[2].round().abs(),
        9,
        -torch.nan,
    )
    tokens, found = torch.empty(5, dtype=torch.int64, device=device), torch.empty(5, device=device)
    scratch = torch.zeros(5, 2, dtype=torch.int64, device=device)
    _core.argmax(scores, tokens, found, scratch)
    assert torch.equal(tokens, scores.argmax(1))
    torch.testing.assert_close(found, scores.amax(1).float(), rtol=0, atol=0, equal_nan=True)
    assert not scratch.any()
