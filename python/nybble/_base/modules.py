"""Questions about any torch.nn.Module."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

Named = TypeVar("Named", bound=Callable[..., Any])


def pickled(kind: Named) -> Named:
    """Pickles then name the class as `nybble.X`, wherever its code lives. nybble/__init__.py must list it."""
    kind.__module__ = "nybble"
    return kind


def is_transformers_model(model: nn.Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__)


def has_hooks(module: nn.Module, is_harmless: Callable[[Any], bool] = lambda _: False) -> bool:
    """Whether a call of the module does more than its class's `forward`."""
    kinds = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    return "forward" in vars(module) or any(
        not is_harmless(hook) for hooks in kinds for hook in hooks.values()
    )


def why_not_replaceable(module: nn.Module) -> str:
    return "it has hooks, which a replacement would lose" if has_hooks(module) else ""
