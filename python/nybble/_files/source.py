"""From a checkpoint's layers to packed modules: what `from_pretrained` and `load_into` share."""

import os
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from nybble import _core
from nybble._base import hub as _hub
from nybble._ops import weight as _ops
from nybble._core import Error
from nybble._layers.dense_experts import holds_experts
from nybble._files.dtypes import torch_dtype
from nybble._base.errors import naming
from nybble._layers.experts import Experts
from nybble._ops.extras import Portable
from nybble._layers.linear import Linear
from nybble._base.slabs import slabs
from nybble._files.stored_experts import StoredExperts, owner_of

_DOWNLOAD_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download")


class Source:
    """An open checkpoint whose layers can all run."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        activations: str,
        dialect: str | None,
        nibbles: str | None,
        options: dict[str, Any],
    ) -> None:
        """Takes the hub's arguments out of `options`."""
        if activations != "checkpoint":
            _core.check_activations(activations)
        self.activations = activations
        self.path = _hub.resolve(
            path, **{key: options.pop(key) for key in _DOWNLOAD_OPTIONS if key in options}
        )
        self.checkpoint = _core.Checkpoint(self.path, dialect or "", nibbles or "")
        self.layers = self.checkpoint.layers
        self._read: dict[str, Tensor] = {}
        for layer in self.layers:
            if layer.obstacle:
                raise Error(
                    f"{layer.module}: it has {layer.obstacle}, which nybble reads and converts but "
                    "does not run; `nybble convert --to bf16` gives plain weights that compute the same"
                )
        self.checkpoint.check_sums()
        for warning in self.checkpoint.warnings + self._scale_warnings():
            self.warn(warning)

    def warn(self, text: str) -> None:
        warnings.warn(f"{self.path}: {text}", stacklevel=4)

    @cached_property
    def plain(self) -> dict[str, _core.StoredTensor]:
        return {tensor.name: tensor for tensor in self.checkpoint.plain}

    def sort_layers(
        self, module_for: Callable[[str], nn.Module | None]
    ) -> tuple[list[_core.Layer], dict[nn.Module, StoredExperts]]:
        """The linear layers, and the experts by the module that they replace.

        `module_for` takes a name in the file. Experts that the model keeps as separate layers stay so.
        """
        by_owner: dict[str | None, list[_core.Layer]] = {}
        for layer in self.layers:
            by_owner.setdefault(owner_of(layer), []).append(layer)
        linear, experts = [], {}
        for owner, layers in by_owner.items():
            old = module_for(owner) if owner else None
            if owner and old is not None and (isinstance(old, Experts) or holds_experts(old)):
                if old in experts:
                    raise Error(
                        f"{owner}: expected one set of packed experts, found two under different prefixes"
                    )
                experts[old] = StoredExperts(self, owner, layers, old)
            elif layers[0].experts:
                raise Error(f"{layers[0].module}: expected stacked experts for it in the model, found none")
            else:
                linear += layers
        return linear, experts

    def _mode(self, layer: _core.Layer) -> str:
        return layer.activations[0] if self.activations == "checkpoint" else self.activations

    def _scale_warnings(self) -> list[str]:
        def lacks_scale(layer: _core.Layer) -> bool:
            mode, scale = layer.activations[:2]
            always_stored = self.checkpoint.dialect == "modelopt" or (
                self.checkpoint.dialect == "compressed-tensors" and mode == "nvfp4"
            )
            wanted = mode == self._mode(layer) and mode in ("nvfp4", "fp8_tensor")
            return wanted and (scale is not None or always_stored) and not layer.usable_input_scale

        names = [layer.module for layer in self.layers if lacks_scale(layer)]
        return (
            [f"no usable input scale, so it is measured on each call: {_core.some_of(names)}"]
            if names
            else []
        )

    def replacement(self, layer: _core.Layer, old: nn.Module) -> Linear:
        """A packed layer on the meta device to take the place of `old`."""
        format, rows, cols = layer.shape
        padding = _core.block_size(format) if self.checkpoint.dialect == "comfyui" else 1
        if (
            not (type(old) is nn.Linear or isinstance(old, Linear))
            or old.in_features != cols
            or rows not in (old.out_features, old.out_features + -old.out_features % padding)
        ):
            raise Error(
                f"{layer.module}: expected a Linear from {cols} to {rows} features in the model, found {old}"
            )
        if layer.bias is not None and old.bias is None:
            raise Error(f"{layer.bias.name}: expected a bias in the model's layer, found none")

        new = Linear(
            cols, old.out_features, old.bias is not None, format=format, device="meta", dtype=old.weight.dtype
        )
        self.set_activations(new, layer)
        return new.train(old.training)

    def set_activations(self, new: Linear, layer: _core.Layer) -> None:
        new._stored_activations = stored_mode, _, _, exact_tokens = layer.activations
        mode = self._mode(layer)
        scale = layer.usable_input_scale if mode == stored_mode and mode in ("nvfp4", "fp8_tensor") else 0.0
        new._set_activations(mode, scale, exact_tokens if self.activations == "checkpoint" else 0)

    def fill(self, layers: list[tuple[Linear, _core.Layer, torch.device]]) -> None:
        memory = slabs([(_core.packed_bytes(target._shape), device) for target, _, device in layers])
        for (target, layer, _), packed in zip(layers, memory, strict=True):
            self._fill(target, layer, packed)

    def _fill(self, target: Linear, layer: _core.Layer, packed: Tensor) -> None:
        on_host = packed if packed.is_cpu else torch.empty_like(packed, device="cpu")
        spread = self.checkpoint.pack(layer, target.out_features, on_host)
        target._packed = packed.to("meta")  # So that the bytes are taken over, not copied.
        target._set_packed(packed.copy_(on_host), spread)
        with naming(layer.module):
            target._set_extras(self.extras_of(layer))

    def extras_of(self, layer: _core.Layer) -> Portable:
        extras = {name: self._read_shared(stored) for name, stored in layer.extras}
        if any(size for size, _, _ in layer.blocks):
            extras["blocks"] = torch.tensor(layer.blocks, dtype=torch.int64, device="cpu")
        return extras

    def read_matrix(self, layer: _core.Layer, expert: int = 0) -> _ops.Weight:
        weight = _ops.empty_weight(layer.shape, "cpu")
        return weight._replace(divide=self.checkpoint.read_matrix(layer, expert, weight.arrays))

    def _read_shared(self, stored: _core.StoredTensor) -> Tensor:
        """Many layers may name one matrix."""
        if not stored.name or stored.name not in self._read:
            self._read[stored.name] = self.read(stored)
        return self._read[stored.name]

    def read(self, stored: _core.StoredTensor) -> Tensor:
        tensor = torch.empty(stored.shape, dtype=torch_dtype(stored), device="cpu")
        stored.read_into(tensor)
        self.checkpoint.release_pages()
        return tensor
