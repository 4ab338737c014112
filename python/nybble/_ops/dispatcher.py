"""Operations as PyTorch's dispatcher knows them, for autograd, tracing and compiling."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from nybble._core import Error

Function = TypeVar("Function", bound=Callable[..., Any])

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


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, with its types."""
    return cast(Function, torch.compiler.disable(function))


def refuse_gradients(*tensors: Tensor | None) -> None:
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        raise Error("expected inputs that need no gradient, found one that does: use torch.no_grad()")


def is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def as_rows(x: Tensor) -> Tensor:
    """As a matrix, and without a copy if it is some columns of a wider one."""
    if x.dim() == 0:
        raise Error("expected a tensor with a dimension, found a scalar")
    rows = x.detach().reshape(x.shape[:-1].numel(), x.shape[-1])
    return rows if rows.stride(1) == 1 and rows.stride(0) >= rows.shape[1] else rows.contiguous()
