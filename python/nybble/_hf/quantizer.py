"""Packed layers through Transformers' hook for quantisers.

Transformers builds the model on the meta device and loads the plain tensors. The quantiser swaps in empty
packed layers before that and fills them afterwards, from the mapped files, so no dense weight exists.
"""

import re
from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from nybble import _core
from nybble._base.modules import pickled
from nybble._core import Error
from nybble._files.source import Source
from nybble._files.stored_experts import StoredExperts, sort_layers
from nybble._hf.names import names_in_model
from nybble._hf.placement import Placement

_METHOD = "nybble"


class Loading:
    """One call of `from_pretrained`."""

    def __init__(self, source: Source, placement: Placement) -> None:
        self.source, self.placement = source, placement
        self._layers: dict[str, _core.Layer] = {}
        self._experts: dict[str, StoredExperts] = {}

    def swap_in(self, model: Any) -> None:
        name_in_model, modules = names_in_model(model), dict(model.named_modules())
        layers, experts = sort_layers(
            self.source, lambda owner: modules.get(name_in_model(owner, "down_proj") or "")
        )
        unexpected, missing = set(), set()
        for layer in layers:
            if (name := name_in_model(layer.module, "weight")) is None:
                raise Error(
                    f"{layer.module}: expected a Linear of this name in {type(model).__name__}, found none"
                )
            if self._layers.setdefault(name, layer) is not layer:
                raise Error(f"{name}: expected one packed weight, found two under different prefixes")
            model.set_submodule(name, self.placement.of_linear(self.source.replacement(layer, modules[name])))
            for key in filter(None, layer.tensor_names):
                unexpected |= {
                    _in_any_block(key) + "$",
                    _in_any_block(name + key.removeprefix(layer.module)) + "$",
                }
            if _renamed_bias(layer) is not None:
                missing.add(re.escape(f"{name}.bias") + "$")
        self._experts = {name: experts[module] for name, module in modules.items() if module in experts}
        for name, stored in self._experts.items():
            model.set_submodule(name, self.placement.of_experts(stored.packed_bytes))
            unexpected |= {_in_any_block(f"{owner}.") for owner in (name, stored.owner)}
        _ignore(model, "_keys_to_ignore_on_load_unexpected", unexpected)
        _ignore(model, "_keys_to_ignore_on_load_missing", missing)
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}

    def fill(self, model: Any) -> None:
        # Transformers skips this check once a quantiser is involved.
        for name, parameter in model.named_parameters():
            if (expected := self._shapes.get(name, parameter.shape)) != parameter.shape:
                raise Error(f"{name}: expected shape {list(expected)}, found {list(parameter.shape)}")
        source, placement = self.source, self.placement
        targets = [
            (model.get_submodule(name), layer, placement.claim(model, name))
            for name, layer in self._layers.items()
        ]
        source.fill(targets)
        for target, layer, _ in targets:
            if (bias := _renamed_bias(layer)) is not None:
                target.bias.data.copy_(source.read(bias))
        for name, stored in self._experts.items():
            model.set_submodule(name, stored.fill(placement.claim(model, name)))
        if placement.on_disk:
            source.warn(
                "packed weights are not left on the disk, so these are on the CPU: "
                f"{_core.some_of(placement.on_disk)}"
            )


def _renamed_bias(layer: _core.Layer) -> _core.StoredTensor | None:
    """A bias that the dialect calls something else, so that we fill it and Transformers does not."""
    return layer.bias if layer.bias is not None and not layer.bias.name.endswith(".bias") else None


def _in_any_block(name: str) -> str:
    """Transformers tries every pattern on every key, so their number must not grow with the model's depth."""
    return re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", re.escape(name))


def _ignore(model: Any, attribute: str, patterns: Iterable[str]) -> None:
    if joined := "|".join(sorted(patterns)):
        setattr(model, attribute, {f"^(?:{joined})", *(getattr(model, attribute) or ())})


# The names of these two are in pickled models.


@pickled
@register_quantization_config(_METHOD)
class _Config(QuantizationConfigMixin):
    """Stands in for the checkpoint's own quantization_config, so that no vendor's package is asked for."""

    def __init__(self, **_: Any) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]


@pickled
@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    dialect, settings = "compressed-tensors", "{}"  # For saving.

    def __init__(self, quantization_config: _Config, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._loading: Loading | None = vars(quantization_config).pop(
            "loading", None
        )  # Before the config is copied.

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """Transformers calls this again once it has worked out a device map."""
        self._current().placement.settle(device_map)

    def _process_model_before_weight_loading(self, model: Any, device_map: Any = None, **kwargs: Any) -> None:
        self._current().swap_in(model)
        self._current().placement.settle(device_map)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._current().fill(model)
        mark_as_packed(model, self._current().source.checkpoint)

    def _current(self) -> Loading:
        if self._loading is None:
            raise Error("expected packed layers to be loaded by nybble.from_pretrained")
        return self._loading

    def is_serializable(self) -> bool:
        """What Transformers wrote by itself would load with random weights."""
        return False

    @property
    def is_trainable(self) -> bool:
        """Adapters are. Packed weights stay frozen."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def config_for(loading: Loading) -> QuantizationConfigMixin:
    """The `quantization_config` with which Transformers does this loading."""
    config = _Config()
    vars(config)["loading"] = loading
    return config


def mark_as_packed(model: Any, checkpoint: _core.Checkpoint | None = None) -> None:
    """With the checkpoint that its layers came from, it is saved in that dialect."""
    if checkpoint is not None:
        model.hf_quantizer = _Quantizer(_Config())
        model.hf_quantizer.dialect, model.hf_quantizer.settings = checkpoint.dialect, checkpoint.settings
    elif not isinstance(getattr(model, "hf_quantizer", None), _Quantizer):
        model.hf_quantizer = _Quantizer(_Config())


def origin_of(model: nn.Module) -> tuple[str, str]:
    """The dialect that it came from, and that checkpoint's settings."""
    own = getattr(model, "hf_quantizer", None)
    origin = own if isinstance(own, _Quantizer) else _Quantizer
    return origin.dialect, origin.settings
