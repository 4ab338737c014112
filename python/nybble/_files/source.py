"""From a checkpoint's layers to packed modules: what `from_pretrained`, `load_into` and the vLLM plugin
share.
"""

import copy
import math
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from nybble import _core
from nybble._base.errors import naming
from nybble._base.slabs import slabs
from nybble._core import Error, Layer, PackedWeight, StoredActivations, StoredTensor
from nybble._layers.dense_linear import is_linear, matrix_of, why_not_only_product
from nybble._layers.input_mode import InputMode, as_tuple
from nybble._layers.linear import Linear
from nybble._ops.extras import Extras


class Expanded:
    """A quantised layer in the place of a plain tensor."""

    def __init__(self, layer: Layer, dtype: torch.dtype) -> None:
        self._layer, self.name, self.shape = (
            layer,
            f"{layer.module}.weight",
            [layer.shape.rows, layer.shape.cols],
        )
        self.dtype, self.stored_type = dtype, {torch.bfloat16: "BF16", torch.float16: "F16"}.get(dtype, "F32")

    def read(self) -> Tensor:
        return self._layer.dense(self.stored_type).to(self.dtype)


class Source:
    """An open checkpoint whose layers can all run. `activations` is a mode, or "checkpoint"."""

    def __init__(
        self,
        path: str,
        activations: str = "auto",
        dialect: str | None = None,
        nibbles: str | None = None,
        opened: _core.Checkpoint | None = None,
        *,
        exact_tokens: int = 0,
        checks_sums: bool = True,
    ) -> None:
        if activations != "checkpoint":
            _core.ActivationOptions(activations)  # It checks the name.
        self.path, self.nibbles, self._activations = path, nibbles, activations
        self._exact_tokens = exact_tokens
        self.checkpoint = opened or _core.Checkpoint(path, dialect or "", nibbles or "")
        self.layers, self.plain = self.checkpoint.layers, self.checkpoint.plain
        self._shared: dict[str, Tensor] = {}
        self._opened: dict[str, Any] = {}
        for layer in self.layers:
            if layer.why_unsupported and not _core.is_embedding(layer.module):
                raise Error(
                    f"{layer.module}: it has {layer.why_unsupported}, which nybble reads and converts but "
                    "does not run; `nybble convert --to bf16` gives plain weights that compute the same"
                )
        if checks_sums:
            self.checkpoint.check_sums()
        for warning in () if opened else self.checkpoint.warnings:  # Its opener has shown those.
            self.warn(warning)
        if unscaled := [
            layer.module
            for layer in self.layers
            if activations in ("checkpoint", layer.activations().mode)
            and self.checkpoint.lacks_input_scale(layer)
        ]:
            self.warn(f"no usable input scale, so it is measured on each call: {_core.some_of(unscaled)}")

    @property
    def dtype(self) -> torch.dtype | None:
        """That of its largest plain tensor."""
        floats = [tensor for tensor in self.plain.values() if tensor.stored_type in ("F16", "BF16", "F32")]
        return max(floats, key=lambda tensor: math.prod(tensor.shape)).dtype if floats else None

    def warn(self, text: str) -> None:
        warnings.warn(_core.printable(f"{self.path}: {text}"), stacklevel=4)

    def input_mode(self, stored: Sequence[StoredActivations]) -> InputMode:
        """For a module, from what the checkpoint says of each of its matrices."""
        kept = [as_tuple(one) for one in stored]
        if self._activations != "checkpoint":
            return InputMode(self._activations, self._exact_tokens, kept)
        return InputMode.agreed({(one.mode, one.exact_tokens) for one in stored}, kept)

    def exact(self) -> Self:
        """The same, for layers whose activations stay in 16 bits."""
        other = copy.copy(self)
        other._activations = "auto"  # noqa: SLF001
        return other

    def must_expand(self, layer: Layer, old: Any) -> bool:
        """Whether the model's module does something else with this very matrix than multiply by it."""
        is_other = isinstance(old, nn.Embedding) or (
            isinstance(old, nn.Linear) and bool(why_not_only_product(old))
        )
        return is_other and list(old.weight.shape) == [layer.shape.rows, layer.shape.cols]

    def warn_of_expanding(self, modules: list[str]) -> None:
        if modules:
            self.warn(
                f"these are no plain linear layers, so their weights are expanded: {_core.some_of(modules)}"
            )

    def replacement(self, layer: Layer, old: Any) -> Linear:
        """A packed layer on the meta device to take the place of `old`."""
        shape = layer.shape
        rows, cols = matrix_of(old).shape if is_linear(old) or isinstance(old, Linear) else (0, 0)
        if cols != shape.cols or not self.checkpoint.holds_rows(layer, rows):
            raise Error(
                f"{layer.module}: expected a Linear from {shape.cols} to {shape.rows} features in the "
                f"model, found {old}"
            )
        if layer.bias is not None and old.bias is None:
            raise Error(f"{layer.bias.name}: expected a bias in the model's layer, found none")
        new = Linear(
            shape.cols,
            rows,
            old.bias is not None,
            format=shape.format,
            device="meta",
            dtype=old.weight.dtype,
        )
        new.set_input_mode(self.input_mode([layer.activations()]))
        return new.train(old.training)

    def fill(self, layers: list[tuple[Linear, Layer, torch.device]]) -> None:
        memory = slabs([(target.weight_shape.packed_bytes, device) for target, _, device in layers])
        for (target, layer, _), data in zip(layers, memory, strict=True):
            packed = self.checkpoint.pack(
                layer, target.out_features, data if data.is_cpu else torch.empty_like(data, device="cpu")
            )
            target.adopt(PackedWeight(packed.shape, data.copy_(packed.data), packed.spread))
            with naming(layer.module):
                target.set_extras(self.extras_of(layer))

    def extras_of(self, layer: Layer) -> Extras:
        return {name: self._read_shared(stored) for name, stored in layer.extras.items()}

    def weight_of(
        self, layer: Layer, rows: Sequence[int] | None = None, cols: range | None = None
    ) -> _core.Weight:
        """It reads only `rows` and `cols`, which hold whole tiles of scales."""
        weight = layer.weight(rows, None if cols is None else (cols.start, cols.stop))
        self.checkpoint.release_pages()
        return weight

    def read(self, stored: StoredTensor | Expanded) -> Tensor:
        tensor = stored.read()
        self.checkpoint.release_pages()
        return tensor

    def mapped(self, stored: StoredTensor) -> Tensor:
        """A plain tensor, of which only the parts that are used get read."""
        from safetensors import safe_open

        if stored.name not in self._files:  # Its dialect has made or renamed it.
            return self.read(stored)
        if (path := self._files[stored.name]) not in self._opened:
            self._opened[path] = safe_open(path, "pt")
        return self._opened[path].get_tensor(stored.name)  # type: ignore[no-any-return]

    @cached_property
    def _files(self) -> dict[str, str]:
        return self.checkpoint.weight_map()

    def _read_shared(self, stored: StoredTensor) -> Tensor:
        """Many layers may name one matrix."""
        if not stored.name or stored.name not in self._shared:
            self._shared[stored.name] = self.read(stored)
        return self._shared[stored.name]
