"""The Transformers models that a Decoder can stand for. Whatever might compute anything else is refused."""

from typing import Any

import torch
from torch import nn

from nybble._base.modules import has_hooks
from nybble._layers.fused import Norm, why_not_fusable
from nybble._layers.linear import Linear
from nybble._runtime.spec import Block, ModelSpec

_FAMILIES = ("Llama", "Qwen2", "Qwen3", "Mistral")
_OWN_MODULES = ("ForCausalLM", "Model", "DecoderLayer", "Attention", "MLP", "RMSNorm", "RotaryEmbedding")
_FIXED_ROPE = ("default", "linear", "llama3", "yarn")  # The others change with the length.


# These put their images among the embeddings of a prompt, and add nothing after the language model.
_SEEING = ("llava", "llava_next", "llava_onevision", "mistral3", "internvl", "idefics3", "smolvlm", "mage_vl")


def sees(model: Any) -> bool:
    return getattr(getattr(model, "config", None), "model_type", None) in _SEEING


def body_of(model: Any) -> Any:
    """The module that has the embedding, the blocks and the final norm."""
    body = getattr(model, "model", model)
    return getattr(body, "language_model", getattr(body, "text_model", body)) if sees(model) else body


def _text_modules(model: Any) -> dict[str, nn.Module]:
    """All but a vision tower and its projector."""
    if not sees(model):
        return dict(model.named_modules())
    ours = {*body_of(model).modules(), *getattr(model, "lm_head", body_of(model)).modules()}
    return {name: module for name, module in model.named_modules() if module in ours}


def why_unsupported(model: Any) -> str:
    return _why_not_its_modules(model) or _why_not_its_settings(model)


def _is_idle(hook: Any) -> bool:
    """Transformers leaves such hooks behind once it has been asked for hidden states."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def _why_not_its_modules(model: Any) -> str:
    kind = type(body_of(model) if sees(model) else model)
    family, home = kind.__name__.removesuffix("ForCausalLM").removesuffix("Model"), kind.__module__
    if family not in _FAMILIES or not home.startswith("transformers.models."):
        return f"expected a causal model of {', '.join(_FAMILIES)}; found {type(model).__name__}"
    own = {(home, family + suffix) for suffix in _OWN_MODULES} | {
        ("transformers.activations", "SiLUActivation")
    }
    if sees(model) and any(has_hooks(outer, _is_idle) for outer in (model, getattr(model, "model", model))):
        return "expected modules without hooks, found some on the model"
    for name, module in _text_modules(model).items():
        kind = type(module)
        if (
            kind not in (Linear, nn.Linear, nn.Embedding, nn.ModuleList, nn.SiLU)
            and (kind.__module__, kind.__name__) not in own
        ):
            return f"expected {family}'s own modules, found {kind.__name__} at {name}"
        if has_hooks(module, _is_idle):
            return f"expected modules without hooks, found some on {name or 'the model'}"
        if kind is nn.Linear and (reason := why_not_fusable(module)):
            return f"{name}: {reason}"
    return ""


def _why_not_its_settings(model: Any) -> str:
    body = body_of(model)
    parameters = [p for module in _text_modules(model).values() for p in module.parameters(recurse=False)]
    devices, dtypes = {p.device for p in parameters}, {p.dtype for p in parameters}
    if len(devices) > 1 or len(dtypes) > 1:
        return f"expected one device and one dtype, found {', '.join(sorted(map(str, [*devices, *dtypes])))}"
    (device,), (dtype,) = devices, dtypes
    types = {"cuda": (torch.bfloat16, torch.float16), "cpu": (torch.bfloat16, torch.float16, torch.float32)}
    if dtype not in types.get(device.type, ()):
        return f"expected 16 bits on a GPU, or up to 32 on the CPU; found {dtype} on {device}"
    if (rope := body.rotary_emb.rope_type) not in _FIXED_ROPE:
        return f"expected rotary frequencies that do not change with the length, found {rope}"
    head_dim, turned = body.layers[0].self_attn.head_dim, 2 * len(body.rotary_emb.inv_freq)
    if head_dim % 16 or head_dim > 128 or turned != head_dim:
        return (
            f"expected heads of 16 to 128 channels in steps of 16, all rotary; found {head_dim} with {turned}"
        )
    if body.training and body.config.attention_dropout:
        return "expected no dropout, found a model in training mode"
    if not getattr(body.config, "is_causal", True):
        return "expected causal attention, found is_causal=False"
    return ""


def _norm(module: Any) -> Norm:
    return Norm(module.weight.detach(), module.variance_epsilon)


def _block(layer: Any, config: Any) -> Block:
    attention, mlp = layer.self_attn, layer.mlp
    has_head_norms = hasattr(attention, "q_norm")
    window = (
        config.sliding_window
        if config.model_type == "mistral"
        else getattr(attention, "sliding_window", None)
    )
    return Block(
        attention_norm=_norm(layer.input_layernorm),
        qkv=(attention.q_proj, attention.k_proj, attention.v_proj),
        query_norm=_norm(attention.q_norm) if has_head_norms else None,
        key_norm=_norm(attention.k_norm) if has_head_norms else None,
        out=attention.o_proj,
        mlp_norm=_norm(layer.post_attention_layernorm),
        gate=mlp.gate_proj,
        up=mlp.up_proj,
        down=mlp.down_proj,
        window=window or 0,
    )


def spec_of(model: Any, capacity: int) -> ModelSpec:
    config = (body := body_of(model)).config
    positions = torch.arange(capacity, device=body.norm.weight.device)
    cos, sin = (table[0].chunk(2, -1)[0] for table in body.rotary_emb(positions.float(), positions[None]))
    return {
        "blocks": [_block(layer, config) for layer in body.layers[: config.num_hidden_layers]],
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads,
        "cos": cos,
        "sin": sin,
        "norm": _norm(body.norm),
    }
