"""gpt-oss: attention with sinks, a window in every other block, and a router with a bias."""

from collections.abc import Iterator
from typing import Any

from nybble._runtime.families import common
from nybble._runtime.spec import Router, Sublayer


def _sublayers(layers: list[Any]) -> Iterator[Sublayer]:
    for index, layer in enumerate(layers):
        attention = common.attention(layer.self_attn, "torch", cache=index, sinks=layer.self_attn.sinks)
        yield Sublayer(common.norm(layer.input_layernorm, "torch"), attention)
        gate = layer.mlp.router
        moe = common.moe(layer.mlp.experts, Router(weight=gate.weight, bias=gate.bias, choices=gate.top_k))
        yield Sublayer(common.norm(layer.post_attention_layernorm, "torch"), moe)


FAMILIES = {"gpt_oss": _sublayers}
