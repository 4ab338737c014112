"""The sampler by itself, beside Transformers' processors."""

import pytest
import torch
import transformers
from nybble import _core


def sample(logits, keys, seen=None, penalty=1.0, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """One row of logits, with each key."""
    rows, seen = (own if own is None else own.repeat(len(keys), 1) for own in (logits, seen))
    tokens, scores = keys.new_empty(len(keys)), rows.new_empty(len(keys), dtype=torch.float32)
    _core.sample(
        _core.SamplingRules(penalty, temperature, top_k, top_p, min_p), rows, seen, keys, tokens, scores
    )
    return tokens.cpu(), scores.cpu()


def filtered(logits, seen, penalty=1.0, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    processors = transformers.LogitsProcessorList([
        transformers.RepetitionPenaltyLogitsProcessor(penalty),
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or len(logits)),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ])  # fmt: skip
    return processors(seen.cpu().nonzero().T, logits.cpu().float()[None])[0]


RULES = [
    {},
    {"top_k": 20, "temperature": 0.7},
    {"top_k": 50, "top_p": 0.8, "penalty": 1.5},
    {"top_k": 1500, "temperature": 3.0, "penalty": 0.8},
    {"top_p": 0.5, "temperature": 1.3},
    {"top_p": 0.9, "min_p": 0.02, "top_k": 10**4},
]


@pytest.mark.parametrize("rules", RULES)
def test_draws_follow_the_distribution(device, rules):
    """Pearson's test, with the rare tokens in one cell."""
    logits, seen, draws = (2 * torch.randn(2503)).to(device), (torch.rand(2503) < 0.3).to(device), 4000
    expected = filtered(logits, seen, **rules).softmax(0) * draws
    counts = sample(logits, torch.arange(draws, device=device), seen, **rules)[0].bincount(minlength=2503)
    assert not counts[expected == 0].any()
    found, wanted = (
        torch.cat([own[expected >= 5], own[expected < 5].sum()[None]]) for own in (counts, expected)
    )
    assert len(wanted) > 5
    assert ((found - wanted).square() / wanted.clamp(min=5)).sum() < len(wanted) + 4 * (
        2 * len(wanted)
    ) ** 0.5


@pytest.mark.parametrize("rules", RULES[1:])
@pytest.mark.parametrize("vocabulary", [7, 1025, 50257])
def test_a_filter_changes_no_tokens_noise(device, rules, vocabulary):
    """So the result is that of an unfiltered draw from what Transformers' filters leave."""
    logits, seen = (3 * torch.randn(vocabulary)).to(device), (torch.rand(vocabulary) < 0.3).to(device)
    keys, left = torch.randint(2**62, [100], device=device), filtered(logits, seen, **rules).to(device)
    assert torch.equal(sample(logits, keys, seen, **rules)[0], sample(left, keys)[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("ties", [3, 3000])
def test_top_k_keeps_all_ties_and_top_p_the_first_of_them(device, dtype, ties):
    logits, keys = torch.full([6000], -1.0, dtype=dtype, device=device), torch.arange(300, device=device)
    logits[: 2 * ties : 2] = 0
    tokens = sample(logits, keys, top_k=2)[0]
    assert (tokens % 2 == 0).all()
    assert ties < tokens.max() < 2 * ties
    assert sample(logits, keys, top_k=2, top_p=1.5 / ties)[0].unique().tolist() == [0, 2]
    assert not sample(logits, keys[:20], top_p=0.0)[0].any()


@pytest.mark.parametrize("vocabulary", [1, 96, 50257])
def test_without_a_temperature_the_first_highest_wins(device, vocabulary):
    logits, seen = torch.randn(vocabulary).round().to(device), (torch.rand(vocabulary) < 0.5).to(device)
    expected = filtered(logits, seen, penalty=2.0)
    token, score = sample(logits, torch.zeros(1, dtype=torch.int64, device=device), seen, 2.0, 0.0)
    assert (token, score) == (expected.argmax(), expected.max())


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("top_k", [0, 5])
def test_what_is_not_finite_shows_and_what_is_masked_is_never_drawn(device, value, top_k):
    logits, keys = torch.full([3000], -torch.inf, device=device), torch.arange(50, device=device)
    assert sample(logits, keys, top_k=top_k)[1].isneginf().all()
    logits[[5, 2999]] = 1
    assert sample(logits, keys, top_k=top_k)[0].unique().tolist() == [5, 2999]
    logits[77] = value
    assert not sample(logits, keys, top_k=top_k)[1].isfinite().any()
