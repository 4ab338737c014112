"""Every family on the fused decoder, beside Transformers' own model on the dequantised weights."""

import copy

import nybble
import pytest
import torch
from fused_families import CASES, packed_and_dequantised
from nybble._runtime.families import FAMILIES
from nybble._runtime.network import Network

pytestmark = pytest.mark.filterwarnings("error:generating")

TOKENS = 44


class Pair:
    """A packed model with its inputs for some sequences, and the logits that they should give."""

    @torch.no_grad()
    def __init__(self, case, folder, device, dtype):
        self.model, self.reference = packed_and_dequantised(*CASES[case], folder, device, dtype)
        self.network = Network(self.model)
        self.ids = torch.randint(3, 400, (18, TOKENS), generator=torch.Generator().manual_seed(2))
        self.expected = self.reference(self.ids, use_cache=False).logits
        self.x = self.model.model.embed_tokens(self.ids.to(device))
        self.side = self.network.side(self.x, self.ids.to(device))
        self._errors = []

    def decoder(self, sequences, **options):
        decoder = nybble.Decoder.from_model(self.model, capacity=TOKENS)
        decoder.cache = decoder.new_cache(sequences, **options)
        return decoder

    def prefill(self, decoder, starts, ends):
        spans = list(enumerate(map(slice, starts, ends)))
        side = None if self.side is None else [self.side[span] for span in spans]
        outputs = decoder.prefill([self.x[span] for span in spans], starts, side)
        for span, hidden in zip(spans, outputs, strict=True):
            self._compare(hidden, span)

    def step(self, decoder, positions):
        """`positions` is [sequences] or [sequences, tokens]."""
        positions = torch.tensor(positions)
        at = torch.arange(len(positions)).view(-1, *[1] * (positions.dim() - 1)), positions
        self._compare(decoder.step(self.x[at], None if self.side is None else self.side[at]), at)

    def _compare(self, hidden, at):
        found, expected = self.network.logits(hidden.flatten(0, -2)).cpu(), self.expected[at].flatten(0, -2)
        self._errors.append((found - expected).norm(dim=-1) / expected.norm(dim=-1))

    def assert_agreed(self):
        """In 16 bits a router's near tie may go the other way, and a recurrent state carries that on."""
        errors, self._errors = torch.cat(self._errors), []
        assert errors.isfinite().all()
        if self.x.dtype == torch.float32:
            assert errors.max() < 2e-4
        else:
            step = torch.finfo(self.x.dtype).eps
            assert errors.median() < 8 * step
            assert errors.quantile(0.8) < max(24 * step, 0.05)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((case, device, dtype), id=f"{case}-{name}", marks=[pytest.mark.gpu] * (device == "cuda"))
        for case in CASES
        for name, device, dtype in (
            ("cpu", "cpu", torch.float32),
            ("bf16", "cuda", torch.bfloat16),
            ("f16", "cuda", torch.float16),
        )
        if (case, name) != ("gpt_oss", "f16")  # Transformers then keeps its norms in float32.
    ],
)
def pair(request, tmp_path_factory):
    case, device, dtype = request.param
    return Pair(case, tmp_path_factory.mktemp(case), device, dtype)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def test_no_family_is_left_out():
    plain = {"llama", "qwen2", "qwen3", "mistral"}  # In test_decoder.py.
    assert plain | {name.removesuffix("_text") for name, _ in CASES.values()} == FAMILIES.keys()


@pytest.mark.parametrize("sequences", [1, 3, 11, 18])
def test_prompts_and_steps(pair, sequences):
    decoder, lengths = pair.decoder(sequences), [1 + (4 + 7 * i) % 20 for i in range(sequences)]
    pair.prefill(decoder, [0] * sequences, lengths)
    for step in range(20 if sequences == 1 else 6):
        pair.step(decoder, [length + step for length in lengths])
    pair.assert_agreed()


@pytest.mark.parametrize("is_ours", [True, False])
def test_chunks_around_a_ring(pair, is_ours, monkeypatch):
    monkeypatch.setattr("nybble._runtime.decoder._is_ours", lambda *_: is_ours)
    monkeypatch.setattr("nybble._runtime.attention._QUERIES", 4)
    decoder = pair.decoder(3, chunk=5)
    pair.prefill(decoder, [0, 0, 0], [25, 25, 2])
    pair.step(decoder, [25, 25, 2])
    pair.prefill(decoder, [26, 26, 3], [40, 26, 37])
    pair.step(decoder, [40, 26, 37])
    pair.assert_agreed()


def test_a_draft_is_verified_and_cut_back(pair):
    decoder = pair.decoder(2, rollback=3, chunk=4)
    pair.prefill(decoder, [0, 0], [19, 2])
    lengths = torch.tensor([19, 2])
    for accepted in ([1, 4], [3, 1], [4, 2], [2, 3], [1, 1]):
        pair.step(decoder, (lengths[:, None] + torch.arange(4)).tolist())
        lengths += torch.tensor(accepted)
        decoder.cache.truncate(lengths)
    pair.step(decoder, lengths.tolist())
    pair.assert_agreed()


def test_what_is_gone_is_never_read(pair):
    decoder = pair.decoder(2, chunk=1)
    pair.prefill(decoder, [0, 0], [40, 5])
    pair.assert_agreed()
    if not decoder.cache.delta and decoder.cache.chunk == TOKENS:
        pair.prefill(decoder, [3, 5], [9, 6])
        return pair.assert_agreed()
    with pytest.raises(nybble.Error, match="the earlier state is gone"):
        pair.prefill(decoder, [3, 5], [9, 6])
    decoder.cache.truncate(torch.tensor([3, 5]))
    y = decoder.step(pair.x[:2, 5], None if pair.side is None else pair.side[:2, 5])
    assert y.isnan().all(1).tolist() == [True, False]
    decoder.cache.truncate(torch.tensor([0, 6]))
    pair.step(decoder, [0, 6])
    return pair.assert_agreed()


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_paged_cache_in_the_layout_of_vllm(pair, is_ours, monkeypatch):
    monkeypatch.setattr("nybble._runtime.decoder._is_ours", lambda *_: is_ours)
    decoder = pair.decoder(2)
    table = torch.tensor([[5, 0, 3], [2, 6, 1]], dtype=torch.int32, device=pair.x.device)
    for index, (keys, _, _) in enumerate(decoder.cache.attention):
        pool = keys.new_full((7, 16, keys.shape[1], 2 * keys.shape[3]), torch.nan).transpose(1, 2)
        decoder.cache.attention[index] = nybble.Pages(*pool.chunk(2, -1), table)
    pair.prefill(decoder, [0, 0], [14, 30])
    for step in range(4):
        pair.step(decoder, [14 + step, 30 + step])
    pair.prefill(decoder, [18, 34], [40, 41])
    pair.assert_agreed()


def test_a_copy_goes_on_where_it_was(pair):
    decoder = pair.decoder(2)
    pair.prefill(decoder, [0, 0], [9, 4])
    pair.step(copy.deepcopy(decoder), [9, 4])
    pair.assert_agreed()


def test_generating_from_a_padded_batch(pair):
    mask = torch.arange(12).flip(0) < torch.tensor([12, 1, 7])[:, None]
    inputs = {"input_ids": pair.ids[:3, :12] * mask, "attention_mask": mask.long()}
    on_device = {name: value.to(pair.x.device) for name, value in inputs.items()}
    found = nybble.generate(pair.model, **on_device, max_new_tokens=12, eos_token_id=None).cpu()
    if pair.x.dtype == torch.float32:
        assert torch.equal(found, pair.reference.generate(**inputs, max_new_tokens=12, eos_token_id=None))
    regrets = []
    for row, length in zip(found, mask.sum(1), strict=True):
        scores = pair.reference(row[None, 12 - length : -1], use_cache=False).logits[0, -12:]
        regrets += ((scores.amax(1) - scores.gather(1, row[12:, None])[:, 0]) / scores.std()).tolist()
    assert sorted(regrets)[-4] < 0.2
