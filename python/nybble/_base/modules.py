"""Questions about any torch.nn.Module."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

Named = TypeVar("Named", bound=Callable[..., Any])


def pickled(kind: Named) -> Named:
    """Pickles then name the class as `nybble.X`, wherever its code lives. nybble/__init__.py must list it."""
    kind.__module__ = "nybble"
    return kind


def _derives_from(module: nn.Module, name: str) -> bool:
    """By name, so that its library need not be imported."""
    return any(base.__name__ == name for base in type(module).__mro__)


def is_transformers_model(model: nn.Module) -> bool:
    return _derives_from(model, "PreTrainedModel")


def is_diffusers_model(model: nn.Module) -> bool:
    return _derives_from(model, "ModelMixin")


def is_marked_packed(model: Any) -> bool:
    """Whether `from_pretrained`, `load_into` or `quantize_` gave a model of Transformers packed layers."""
    return type(getattr(model, "hf_quantizer", None)).__module__ == "nybble"


def config_of(model: Any) -> str | None:
    """As much of its config.json as tells its family. None unless it is Transformers' or diffusers'."""
    if is_diffusers_model(model):
        return json.dumps({"_class_name": type(model).__name__})
    if not is_transformers_model(model):
        return None
    text = model.config.get_text_config(decoder=True)
    return json.dumps({"model_type": model.config.model_type, "text_config": {"model_type": text.model_type}})


def has_hooks(module: nn.Module, is_harmless: Callable[[Any], bool] = lambda _: False) -> bool:
    """Whether a call of the module does more than its class's `forward`."""
    if "forward" in module.__dict__:
        return True
    kinds = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    # `generate` asks this of every module in each call, and nearly none has any.
    return any(kinds) and any(not is_harmless(hook) for hooks in kinds for hook in hooks.values())


def is_idle_hook(hook: Any) -> bool:
    """Transformers leaves such hooks behind once it has been asked for hidden states."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def unsaved_buffers(name: str, module: nn.Module) -> set[str]:
    """Those that belong in no checkpoint. Fish Speech registers its KV cache like a weight."""
    if name.rpartition(".")[2] == "kv_cache":
        return {leaf for leaf, _ in module.named_buffers(recurse=False)}
    return module._non_persistent_buffers_set


def why_not_replaceable(module: nn.Module) -> str:
    return "it has hooks, which a replacement would lose" if has_hooks(module) else ""
