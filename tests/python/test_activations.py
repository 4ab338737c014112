"""Quantised activations. The modes that have a producer on PyPI are compared with it in producers/."""

import copy

import nybble
import pytest
import torch
from torch import nn

from support import assert_is_product, relative_error

MODES = ["fp8", "fp8_tensor", "fp8_block", "fp8_block_e8m0", "mxfp8", "mxfp4", "nvfp4"]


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
