"""`method="distilled"`, and the feedback between rows that it is made of."""

import copy
import re
from functools import partial

import nybble
import pytest
import torch
from nybble import _core
from nybble._ops.weight import dense, shared_maximum
from nybble._quantize import sensitivity
from nybble._quantize.sensitivity import Sensitivity, sensitivities
from nybble._quantize.stages import Call

import architectures
from support import add_tokenizer, model_of, relative_error, run

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "fp8", "fp8_tensor"])
def test_later_rows_make_up_for_earlier_ones(format, device):
    weight = torch.randn(67, 64, device=device)
    pulls = [torch.randn(3, rows, device=device) for rows in (40, 27)]  # Few directions matter in each run.
    round_rows = partial(_core.quantize, format=format, tensor_max=2 * shared_maximum([weight], format))
    guided = dense(Sensitivity([pull.T @ pull for pull in pulls]).round(weight, round_rows))

    def cost(found):
        return (torch.block_diag(*pulls) @ (found - weight)).square().sum()

    assert cost(guided) < 0.4 * cost(dense(round_rows(weight)))
    assert relative_error(guided, weight) < 0.2


def test_sensitivity_follows_a_scaling_of_the_rows(monkeypatch):
    monkeypatch.setattr(sensitivity, "_MAX_ROWS", 64)
    model, name = model_of("Llama", **SIZES).float(), "model.layers.0.mlp.up_proj"
    calls, scales = [Call((torch.randint(96, (2, 32)),), {})], torch.randint(-2, 3, [96]).float().exp2()
    expected = sensitivities(model, [name], calls)[name].with_rows_divided(scales)
    model.model.layers[0].mlp.up_proj.weight.data /= scales[:, None]
    model.model.layers[0].mlp.down_proj.weight.data *= scales
    found = sensitivities(model, [name], calls)[name]
    assert [len(run) for run in found.runs] == [32] * 3
    assert relative_error(torch.stack(found.runs), torch.stack(expected.runs)) < 1e-5
    assert all(parameter.grad is None for parameter in model.parameters())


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
    monkeypatch.setattr(Sensitivity, "round", lambda _, target, round_rows: round_rows(target / 2))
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
