"""What a checkpoint holds and its model's class does not use, such as a draft block. Saving puts it back."""

import re
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from nybble._base.errors import naming
from nybble._base.modules import pickled
from nybble._core import Layer
from nybble._files.source import Source
from nybble._layers.linear import Linear

_ATTRIBUTE = "_nybble_unused"


def is_ignored(model: nn.Module, key: str) -> bool:
    """Whether the class of a model, or of one inside it, expects such a key in files and passes over it."""
    return any(
        re.search(pattern, key)
        for pattern in getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    )


@pickled
class Unused:
    """Under the file's names, and in host memory: the files may be gone by the time of saving."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.packed: dict[str, Linear] = {}

    @classmethod
    def of(cls, model: nn.Module) -> "Unused":
        return vars(model).get(_ATTRIBUTE) or cls()

    def give_to(self, model: nn.Module) -> None:
        vars(model).pop(_ATTRIBUTE, None)
        if self.tensors or self.packed:
            vars(model)[_ATTRIBUTE] = self

    def add_plain(self, source: Source, is_used: Callable[[str], bool]) -> Self:
        self.tensors |= {name: source.read(one) for name, one in source.plain.items() if not is_used(name)}
        return self

    def add_layer(self, source: Source, layer: Layer) -> None:
        mode = source.input_mode([layer.activations()])._replace(mode="auto")
        with naming(layer.module):
            self.packed[layer.module] = Linear.from_weight(
                source.weight_of(layer), torch.float32, mode, source.extras_of(layer)
            )
        if layer.bias is not None:
            self.tensors[f"{layer.module}.bias"] = source.read(layer.bias)

    def layers(self) -> list[Layer]:
        return [layer.as_stored(name) for name, layer in self.packed.items()]
