"""A screened head gives the full head's highest logits, bit for bit, whatever its weights."""

import nybble
import pytest
import torch
from nybble import _core
from nybble._runtime import head

from support import llama


@pytest.fixture(autouse=True)
def _can_screen(device):
    if device == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")


def screened_and_full(x, weight, top_k, seen=None):
    codes = weight.new_empty(_core.screen_bytes(weight, len(x)), dtype=torch.uint8)
    found, full = x.new_empty(2, len(x), len(weight))
    _core.make_screen(weight, codes)
    _core.screened_logits(x, weight, codes, seen, top_k, found)
    _core.fused_linear(x, full, [_core.Projection.dense(weight, None)])
    return found.float(), full.float()


def assert_exact_at_the_top(x, weight, top_k, seen=None):
    """Returns the share of logits that differ."""
    found, full = screened_and_full(x, weight, top_k, seen)
    seen = torch.zeros_like(full, dtype=torch.bool) if seen is None else seen
    floor = full.masked_fill(seen | full.isnan(), -torch.inf).topk(top_k).values[:, -1:]
    is_exact = (found == full) | (found.isnan() & full.isnan())
    assert (is_exact | (~seen & (full < found) & (found < floor))).all()
    return 1 - is_exact.float().mean()


@pytest.mark.parametrize(("tokens", "top_k"), [(1, 1), (1, 50), (3, 5), (7, 1), (16, 2)])
@pytest.mark.parametrize(("rows", "cols"), [(20011, 64), (9000, 576)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_most_rows_are_ruled_out(device, tokens, top_k, rows, cols, dtype):
    x, weight = torch.randn(tokens, cols).to(device, dtype), (torch.randn(rows, cols) / 20).to(device, dtype)
    assert assert_exact_at_the_top(x, weight, top_k) > 0.7
    assert assert_exact_at_the_top(x, weight, top_k, (torch.rand(tokens, rows) < 0.002).to(device)) > 0.7


def errors_along_the_input(x, weight):
    """Rounding moves each logit as far as the bound allows, and the truly highest ones down."""
    x.copy_(x[0].sign())
    weight.mul_(0).add_(torch.rand(len(weight), 1).sub(0.5).sign() * 0.49 * x[0])[:, 0] = 127 * x[0, 0]
    weight[:, 1:3] += torch.randint(30, (len(weight), 2)) * x[0, 1:3]


def input_that_rounds_away(x, weight):
    x.fill_(2**-16)[:, 0] = 1
    weight.copy_(torch.randint(-1, 2, (len(weight), 1)) * 127)[:, 0] = 0


HARD = {
    "errors along the input": errors_along_the_input,
    "an input that rounds away": input_that_rounds_away,
    "equal rows": lambda x, weight: weight.copy_(weight[0].clone()),
    "nearly equal rows": lambda x, weight: weight.mul_(0.004).add_(torch.randn(weight.shape[1])),
    "outliers": lambda x, weight: (x[:, 3].mul_(1e4), weight[:, 9].mul_(300)),
    "rows of every size": lambda x, weight: weight.mul_(2.0 ** torch.randint(-140, 100, (len(weight), 1))),
    "underflow": lambda x, weight: (x.mul_(1e-20), weight.mul_(1e-20)),
    "a subnormal input": lambda x, weight: (x.mul_(1e-39), weight.mul_(1e30)),
    "overflow": lambda x, weight: (x.mul_(1e19), weight.mul_(1e19)),
    "zeros": lambda x, weight: (x[0].zero_(), weight[::2].zero_()),
    "a NaN weight": lambda x, weight: weight[1234, 5].fill_(torch.nan),
    "an infinite weight": lambda x, weight: weight[77, 0].fill_(torch.inf),
    "an infinite input": lambda x, weight: x[1, 7].fill_(-torch.inf),
}


@pytest.mark.parametrize("case", HARD)
@pytest.mark.parametrize("top_k", [1, 20])
def test_any_weights(device, case, top_k):
    x, weight = torch.randn(2, 320), torch.randn(3001, 320)
    HARD[case](x, weight)
    for dtype in [torch.bfloat16] + [torch.float32] * (device == "cpu"):
        assert_exact_at_the_top(x.to(device, dtype), weight.to(device, dtype), top_k)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repetition_penalty": 1.4},
        {"do_sample": True, "top_k": 20, "top_p": 0.9, "repetition_penalty": 0.7},
        {"do_sample": True, "prompt_lookup_num_tokens": 3, "repetition_penalty": 1.1},
    ],
)
def test_generate_gives_the_same_tokens_and_follows_a_changed_head(device, settings, monkeypatch):
    monkeypatch.setitem(head._PAYS_FROM, device, (0, 0))
    model, calls, screened = llama(vocab_size=5000).to(device, torch.bfloat16), [], _core.screened_logits
    monkeypatch.setattr(_core, "screened_logits", lambda *given: calls.append(screened(*given)))

    def tokens(screen):
        monkeypatch.setenv("NYBBLE_SCREEN", screen)
        torch.manual_seed(1)
        ids = torch.tensor([[5, 6, 7], [9, 9, 4000]], device=device)
        return nybble.generate(model, ids, max_new_tokens=30, eos_token_id=None, **settings)

    expected = tokens("0")
    assert not calls
    assert torch.equal(tokens("1"), expected)
    assert calls
    model.lm_head.weight.data.neg_()
    assert torch.equal(tokens("1"), tokens("0"))


def test_a_screen_that_rules_out_too_little_is_dropped(device, monkeypatch):
    monkeypatch.setitem(head._PAYS_FROM, device, (0, 0))
    model, ids = (
        llama(vocab_size=5000, tie_word_embeddings=False).to(device, torch.bfloat16),
        torch.tensor([[5, 6]], device=device),
    )
    heads, prepare = [], head.Head.prepare
    monkeypatch.setattr(head.Head, "prepare", lambda own: prepare(heads.append(own) or own))
    nybble.generate(model, ids, max_new_tokens=40, eos_token_id=None)
    model.lm_head.weight.data += 5 * torch.randn(256, device=device)
    found = nybble.generate(model, ids, max_new_tokens=40, eos_token_id=None)
    assert [own.signature != 0 for own in heads] == [True, False]
    monkeypatch.setenv("NYBBLE_SCREEN", "0")
    assert torch.equal(found, nybble.generate(model, ids, max_new_tokens=40, eos_token_id=None))
