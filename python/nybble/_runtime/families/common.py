"""The parts that Transformers' families name alike. Each raises Error for what the decoder cannot do.

Every call of `generate` comes through here, so they read a module's dictionaries: its attributes are slow.
"""

from typing import Any

from nybble._core import MAX_HEAD_DIM, MAX_ROUTED_EXPERTS, MAX_ROUTER_CHOICES, Error
from nybble._layers.experts import Experts
from nybble._layers.fused import Norm
from nybble._runtime.spec import Attention, Mlp, Moe, Router, SharedExpert

FUNCTIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu_tanh"}


def norm(module: Any, style: str) -> Norm:
    fields = module.__dict__
    return Norm(module._parameters["weight"], fields["eps" if "eps" in fields else "variance_epsilon"], style)


def attention(module: Any, style: str, **fields: Any) -> Attention:
    """`fields` has the cache, and whatever else differs from Llama's."""
    head_dim, config = module.head_dim, module.config
    if head_dim % 16 or head_dim > MAX_HEAD_DIM:
        raise Error(f"expected heads of 16 to {MAX_HEAD_DIM} channels in steps of 16, found {head_dim}")
    if module.training and module.attention_dropout:
        raise Error("expected no dropout, found a model in training mode")
    if not module.is_causal or not getattr(config, "is_causal", True):
        raise Error("expected causal attention, found is_causal=False")
    own, heads = module._modules, config.num_attention_heads
    usual = {
        "qkv": [layer for name in ("qkv_proj", "q_proj", "k_proj", "v_proj") if (layer := own.get(name))],
        "out": own["o_proj"],
        "heads": heads,
        "kv_heads": heads // module.num_key_value_groups,
        "head_dim": head_dim,
        "query_norm": norm(own["q_norm"], style) if "q_norm" in own else None,
        "key_norm": norm(own["k_norm"], style) if "k_norm" in own else None,
        "scale": module.scaling,
        "window": vars(module).get("sliding_window") or 0,
    }
    return Attention(**usual | fields)


def function(activation: Any) -> str:
    return FUNCTIONS[type(activation).__name__]


def mlp(module: Any) -> Mlp:
    own = module._modules
    return Mlp(
        gate_up=(own["gate_proj"], own["up_proj"]), down=own["down_proj"], function=function(own["act_fn"])
    )


def moe(
    experts: Any, router: Router, shared: SharedExpert | None = None, post_norm: Norm | None = None
) -> Moe:
    count = len(router.weight)
    if type(experts) is not Experts:
        raise Error(f"expected packed experts, found {type(experts).__name__}")
    if experts.first_expert or experts.num_experts != count:
        raise Error(
            f"expected all {count} experts, found {experts.num_experts} from {experts.first_expert} on"
        )
    if count > MAX_ROUTED_EXPERTS or router.choices > MAX_ROUTER_CHOICES:
        most = f"{MAX_ROUTER_CHOICES} choices among {MAX_ROUTED_EXPERTS} experts"
        raise Error(f"expected at most {most}, found {router.choices} among {count}")
    return Moe(router=router, experts=experts, shared=shared, post_norm=post_norm)


def softmax_router(module: Any) -> Router:
    return Router(
        weight=module.weight, choices=module.top_k, renormalises=getattr(module, "norm_topk_prob", True)
    )
