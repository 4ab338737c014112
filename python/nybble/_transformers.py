"""Loading packed checkpoints as ordinary Transformers models.

Transformers builds the model on the meta device and loads the plain tensors. The quantiser below swaps in
empty packed layers before that and fills them afterwards, from the mapped files, so no dense weight exists.
"""

import os
import re
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from . import _core, _hub
from ._core import Error
from ._linear import Linear

_METHOD = "nybble"
_DOWNLOAD_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download")


@register_quantization_config(_METHOD)
class _Config(QuantizationConfigMixin):
    """Stands in for the checkpoint's own quantization_config, so that no vendor's package is asked for."""

    def __init__(self, **_: Any) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._checkpoint = _core.Checkpoint(os.path.dirname(kwargs["checkpoint_files"][0]))
        self._targets: list[Linear] = []
        name_in_model = _name_mapping(model)
        ours: set[str] = set()
        for layer in self._checkpoint.layers():
            name = name_in_model(layer.module)
            self._targets.append(_swap(model, name, layer))
            ours.update(name + key.removeprefix(layer.module) for key in layer.tensor_names)
            ours.update(layer.tensor_names)
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        patterns = {f"^{re.escape(key)}$" for key in ours}
        model._keys_to_ignore_on_load_unexpected = patterns.union(
            model._keys_to_ignore_on_load_unexpected or ()
        )

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        # Transformers skips this check once a quantiser is involved.
        for name, parameter in model.named_parameters():
            if (expected := self._shapes.get(name, parameter.shape)) != parameter.shape:
                raise Error(f"{name}: expected shape {list(expected)}, found {list(parameter.shape)}")
        for index, target in enumerate(self._targets):
            packed = torch.empty_like(target._packed, device="cpu")
            target._set_packed(packed, self._checkpoint.pack(index, packed))
        del self._checkpoint, self._targets, self._shapes

    def is_serializable(self) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True


def _name_mapping(model: Any) -> Callable[[str], str]:
    """From a module's name in the file to its name in the model, by Transformers' own renaming rules."""
    rules = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    keys = model.state_dict()

    def name_in_model(module: str) -> str:
        for renamings in (rules, []):
            key, _ = rename_source_key(f"{module}.weight", renamings, [], model.base_model_prefix, keys)
            if key in keys:
                return key.removesuffix(".weight")
        kind = type(model).__name__
        raise Error(
            f"{module}: expected a Linear of this name in {kind}, found none (packed experts do not load)"
        )

    return name_in_model


def _swap(model: nn.Module, name: str, layer: _core.Layer) -> Linear:
    old = model.get_submodule(name)
    format, rows, cols = layer.shape
    if type(old) is not nn.Linear or old.weight.shape != (rows, cols):
        raise Error(
            f"{layer.module}: expected a Linear from {cols} to {rows} features in the model, found {old}"
        )
    new = Linear(cols, rows, old.bias is not None, format=format, device="meta", dtype=old.weight.dtype)
    model.set_submodule(name, new)
    return new


def mark_as_packed(model: Any) -> None:
    """Makes `save_pretrained` refuse: what it wrote would load with random weights."""
    model.hf_quantizer = _Quantizer(_Config())


def from_pretrained(path: str | os.PathLike[str], **kwargs: Any) -> Any:
    """Loads a folder or a hub model, in the class that its config names, with its quantised layers packed.

    Keyword arguments, such as `device_map` and `dtype`, go to Transformers.
    """
    folder = _hub.resolve(path, **{key: kwargs.pop(key) for key in _DOWNLOAD_OPTIONS if key in kwargs})
    layers = _core.Checkpoint(folder).layers()
    if not os.path.isfile(os.path.join(folder, "config.json")):
        raise Error(f"{folder}: expected a folder with a config.json")
    # The config takes the arguments that name its fields. It would take these too, but cannot read "auto".
    dtype = kwargs.pop("dtype", kwargs.pop("torch_dtype", "auto"))
    config, kwargs = transformers.AutoConfig.from_pretrained(folder, return_unused_kwargs=True, **kwargs)
    if layers:
        config.quantization_config = {"quant_method": _METHOD}
    elif hasattr(config, "quantization_config"):
        del config.quantization_config
    if any(layer.module.endswith("lm_head") for layer in layers):
        config.tie_word_embeddings = False  # The packed head is its own weight now.

    architecture = (config.architectures or ["AutoModel"])[0]
    if not hasattr(transformers, architecture):
        raise Error(f"{folder}: expected an architecture that Transformers knows, found {architecture}")
    model, info = getattr(transformers, architecture).from_pretrained(
        folder, config=config, dtype=dtype, use_safetensors=True, output_loading_info=True, **kwargs
    )
    if missing := sorted(info["missing_keys"]):
        raise Error(
            f"{folder}: expected every weight of {architecture}, found nothing for {', '.join(missing[:8])}"
        )
    return model
