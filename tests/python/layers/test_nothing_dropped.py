"""A layer computes what it was given, or says that it cannot."""

import copy
import io
import pickletools

import nybble
import pytest
import torch
from nybble._layers.input_mode import InputMode
from torch import nn
from transformers.models.falcon.modeling_falcon import FalconLinear
from transformers.pytorch_utils import Conv1D

from support import assert_is_product, gpt_oss, packed_llama, relative_error, with_extras


class Adapted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x


class Clamped(nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(max=1e4)


class InFloat32(nn.Linear):
    def forward(self, x):
        return x.float() @ self.weight.float().T + self.bias


class WithDropout(nn.Linear):
    def forward(self, x):
        return super().forward(nn.functional.dropout(x, 0.1, self.training))


def hooked(kind):
    layer = nn.Linear(64, 64)
    if kind == "forward":
        layer.forward = lambda x: x
    else:
        getattr(layer, f"register_{kind}")(lambda *_: None)
    return layer


UNPLAIN = {
    "subclass": lambda: Adapted(64, 64),
    "clamped": lambda: Clamped(64, 64),
    "cast": lambda: InFloat32(64, 64),
    "dropout": lambda: WithDropout(64, 64).eval(),
    "wrapper": lambda: nn.Sequential(nn.Linear(64, 64)),
} | {
    kind: lambda kind=kind: hooked(kind)
    for kind in ("forward", "forward_hook", "forward_pre_hook", "full_backward_hook")
}


@pytest.mark.parametrize("kind", UNPLAIN)
def test_a_module_that_does_more_than_a_product_is_refused(kind):
    with pytest.raises(nybble.Error, match=r"expected a plain torch\.nn\.Linear"):
        nybble.Linear.from_float(UNPLAIN[kind]())
    with pytest.raises(nybble.Error, match="expected a"), torch.no_grad():
        nybble.fused_linear(torch.ones(1, 64), [UNPLAIN[kind]()])


@pytest.mark.parametrize("kind", [Conv1D, FalconLinear])
def test_a_module_that_only_multiplies_is_replaced(kind):
    module, x = kind(64, 64), torch.randn(3, 64)
    module.bias.data.normal_(std=0.1)
    assert relative_error(nybble.Linear.from_float(module, "fp8")(x), module(x)) < 0.05
    with pytest.raises(nybble.Error, match="expected a"), torch.no_grad():
        nybble.fused_linear(x, [module])


def test_hooks_on_packed_layers_and_experts_are_not_skipped():
    layer, x = nybble.Linear.from_float(nn.Linear(64, 64)), torch.ones(1, 64)
    with nybble.check_layers(layer):
        assert torch.equal(nybble.fused_linear(x, [layer]), layer(x))
    layer.register_forward_hook(lambda _, __, y: 2 * y)
    with pytest.raises(nybble.Error, match="hooks"):
        nybble.fused_linear(x, [layer])
    experts = gpt_oss().model.layers[0].mlp.experts
    experts.register_forward_hook(lambda _, __, y: 2 * y)
    with pytest.raises(nybble.Error, match="hooks"):
        nybble.Experts.from_float(experts)


def test_a_parametrised_weight_is_taken_as_it_is_computed():
    plain, x = nn.utils.parametrizations.weight_norm(nn.Linear(64, 32)), torch.randn(3, 64)
    plain.parametrizations.weight.original0.data *= 3
    torch.testing.assert_close(nybble.Linear.from_float(plain, "fp8")(x), plain(x), atol=0.2, rtol=0)


@pytest.mark.parametrize(
    "assign",
    [
        lambda layer, value: setattr(layer, "weight", value),
        lambda layer, value: setattr(layer, "weight", nn.Parameter(value)),
        lambda layer, value: setattr(layer.weight, "data", value),
        lambda layer, value: layer.weight.data.copy_(value),
        lambda layer, value: layer.weight.__setitem__(..., value),
        lambda layer, _: nn.init.zeros_(layer.weight),
    ],
)
def test_assignment_to_the_weight_is_an_error(assign):
    with pytest.raises(nybble.Error, match="packed"):
        assign(nybble.Linear(64, 32), torch.ones(32, 64))


@pytest.mark.parametrize(
    "mode",
    [
        InputMode.chosen("fp8", 2),
        InputMode("nvfp4", 0, [("nvfp4", 700.0, True, 0)]),
        InputMode("auto", 0, [("fp8_tensor", 0.5, False, 4)]),
    ],
)
@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_a_state_dict_keeps_the_activations(mode, place):
    saved, x = nybble.Linear.from_float(nn.Linear(64, 32)), torch.randn(5, 64)
    saved.set_input_mode(mode)
    loaded = nybble.Linear(64, 32, activations="mxfp8", device=place)
    loaded.load_state_dict(saved.state_dict(), assign=place == "meta")
    assert loaded.input_mode == mode
    assert torch.equal(loaded(x), saved(x))


@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_a_state_dict_keeps_the_input_scales_of_experts(place):
    saved = nybble.Experts.from_weights(*torch.randn(3, 2, 32, 32))
    saved.set_input_mode(
        InputMode("nvfp4", 0, [("nvfp4", scale, False, 0) for scale in (2**-10, 2**-12) * 2 + (0.125, 0.25)])
    )
    loaded = nybble.Experts(2, 32, 32, device=place)
    loaded.load_state_dict(saved.state_dict(), assign=place == "meta")
    call = torch.randn(6, 32), torch.arange(6)[:, None] % 2, torch.ones(6, 1)
    assert loaded.input_mode == saved.input_mode
    assert torch.equal(loaded(*call), saved(*call))


def test_damaged_activations_leave_the_layer_as_it_was():
    layer, other = (nybble.Linear.from_float(nn.Linear(64, 32)) for _ in range(2))
    state, before = other.state_dict(), layer.dequantize()
    with pytest.raises(nybble.Error, match="expected activations"):
        layer.load_state_dict(state | {"activations": state["activations"] * 0})
    assert torch.equal(layer.dequantize(), before)


def test_pickles_name_no_module_that_may_move():
    model = gpt_oss()
    report, file = nybble.quantize_(model), io.BytesIO()
    with nybble.check_layers(model) as checks:
        pass
    decoder = nybble.Decoder.from_model(packed_llama(), capacity=4)
    torch.save([model, report, checks, decoder], file, _use_new_zipfile_serialization=False)
    file.seek(0)
    words = [
        str(argument) for _ in range(4) for _, argument, _ in pickletools.genops(file)
    ]  # Three headers come first.
    assert {word.split()[0] for word in words if word.startswith("nybble")} == {"nybble"}


def with_wide_scales(layer):
    """Its state, with block scales that span more than the fastest kernels take."""
    weight = torch.randn(layer.out_features, layer.in_features)
    weight[:, 32:] *= 2.0**-60
    plain = nn.Linear(layer.in_features, layer.out_features, False)
    plain.weight.data = weight
    return nybble.Linear.from_float(plain, layer.format).state_dict()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("change", ["values", "scales", "activations", "extras"])
def test_a_captured_graph_is_right_after_a_load_or_refuses_it(tokens, change):
    def made(**options):
        return nybble.Linear.from_float(nn.Linear(1024, 256, False).half(), "mxfp4", **options)

    layer, x = made().cuda(), torch.randn(tokens, 1024, device="cuda").half()
    state = {
        "values": lambda: made().state_dict(),
        "scales": lambda: with_wide_scales(layer),
        "activations": lambda: made(activations="fp8").state_dict(),
        "extras": lambda: with_extras(made()).state_dict(),
    }[change]()
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    twin = copy.deepcopy(layer)
    twin.load_state_dict(state)
    if change == "values":
        layer.load_state_dict(state)
    else:
        with pytest.raises(nybble.Error, match="delete the graph"):
            layer.load_state_dict(state)
    graph.replay()
    assert_is_product(y, x, layer)
    del graph
    layer.load_state_dict(state)
    assert torch.equal(layer(x), twin(x))
