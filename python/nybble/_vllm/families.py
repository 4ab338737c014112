"""vLLM's models as the decoder's sublayers.

A class is listed here only if its `forward` has been read and does what its sublayers do. So subclasses are
not taken, and neither is a block with a parameter that its description leaves out.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from nybble._core import Error
from nybble._layers.fused import Norm
from nybble._runtime.spec import Mlp, Moe, Router, SharedExpert, Sublayer
from nybble._vllm.parts import Parts

Family = Callable[[Parts, Any], Iterator[Sublayer]]


def _feed_forward(parts: Parts, block: Any) -> Mlp | Moe:
    if not hasattr(block, "experts"):
        return parts.mlp(block)
    shared = None
    if mlp := getattr(block, "shared_expert", None):
        shared = SharedExpert(mlp=parts.mlp(mlp), gate=parts.plain(block.shared_expert_gate))
    return parts.moe(block.experts, parts.router(block.gate, block.experts), shared)


def _glm_feed_forward(parts: Parts, block: Any) -> Mlp | Moe:
    if not hasattr(block, "experts"):
        return parts.mlp(block)
    router = replace(
        parts.router(block.gate, block.experts),
        weight_scale=block.routed_scaling_factor,
        choice_bias=parts.tensor(block.gate.e_score_correction_bias),
    )
    return parts.moe(block.experts, router, SharedExpert(mlp=parts.mlp(block.shared_experts)))


def _llama(
    parts: Parts, layer: Any, feed_forward: Callable[[Parts, Any], Mlp | Moe] = _feed_forward
) -> Iterator[Sublayer]:
    if getattr(layer.self_attn, "do_llama_4_scaling", False):
        raise Error("expected queries that are not scaled by their position, found llama_4_scaling")
    yield Sublayer(parts.norm(layer.input_layernorm), parts.attention(layer.self_attn))
    block = layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe
    yield Sublayer(parts.norm(layer.post_attention_layernorm), feed_forward(parts, block))


def _gpt_oss(parts: Parts, layer: Any) -> Iterator[Sublayer]:
    attention = parts.attention(layer.attn, sinks=parts.tensor(layer.attn.sinks))
    yield Sublayer(parts.norm(layer.input_layernorm), attention)
    moe = parts.moe(layer.mlp.experts, parts.router(layer.mlp.router, layer.mlp.experts))
    yield Sublayer(parts.norm(layer.post_attention_layernorm), moe)


def _qwen_hybrid(parts: Parts, layer: Any) -> Iterator[Sublayer]:
    mixer = (
        parts.delta(layer.linear_attn)
        if layer.layer_type == "linear_attention"
        else parts.attention(layer.self_attn, gated=layer.self_attn.attn_output_gate)
    )
    yield Sublayer(parts.norm(layer.input_layernorm), mixer)
    yield Sublayer(parts.norm(layer.post_attention_layernorm), _feed_forward(parts, layer.mlp))


def _gemma3(parts: Parts, layer: Any, **attention: Any) -> Iterator[Sublayer]:
    yield Sublayer(
        parts.norm(layer.input_layernorm),
        parts.attention(layer.self_attn, **attention),
        parts.norm(layer.post_attention_layernorm),
    )
    yield Sublayer(
        parts.norm(layer.pre_feedforward_layernorm),
        parts.mlp(layer.mlp),
        parts.norm(layer.post_feedforward_layernorm),
    )


def _with_gemma4_experts(parts: Parts, layer: Any, plain: Sublayer) -> Sublayer:
    gate = layer.router
    router = Router(
        weight=parts.plain(gate.proj),
        choices=layer.experts.moe_config.experts_per_token,
        norm=Norm(parts.tensor(gate.scale), gate.norm.variance_epsilon),
        logit_scale=gate.hidden_size**-0.5,
        expert_scales=parts.tensor(gate.per_expert_scale),
    )
    shared = SharedExpert(
        mlp=parts.mlp(layer.mlp), norm=plain.norm, post_norm=parts.norm(layer.post_feedforward_layernorm_1)
    )
    moe = parts.moe(layer.experts, router, shared, parts.norm(layer.post_feedforward_layernorm_2))
    return Sublayer(parts.norm(layer.pre_feedforward_layernorm_2), moe, plain.post_norm)


def _gemma4(parts: Parts, layer: Any) -> Iterator[Sublayer]:
    block = list(_gemma3(parts, layer, normalises_values=True))
    if layer.enable_moe_block:
        block[1] = _with_gemma4_experts(parts, layer, block[1])
    if layer.per_layer_input_gate is not None:
        if parts.ranks > 1:
            raise Error("expected one rank for per-layer inputs, whose layers every rank has whole")
        mlp = Mlp(
            gate_up=parts.inputs(layer.per_layer_input_gate),
            down=parts.output(layer.per_layer_projection),
            function="gelu_tanh",
            side_column=layer.layer_idx * layer.hidden_size_per_layer_input,
        )
        block.append(Sublayer(None, mlp, parts.norm(layer.post_per_layer_input_norm)))
    yield from block[:-1]
    yield replace(block[-1], scale=parts.tensor(layer.layer_scalar))


# The class of a model's body: that of its blocks, and their description. vLLM runs some of the first
# three on Transformers' classes, after it has replaced their parts by its own.
FAMILIES: dict[str, tuple[str, Family]] = {
    "LlamaModel": ("LlamaDecoderLayer", _llama),
    "Qwen2Model": ("Qwen2DecoderLayer", _llama),
    "Phi3Model": ("Phi3DecoderLayer", _llama),
    "MistralModel": ("MistralDecoderLayer", _llama),
    "MixtralModel": ("MixtralDecoderLayer", _llama),
    "Qwen3Model": ("Qwen3DecoderLayer", _llama),
    "Qwen3MoeModel": ("Qwen3MoeDecoderLayer", _llama),
    "Glm4MoeModel": ("Glm4MoeDecoderLayer", partial(_llama, feed_forward=_glm_feed_forward)),
    "GptOssModel": ("TransformerBlock", _gpt_oss),
    "Gemma3Model": ("Gemma3DecoderLayer", _gemma3),
    "Gemma4Model": ("Gemma4DecoderLayer", _gemma4),
    "Qwen3NextModel": ("Qwen3NextDecoderLayer", _qwen_hybrid),
    "Qwen3_5Model": ("Qwen3_5DecoderLayer", _qwen_hybrid),
}
ON_TRANSFORMERS = ("LlamaModel", "Qwen2Model", "Phi3Model")


def sublayers_of(parts: Parts, body: Any) -> list[Sublayer]:
    block, family = FAMILIES[type(body).__name__]
    if others := {type(layer).__name__ for layer in body.layers} - {block}:
        raise Error(f"expected blocks of {block}, found {others.pop()}")
    sublayers = [sublayer for layer in body.layers for sublayer in family(parts, layer)]
    parts.check_all_used(body.layers)
    return sublayers
