"""Before a model is quantised: which of its layers could its class not run packed?"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nybble import _core
from nybble._core import Layer
from nybble._hf.classes import forget_quantization, model_class, read_config
from nybble._hf.folder import staged
from nybble._hf.names import Names
from nybble._layers.dense_experts import holds_experts, why_not_plain_experts
from nybble._layers.dense_linear import is_linear, matrix_of


def unsupported_layers(path: str, layers: Mapping[str, Layer], trusted: bool) -> dict[str, str] | None:
    """The reasons, by the layers' names in the file. None if Transformers cannot build the model."""
    if (model := _on_meta_device(path if os.path.isdir(path) else os.path.dirname(path), trusted)) is None:
        return None
    names, read_directly = Names(model), _weights_read_directly(model)

    def of_linear(name: str, layer: Layer) -> str:
        if (route := names.route(name)) is None:
            return (
                "its class rearranges it" if names.is_used(f"{name}.weight") else "its class does not use it"
            )
        for target in route.modules:
            if not is_linear(module := model.get_submodule(target)):
                return f"a {type(module).__name__}, which is no plain linear layer"
            if matrix_of(module).shape[1] != layer.shape.cols:
                return "its class rearranges it"
            if _in_any_block(target) in read_directly:
                return "its class reads the weight itself"
        return ""

    reasons = {}
    for name, layer in layers.items():
        experts = names.of_experts(owner := _core.name_for_policy(name)) if layer.owner else None
        if experts is None or not holds_experts(module := model.get_submodule(experts)):
            reasons[name] = of_linear(name, layer)
        elif owner not in reasons:
            reasons[owner] = why_not_plain_experts(module)
    return {name: reason for name, reason in reasons.items() if reason}


def _on_meta_device(folder: str, trusted: bool) -> Any:
    try:
        with staged(folder) as view:
            forget_quantization(config := read_config(view, trusted)[0])
            kind = model_class(view, config, trusted)
        with torch.device("meta"):
            return kind(config).eval()
    except Exception:  # The class is unknown, needs another package, or refuses the config.
        return None


def _in_any_block(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name)


class _Readers(TorchDispatchMode):
    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self._names = names
        self.read: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.read |= {
            self._names[id(leaf)] for leaf in tree_leaves((args, kwargs)) if id(leaf) in self._names
        }
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def _weights_read_directly(model: nn.Module) -> set[str]:
    """The linear layers whose weights other modules compute with, as far as the model runs without values."""
    linears = {name: module for name, module in model.named_modules() if is_linear(module)}
    for module in linears.values():

        def product(x: Tensor, rows: int = len(matrix_of(module))) -> Tensor:
            return x.new_empty(*x.shape[:-1], rows)

        module.forward = product
    readers = _Readers({id(module.weight): _in_any_block(name) for name, module in linears.items()})
    with readers, suppress(Exception):  # It ends where the model asks for a value.
        model(input_ids=torch.zeros(1, 2, dtype=torch.long, device="meta"))
    return readers.read
