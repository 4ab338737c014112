"""PEFT's LoRA adapters, which the decoder runs as a layer's low-rank correction."""

from typing import Any

import torch
from torch import nn

from nybble._base.errors import refuse
from nybble._core import Projection
from nybble._layers.fused import projection
from nybble._layers.linear import Linear

_CLASSES = {("peft.tuners.lora.layer", "Linear"), ("nybble", "LoraLinear")}


def is_adapted(layer: nn.Module) -> bool:
    return "base_layer" in layer._modules and (type(layer).__module__, type(layer).__name__) in _CLASSES


def without_wrapper(model: Any) -> Any:
    """The model that a PeftModel wraps, if all that it adds are layers."""
    is_lora = hasattr(type(model), "get_base_model") and model.active_peft_config.peft_type == "LORA"
    return model.get_base_model() if is_lora else model


def _active(layer: Any) -> list[str]:
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def why_not_adaptable(layer: Any) -> str:
    names, base = _active(layer), layer.base_layer
    if layer.disable_adapters and layer.merged:
        return "expected an adapter that is merged or disabled, found one that is both"
    if any(name in layer.lora_variant or layer.lora_B[name].bias is not None for name in names):
        return "expected plain LoRA, found a variant of it"
    if any(layer.lora_dropout[name].training and getattr(layer.lora_dropout[name], "p", 0) for name in names):
        return "expected no dropout, found an adapter in training mode"
    if names and isinstance(base, Linear) and base.needs_plain_input:
        return "expected an adapter on a layer without a correction or an output transform of its own"
    return ""


def adapted_projection(layer: Any, dtype: torch.dtype) -> Projection:
    """Of a layer with adapters or without. It holds copies of their weights."""
    if not is_adapted(layer):
        return projection(layer, dtype)
    refuse(why_not_adaptable(layer))
    base = projection(layer.base_layer, dtype)
    if not (names := _active(layer)):
        return base
    down = torch.cat([layer.lora_A[name].weight.detach() for name in names])
    up = torch.cat([layer.lora_B[name].weight.detach() * layer.scaling[name] for name in names], 1)
    return base.with_correction(down.to(dtype), up.to(dtype))
