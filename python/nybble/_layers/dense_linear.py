"""The modules that a packed Linear can replace: torch.nn.Linear, its subclasses that only multiply, and
Conv1D.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.utils._python_dispatch import TorchDispatchMode

from nybble._base.modules import why_not_replaceable

_PRODUCT = {
    "t",
    "transpose",
    "permute",
    "view",
    "_unsafe_view",
    "expand",
    "detach",
    "mm",
    "addmm",
    "bmm",
    "add",
}


def is_conv1d(module: Any) -> bool:
    """GPT-2's linear layer, whose weight is [inputs, outputs]."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def is_linear(module: Any) -> bool:
    return is_conv1d(module) or (isinstance(module, nn.Linear) and not why_not_only_product(module))


def matrix_of(module: Any) -> Tensor:
    """Its weight as [outputs, inputs]."""
    weight: Tensor = module.weight
    return weight.T if is_conv1d(module) else weight


class _Operations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def _only_multiplies(module: nn.Linear) -> bool:
    """Tries a small twin.

    A clamp or a cast would show in its operations, and any other product in its result.
    """

    def integers(*shape: int) -> Tensor:
        return (torch.arange(torch.Size(shape).numel(), device="cpu") * 7 % 5 - 2).reshape(shape).bfloat16()

    twin, x, weight = copy.copy(module), integers(2, 3, 8), integers(4, 8)
    bias = None if module.bias is None else integers(4)
    vars(twin).update(in_features=8, out_features=4, _parameters={"weight": weight, "bias": bias})
    for twin.training in (False, True):
        try:
            with _Operations() as seen, torch.autocast("cpu", enabled=False):
                y = type(module).forward(twin, x)
        except Exception:  # It wants other arguments, or its own sizes.
            return False
        expected = nn.functional.linear(x, weight, bias)
        if not (seen.names <= _PRODUCT and isinstance(y, Tensor) and torch.equal(y, expected)):
            return False
    return True


def why_not_only_product(module: nn.Linear) -> str:
    """Why a subclass of Linear may be more than x W^T + bias. The owner of the last kind reads its weight."""
    if type(module) is nn.Linear:
        return ""
    has_more = [*module.children(), *module.buffers()] or module._parameters.keys() != {"weight", "bias"}
    if has_more or not _only_multiplies(module) or isinstance(module, NonDynamicallyQuantizableLinear):
        return f"a {type(module).__name__}, which may do more than a Linear"
    return ""


def why_not_plain_linear(module: nn.Module) -> str:
    """Why a call of a module may compute something else than x W^T + bias."""
    if type(module).forward is nn.Linear.forward or is_linear(module):
        return why_not_replaceable(module)
    return f"a {type(module).__name__}, which may do more than a Linear"


@contextmanager
def conv1d_as_linear(model: nn.Module) -> Iterator[None]:
    """Within the block each Conv1D is a Linear on the same memory.

    Afterwards, those that are left turn back.
    """
    twins: dict[nn.Module, nn.Linear] = {}
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if is_conv1d(module) and not why_not_replaceable(module):
            model.set_submodule(name, twins.setdefault(module, _as_linear(module)))
    twins.clear()
    try:
        yield
    finally:
        for name, module in list(model.named_modules(remove_duplicate=False)):
            if "_conv1d" in vars(module):
                model.set_submodule(name, vars(module)["_conv1d"])


def _as_linear(conv: Any) -> nn.Linear:
    linear = nn.Linear(conv.nx, conv.nf, device="meta")
    linear.weight, linear.bias = nn.Parameter(conv.weight.T, conv.weight.requires_grad), conv.bias
    vars(linear)["_conv1d"] = conv
    return linear.train(conv.training)
