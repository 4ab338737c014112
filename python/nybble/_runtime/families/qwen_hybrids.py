"""Qwen3-Next and Qwen3.5: gated delta nets, with gated attention in every few blocks."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from torch import nn

from nybble._core import CONVOLUTION_TAPS, MAX_DELTA_DIM, Error
from nybble._runtime.families import common
from nybble._runtime.spec import GatedDelta, Mlp, Moe, SharedExpert, Sublayer


def _delta(net: Any, cache: int) -> GatedDelta:
    dims, taps = (net.head_k_dim, net.head_v_dim), net.conv_kernel_size
    if any(dim % 8 or dim > MAX_DELTA_DIM for dim in dims):
        found = f"{dims[0]} and {dims[1]}"
        raise Error(f"expected delta heads of 8 to {MAX_DELTA_DIM} channels in steps of 8, found {found}")
    if taps != CONVOLUTION_TAPS or net.activation != "silu":
        found = f"{taps} with {net.activation}"
        raise Error(f"expected a convolution of {CONVOLUTION_TAPS} taps with silu, found {found}")
    grouped = hasattr(net, "in_proj_qkvz")
    return GatedDelta(
        inputs=[
            getattr(net, f"in_proj_{part}")
            for part in (("qkvz", "ba") if grouped else ("qkv", "z", "b", "a"))
        ],
        out=net.out_proj,
        key_heads=net.num_k_heads,
        value_heads=net.num_v_heads,
        key_dim=net.head_k_dim,
        value_dim=net.head_v_dim,
        grouped=grouped,
        convolution=net.conv1d.weight,
        log_rates=net.A_log,
        time_bias=net.dt_bias,
        norm=common.norm(net.norm, "llama"),
        cache=cache,
    )


def _feed_forward(mlp: Any) -> Mlp | Moe:
    if not hasattr(mlp, "experts"):
        return common.mlp(mlp)
    if type(gate := mlp.shared_expert_gate) is not nn.Linear:
        raise Error(f"expected a plain gate for the shared expert, found {type(gate).__name__}")
    shared = SharedExpert(mlp=common.mlp(mlp.shared_expert), gate=gate.weight)
    return common.moe(mlp.experts, common.softmax_router(mlp.gate), shared)


def _sublayers(layers: list[Any]) -> Iterator[Sublayer]:
    states, pages = count(), count()
    for layer in layers:
        mixer = (
            _delta(layer.linear_attn, next(states))
            if hasattr(layer, "linear_attn")
            else common.attention(layer.self_attn, "gemma", cache=next(pages), gated=True)
        )
        yield Sublayer(common.norm(layer.input_layernorm, "gemma"), mixer)
        yield Sublayer(common.norm(layer.post_attention_layernorm, "gemma"), _feed_forward(layer.mlp))


FAMILIES = dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe"), _sublayers)
