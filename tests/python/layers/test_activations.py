"""Quantised activations. The modes that have a producer on PyPI are compared with it in producers/."""

import copy
import os
import subprocess
import sys

import nybble
import pytest
import torch
from torch import nn

from support import assert_is_product, relative_error

MODES = ["fp8", "fp8_tensor", "fp8_block", "fp8_block_e8m0", "mxfp8", "mxfp4", "nvfp4", "w8a8"]


def make(mode, device):
    return nybble.Linear.from_float(nn.Linear(384, 40, device=device), "nvfp4", activations=mode)


@pytest.mark.parametrize("mode", ["fp8", "fp8_block", "fp8_block_e8m0"])
def test_fp8_rules(mode, device):
    layer, x = make(mode, device), torch.randn(19, 384).bfloat16()
    runs = x.float().view(19, -1, 384 if mode == "fp8" else 128)
    top = runs.abs().amax(-1, keepdim=True)
    scales = {
        "fp8": top / 448,
        "fp8_block": top * (1 / 448),
        "fp8_block_e8m0": 2 ** (top / 448).log2().ceil(),
    }[mode]
    rounded = ((runs / scales).to(torch.float8_e4m3fn).float() * scales).view(19, 384)
    assert_is_product(
        layer(x.to(device)), (rounded if mode == "fp8" else rounded.bfloat16()).to(device), layer
    )


@pytest.mark.parametrize("tokens", [3, 19])
def test_int8_rules(tokens):
    layer, x = make("int8", "cpu"), (torch.randn(tokens, 384) * torch.randn(384).exp()).bfloat16()
    runs = x.float().view(tokens, -1, 32)
    steps = 2 ** (runs.abs().amax(-1, keepdim=True) / 127).log2().ceil()
    assert_is_product(layer(x), ((runs / steps).round() * steps).view(x.shape), layer)
    clean, x[0], x[1, 7], x[2, 380] = layer(x), 0, torch.nan, torch.inf
    assert torch.equal(layer(x)[0], layer.bias.bfloat16())
    assert not layer(x)[1:3].isfinite().any()
    assert torch.equal(layer(x)[3:], clean[3:])
    x = torch.randn(128, 384)
    assert 0.007 < relative_error(layer(x) - layer.bias, x @ layer.dequantize().T) < 0.009


@pytest.mark.parametrize("mode", MODES)
def test_zeros_nan_and_the_largest_values(mode, device):
    layer, x = make(mode, device), torch.randn(4, 384, device=device).half()
    assert torch.equal(layer(torch.zeros_like(x)), layer.bias.half().expand(4, -1))
    clean, x[3, 7] = layer(x), torch.nan
    assert torch.equal(layer(x)[:3], clean[:3])
    assert layer(x)[3].isnan().all()
    x = torch.zeros_like(x).index_fill(1, torch.tensor([5], device=device), 65504)
    assert relative_error(layer(x), x.float() @ layer.dequantize().T) < 0.3


def test_the_mode_survives_copies_compilation_and_gradients(device):
    layer, x = make("nvfp4", device), torch.randn(3, 384, device=device).bfloat16()
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))
    layer(x.requires_grad_()).sum().backward()
    assert relative_error(x.grad, layer.dequantize().sum(0).expand(3, -1)) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_a_captured_call_measures_each_new_input(mode):
    layer, x = make(mode, "cuda"), torch.randn(5, 384, device="cuda").bfloat16() * 100
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    graph.replay()
    x.normal_()
    graph.replay()
    assert torch.equal(y, layer(x))


def layer_of(format, mode, device, cols=512, **options):
    linear = nn.Linear(cols, 96, device=device, dtype=torch.bfloat16)
    return nybble.Linear.from_float(linear, format, activations=mode, **options)


@pytest.mark.parametrize(
    ("mode", "least", "most"),
    [
        ("fp8", 0.025, 0.028),
        ("fp8_tensor", 0.025, 0.028),
        ("fp8_block", 0.024, 0.027),
        ("fp8_block_e8m0", 0.025, 0.028),
        ("mxfp8", 0.025, 0.028),
        ("w8a8", 0.032, 0.037),
        ("nvfp4", 0.092, 0.099),
        ("mxfp4", 0.108, 0.116),
    ],
)
def test_each_mode_has_the_error_that_the_docs_state(mode, least, most, device):
    linear = nn.Linear(2048, 256, bias=False, device=device)
    linear.weight.data.normal_()
    layer = nybble.Linear.from_float(linear, "nvfp4" if mode == "w8a8" else "mxfp4", mode)
    x = torch.randn(128, 2048, device=device).bfloat16()
    assert least < relative_error(layer(x), x.float() @ layer.dequantize().T) < most


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("tokens", [3, 40])
def test_one_quantised_input_feeds_several_layers(mode, tokens, device):
    formats = ["nvfp4", "nvfp4"] if mode == "w8a8" else ["mxfp4", "nvfp4", "fp8_block"]
    layers = [layer_of(format, mode, device) for format in formats]
    x = torch.randn(512, tokens, 2, device=device).bfloat16().permute(2, 1, 0)
    shared = layers[0].quantize_input(x)
    assert isinstance(shared, nybble.QuantizedInput)
    for layer in layers:
        assert relative_error(layer(shared), layer(x)) < 1e-4
    expected = layers[0](x)
    shared.original.zero_()
    assert torch.equal(layers[0](shared), expected)


def test_a_quantised_input_under_thresholds_gradients_and_compilation(device):
    always, above_8 = layer_of("mxfp4", "fp8", device), layer_of("mxfp4", "fp8", device, exact_tokens=8)
    x = torch.randn(9, 512, device=device).bfloat16()
    few = x[:8]
    assert above_8.quantize_input(few) is few
    assert_is_product(above_8(always.quantize_input(few)), few, above_8)
    assert relative_error(above_8(x), x.float() @ above_8.dequantize().T + above_8.bias) > 0.01
    with pytest.raises(nybble.Error, match=r"quantised as mxfp8 with scale 0.0, found fp8"):
        layer_of("mxfp4", "mxfp8", device)(always.quantize_input(x))

    def both(x):
        shared = always.quantize_input(x)
        return always(shared) + above_8(shared)

    assert torch.equal(torch.compile(both, fullgraph=True, backend="aot_eager")(x), both(x))
    both(x.requires_grad_()).sum().backward()
    assert relative_error(x.grad[0], (always.dequantize() + above_8.dequantize()).sum(0)) < 0.01


def test_w8a8_is_fp8_for_other_formats():
    assert layer_of("mxfp4", "w8a8", "cpu").activations == "fp8"


@pytest.mark.gpu
def test_fp8_tensor_cores_under_a_graph():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    layer, x = layer_of("mxfp4", "fp8", "cuda", 8192), torch.randn(300, 8192, device="cuda").bfloat16()
    assert layer.kernel_for(x) == "prefill_fp8"
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(layer.quantize_input(x))
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert torch.equal(y, layer(x))


def test_checking_layers_reports_each_by_name(device):
    modes = {"exact": "auto", "lossy": "nvfp4", "idle": "auto"}
    model = nn.ModuleDict({name: layer_of("nvfp4", mode, device) for name, mode in modes.items()})
    x = torch.randn(2, 10, 512, device=device).bfloat16()
    with nybble.check_layers(model) as report:
        model.exact(x), model.exact(x=x * 0), model.idle(x * 0)
        model.lossy(model.lossy.quantize_input(x))
    model.idle(x)
    exact, lossy, idle = report.values()
    assert (exact.checked, exact.unchecked, idle.checked, idle.unchecked) == (1, 1, 0, 1)
    assert 0 < exact.kernel_error == exact.total_error < 0.004
    assert lossy.kernel_error < 0.004 < 0.07 < lossy.total_error < 0.12
    assert str(report).splitlines()[-1].split() == ["unchecked", "unchecked", "0", "of", "1", "idle"]


def test_the_switch_that_checks_every_call():
    script = (
        "import nybble, torch; layer = nybble.Linear.from_float(torch.nn.Linear(32, 8));"
        "layer(torch.zeros(32)); layer(torch.ones(32))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"NYBBLE_CHECK": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    unchecked, checked = (
        line for line in done.stderr.splitlines() if line.startswith("nybble: nvfp4 8 x 32")
    )
    assert unchecked.endswith("a call is unchecked")
    assert float(checked.split()[-1]) < 1e-6
