"""A layer with transforms and corrections, as a module."""

import copy
import pickle

import nybble
import pytest
import torch
from torch import nn

from support import llama, logits, relative_error, with_extras


def layer_on(device, rank=3, activations="auto"):
    linear = nn.Linear(256, 72, device=device, dtype=torch.float16)
    return with_extras(nybble.Linear.from_float(linear, "mxfp4", activations), rank=rank)


@pytest.mark.parametrize("shape", [(256,), (0, 256), (3, 11, 256)])
def test_it_computes_its_dequantised_weight(device, shape):
    layer, x = layer_on(device), torch.randn(shape, device=device).half()
    expected = x.double() @ layer.dequantize().double().T + layer.bias
    torch.testing.assert_close(layer(x).double(), expected, atol=5e-3, rtol=2e-3)


def test_copies_compute_the_same(device):
    layer, x = layer_on(device), torch.randn(5, 256, device=device).half()
    filled = nybble.Linear(256, 72, format="mxfp4", device="meta", dtype=torch.float16)
    filled.load_state_dict(layer.state_dict(), assign=True)
    moved = copy.deepcopy(layer).to("cpu", torch.bfloat16).to(device, torch.float16)
    moved.bias = layer.bias
    for other in (filled, moved, pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(x), layer(x))
    assert not set(layer.__getstate__()["_buffers"]) & {"_transform", "_down"}


def test_a_state_replaces_the_extras_or_changes_nothing():
    layer, plain, x = (
        layer_on("cpu"),
        nybble.Linear.from_float(nn.Linear(256, 72).half(), "mxfp4"),
        torch.randn(2, 256),
    )
    before, broken = (
        layer(x),
        plain.state_dict() | {"bias": layer.bias, "weight_channel_scales": torch.ones(255)},
    )
    with pytest.raises(nybble.Error, match="expected 256 floats in weight_channel_scales"):
        layer.load_state_dict(broken)
    assert torch.equal(layer(x), before)
    layer.load_state_dict(plain.state_dict())
    assert torch.equal(layer(x), plain(x))


def test_equal_transforms_are_held_once(device):
    first = layer_on("cpu")
    model = nn.ModuleList([first, copy.deepcopy(first), layer_on("cpu")]).to(device)
    assert model[0]._transform is model[1]._transform is not model[2]._transform


def test_gradients_and_compiling(device):
    layer, x = layer_on(device), torch.randn(20, 256, device=device).half().requires_grad_()
    layer.bias.requires_grad_()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    y, weights = compiled(x), torch.randn(20, 72, device=device)
    assert torch.equal(y, layer(x))
    (y * weights).sum().backward()
    assert relative_error(x.grad, weights @ layer.dequantize()) < 2e-3
    assert relative_error(layer.bias.grad, weights.sum(0)) < 2e-3


@pytest.mark.parametrize("activations", ["auto", "fp8"])
def test_check_layers_follows_the_transform(activations):
    model = nn.Sequential(layer_on("cpu", activations=activations))
    with nybble.check_layers(model) as report:
        model(torch.randn(4, 256))
        model(torch.zeros(4, 256))
    record = report["0"]
    assert (record.checked, record.unchecked) == (1, 1)
    assert record.kernel_error < 1e-3 if activations == "auto" else 0.01 < record.total_error < 0.04


@pytest.mark.parametrize(("rank", "dialect"), [(0, "paroquant"), (2, "nybble")])
def test_they_are_saved(tmp_path, rank, dialect):
    model = llama()
    nybble.quantize_(model, "mxfp4")
    layer = with_extras(model.model.layers[0].mlp.up_proj, rank=rank)
    state = layer.state_dict()
    layer.load_state_dict(state | {"weight_channel_scales": state["weight_channel_scales"].half()})
    model.save_pretrained(tmp_path, dialect=dialect)
    again = nybble.from_pretrained(tmp_path)
    assert torch.equal(again.model.layers[0].mlp.up_proj.dequantize(), layer.dequantize())
    assert relative_error(logits(again), logits(model)) < 0.02
