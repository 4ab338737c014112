"""nybble.Experts by itself."""

import copy
import io
import math

import nybble
import pytest
import torch
from torch.nn import functional

from support import gpt_oss, model_of, relative_error

GPT_OSS = nybble.Gating("silu", 1.702, 7, 1)


def experts_of(device="cpu", format="nvfp4", count=4, hidden=96, inner=64, dtype=torch.bfloat16, **options):
    gate, up, down = (torch.randn(count, inner, hidden, device=device) / 8 for _ in range(3))
    biases = [torch.randn(count, rows, device=device, dtype=dtype) for rows in (inner, inner, hidden)]
    return nybble.Experts.from_weights(gate * 3, up, down.mT, biases, format=format, **options)


def batch_for(experts, tokens, top_k=2, dtype=torch.bfloat16):
    device = experts.down_proj.bias.device
    weights, ids = torch.rand(tokens, experts.num_experts, device=device).topk(top_k)
    return torch.randn(tokens, experts.hidden_size, device=device, dtype=dtype), ids, weights


def reference(experts, x, ids, weights):
    """In FP64, and by every expert for every token."""
    gate, up, down = (weight.double() for weight in experts.dequantize())
    biases = [
        stack.bias.double()[:, None] for stack in (experts.gate_proj, experts.up_proj, experts.down_proj)
    ]
    function, alpha, limit, shift = experts.gating
    g = (x.double() @ gate.mT + biases[0]).clamp(max=limit)
    u = (x.double() @ up.mT + biases[1]).clamp(-limit, limit) + shift
    approximate = "tanh" if function == "gelu_tanh" else "none"
    g = g * torch.sigmoid(alpha * g) if function == "silu" else functional.gelu(g, approximate=approximate)
    chosen = ids[None] - experts.first_expert == torch.arange(len(gate), device=x.device)[:, None, None]
    return (((g * u) @ down.mT + biases[2]) * (chosen * weights.double()).sum(-1, keepdim=True)).sum(0)


@pytest.mark.parametrize("tokens", [1, 7, 300])
def test_it_computes_the_mixture(device, format, tokens):
    experts = experts_of(device, format, gating=GPT_OSS)
    batch = batch_for(experts, tokens)
    assert relative_error(experts(*batch), reference(experts, *batch)) < 6e-3


def test_shapes_and_empty_batches(device):
    experts = experts_of(device)
    x, ids, weights = batch_for(experts, 6)
    y = experts(x, ids, weights)
    assert torch.equal(
        experts(x.view(2, 3, -1), ids.int().view(2, 3, 2), weights.view(2, 3, 2)), y.view(2, 3, -1)
    )
    assert torch.equal(experts(x.T.contiguous().T, ids.T.contiguous().T, weights.T.contiguous().T), y)
    assert experts(x[:0], ids[:0], weights[:0]).shape == (0, 96)
    assert not experts(x, torch.full_like(ids, 4), weights).any()


def test_ranks_add_up(device):
    whole = experts_of(device, dtype=torch.float16)
    batch, total = batch_for(whole, 9, 3, torch.float16), 0
    for first in (0, 2):
        rank = nybble.Experts(2, 96, 64, True, first_expert=first, device=device, dtype=torch.float16)
        rank.load_state_dict({key: value[first : first + 2] for key, value in whole.state_dict().items()})
        total += rank(*batch).float()
    assert relative_error(total, whole(*batch)) < 1e-3


def test_live_calls_are_checked(device):
    experts = experts_of(device, gating=GPT_OSS, first_expert=1)
    x, ids, weights = batch_for(experts, 30)
    with nybble.check_layers(experts) as report:
        experts(x, ids, top_k_weights=weights)
        experts(x, torch.zeros_like(ids), weights)
    assert (report[""].checked, report[""].unchecked) == (1, 1)
    assert 1e-3 < report[""].kernel_error < 6e-3
    with nybble.check_layers(experts) as report:
        experts.register_forward_hook(lambda _, __, y: y * 1.5, prepend=True)
        experts(x, ids, weights)
    assert report[""].kernel_error == pytest.approx(0.5, abs=0.01)


def test_bad_calls_are_named():
    experts = experts_of()
    x, ids, weights = batch_for(experts, 3)
    for arguments, message in (
        ((x[:, :80], ids, weights), r"input of 96 channels, found \[3, 80\]"),
        ((x, weights, ids), "ids of torch.int32 or torch.int64, found torch.float32"),
        ((x, ids[:2], weights[:2]), r"ids and weights of \[3, 'k'\], found \[2, 2\]"),
        ((x, ids, ids), "routing weights in float32, float16 or bfloat16"),
    ):
        with pytest.raises(nybble.Error, match=message):
            experts(*arguments)
    with pytest.raises(nybble.Error, match=r"down of \[E, H, I\]"):
        nybble.Experts.from_weights(*[torch.ones(2, 16, 32)] * 3)
    spoilt = torch.ones(2, 16, 16)
    spoilt[1, 2, 3] = math.nan
    with pytest.raises(nybble.Error, match="expert 1"):
        nybble.Experts.from_weights(spoilt, spoilt, spoilt)


def test_copies_hold_the_portable_form(device, format):
    experts = experts_of(device, format, gating=GPT_OSS, activations="fp8")
    batch, file = batch_for(experts, 5), io.BytesIO()
    torch.save(experts, file)
    options = {"format": format, "gating": GPT_OSS, "activations": "fp8", "dtype": torch.bfloat16}
    loaded = nybble.Experts(4, 96, 64, True, device="meta", **options)
    loaded.load_state_dict(experts.state_dict(), assign=True)
    assert not any("packed" in key for key in experts.state_dict())
    for other in (
        loaded,
        copy.deepcopy(experts),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert torch.equal(other(*batch), experts(*batch))


@pytest.mark.parametrize(
    "gating", [GPT_OSS._replace(limit=1.5), nybble.Gating("gelu"), nybble.Gating("gelu_tanh")]
)
def test_gradients_reach_the_input_and_the_router(gating):
    experts = experts_of(gating=gating, dtype=torch.float32, first_expert=1)
    x, ids, weights = batch_for(experts, 11, dtype=torch.float32)
    leaves, grad = (x.requires_grad_(), weights.requires_grad_()), torch.randn_like(x)
    found = torch.autograd.grad(experts(x, ids, weights), leaves, grad)
    expected = torch.autograd.grad(reference(experts, x, ids, weights), leaves, grad.double())
    assert max(map(relative_error, found, expected)) < 1e-5


def test_it_compiles_whole(device):
    experts = experts_of(device)
    x, ids, weights = batch_for(experts, 5)
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    y = compiled(x.requires_grad_(), ids, weights)
    assert torch.equal(y, experts(x, ids, weights))
    assert torch.equal(*(torch.autograd.grad(out.sum(), x)[0] for out in (y, experts(x, ids, weights))))


def test_a_models_own_gating_is_recognised_or_refused():
    assert nybble.Experts.from_float(gpt_oss().model.layers[0].mlp.experts).gating == GPT_OSS
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_local_experts": 2}

    def dense(function):
        return model_of("Mixtral", hidden_act=function, **sizes).model.layers[0].mlp.experts

    for theirs, ours in (("silu", "silu"), ("gelu", "gelu"), ("gelu_pytorch_tanh", "gelu_tanh")):
        assert nybble.Experts.from_float(dense(theirs)).gating == nybble.Gating(ours)
    for theirs in ("relu", "mish", "gelu_10"):
        with pytest.raises(nybble.Error, match="expected SwiGLU or GeGLU"):
            nybble.Experts.from_float(dense(theirs))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "activations"), [(1, "auto"), (16, "nvfp4"), (400, "auto"), (400, "w8a8")]
)
def test_a_graph_follows_new_ids(tokens, activations):
    experts = experts_of("cuda", count=16, hidden=1024, inner=512, activations=activations)
    batch, graph = batch_for(experts, tokens, 4), torch.cuda.CUDAGraph()

    def chain():
        x = batch[0]
        for _ in range(3):
            x = experts(x, *batch[1:]) / 64
        return x

    with torch.cuda.graph(graph):
        y = chain()
    for _ in range(5):
        for static, new in zip(batch, batch_for(experts, tokens, 4), strict=True):
            static.copy_(new)
        graph.replay()
        assert y.isfinite().all()
        assert torch.equal(y, chain())


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 2000])
def test_the_last_expert_of_a_stack_above_4_gb(tokens):
    small = experts_of("cuda", "fp8", count=2, hidden=2048, inner=2048)
    large = nybble.Experts(1100, 2048, 2048, True, format="fp8", device="cuda", dtype=torch.bfloat16)
    for to, source in zip(large.buffers(), small.buffers(), strict=True):
        to[-2:] = source
    x, ids, weights = batch_for(small, tokens)
    assert relative_error(large(x, ids + 1098, weights), reference(small, x, ids, weights)) < 6e-3


@pytest.mark.gpu
def test_the_last_of_more_than_two_billion_outputs():
    experts = experts_of("cuda", count=8, hidden=4096, inner=16)
    batch = batch_for(experts, 2**16 + 64, 8)
    assert relative_error(experts(*batch)[-3:], reference(experts, *(t[-3:] for t in batch))) < 6e-3


@pytest.mark.parametrize("function", ["relu2", "gelu"])
@pytest.mark.parametrize("tokens", [1, 7, 300])
def test_experts_without_a_gate(device, function, tokens):
    up, down = (torch.randn(4, 128, 128, device=device) / 8 for _ in range(2))
    biases = [None, *(torch.randn(4, 128, device=device).bfloat16() for _ in range(2))]
    experts = nybble.Experts.from_weights(None, up, down, biases, gating=nybble.Gating(function))
    x, ids, weights = batch_for(experts, tokens)
    exact = x.double().requires_grad_()
    up, down = (weight.double() for weight in experts.dequantize())
    inner = exact @ up.mT + biases[1].double()[:, None]
    inner = inner.relu().square() if function == "relu2" else functional.gelu(inner)
    shares = torch.zeros(tokens, 4, device=device).scatter(1, ids, weights).T[..., None]
    expected = ((inner @ down.mT + biases[2].double()[:, None]) * shares).sum(0)

    found = experts(x.requires_grad_(), ids, weights)
    assert relative_error(found, expected) < 6e-3
    found.float().square().sum().backward(), expected.square().sum().backward()
    assert relative_error(x.grad, exact.grad) < 2e-2

    twin = nybble.Experts(4, 128, 128, True, gated=False, gating=experts.gating, device=device)
    twin.load_state_dict(experts.state_dict())
    with torch.no_grad(), nybble.check_layers(twin) as report:
        assert torch.equal(twin(x, ids, weights), found)
        assert torch.equal(copy.deepcopy(experts)(x, ids, weights), found)
    assert report[""].kernel_error < 1e-2


def test_relu2_is_refused_with_a_gate():
    experts = experts_of(gating=nybble.Gating("relu2"))
    with pytest.raises(nybble.Error, match="expected relu2 only without a gate"):
        experts(*batch_for(experts, 2))
