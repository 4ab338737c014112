"""Operations as PyTorch's dispatcher knows them, for autograd, tracing and compiling."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

_library = torch.library.Library("nybble", "DEF")


def register(schema: str, real: Callable[..., Any], fake: Callable[..., Any], *, waits: bool = False) -> None:
    """As `torch.ops.nybble`. One that `waits` for the stream cannot be captured in a graph."""
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.cudagraph_unsafe,) if waits else ())
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"nybble::{name}", fake, lib=_library)


def register_gradient(name: str, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    torch.library.register_autograd(f"nybble::{name}", backward, setup_context=save, lib=_library)


def autocast(x: Tensor) -> Tensor:
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def is_observed(x: Tensor) -> bool:
    """make_fx and jit.trace pass real tensors, and would record the output of a direct call as a constant."""
    if is_compiling() or type(x) is not Tensor or x.is_meta:
        return True
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()
