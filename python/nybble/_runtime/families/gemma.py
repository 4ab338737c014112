"""Gemma 3 and 4: a norm on both sides of each operation, and rotary tables for each kind of attention.

Gemma 4's last blocks may read an earlier block's cache. A block may have experts beside its MLP, and a third
sublayer that brings in an embedding of its own.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from nybble._core import Error
from nybble._layers.fused import Norm
from nybble._runtime.families import common
from nybble._runtime.spec import Attention, Mlp, Router, SharedExpert, Sublayer


def _block(layer: Any, attention: Attention, style: str) -> list[Sublayer]:
    def between(before: Any, operation: Attention | Mlp, after: Any) -> Sublayer:
        return Sublayer(common.norm(before, style), operation, common.norm(after, style))

    return [
        between(layer.input_layernorm, attention, layer.post_attention_layernorm),
        between(layer.pre_feedforward_layernorm, common.mlp(layer.mlp), layer.post_feedforward_layernorm),
    ]


def _gemma3(layers: list[Any]) -> Iterator[Sublayer]:
    for index, layer in enumerate(layers):
        own = layer.self_attn
        if own.attn_logit_softcapping is not None:
            raise Error(f"expected scores without a cap, found one of {own.attn_logit_softcapping}")
        yield from _block(layer, common.attention(own, "gemma", cache=index, kind=own.layer_type), "gemma")


def _with_experts(layer: Any, plain: Sublayer) -> Sublayer:
    gate = layer.router
    if type(gate.proj) is not nn.Linear:
        raise Error(f"expected a plain router, found {type(gate.proj).__name__}")
    router = Router(
        weight=gate.proj.weight,
        choices=gate.config.top_k_experts,
        norm=Norm(gate.scale, gate.eps, "llama"),
        logit_scale=gate.scalar_root_size,
        expert_scales=gate.per_expert_scale,
    )
    shared = SharedExpert(
        mlp=common.mlp(layer.mlp),
        norm=plain.norm,
        post_norm=common.norm(layer.post_feedforward_layernorm_1, "torch"),
    )
    moe = common.moe(layer.experts, router, shared, common.norm(layer.post_feedforward_layernorm_2, "torch"))
    return Sublayer(common.norm(layer.pre_feedforward_layernorm_2, "torch"), moe, plain.post_norm)


def _gemma4(layers: list[Any]) -> Iterator[Sublayer]:
    latest: dict[str, int] = {}  # The last cache of each kind.
    for index, layer in enumerate(layers):
        own = layer.self_attn
        if not own.is_kv_shared_layer:
            latest[own.layer_type] = index
        attention = common.attention(
            own,
            "torch",
            cache=latest[own.layer_type],
            kind=own.layer_type,
            normalises_values=True,
            source="cached" if own.is_kv_shared_layer else "keys" if own.v_proj is None else "both",
        )
        block = _block(layer, attention, "torch")
        if layer.enable_moe_block:
            block[1] = _with_experts(layer, block[1])
        if width := layer.hidden_size_per_layer_input:
            mlp = Mlp(
                gate_up=[layer.per_layer_input_gate],
                down=layer.per_layer_projection,
                function=common.function(layer.act_fn),
                side_column=index * width,
            )
            block.append(Sublayer(None, mlp, common.norm(layer.post_per_layer_input_norm, "torch")))
        yield from block[:-1]
        yield replace(block[-1], scale=layer.layer_scalar)


FAMILIES = {"gemma3": _gemma3, "gemma4": _gemma4}
