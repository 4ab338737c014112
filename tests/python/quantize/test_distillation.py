"""`method="distilled"`, and the feedback between rows that it is made of."""

import copy
import re
from functools import partial
from types import SimpleNamespace

import nybble
import pytest
import torch
from nybble import _core
from nybble._core import Recipe
from nybble._ops.weight import dense, round_trip, shared_maximum, split_rows
from nybble._quantize.guidance import Guidance
from nybble._quantize.rounding import sensitivity
from nybble._quantize.rounding.moments import Moments
from nybble._quantize.rounding.sensitivity import Sensitivity, sensitivities
from nybble._quantize.smoothing import Fold, for_rounded_input
from nybble._quantize.stages import Call

import architectures
from support import add_tokenizer, model_of, relative_error, run

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "fp8", "fp8_tensor"])
def test_later_rows_make_up_for_earlier_ones_also_in_another_layer(format, device):
    weight, pulls = torch.randn(67, 64, device=device), torch.zeros(2, 3, 67, device=device)
    runs = [[*range(20), *range(40, 54)], [*range(20, 40), *range(54, 67)]]
    for pull, rows in zip(pulls, runs, strict=True):
        pull[:, rows] = torch.randn(3, len(rows), device=device)  # Few directions matter in each run.
    moments = [pull[:, rows].T @ pull[:, rows] for pull, rows in zip(pulls, runs, strict=True)]
    round_rows = partial(_core.quantize, format=format, tensor_max=2 * shared_maximum([weight], format))
    sensitivity = Sensitivity({"gate": 40, "up": 27}, moments, torch.ones(1))
    layers = split_rows(sensitivity.round(weight, round_rows), [40, 27])
    guided = torch.cat(list(map(dense, layers)))

    def cost(found):
        return (pulls @ (found - weight)).square().sum()

    assert [len(layer.codes) for layer in layers] == [40, 27]
    assert cost(guided) < 0.4 * cost(dense(round_rows(weight)))
    assert relative_error(guided, weight) < 0.2


class Probe(torch.nn.Module):
    """Only its first token's logits depend on the layers, and only on the sum of their outputs."""

    def __init__(self):
        super().__init__()
        self.gate, self.up = torch.nn.Linear(32, 48), torch.nn.Linear(32, 48)

    def forward(self, x):
        return SimpleNamespace(
            logits=(self.gate(x) + 2 * self.up(x)) * (torch.arange(x.shape[1]) == 0)[:, None]
        )


def test_sensitivity_finds_the_tokens_and_the_pairs_of_rows_that_matter(monkeypatch):
    monkeypatch.setattr(sensitivity, "_MAX_ROWS", 64)
    model, batches = Probe(), [torch.randn(count, 4, 32) for count in (1, 9)]
    (found,) = sensitivities(model, [["gate", "up"]], [Call((x,), {}) for x in batches])
    assert all(parameter.grad is None for parameter in model.parameters())

    guidance = Guidance([found])
    costs = torch.cat(guidance.token_costs(["up", "gate"], batches)).view(10, 4)
    assert (costs[:, 1:] == 0.5).all()
    assert costs.mean().item() == pytest.approx(1)
    assert guidance.token_costs(["up", "gate"], batches[1:]) == [None]

    assert [len(run) for run in found.runs] == [32] * 3
    guidance.divide_rows("up", torch.full([48], 0.5))
    for before, after in zip(found.runs, guidance.take(["up", "gate"]).runs, strict=True):
        assert before[:16, :16].any()
        torch.testing.assert_close(after, before[:16, :16].repeat(2, 2))
    assert guidance.take(["up", "gate"]) is None


def test_a_token_of_twice_the_cost_counts_as_two():
    (x, original), weight = torch.randn(2, 600, 16), torch.randn(8, 16)
    weighted, repeated, rows = Moments(), Moments(), [*range(600), *range(100)]
    weighted.add(x, original, costs=torch.tensor(rows).bincount())
    repeated.add(x[rows], original[rows])
    weighted.tokens = repeated.tokens
    assert relative_error(weighted.hessian(), repeated.hessian()) < 1e-5
    assert relative_error(weighted.target(weight), repeated.target(weight)) < 1e-5


def test_a_channel_that_matters_gets_a_finer_grid_where_inputs_are_rounded():
    """Two channels alone reach the one output that matters, so no norm of the weight would show them."""
    weight, x, matters = torch.randn(32, 64), torch.randn(512, 64), torch.eye(32)[0]
    weight[0, :] = 0.01
    weight[0, [3, 40]] = 1
    tensors, known = {"norm.weight": torch.ones(64), "layer.weight": weight}, {"layer": 32}
    guides = [Sensitivity(known, [matters.diag()], torch.ones(1))]
    assert Guidance(guides, {"layer": Recipe("nvfp4")}).input_costs(["layer"], tensors) is None
    costs = Guidance(guides, {"layer": Recipe("nvfp4", "nvfp4")}).input_costs(["layer"], tensors)
    torch.testing.assert_close(costs, weight[0].square())

    fold = Fold("norm", ["layer"], torch.arange(64), 0)
    scales = for_rounded_input(fold, torch.ones(64), x.square().sum(0), costs)
    plain, scaled = ((round_trip(x / s, "nvfp4", False) * s - x) @ weight[0] for s in (1, scales))
    assert scaled.square().sum() < 0.6 * plain.square().sum()


def divergence(model, original, windows):
    with torch.no_grad():
        found, expected = (one(windows).logits.float().log_softmax(-1) for one in (model, original))
    return (expected.exp() * (expected - found)).sum(-1).mean().item()


@pytest.mark.parametrize(
    ("name", "options"),
    [("llama", {}), ("gpt2", {"format": "mxfp4"}), ("llama4_text", {"activations": "nvfp4"})],
)
def test_it_is_closer_than_calibration_and_reports_what_the_model_gives(name, options):
    original, windows = architectures.build(name).float(), torch.randint(96, (64, 64))
    calibrated, distilled = copy.deepcopy(original), copy.deepcopy(original)
    nybble.quantize_(calibrated, method="calibrated", calibration=windows[:56], **options)
    (note,) = nybble.quantize_(distilled, method="distilled", calibration=windows, **options).notes
    found = [sum(divergence(m, original, w[None]) for w in windows[56:]) / 8 for m in (distilled, calibrated)]
    assert [float(figure) for figure in re.findall(r"0\.\d+", note)] == pytest.approx(found, rel=1e-3)
    assert found[0] < found[1]


def test_a_worse_result_is_dropped(monkeypatch):
    original = Sensitivity.round
    monkeypatch.setattr(Sensitivity, "round", lambda own, target, rounder: original(own, target / 2, rounder))
    calibrated, windows = model_of("Llama", **SIZES), torch.randint(96, (8, 32))
    report = nybble.quantize_(distilled := copy.deepcopy(calibrated), method="distilled", calibration=windows)
    assert "the calibrated result is kept" in report.notes[0]
    nybble.quantize_(calibrated, method="calibrated", calibration=windows[:7])
    assert divergence(distilled, calibrated, windows) == 0
    with pytest.raises(nybble.Error, match="one is held out"):
        nybble.quantize_(model_of("Llama", **SIZES), method="distilled", calibration=windows[:1])
    with pytest.raises(nybble.Error, match="expected a causal language model"):
        nybble.quantize_(torch.nn.Sequential(torch.nn.Linear(32, 32)), method="distilled")


def test_the_command_writes_the_distilled_layers_and_their_divergence(tmp_path):
    model_of("Llama", **SIZES, attention_bias=True).save_pretrained(
        source := add_tokenizer(tmp_path / "plain")
    )
    (text := tmp_path / "a.txt").write_text("".join(map(chr, torch.randint(33, 127, [4096]).tolist())))
    options = ["--method", "distilled", "--text", text, "--context", 64, "--device", "cpu"]
    assert run("quantize", source, tmp_path / "out", "--format", "nvfp4", *options) == 0
    model = nybble.from_pretrained(source)
    *notes, measured = nybble.quantize_(model, method="distilled", calibration=text, context=64).notes
    assert "kept" not in str(notes)
    assert measured in (tmp_path / "out/README.md").read_text()
    assert divergence(nybble.from_pretrained(tmp_path / "out"), model, torch.arange(96)[None]) == 0
