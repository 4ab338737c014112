import copy
import io

import nybble
import pytest
import torch
from nybble import _core
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from support import assert_is_product, relative_error


def make(device="cpu", format="nvfp4", cols=160, rows=200, dtype=torch.bfloat16):
    return nybble.Linear.from_float(nn.Linear(cols, rows, device=device, dtype=dtype), format)


def random_input(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randn(*shape, device=device, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_is_the_product_of_the_stored_weights(device, format, dtype):
    dense = nn.Linear(160, 200, device=device, dtype=dtype)
    layer = nybble.Linear.from_float(dense, format)
    assert relative_error(layer.dequantize(), dense.weight) < (0.13 if "fp4" in format else 0.03)
    for tokens in (0, 1, 16, 17, 300):
        x = random_input(tokens, 160, device=device, dtype=dtype)
        assert_is_product(layer(x), x, layer)


def test_float32_input_on_the_cpu(format):
    layer, x = make(format=format, dtype=torch.float32), torch.randn(7, 160)
    assert_is_product(layer(x), x, layer)


@pytest.mark.parametrize("tokens", [3, 100])
def test_input_of_any_layout(device, tokens):
    layer, wide = make(device), random_input(tokens, 2, 322, device=device)
    inputs = [
        wide[..., :160],
        wide[..., 1:321:2],
        wide[0, 0, :160],
        wide[:, 0, :160].T.contiguous().T,
        wide.flatten()[1 : 1 + tokens * 160].view(tokens, 160),
        wide[0, :1, :160].expand(tokens, 160),
    ]
    for x in inputs:
        assert_is_product(layer(x), x, layer)


def test_casts_leave_the_weight_alone(device, format):
    layer = make(device, format)
    weight = layer.dequantize()
    layer.to(torch.float16)
    x = random_input(2, 160, device=device, dtype=torch.float16)
    assert torch.equal(layer.dequantize(), weight)
    assert layer.weight.dtype == layer.bias.dtype == torch.float16
    assert_is_product(layer(x), x, layer)


@pytest.mark.gpu
def test_moves_between_devices(format):
    layer, x = make("cpu", format), random_input(5, 160, device="cuda")
    weight = layer.dequantize()
    assert_is_product(layer.cuda()(x), x, layer)
    assert torch.equal(layer.cpu().dequantize(), weight)


def test_copies_pickles_and_state_dicts(device, format):
    layer, x = make(device, format), random_input(3, 160, device=device)
    file = io.BytesIO()
    torch.save(layer, file)
    assert bytes(layer._packed[:64].tolist()) not in file.getvalue()
    loaded = nybble.Linear(160, 200, format=format, device=device, dtype=torch.bfloat16)
    assert not loaded(x).any()
    loaded.load_state_dict({key: value.cpu() for key, value in layer.state_dict().items()})
    assigned = copy.deepcopy(nybble.Linear(160, 200, format=format, device="meta"))
    assigned.load_state_dict(layer.state_dict(), assign=True)
    for twin in (
        copy.deepcopy(layer),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        loaded,
        assigned,
    ):
        assert twin._packed.data_ptr() != layer._packed.data_ptr()
        assert torch.equal(twin(x), layer(x))


def test_the_state_dicts_layout_is_fixed():
    layer = nybble.Linear(16, 1, bias=False)
    layer.load_state_dict(
        {
            "weight_codes": torch.tensor([[0x21, 0xF7] + [0] * 6], dtype=torch.uint8),
            "weight_block_scales": torch.tensor([[0x40]], dtype=torch.uint8),
            "weight_row_divisors": torch.tensor([8.0]),
        }
    )
    assert layer.dequantize()[0, :5].tolist() == [0.125, 0.25, 1.5, -1.5, 0]


def test_a_bad_state_dict_changes_nothing():
    model = nn.Sequential(make())
    weight, state = model[0].dequantize(), model.state_dict()
    with pytest.raises(
        nybble.Error, match=r"0.weight_block_scales: expected torch.uint8 \[200, 10\] for nvfp4"
    ):
        model.load_state_dict(nn.Sequential(make(format="mxfp4")).state_dict())
    with pytest.raises(RuntimeError, match=r'(?s)Missing.*0.weight_codes.*Unexpected.*"0.weight"'):
        model.load_state_dict(nn.Sequential(nn.Linear(160, 200)).state_dict())
    state["0.weight_block_scales"][3, 1] = 0x7F
    with pytest.raises(nybble.Error, match=r"0.weight: .* at \[3, 16\]"):
        model.load_state_dict(state)
    assert torch.equal(model[0].dequantize(), weight)


def test_mistakes_are_named():
    layer = make()
    with pytest.raises(nybble.Error, match=r"input of shape \[2, 160\], found \[2, 128\]"):
        layer(random_input(2, 128))
    with pytest.raises(nybble.Error, match="float32, float16 or bfloat16"):
        layer(torch.zeros(2, 160, dtype=torch.float64))
    with pytest.raises(nybble.Error, match="multiple of 32 columns, found 48"):
        make(format="mxfp4", cols=48)
    with pytest.raises(nybble.Error, match="found 'int4'"):
        make(format="int4")
    with pytest.raises(nybble.Error, match=r"activations out of auto, .*; found 'int4'"):
        nybble.Linear(16, 16, activations="int4")
    with pytest.raises(nybble.Error, match="found a packed one"):
        random_input(2, 160) @ layer.weight.T


@pytest.mark.gpu
def test_gpu_mistakes_are_named():
    with pytest.raises(nybble.Error, match="the weight on cuda:0, like the input; found it on cpu"):
        make()(random_input(1, 160, device="cuda"))
    with pytest.raises(nybble.Error, match="on a GPU, found f32"):
        make("cuda")(torch.randn(1, 160, device="cuda"))


def test_autocast(device):
    layer, x = make(device, dtype=torch.float32), torch.randn(2, 160, device=device)
    with torch.autocast(device, torch.bfloat16):
        y = layer(x)
    assert torch.equal(y, layer(x.bfloat16()))


def test_gradients_reach_the_input_and_the_bias(device):
    layer, x = make(device), random_input(2, 3, 160, device=device).requires_grad_()
    layer.bias.requires_grad_()
    grad = random_input(2, 3, 200, device=device)
    layer(x).backward(grad)
    assert relative_error(x.grad, grad.float() @ layer.dequantize()) < 0.01
    assert relative_error(layer.bias.grad, grad.float().sum((0, 1))) < 0.01


def test_compiles_to_one_graph(device):
    model = nn.Sequential(make(device), nn.ReLU(), make(device, "fp8", cols=200, rows=24))
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for tokens in (1, 5, 100):
        x = random_input(tokens, 160, device=device)
        assert torch.equal(compiled(x), model(x))


def test_traces_record_the_call():
    layer, x = make(), random_input(2, 160)
    assert torch.equal(make_fx(layer)(torch.zeros_like(x))(x), layer(x))
    assert layer.to("meta")(x.to("meta")).shape == (2, 200)


def test_the_operator_passes_opcheck(device):
    layer, x = make(device), random_input(3, 160, device=device).requires_grad_()
    results = torch.library.opcheck(
        torch.ops.nybble._linear, (x, layer._packed, layer.bias, "nvfp4", 200, 160, 0)
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.fixture(params=[True, False], ids=["exchange_api", "capsules"])
def _either_route(request):
    assert _core.allow_exchange_api(request.param) == request.param
    yield
    _core.allow_exchange_api(True)


@pytest.mark.usefixtures("_either_route")
def test_both_routes_to_a_tensor():
    layer, x = make(), random_input(4, 160)
    assert_is_product(layer(x[1:]), x[1:], layer)


@pytest.mark.gpu
@pytest.mark.usefixtures("_either_route")
@pytest.mark.parametrize("tokens", [1, 16, 200])
def test_a_captured_graph_sees_new_input_and_new_weights(tokens):
    layer, x = make("cuda"), random_input(tokens, 160, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    x.normal_()
    layer.load_state_dict(make("cuda").state_dict())
    graph.replay()
    assert torch.equal(y, layer(x))


@pytest.mark.gpu
def test_compiled_with_cuda_graphs():
    model = nn.Sequential(make("cuda"), nn.ReLU(), make("cuda", "fp8", cols=200, rows=24))
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = random_input(2, 160, device="cuda")
        assert torch.equal(compiled(x), model(x))
