"""Gradients through a model that was written for inference only."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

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
