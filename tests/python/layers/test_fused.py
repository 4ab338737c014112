"""Producers and fused layers, beside the PyTorch code that they replace."""

import nybble
import pytest
import torch
from torch import nn
from torch.nn.functional import silu

from support import relative_error, with_extras


def unit(x):
    return x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def packed(device, rows=72, format="mxfp4", *rounding):
    return nybble.Linear.from_float(
        nn.Linear(256, rows, device=device, dtype=torch.bfloat16), format, *rounding
    )


PRODUCERS = {
    "llama": (
        lambda x, z, w, **to: nybble.rms_norm(x, nybble.Norm(w), **to),
        lambda x, z, w: unit(x).to(x) * w,
    ),
    "gemma": (
        lambda x, z, w, **to: nybble.rms_norm(x, nybble.Norm(w, style="gemma"), z, **to)[0],
        lambda x, z, w: unit(x.float() + z) * (1 + w.float()),
    ),
    "silu": (lambda x, z, w, **to: nybble.silu_product(x, z, **to), lambda x, z, w: silu(x) * z),
    "sigmoid": (lambda x, z, w, **to: nybble.sigmoid_gate(x, z, **to), lambda x, z, w: x * z.sigmoid()),
    "gated": (
        lambda x, z, w, **to: nybble.gated_rms_norm(x, z, nybble.Norm(w[:128]), **to),
        lambda x, z, w: (unit(x.unflatten(-1, (2, 128))) * w[:128]).flatten(-2) * silu(z.float()),
    ),
}


@pytest.mark.parametrize("kind", PRODUCERS)
def test_a_producer_feeds_any_layer(device, kind):
    ours, theirs = PRODUCERS[kind]
    x, z = torch.randn(2, 10, 512, device=device).bfloat16().chunk(2, -1)
    weight = torch.randn(256, device=device).bfloat16()
    plain = ours(x, z, weight)
    assert (plain != theirs(x, z, weight).to(x)).float().mean() < 0.005
    for rounding in (["auto"], ["fp8"], ["fp8", 20], ["mxfp8"], ["nvfp4"]):
        for rotations, rank in ((0, 0), (8, 0), (1, 4)):
            layer = packed(device, 72, "mxfp4", *rounding)
            layer = with_extras(layer, rotations, rank) if rotations else layer
            assert torch.equal(layer(ours(x, z, weight, into=layer)), layer(plain))


def test_the_residual_comes_back(device):
    x, residual = torch.randn(2, 3, 256, device=device).half()
    normed, total = nybble.rms_norm(x, nybble.Norm(torch.ones_like(x[0])), residual)
    assert torch.equal(total, x + residual)
    assert relative_error(normed, unit(total)) < 1e-3


def test_an_input_for_another_layer_is_refused():
    x, rotated, rounding = torch.randn(4, 256), with_extras(packed("cpu")), packed("cpu", 8, "fp8", "fp8")
    for made_for, given_to, reason in [
        (rotated, packed("cpu"), "another layer's"),
        (rotated, with_extras(packed("cpu")), "another layer's"),
        (rounding, with_extras(packed("cpu", 8, "fp8", "fp8")), "another layer's"),
        (rounding, packed("cpu"), "quantised as auto"),
        (rounding, packed("cpu", 8, "fp8", "fp8", 4), "more than 4 tokens"),
    ]:
        with pytest.raises(nybble.Error, match=reason):
            given_to(nybble.silu_product(x, x, into=made_for))
    with pytest.raises(nybble.Error, match=r"of shape \[4, 256\], found \[256\]"):
        nybble.silu_product(x, x[0])
    with pytest.raises(nybble.Error, match="need no gradient"):
        nybble.silu_product(x.requires_grad_(), x)


@pytest.mark.parametrize("tokens", [1, 16, 50])
@torch.no_grad()
def test_fused_layers_equal_separate_ones(device, tokens):
    x, weight = (
        torch.randn(1, tokens, 256, device=device).bfloat16(),
        torch.randn(256, device=device).bfloat16(),
    )
    q, k, v = (with_extras(packed(device, rows)) for rows in (256, 48, 48))
    dense, normed = nn.Linear(256, 48, device=device, dtype=torch.bfloat16), unit(x).to(x) * weight
    for found, expected in [
        (
            nybble.fused_linear(x, [q, k, v], norm=nybble.Norm(weight)),
            torch.cat([q(normed), k(normed), v(normed)], -1),
        ),
        (nybble.fused_linear(x, [k, v], swiglu=True), silu(k(x)) * v(x)),
        (nybble.fused_linear(x, [dense, v], swiglu=True), silu(dense(x)) * v(x)),
        (nybble.fused_linear(x, [q], residual=x), x + q(x)),
    ]:
        torch.testing.assert_close(found, expected, atol=0.02, rtol=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [8, 14])
@torch.no_grad()
def test_a_product_repeats_while_the_next_call_loads_its_rotations(tokens):
    """Those loads hold up the product's own from shared memory, while its ring is refilled from L2."""
    dense = (torch.nn.Linear(2560, 4096, False, "cuda", torch.bfloat16) for _ in range(2))
    layers = [with_extras(nybble.Linear.from_float(layer), 8) for layer in dense]
    x = torch.randn(tokens, 2560, device="cuda", dtype=torch.bfloat16)
    results = torch.stack([nybble.fused_linear(x, layers, swiglu=True) for _ in range(300)])
    assert (results == results[-1]).all()
