"""Calibration, and the feedback and channel scales that it is made of."""

import copy
import math
from functools import partial

import nybble
import pytest
import torch
import transformers
from nybble._layers.input_mode import InputMode
from nybble._measure.texts import Amount
from nybble._ops.weight import dense, round_trip, shared_maximum, with_codes
from nybble._quantize import samples
from nybble._quantize.rounding.feedback import Feedback
from nybble._quantize.rounding.weights import round_together
from safetensors.torch import save_file
from torch import nn

from support import gpt_oss, logits, model_of, relative_error, run, tensors_of

EXPERTS = "model.layers.0.mlp.experts"


def correlated(tokens, channels):
    generator = torch.Generator().manual_seed(1)
    mixing = torch.randn(channels, channels, generator=generator) * torch.logspace(0, -2, channels)[:, None]
    return torch.randn(tokens, channels) @ mixing * torch.randn(channels, generator=generator).exp()


def test_feedback_is_gptq(device, format):
    """Given its scales, each code is what the textbook recurrence picks, here in FP64."""
    x, weight = correlated(2000, 288).double(), torch.randn(12, 288)
    hessian = x.T @ x / 2000
    hessian += hessian.diagonal().diag() / 100
    feedback = Feedback(hessian.to(device), format)
    rounded = feedback.round(weight.to(device), 2 * shared_maximum([weight], format))
    found = dense(rounded).cpu().double()
    one = 0x22 if format.endswith("fp4") else 0x38
    steps = dense(with_codes(rounded, torch.full_like(rounded.codes, one))).cpu().double()
    grid = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double() if format.endswith("fp4") else grid

    values, inverse = weight.double(), hessian.inverse()
    for j in feedback._order.tolist():
        nearest = (values[:, j, None].abs() - grid * steps[:, j, None]).abs().amin(1)
        assert ((values[:, j] - found[:, j]).abs() <= nearest + 1e-4).all()
        values -= (values[:, j] - found[:, j])[:, None] * inverse[j] / inverse[j, j]
        inverse -= inverse[:, j, None] * inverse[j] / inverse[j, j]
    plain = round_trip(weight, format).double()
    assert ((found - weight) @ x.T).norm() < 0.5 * ((plain - weight) @ x.T).norm()


def test_moments_that_rounding_has_left_indefinite_are_damped_further():
    hessian, weight = torch.ones(32, 32).double() - 0.004 * torch.eye(32), torch.randn(4, 32)
    assert relative_error(dense(Feedback(hessian, "nvfp4").round(weight, 16)), weight) < 0.2


class Unchained(nn.Module):
    """Its list is no chain, one layer runs twice and one never."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(128, 128) for _ in range(3))

    def forward(self, x, gain=1):
        return self.parts[1](x) + self.parts[0](x) + gain * self.parts[0](x.flip(0))


@pytest.mark.parametrize(
    "rule", [{}, {"hadamard": 32}, {"rotations": 2}, {"low_rank": 4, "sparse_channels": 4}]
)
@pytest.mark.parametrize("chained", [True, False])
def test_any_module_gains_on_inputs_that_it_has_not_seen(device, chained, rule):
    original = nn.Sequential(nn.Linear(128, 128), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(128, 32))
    original = (original if chained else Unchained()).to(device)
    inputs = list(correlated(2048, 128).split(512))
    if not chained:
        inputs[1:3] = (inputs[1], 2), {"x": inputs[2], "gain": 0.5}
    searched, calibrated = copy.deepcopy(original), copy.deepcopy(original)
    nybble.quantize_(searched, policy=[rule])
    report = nybble.quantize_(calibrated, method="calibrated", calibration=inputs, policy=[rule])
    assert report.uncalibrated == ([] if chained else ["parts.2"])
    assert all(module.training for module in calibrated.modules())
    x = correlated(256, 128)
    expected, plain, found = (model.cpu().eval()(x) for model in (original, searched, calibrated))
    assert relative_error(found, expected) < 0.7 * relative_error(plain, expected)


def with_outliers(model):
    """As trained models have, in the inputs of every projection that can give its scales away."""
    for name, parameter in model.named_parameters():
        if "norm" in name or any(part in name for part in ("v_proj", "up_proj")):
            gains = torch.randn(len(parameter)).exp().view(-1, *[1] * (parameter.dim() - 1)) / 2
            parameter.data = ((parameter + (parameter == 0) * 0.3) * gains).to(parameter.dtype)
    return model


SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}


@pytest.mark.parametrize(
    ("family", "options", "scaled"),
    [
        ("Llama", {"attention_bias": True}, {"input_layernorm", "post_attention_layernorm", "v_proj"}),
        ("Gemma2", {"head_dim": 16, "sliding_window": 8}, {"input_layernorm", "pre_feedforward_layernorm"}),
        ("GPTNeoX", {}, {"input_layernorm", "post_attention_layernorm"}),
        ("Olmo2", {}, set()),
    ],
)
def test_channel_scales_go_only_where_they_change_nothing(monkeypatch, family, options, scaled):
    original = with_outliers(model_of(family, **SIZES, **options)).float()
    windows, model = torch.randint(96, (12, 64)), copy.deepcopy(original)

    def record(weights, *arguments):
        sources.extend(weights)
        return round_together(weights, *arguments)

    sources = []
    monkeypatch.setattr("nybble._quantize.calibration.round_together", record)
    report = nybble.quantize_(model, method="calibrated", calibration=windows)
    before = dict(original.named_parameters())
    changed = {name: p for name, p in model.named_parameters() if not torch.equal(p, before[name])}
    assert {name.split(".")[-2] for name in changed} == scaled

    smoothed = copy.deepcopy(original)
    weights = {f"{layer.name}.weight": source for layer, source in zip(report.layers, sources, strict=True)}
    smoothed.load_state_dict(changed | weights, strict=False)
    assert relative_error(logits(smoothed), logits(original)) < 1e-5
    if not scaled:  # With no norm before its projections, this random model is chaotic.
        return
    nybble.quantize_(searched := copy.deepcopy(original))
    assert relative_error(logits(model), logits(original)) < 0.8 * relative_error(
        logits(searched), logits(original)
    )


def test_an_error_leaves_the_model_unchanged():
    model = with_outliers(model_of("Llama", **SIZES))
    model.model.layers[1].post_attention_layernorm.weight.data[3] = math.inf
    before = copy.deepcopy(model.state_dict())
    for message, options in (
        ("layers.1.mlp.gate_proj: expected finite inputs", {"calibration": torch.randint(96, (2, 16))}),
        ("expected tokens from 0 to 95, found 96", {"calibration": [torch.tensor([96, 96])]}),
        ("expected inputs to calibrate on", {"calibration": []}),
        ("expected a tokenizer", {"calibration": "Some text."}),
        ("to go with `calibration`", {"calibration": [], "method": "rtn"}),
        ("found 'gptq'", {"method": "gptq"}),
    ):
        with pytest.raises(nybble.Error, match=message):
            nybble.quantize_(model, **{"method": "calibrated"} | options)
    assert model.state_dict().keys() == before.keys()
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert not any("forward" in vars(module) or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize(
    ("options", "scale"),
    [
        (["--activations", "nvfp4", "--dialect", "compressed-tensors"], "input_global_scale"),
        (["--activations", "nvfp4", "--dialect", "modelopt"], "input_scale"),
        ([], None),
    ],
)
def test_the_command_writes_standard_checkpoints(tmp_path, options, scale):
    original = with_outliers(model_of("Llama", **SIZES, attention_bias=True))
    original.save_pretrained(source := tmp_path / "bf16")
    extra = {
        "model.next.fc.weight": torch.randn(16, 32)
    }  # The model does not load it, and it must not be lost.
    save_file(tensors_of(source) | extra, source / "model.safetensors", {"format": "pt"})
    command = ["--format", "nvfp4", "--method", "calibrated", "--tokens", 200, "--device", "cpu", *options]
    assert run("quantize", source, tmp_path / "out", *command) == 0
    stored = tensors_of(tmp_path / "out")
    assert {key.rpartition(".")[2] for key in stored if "_proj.input" in key} == ({scale} if scale else set())
    assert any(key.startswith("model.next.fc.weight_scale") for key in stored)

    save_file(original.state_dict(), source / "model.safetensors", {"format": "pt"})
    assert run("quantize", source, tmp_path / "out", *command, "--overwrite") == 0
    loaded = nybble.from_pretrained(tmp_path / "out")
    assert loaded.hf_quantizer.dialect != "nybble"
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    windows = samples.sampled(model, Amount(200, 512), [name for name, _ in model.named_modules()])
    nybble.quantize_(model, method="calibrated", calibration=windows)
    assert relative_error(logits(loaded), logits(model)) < (0.02 if "modelopt" in options else 1e-9)
    if scale:
        block = nybble.from_pretrained(tmp_path / "out", activations="checkpoint").model.layers[0]
        largest = block.input_layernorm(loaded.model.embed_tokens(windows[0])).abs().max().item()
        assert block.self_attn.v_proj._rounding == ("nvfp4", pytest.approx(largest / 2688, rel=0.02), 0)


def test_a_part_that_the_heads_rows_share_does_not_change_the_sampled_text():
    model = model_of("Llama", **SIZES, tie_word_embeddings=False).float()
    sample = partial(samples.sampled, model, Amount(64, 16), [name for name, _ in model.named_modules()])
    expected = torch.stack(sample())
    model.lm_head.weight.data += torch.randn(model.lm_head.in_features)  # As in Pythia. Softmax ignores it.
    assert torch.equal(torch.stack(sample()), expected)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        config = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
        self.experts = model_of("Qwen3Moe", **config).float().get_submodule(EXPERTS)
        self.idle = nn.Linear(64, 16)

    def forward(self, x, ids):
        self.idle(x * 0)
        return self.experts(x, ids, torch.ones(ids.shape, device=x.device))


def test_experts_that_see_zeros_or_nothing_get_usable_scales(device):
    original = Mixture()
    original.experts.down_proj.data[3] = 0
    x, ids = correlated(900, 64), torch.tensor([0, 1, 3]).repeat(300)[:, None]
    x[1::3] = 0
    model, searched = copy.deepcopy(original).to(device), copy.deepcopy(original)
    report = nybble.quantize_(model, method="calibrated", calibration=[(x, ids)], activations="nvfp4")
    assert sorted(report.uncalibrated) == ["experts.1", "idle"]
    assert "experts.1" in str(report)
    scales = model.experts._input_scales.view(torch.float32).cpu()
    assert (scales.isfinite() & (scales > 1e-9)).all()
    assert scales[0, 0] == pytest.approx(x[::3].abs().max() / 2688)
    assert scales[0, 1] == scales[0].max()

    nybble.quantize_(searched)
    model.cpu().experts.set_input_mode(InputMode.chosen("auto", 0, 12))
    x = correlated(50, 64)
    expected, plain, found = (
        [m(x, torch.full((50, 1), e)) for e in range(4)] for m in (original, searched, model)
    )
    assert relative_error(found[0], expected[0]) < 0.7 * relative_error(plain[0], expected[0])
    assert torch.equal(found[1], plain[1])
    # It was never chosen, and has borrowed the others' tokens.
    assert relative_error(found[2], expected[2]) < 0.7 * relative_error(plain[2], expected[2])
    assert not found[3].any()


@pytest.mark.parametrize("family", ["Mixtral", "GptOss"])
def test_the_command_calibrates_experts(tmp_path, device, family):
    sizes = {"num_local_experts": 3, "num_experts_per_tok": 2}
    original = gpt_oss() if family == "GptOss" else model_of(family, **SIZES, **sizes)
    original.config.bos_token_id = 1
    original.save_pretrained(tmp_path / "bf16")
    errors = []
    for method in ["rtn"], ["calibrated", "--activations", "nvfp4", "--tokens", 300, "--device", device]:
        command = ["--format", "nvfp4", "--overwrite", "--method", *method]
        assert run("quantize", tmp_path / "bf16", tmp_path / "out", *command) == 0
        model = nybble.from_pretrained(tmp_path / "out", dtype=torch.float32)
        errors.append(relative_error(logits(model), logits(original.float())))
    assert errors[1] < errors[0]
    experts = nybble.from_pretrained(tmp_path / "out", activations="checkpoint").get_submodule(EXPERTS)
    assert experts._input_scales.view(torch.float32).unique().numel() > 3
