"""Packed layers through Transformers' hook for quantisers.

Transformers builds the model on the meta device and loads the plain tensors. The quantiser swaps in empty
packed layers before that and fills them afterwards, from the mapped files, so no dense weight exists.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from nybble import _core
from nybble._base.modules import pickled
from nybble._core import Error
from nybble._hf.loading import Loading
from nybble._layers.experts import holds_packed

_METHOD = "nybble"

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
    dialect, settings = "", "{}"  # For saving. No dialect means the family's.
    conflicts: Sequence[str] = ()  # Merged layers that disagreed in that checkpoint already.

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

    def update_weight_conversions(
        self, weight_conversions: list[Any], *args: Any, **kwargs: Any
    ) -> list[Any]:
        """Later releases of Transformers pass the model too."""
        return [*self._current().substitutions, *weight_conversions]

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._current().fill(model)
        if holds_packed(model):
            mark_as_packed(model, self._current().source.checkpoint)
        else:
            model.hf_quantizer, model.is_quantized = None, False
            vars(model.config).pop("quantization_config", None)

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
        model.hf_quantizer.conflicts = checkpoint.merge_conflicts()
    elif not isinstance(getattr(model, "hf_quantizer", None), _Quantizer):
        model.hf_quantizer = _Quantizer(_Config())


def origin_of(model: nn.Module) -> _Quantizer | type[_Quantizer]:
    """It has the dialect, the settings and the conflicts of the checkpoint that the model came from."""
    own = getattr(model, "hf_quantizer", None)
    return own if isinstance(own, _Quantizer) else _Quantizer
