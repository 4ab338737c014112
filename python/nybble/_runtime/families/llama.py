"""Llama, and the families that change only its window, its head norms or its MLP."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from nybble._core import Error
from nybble._runtime.families import common
from nybble._runtime.spec import Mlp, Moe, Router, SharedExpert, Sublayer


def _sublayers(
    layers: list[Any], feed_forward: Callable[[Any], Mlp | Moe] = common.mlp, has_one_window: bool = False
) -> Iterator[Sublayer]:
    for index, layer in enumerate(layers):
        own = layer._modules
        window = {"window": own["self_attn"].config.sliding_window or 0} if has_one_window else {}
        attention = common.attention(own["self_attn"], "llama", cache=index, **window)
        yield Sublayer(common.norm(own["input_layernorm"], "llama"), attention)
        yield Sublayer(common.norm(own["post_attention_layernorm"], "llama"), feed_forward(own["mlp"]))


def _phi3_mlp(mlp: Any) -> Mlp:
    if mlp.training and mlp.config.resid_pdrop:
        raise Error("expected no dropout, found a model in training mode")
    return Mlp(gate_up=[mlp.gate_up_proj], down=mlp.down_proj, function=common.function(mlp.activation_fn))


def _softmax_mixture(mlp: Any) -> Mlp | Moe:
    if not hasattr(mlp, "experts"):
        return common.mlp(mlp)
    if mlp.training and getattr(mlp, "jitter_noise", 0):
        raise Error("expected no noise in the router, found a model in training mode")
    return common.moe(mlp.experts, common.softmax_router(mlp.gate))


def _glm_mixture(mlp: Any) -> Mlp | Moe:
    if not hasattr(mlp, "experts"):
        return common.mlp(mlp)
    gate = mlp.gate
    if gate.topk_group != gate.num_group:
        raise Error(f"expected a router without groups, found {gate.topk_group} of {gate.num_group} chosen")
    router = Router(
        weight=gate.weight,
        choices=gate.top_k,
        sigmoid=True,
        renormalises=gate.norm_topk_prob,
        weight_scale=gate.routed_scaling_factor,
        choice_bias=gate.e_score_correction_bias,
    )
    return common.moe(mlp.experts, router, SharedExpert(mlp=common.mlp(mlp.shared_experts)))


FAMILIES: dict[str, Callable[[list[Any]], Iterator[Sublayer]]] = {
    "llama": _sublayers,
    "qwen2": _sublayers,
    "qwen3": _sublayers,
    "mistral": partial(_sublayers, has_one_window=True),
    "phi3": partial(_sublayers, feed_forward=_phi3_mlp, has_one_window=True),
    "qwen3_moe": partial(_sublayers, feed_forward=_softmax_mixture),
    "mixtral": partial(_sublayers, feed_forward=_softmax_mixture, has_one_window=True),
    "glm4_moe": partial(_sublayers, feed_forward=_glm_mixture),
}
