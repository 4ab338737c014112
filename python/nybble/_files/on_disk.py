"""Weights that stay in their files, so that a model of any size can be run one block at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


class OnDisk(Tensor):
    """It has a shape, a dtype and a device. Each operation that needs its values reads them anew."""

    read: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def like(outline: Tensor, device: torch.device, read: Callable[[], Tensor]) -> "OnDisk":
        tensor: Any = Tensor._make_wrapper_subclass(
            OnDisk, outline.shape, outline.stride(), dtype=outline.dtype, device=device
        )
        tensor.read = read
        return tensor  # type: ignore[no-any-return]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def run(values_of: Callable[[OnDisk], Tensor]) -> Any:
            given, options = tree_map_only(OnDisk, values_of, (args, kwargs or {}))
            return func(*given, **options)

        def with_values() -> Any:
            return run(lambda tensor: tensor.read())

        if func.is_view:
            outline = run(lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"))
            if isinstance(outline, Tensor):
                return OnDisk.like(outline, args[0].device, with_values)
        return with_values()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<weight on disk {list(self.shape)}>"


@contextmanager
def in_memory(module: nn.Module) -> Iterator[None]:
    """Within the block, all its weights are ordinary tensors."""
    stored = [
        (part, name, weight)
        for part in module.modules()
        for name, weight in part.named_parameters(recurse=False)
        if isinstance(weight, OnDisk)
    ]
    try:
        for part, name, weight in stored:
            setattr(part, name, nn.Parameter(weight.read(), requires_grad=False))
        yield
    finally:
        for part, name, weight in stored:
            setattr(part, name, weight)


@contextmanager
def read_for_each_call(model: nn.Module) -> Iterator[None]:
    """Within the block, a module's weights are read once for a call, however often it uses them."""
    calls: dict[nn.Module, ExitStack] = {}

    def enter(module: nn.Module, _: object) -> None:
        calls.setdefault(module, ExitStack()).enter_context(in_memory(module))

    def leave(module: nn.Module, *_: object) -> None:
        calls.pop(module, ExitStack()).close()

    with ExitStack() as hooks:
        for module in model.modules():
            if any(isinstance(weight, OnDisk) for weight in module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield
