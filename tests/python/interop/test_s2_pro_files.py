"""S2-Pro's scaling reports and learned roundings, against comfy-kitchen's own rounding."""

import copy
import json

import comfy_kitchen.tensor as kitchen
import numpy as np
import nybble
import pytest
import torch
from safetensors.torch import save_file

from support import relative_error, run, s2_pro_like, tensors_of, write_checkpoint

POLICY, WIDTH = "w4a16_gate_up_layers0-2_mxfp8_rest", 256
GATE = "layers.1.feed_forward.w1"


def encode(weight, scale=None):
    codes, params = kitchen.TensorCoreNVFP4Layout.quantize(weight, scale=scale)
    return {"qdata": codes, "block_scale": params.block_scale, "tensor_scale": params.scale}


def assert_is_stored(stored, module, expected):
    for name, part in (
        ("qdata", "qdata"),
        ("weight_block_scale", "block_scale"),
        ("weight_scale", "tensor_scale"),
    ):
        assert torch.equal(
            *(t.flatten().view(torch.uint8) for t in (stored[f"{module}.{name}"], expected[part]))
        )


@pytest.fixture
def model():
    model = s2_pro_like(4, WIDTH)
    for block in model.layers:
        block.ffn_norm.weight.data.uniform_(0.5, 2)
    return model


@pytest.fixture
def report(tmp_path):
    """Layer 0 does not improve, 1 is fitted, 2 has everything, and 3 stays in MXFP8."""
    for index in (0, 1):
        activations = torch.randn(4, 60, WIDTH) * torch.randn(WIDTH).exp()
        np.savez(tmp_path / f"{index}.npz", activations=activations.numpy())
        (tmp_path / f"{index}.json").write_text(
            json.dumps({"history_sha256": f"{index}", "arrays": f"{index}.npz"})
        )
    shapes = {"down": (2, WIDTH), "up1": (WIDTH, 2), "up3": (WIDTH, 2), "s1": (WIDTH, 3), "s3": (WIDTH, 3)}
    tensors = {key: torch.randn(shape) / 100 for key, shape in shapes.items()}
    save_file(tensors | {"at": torch.tensor([7, 0, 255])}, tmp_path / "corrections.safetensors")
    gain = "improvement_fraction_vs_unscaled"
    return {
        "calibration_reports": ["0.json", "1.json"],
        "scale_clamp": 2,
        "correction_tensors": "corrections.safetensors",
        "results": [
            {"layer": 0, gain: 0, "best_alpha": 0.5, "best_clip_ratio": 0.5},
            {"layer": 1, gain: 0.1, "best_alpha": 0.6, "best_clip_ratio": 0.9},
            {
                "layer": 2,
                gain: -1,
                "channel_scale": (torch.rand(WIDTH) + 0.5).tolist(),
                "weight_tensor_scales": {"w1": 1e-4, "w3": 2e-4},
                "input_hadamard_block_size": 4,
                "low_rank_correction": {"rank": 2, "down_key": "down", "up_keys": {"w1": "up1", "w3": "up3"}},
                "sparse_channel_correction": {
                    "channels": 3,
                    "indices_key": "at",
                    "weight_keys": {"w1": "s1", "w3": "s3"},
                },
            },
            {"layer": 3, gain: 0.1, "best_alpha": 0.5},
        ],
    }


def written(folder, report):
    (path := folder / "report.json").write_text(json.dumps(report))
    return path


STATISTICS = {
    None: lambda x: x.max(0),
    "abs_p99": lambda x: np.quantile(x, 0.99, 0),
    "abs_p999": lambda x: np.quantile(x, 0.999, 0),
    "mean_abs": lambda x: x.mean(0),
    "rms": lambda x: np.sqrt((x**2).mean(0)),
}


@pytest.mark.parametrize("statistic", STATISTICS)
def test_fitted_scales(tmp_path, model, report, statistic):
    old = copy.deepcopy(model.layers[1])
    path = written(tmp_path, report | ({"activation_statistic": statistic} if statistic else {}))
    nybble.quantize_(model, policy=POLICY, scaling_report=path)
    samples = np.abs(np.concatenate([np.load(tmp_path / f"{i}.npz")["activations"][1] for i in (0, 1)]))
    largest = torch.cat([old.feed_forward.w1.weight, old.feed_forward.w3.weight]).abs().amax(0).double()
    scales = torch.tensor(STATISTICS[statistic](samples)).double() ** 0.6 / largest**0.4
    scales = (scales / scales.log().mean().exp()).clamp(0.5, 2).float()
    assert (model.layers[1].ffn_norm.weight != (old.ffn_norm.weight / scales).bfloat16()).sum() <= 1
    runs = (old.feed_forward.w3.weight.detach() * scales).view(WIDTH, 2, 128)
    limit = 0.9 * runs.abs().amax(2, keepdim=True)
    parts = encode(runs.clamp(-limit, limit).flatten(1).bfloat16())
    layout = kitchen.TensorCoreNVFP4Layout
    sizes = {"orig_dtype": torch.float32, "orig_shape": (WIDTH, WIDTH)}
    params = layout.Params(scale=parts["tensor_scale"], block_scale=parts["block_scale"], **sizes)
    found = model.layers[1].feed_forward.w3.dequantize()
    assert relative_error(found, layout.dequantize(parts["qdata"], params)) < 0.005


def test_a_scaling_report_from_the_command(tmp_path, capfd, model, report):
    source, out = write_checkpoint(tmp_path / "bf16", model.state_dict()), tmp_path / "out"
    options = ["--policy", POLICY, "--dialect", "s2-pro", "--scaling-report", written(tmp_path, report)]
    assert run("quantize", source, out, *options) == 0
    said, stored, before = capfd.readouterr().err, tensors_of(out), model.state_dict()
    assert "is not applied to these layers, which do not get nvfp4: 3" in said
    assert f"of {6 * WIDTH**2} weights in 6 layers" in said
    assert_is_stored(stored, "layers.0.feed_forward.w3", encode(before["layers.0.feed_forward.w3.weight"]))
    for key in "layers.0.ffn_norm.weight", "layers.3.ffn_norm.weight":
        assert torch.equal(stored[key], before[key])

    scales, module = torch.tensor(report["results"][2]["channel_scale"]), "layers.2.feed_forward.w3"
    signs = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(4)] for i in range(4)])
    turned = ((before[f"{module}.weight"] * scales).view(WIDTH, -1, 4) @ (signs / 2)).flatten(1)
    assert_is_stored(stored, module, encode(turned.bfloat16(), torch.tensor(2e-4)))
    assert torch.equal(
        stored["layers.2.ffn_norm.weight"], (before["layers.2.ffn_norm.weight"] / scales).bfloat16()
    )
    corrections = tensors_of(tmp_path)
    assert torch.equal(stored[f"{module}.correction_up"], corrections["up3"].bfloat16())
    assert torch.equal(stored[f"{module}.sparse_correction_weight"], corrections["s3"].bfloat16())
    assert (
        json.loads((out / "quantization.json").read_text())["modules"][module]["input_hadamard_block_size"]
        == 4
    )


@pytest.mark.parametrize(
    ("layer", "change", "message"),
    [
        (None, {"scale_clamp": 0.5}, "'scale_clamp' to be 1 or more, found 0.5"),
        (None, {"activation_statistic": "median"}, "one of absmax"),
        (None, {"calibration_reports": ["0.json", "0.json"]}, "different histories"),
        (None, {"calibration_reports": None, "calibration_report": "2.json"}, "the file 2.json beside"),
        (None, {"results": [{"layer": 3}]}, "expected results for layers"),
        (0, {"layer": 1}, "one result for layer 1, found two"),
        (1, {"best_alpha": None}, "layer 1: expected 'best_alpha'"),
        (1, {"best_clip_ratio": 1.5}, "above 0 and at most 1"),
        (2, {"channel_scale": [1.0] * 255}, "256 positive numbers"),
        (2, {"channel_scale": [float("nan")] * 256}, "256 positive numbers"),
        (2, {"weight_tensor_scales": {"w1": 1}}, "expected 'w3' to be positive"),
        (2, {"input_hadamard_block_size": 12}, "a power of two"),
        (2, {"low_rank_correction": {"rank": 3, "down_key": "down"}}, r"down: expected floats of \[3, 256\]"),
    ],
)
def test_bad_reports_change_nothing(tmp_path, model, report, layer, change, message):
    (report if layer is None else report["results"][layer]).update(change)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(nybble.Error, match=f"report.json.*{message}"):
        nybble.quantize_(model, policy=POLICY, scaling_report=written(tmp_path, report))
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


def test_learned_rounding_replaces_codes_under_equal_scales(tmp_path, model):
    learned, file = encode(model.get_submodule(GATE).weight.detach()), tmp_path / "learned.safetensors"
    learned["qdata"][5, :3] ^= torch.tensor([0x10, 0x11, 0x01], dtype=torch.uint8)

    def apply(module=GATE, **changes):
        save_file({f"{module}.{k}": v for k, v in (learned | changes).items() if v is not None}, file)
        return nybble.quantize_(copy.deepcopy(model), policy=POLICY, learned_rounding=file)

    scales = learned["block_scale"].view(torch.uint8).clone()
    scales[9, 2] -= 1
    for message, changes in (
        ("own block_scale, found 1 of 4096 that differ", {"block_scale": scales}),
        ("own tensor_scale", {"tensor_scale": learned["tensor_scale"] * 1.0001}),
        ("expected its qdata", {"qdata": None}),
        (r"qdata of torch.uint8 \[256, 128\]", {"qdata": learned["qdata"][1:].clone()}),
        ("of layers that get nvfp4, found layers.3", {"module": "layers.3.feed_forward.w1"}),
    ):
        with pytest.raises(nybble.Error, match=message):
            apply(**changes)
    assert {layer.name: layer.changed_weights for layer in apply().layers if layer.changed_weights} == {
        GATE: 4
    }
    options = ["--policy", POLICY, "--dialect", "s2-pro", "--learned-rounding", file]
    assert (
        run("quantize", write_checkpoint(tmp_path / "bf16", model.state_dict()), tmp_path / "out", *options)
        == 0
    )
    assert_is_stored(tensors_of(tmp_path / "out"), GATE, learned)
