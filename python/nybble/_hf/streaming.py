"""Loading a model for calibration: it keeps its own modules, and their large weights stay in the files."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from nybble import _core
from nybble._core import Layer
from nybble._files.on_disk import OnDisk
from nybble._files.source import Expanded, Source
from nybble._hf.load import load
from nybble._hf.loading import Loading
from nybble._hf.names import Names, Route
from nybble._hf.placement import Placement
from nybble._layers.dense_experts import holds_experts, why_not_plain_experts
from nybble._layers.dense_linear import is_conv1d, is_linear, matrix_of
from nybble._layers.linear import Linear


def streamed_model(source: Source, layers: Iterable[Layer], device: str, trusted: bool) -> Any:
    """Quantised layers stay on disk, and so do the plain `layers` that the class takes as they are."""
    return load(
        _Streaming(source, layers, torch.device(device)), {"device_map": device, "trust_remote_code": trusted}
    )


class _Streaming(Loading):
    """Empty packed layers stand in while Transformers loads the rest."""

    is_needed = True

    def __init__(self, source: Source, layers: Iterable[Layer], device: torch.device) -> None:
        super().__init__(source, Placement(None))
        packed = {_core.name_for_policy(layer.module) for layer in source.layers}
        self._plain = [layer for layer in layers if _core.name_for_policy(layer.module) not in packed]
        self._device = device

    def _layers_for(self, names: Names, modules: dict[str, nn.Module]) -> list[Layer]:
        self._originals = modules
        stacks = {
            owner: modules.get(names.of_experts(owner) or "")
            for owner in {x.owner or "" for x in self._plain}
        }
        owners = {
            o
            for o, m in stacks.items()
            if m is not None and holds_experts(m) and not why_not_plain_experts(m)
        }

        def can_stay(layer: Layer) -> bool:
            if layer.owner in owners:
                return True
            route, shape = names.route(layer.module), (layer.shape.rows, layer.shape.cols)
            if (
                route is None or route != Route(route.modules[:1]) or _core.is_head(layer.module)
            ):  # It may be tied.
                return False
            return is_linear(module := modules[route.modules[0]]) and matrix_of(module).shape == shape

        self._plain = list(filter(can_stay, self._plain))
        return self.source.layers + self._plain

    def _stand_in(self, layer: Layer, old: Any) -> Linear:
        if f"{layer.module}.weight" not in self.source.plain:
            return super()._stand_in(layer, old)
        rows, cols = matrix_of(old).shape
        return Linear(cols, rows, old.bias is not None, format="fp8", device="meta", dtype=old.weight.dtype)

    def _note(self, names: Names, expanded: list[str]) -> None:
        """This model is never saved."""

    def _fill_layers(self, model: Any) -> None:
        for name, layer in self._layers.items():
            module = self._originals[name]
            module.weight = nn.Parameter(self._weight_of(layer, module), requires_grad=False)
            module.bias = model.get_submodule(name).bias
        for name, stored in self._experts.items():
            stored.lend_to(self._originals[name], self._device)
        for name in (*self._layers, *self._experts):
            model.set_submodule(name, self._originals[name].eval())

    def _weight_of(self, layer: Layer, module: Any) -> OnDisk:
        source, device, is_turned = self.source, self._device, is_conv1d(module)
        rows, stored = len(matrix_of(module)), Expanded(layer, module.weight.dtype)

        def read() -> Tensor:
            matrix = source.read(stored)[:rows].to(device)
            return matrix.T.contiguous() if is_turned else matrix

        return OnDisk.like(module.weight, device, read)
