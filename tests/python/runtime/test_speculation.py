"""Speculation gives what plain generation gives, whatever the drafts are."""

import copy
import gc
import weakref
from collections import defaultdict

import nybble
import pytest
import torch
import transformers
from drafts import with_mtp_block
from fused_families import CASES, telling
from nybble._runtime import own_step, replay, session
from nybble._runtime.network import Network
from nybble._runtime.speculation import lookup, models, pacer, rounds
from nybble._runtime.speculation.text import Text

import architectures
from support import llama, model_of, set_activations, with_extras

pytestmark = pytest.mark.filterwarnings("error:generating with Transformers")

LOOKUP = {"prompt_lookup_num_tokens": 4}
FREE = {"max_new_tokens": 24, "eos_token_id": None, "pad_token_id": 0}


def packed(model, device="cpu"):
    model = model.to(device, torch.float32 if device == "cpu" else torch.bfloat16)
    nybble.quantize_(model, "mxfp4" if model.config.model_type == "gpt_oss" else "nvfp4")
    return model


def of_family(case, device="cpu"):
    name, changes = CASES.get(case, (case, {}))
    return packed(telling(architectures.build(name, **changes, tie_word_embeddings=False)), device)


def nearly(model):
    """An assistant that is right about half of the time."""
    twin = copy.deepcopy(model)
    twin.lm_head.weight = torch.nn.Parameter(
        model.lm_head.weight * (1 + torch.randn_like(model.lm_head.weight) / 4)
    )
    return twin


def batch(device="cpu", lengths=(9, 1, 4), tokens=90):
    mask = (torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]).long()
    return {
        "input_ids": (torch.randint(3, tokens, mask.shape) * mask).to(device),
        "attention_mask": mask.to(device),
    }


@pytest.fixture
def lengths(monkeypatch):
    """Takes the pacer's place, and asks for every order of long drafts, short ones and pauses."""
    generator = torch.Generator().manual_seed(0)

    def next_length(own, levels, most):
        length = [0, 0, *own._lengths][torch.randint(len(own._lengths) + 2, [], generator=generator)]
        own.paused = 0 if length else own.paused + 1
        return length

    monkeypatch.setattr(pacer.Pacer, "next_length", next_length)


@pytest.fixture
def guesses(monkeypatch):
    """How many were made and how many were right, in each round of each sequence."""
    seen, record = [], pacer.Pacer.record

    def recording(own, level, made, right):
        seen.extend([(made, right)] * bool(made))
        record(own, level, made, right)

    monkeypatch.setattr(pacer.Pacer, "record", recording)
    return seen


@pytest.fixture(params=["in step", "one ahead"])
def pace(request, monkeypatch):
    """On a GPU a round starts before the host has seen the last one. Here the CPU does likewise."""

    def one_ahead(_, steps, outbox):
        sent = outbox.clone()
        for _, step in steps:
            step()
            yield sent
            sent = outbox.clone()
        yield sent

    if request.param == "one ahead":
        monkeypatch.setattr(replay.Loop, "run", one_ahead)


@pytest.mark.parametrize("case", ["llama", *CASES])
def test_greedy_tokens_are_the_plain_ones_in_every_family(case, lengths, guesses):
    model, inputs = of_family(case), batch() | FREE | {"repetition_penalty": 1.3}
    found = nybble.generate(model, **inputs, assistant_model=nearly(model), num_assistant_tokens=5)
    assert torch.equal(found, nybble.generate(model, **inputs))
    assert any(0 < right < made for made, right in guesses)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_so_are_they_in_16_bits_where_logits_tie(dtype, lengths):
    model, inputs = llama(num_hidden_layers=2).to(dtype), batch(lengths=[5]) | FREE | {"max_new_tokens": 200}
    nybble.quantize_(model)
    assert torch.equal(
        nybble.generate(model, **inputs, assistant_model=model), nybble.generate(model, **inputs)
    )


@pytest.mark.parametrize("case", ["llama", *CASES])
@pytest.mark.parametrize("sequences", [1, 2])
@torch.no_grad()
def test_the_cpu_verifies_its_longest_draft_with_a_plain_steps_bits(case, sequences):
    model = of_family(case)
    network, decoder = Network(model), nybble.Decoder.from_model(model, capacity=32, sequences=sequences)
    ids = torch.randint(3, 90, (sequences, pacer.Costs.of(network, None, sequences).longest + 1))
    assert ids.shape[1] > 3

    def logits(tokens):
        x = network.body.embed_tokens(tokens)
        return network.logits(decoder.step(x, network.side(x, tokens)))

    decoder.cache = decoder.new_cache(sequences, rollback=ids.shape[1])
    at_once = logits(ids)
    decoder.reset()
    assert torch.equal(at_once, torch.cat([logits(one) for one in ids.split(1, 1)], 1))


@pytest.mark.gpu
@pytest.mark.parametrize(("sequences", "context"), [(1, 5), (1, 700), (2, 250), (1, 2500)])
@pytest.mark.parametrize(
    ("packs_head", "mode"),
    [(False, "auto"), (True, "auto"), (False, "fp8"), (False, "mxfp4"), (False, "rotated")],
)
@torch.no_grad()
def test_so_does_a_gpu_for_a_dense_model(sequences, context, packs_head, mode):
    """It is wide enough for its layers to have other plans for other numbers of tokens."""
    shape = {
        "hidden_size": 2560,
        "intermediate_size": 4096,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
    }
    model = packed(
        model_of("Llama", **shape, head_dim=128, num_hidden_layers=2, vocab_size=20000),
        "cuda",
    )
    if mode == "rotated":
        for layer in model.modules():
            if isinstance(layer, nybble.Linear):
                with_extras(layer, 8)
    else:
        set_activations(model, mode)
    if packs_head:
        model.lm_head = nybble.Linear.from_float(model.lm_head)
    network, decoder = (
        Network(model),
        nybble.Decoder.from_model(model, capacity=context + 16, sequences=sequences),
    )
    x = torch.randn(sequences, context + 16 // sequences, 2560, device="cuda", dtype=torch.bfloat16)
    decoder.prefill(list(x[:, :context]))
    expected = torch.cat([network.logits(decoder.step(one)) for one in x[:, context:].split(1, 1)], 1)
    for tokens in (2, 4, 7, 16 // sequences):
        decoder.cache.truncate(torch.tensor(context))
        assert torch.equal(
            network.logits(decoder.step(x[:, context : context + tokens])), expected[:, :tokens]
        ), tokens


@pytest.mark.parametrize("source", ["lookup", "assistant", "mtp"])
@torch.no_grad()
def test_each_token_is_the_best_but_for_rounding(source, device, lengths, tmp_path):
    """On a GPU, the last bits of a hybrid's row depend on how many rows there are."""
    model = with_mtp_block("qwen3_5_text", tmp_path, device_map=device)
    drafting = {"lookup": LOOKUP, "assistant": {"assistant_model": model}, "mtp": {"use_mtp": True}}[source]
    ids = architectures.prompt(7).to(device)
    for _ in range(2):  # The second call finds the first one's graphs.
        tokens = nybble.generate(model, ids, **FREE, **drafting)
        scores = model(tokens[:, :-1]).logits[0, 6:].float()
        assert (scores.amax(1) - scores.gather(1, tokens[0, 7:, None])[:, 0]).max() < 0.1


@pytest.mark.parametrize("case", ["gemma3", "qwen3_5"])
@pytest.mark.parametrize("settings", [{}, {"do_sample": True, "top_k": 20}, {"do_sample": True, "top_k": 0}])
def test_a_model_that_drafts_for_itself_is_always_right(case, settings, lengths, guesses, pace):
    """So its cache follows the text through rejections and pauses, and it draws with the model's noise."""
    model = of_family(case)
    nybble.generate(model, **batch(), **FREE | {"max_new_tokens": 60}, **settings, assistant_model=model)
    assert len(guesses) > 10
    assert all(made == right for made, right in guesses)


@pytest.mark.parametrize("new_tokens", [1, 2, 3, 30])
def test_stops_and_limits_fall_within_drafts(new_tokens, lengths, pace):
    model, inputs = of_family("qwen3_5"), batch() | FREE | {"max_new_tokens": new_tokens}
    free = nybble.generate(model, **inputs | {"max_new_tokens": 30})[:, 9:].tolist()
    inputs["eos_token_id"] = [free[0][2], free[1][17], 10**6]
    streamed = []

    class Streamer:
        put, end = streamed.append, lambda _: streamed.append("end")

    found = nybble.generate(model, **inputs, assistant_model=model, streamer=Streamer())
    assert torch.equal(found, nybble.generate(model, **inputs))
    assert torch.equal(torch.stack(streamed[1:-1], 1), found[:, 9:])


@pytest.mark.parametrize("source", ["lookup", "assistant"])
@pytest.mark.parametrize("choice", [{"top_k": 0}, {"top_k": 4, "top_p": 0.9, "repetition_penalty": 2.0}])
@torch.no_grad()
def test_samples_follow_the_models_distribution(source, choice, guesses, monkeypatch):
    """Pearson's test on whole continuations, against probabilities from Transformers' own processors."""
    monkeypatch.setattr(pacer.Pacer, "next_length", lambda *_: 2)
    words, depth, draws = 5, 4, 6000
    model, prompt = llama(vocab_size=words, bos_token_id=0).float(), torch.tensor([[1, 2, 3, 1, 1, 2]])
    texts = torch.cat(
        [prompt.expand(words**depth, -1), torch.cartesian_prod(*[torch.arange(words)] * depth)], 1
    )
    processors = transformers.LogitsProcessorList([
        transformers.RepetitionPenaltyLogitsProcessor(choice.get("repetition_penalty", 1.0)),
        transformers.TopKLogitsWarper(choice["top_k"] or words),
        transformers.TopPLogitsWarper(choice.get("top_p", 1.0)),
    ])  # fmt: skip
    logits, expected = model(texts).logits, torch.full([len(texts)], float(draws))
    for end in range(6, 6 + depth):
        expected *= (
            processors(texts[:, :end], logits[:, end - 1]).softmax(1).gather(1, texts[:, end, None])[:, 0]
        )

    drafting = LOOKUP if source == "lookup" else {"assistant_model": llama(vocab_size=words).float()}
    settings = FREE | choice | drafting | {"max_new_tokens": depth, "do_sample": True}
    found = nybble.generate(model, prompt.expand(draws, -1), **settings)[:, 6:]
    counts = (found @ words ** torch.arange(depth).flip(0)).bincount(minlength=len(texts))
    assert not counts[expected == 0].any()
    common = expected >= 5
    cells = int(common.sum())
    assert cells > 50
    assert ((counts - expected).square() / expected)[common].sum() < cells + 4 * (2 * cells) ** 0.5
    assert {right for _, right in guesses} >= {0, 1, 2}


@pytest.mark.parametrize("source", ["lookup", "assistant"])
def test_a_seed_gives_the_tokens_that_it_gives_without_drafts(source, lengths, pace):
    model, inputs = (
        of_family("qwen3_5"),
        batch() | FREE | {"do_sample": True, "top_p": 0.8, "repetition_penalty": 1.2},
    )
    found = []
    for drafting in ({}, LOOKUP if source == "lookup" else {"assistant_model": nearly(model)}):
        torch.manual_seed(3)
        found.append(nybble.generate(model, **inputs, **drafting))
    assert torch.equal(*found)


def test_logits_that_are_not_finite_are_an_error(device):
    model = packed(llama(tie_word_embeddings=False), device)
    ids = torch.tensor([[5, 6, 7]], device=device)
    second = nybble.generate(model, ids, **FREE)[0, 3]
    model.model.embed_tokens.weight.data[second] = torch.nan
    with pytest.raises(nybble.Error, match="expected finite logits"):
        nybble.generate(model, ids, **FREE, **LOOKUP)


def test_a_seed_repeats(device):
    model, inputs = packed(llama(), device), batch(device) | FREE | LOOKUP | {"do_sample": True}

    def sample(seed):
        torch.manual_seed(seed)
        return nybble.generate(model, **inputs)

    assert torch.equal(sample(1), sample(1))
    assert not torch.equal(sample(1), sample(2))


@pytest.mark.parametrize("source", ["lookup", "assistant", "mtp"])
def test_a_conversation_keeps_its_cache(source, lengths, guesses, pace, tmp_path):
    model, cache = with_mtp_block("qwen3_5_text", tmp_path, dtype=torch.float32), nybble.Cache()
    drafting = {"lookup": LOOKUP, "assistant": {"assistant_model": model}, "mtp": {"use_mtp": True}}[source]
    ids, settings, held = architectures.prompt(70), FREE | {"max_new_tokens": 12}, 0
    for turn in range(5):
        stop = int(nybble.generate(model, ids, **settings)[0, -4])
        expected = nybble.generate(model, ids, **settings | {"eos_token_id": stop})
        given = settings | {"eos_token_id": stop} | (drafting if turn != 2 else {})
        assert torch.equal(nybble.generate(model, ids, **given, cache=cache), expected)
        assert cache.reused == held
        ids, held = torch.cat([expected, architectures.prompt(3)], 1), expected.shape[1] - 1
    assert source != "assistant" or all(made == right for made, right in guesses)


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_5_moe", "qwen3_next"])
@pytest.mark.parametrize("policy", [None, [{"modules": "mtp.layers.*", "format": "fp8"}, {}]])
@torch.no_grad()
def test_the_mtp_block_computes_what_its_modules_in_transformers_do(
    name, policy, lengths, tmp_path, monkeypatch
):
    model, reference = with_mtp_block(name, tmp_path, policy=policy, dtype=torch.float32, reference=True)
    drafts, guess = [], models.Mtp.guess

    def recording(own, text, length, pick):
        own.network.head, logits = model.lm_head, []
        draft = guess(own, text, length, lambda row, place: pick(logits.append(row) or row, place))
        drafts.extend(
            [(text.tokens[:1, : text.lengths[0]].clone(), draft[:1, 1:], torch.cat(logits, 1)[0])]
            if length
            else []
        )
        return draft

    monkeypatch.setattr(models.Mtp, "guess", recording)
    inputs = batch(lengths=(2, 5)) | FREE
    assert torch.equal(nybble.generate(model, **inputs, use_mtp=True), nybble.generate(model, **inputs))
    errors = torch.cat([
        (logits - (expected := reference(text, draft))).norm(dim=1) / expected.norm(dim=1)
        for text, draft, logits in drafts
    ])  # fmt: skip
    assert len(errors) > 12
    assert errors.quantile(0.8) < 0.08  # The block is in FP8, and a router's choice may flip.


def test_lookup_takes_the_longest_match_and_goes_round_at_the_end():
    rows = {
        "abcXzbcYabc": ("Xzbc", 3),
        "qaYbcZpaXbcWpaVbc": ("WpaV", 2),
        "xyababab": ("abab", 4),
        "zaa": ("aaaa", 1),
        "ab": ("bbbb", 0),
    }
    text, drafter = Text(len(rows), 32, torch.device("cpu")), lookup.Lookup(5, torch.device("cpu"))
    text.begin(torch.tensor([list(row.rjust(20).encode()) for row in rows]), list(map(len, rows)))
    drafter._draft, levels = (
        torch.zeros(len(rows), 5, dtype=torch.int64),
        torch.zeros(len(rows), dtype=torch.int64),
    )
    drafter.look_ahead(text, levels)
    found, levels = (
        [bytes(row[1:]).decode() for row in drafter.guess(text, 3, None).tolist()],
        levels.tolist(),
    )
    assert list(zip(found, levels, strict=True)) == list(rows.values())


def rounds_of(costs, priors, is_right, count=1000):
    """The tokens that so many rounds give, their cost, and the last draft's length."""
    own, tokens, spent = pacer.Pacer(priors, costs, 15), 0, 0.0
    for index in range(count):
        paused, length = own.paused, own.next_length([0], 10**6)
        own.record(0, made := length + (not costs.drafting), right := made * is_right(index))
        tokens += 1 + min(right, length)
        spent += 1 + length * sum(costs[:2]) + bool(length) * paused * costs.verifying * costs.drafting
    return tokens, spent, length


@pytest.mark.parametrize(
    "costs", [(0.045, 0), (0.045, 0.15), (0.165, 0.45), (0.3, 0), (0.3, 0.2), (0.3, 1.0)]
)
def test_useless_drafts_stop_and_good_ones_grow(costs):
    costs = pacer.Costs(*costs)
    tokens, spent, _ = rounds_of(costs, [0.7], lambda _: False)
    assert spent < 1.05 * tokens
    assert rounds_of(costs, [0.7], lambda _: True)[2] == (15 if sum(costs[:2]) < 1 else 0)
    if costs.verifying * costs.drafting < 0.01:
        assert rounds_of(costs, [0.7], lambda index: index > 500)[2] == 15


@pytest.mark.parametrize(("screen", "pays"), [("0", True), ("1", False)])
def test_an_assistant_must_beat_steps_that_have_a_screen(screen, pays, guesses, monkeypatch):
    """The head is nearly all of either model, and the assistant's is half as large, as a screen is."""
    monkeypatch.setenv("NYBBLE_SCREEN", screen)
    monkeypatch.setitem(pacer._ROW_COSTS, "cpu", (0.05, 0.05))
    sizes = {"vocab_size": 1 << 15, "intermediate_size": 64}
    model, assistant = (model_of("Llama", hidden_size=width, **sizes) for width in (256, 128))
    for own in (model, assistant):
        nybble.quantize_(own)
    nybble.generate(model, **batch(lengths=[5]) | FREE | {"max_new_tokens": 32}, assistant_model=assistant)
    assert bool(guesses) == pays


@pytest.mark.parametrize("longest", [0, 3, 7])
def test_no_draft_is_longer_than_can_be_verified_exactly(longest):
    assert rounds_of(pacer.Costs(0.05, 0.05, longest), [0.7], lambda _: True)[2] == longest


@pytest.mark.parametrize("source", ["lookup", "assistant", "mtp"])
def test_a_graph_could_hold_every_round(source, lengths, tmp_path, monkeypatch):
    """Rounds of one length make the same operations, and none of them needs the host."""
    model, traces, stock = (
        with_mtp_block("qwen3_5_moe_text", tmp_path),
        defaultdict(list),
        rounds.Rounds._round,
    )
    drafting = {"lookup": LOOKUP, "assistant": {"assistant_model": model}, "mtp": {"use_mtp": True}}[source]

    def traced(own, parts, length):
        with own_step._Trace(torch.device("cpu")) as trace:
            stock(own, parts, length)
        traces[length].append(trace)

    monkeypatch.setattr(rounds.Rounds, "_round", traced)
    sampled = {
        "do_sample": True,
        "top_p": 0.9,
        "min_p": 0.01,
        "repetition_penalty": 1.2,
        "max_new_tokens": 60,
    }
    nybble.generate(model, **batch(), **FREE | sampled, **drafting)
    assert len(traces) > 3
    for first, *later in traces.values():
        assert {own_step._why_not_replayable(first, other) for other in later} <= {""}


def test_what_is_kept_holds_no_assistant_and_follows_a_new_one(guesses, lengths):
    model, inputs = packed(llama()), batch() | FREE
    nybble.generate(model, **inputs, assistant_model=(other := packed(llama())))
    kept, gone = session._idle[model]._runner, weakref.ref(other)
    nybble.generate(model, **inputs, assistant_model=other)
    assert session._idle[model]._runner is kept
    del other
    gc.collect()
    assert gone() is None
    guesses.clear()
    nybble.generate(model, **inputs, assistant_model=model)
    assert session._idle[model]._runner is not kept
    assert {made - right for made, right in guesses} == {0}


def test_embeddings_and_model_generate_take_drafts_too(guesses, monkeypatch):
    monkeypatch.delenv("NYBBLE_FUSED")
    model = packed(llama())
    inputs = FREE | {"inputs_embeds": torch.randn(1, 5, 256), "repetition_penalty": 1.1}
    assert torch.equal(model.generate(**inputs, **LOOKUP), model.generate(**inputs, fused=False))
    assert guesses


@pytest.mark.parametrize(
    ("drafting", "reason"),
    [
        (lambda: {"assistant_model": llama(hidden_act="gelu")}, "assistant_model: .*found GELUActivation"),
        (lambda: {"assistant_model": llama(vocab_size=64)}, "assistant_model: expected 96 tokens.*found 64"),
        (lambda: {"use_mtp": True}, "expected Qwen3-Next or Qwen3.5 for use_mtp, found LlamaForCausalLM"),
        (lambda: {"prompt_lookup_num_tokens": -1}, "out of its range"),
    ],
)
def test_other_drafters_are_left_to_transformers(drafting, reason):
    with pytest.raises(UserWarning, match=reason):
        nybble.generate(llama(), torch.tensor([[5, 6, 7]]), max_new_tokens=4, **drafting())


def test_a_missing_mtp_block_is_named():
    with pytest.raises(UserWarning, match=r"expected mtp\.pre_fc_norm_embedding\.weight from a checkpoint"):
        nybble.generate(of_family("qwen3_5"), architectures.prompt(), use_mtp=True)
