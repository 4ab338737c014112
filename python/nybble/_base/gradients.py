"""Gradients through a model that was written for inference only."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_lock = threading.RLock()


@contextmanager
def recording_gradients() -> Iterator[None]:
    """For a forward pass. On this thread, the model's own `inference_mode` and `no_grad` do nothing.

    PyTorch has no hook for that: a decorator could be unwrapped, but a `with` in a method could not.
    """
    thread = threading.get_ident()

    def on_other_threads(stock: Callable[..., None]) -> Callable[..., None]:
        def method(mode: Any, *error: Any) -> None:
            is_off = isinstance(mode, torch.inference_mode) and not mode.mode
            if threading.get_ident() != thread or is_off:
                stock(mode, *error)

        return method

    with _lock, torch.inference_mode(False), torch.enable_grad(), ExitStack() as undo:
        for kind in (torch.inference_mode, torch.no_grad):
            for name in ("__enter__", "__exit__"):
                undo.callback(setattr, kind, name, stock := getattr(kind, name))
                setattr(kind, name, on_other_threads(stock))
        yield


class _WideProducts(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default) and args[0].itemsize == 2:
            return func(*(matrix.float() for matrix in args)).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


def backpropagate(loss: Tensor, retain_graph: bool = False) -> None:
    """Most CPUs take 70 times as long for the products of a backward pass in 16 bits as in float32."""
    with _WideProducts() if loss.is_cpu else nullcontext():
        torch.autograd.backward(loss, retain_graph=retain_graph)
