"""Loading packed checkpoints as ordinary Transformers models.

Transformers builds the model on the meta device and loads the plain tensors. The quantiser below swaps in
empty packed layers before that and fills them afterwards, from the mapped files, so no dense weight exists.
"""

import math
import os
import re
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from nybble import _core
from nybble._files.source import Source
from nybble._core import Error
from nybble._files.dtypes import torch_dtype
from nybble._hf.placement import Placement
from nybble._hf.save import save_pretrained

_METHOD = "nybble"
# Transformers copies the config, so that cannot carry the open checkpoint.
_loading: ContextVar[tuple[Source, Placement]] = ContextVar("loading")


@register_quantization_config(_METHOD)
class _Config(QuantizationConfigMixin):
    """Stands in for the checkpoint's own quantization_config, so that no vendor's package is asked for."""

    def __init__(self, **_: Any) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    dialect, settings = "compressed-tensors", "{}"  # For saving.

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """Transformers calls this again once it has worked out a device map."""
        if (loading := _loading.get(None)) is not None:
            loading[1].settle(device_map)

    def _process_model_before_weight_loading(self, model: Any, device_map: Any = None, **kwargs: Any) -> None:
        if (loading := _loading.get(None)) is None:
            raise Error("expected packed layers to be loaded by nybble.from_pretrained")
        source, placement = loading
        # Or Transformers would leave each tensor that it renames in the file's type.
        self.pre_quantized = False
        name_in_model = name_mapping(model)
        modules = dict(model.named_modules())
        layers, experts = source.sort_layers(
            lambda owner: modules.get(name_in_model(owner, "down_proj") or "")
        )
        self._layers: dict[str, _core.Layer] = {}
        unexpected: set[str] = set()
        missing: set[str] = set()
        for layer in layers:
            if (name := name_in_model(layer.module, "weight")) is None:
                raise Error(
                    f"{layer.module}: expected a Linear of this name in {type(model).__name__}, found none"
                )
            if self._layers.setdefault(name, layer) is not layer:
                raise Error(f"{name}: expected one packed weight, found two under different prefixes")
            model.set_submodule(name, placement.of_linear(source.replacement(layer, modules[name])))
            unexpected.update(
                layer.tensor_names, (name + key.removeprefix(layer.module) for key in layer.tensor_names)
            )
            if _renamed_bias(layer) is not None:
                missing.add(f"{name}.bias")
        self._experts = {name: experts[module] for name, module in modules.items() if module in experts}
        for name, stored in self._experts.items():
            model.set_submodule(name, placement.of_experts(stored.new))
        owners = {owner for name, stored in self._experts.items() for owner in (name, stored.owner)}
        _ignore(model, "_keys_to_ignore_on_load_unexpected", unexpected - {""}, owners)
        _ignore(model, "_keys_to_ignore_on_load_missing", missing, set())
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        placement.settle(device_map)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        # Transformers skips this check once a quantiser is involved.
        for name, parameter in model.named_parameters():
            if (expected := self._shapes.get(name, parameter.shape)) != parameter.shape:
                raise Error(f"{name}: expected shape {list(expected)}, found {list(parameter.shape)}")
        (source, placement), self.pre_quantized = _loading.get(), True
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
                f"packed weights are not left on the disk, so these are on the CPU: "
                f"{_core.some_of(placement.on_disk)}"
            )
        del self._layers, self._experts, self._shapes

    def is_serializable(self) -> bool:
        """What Transformers wrote by itself would load with random weights; see `mark_as_packed`."""
        return False

    @property
    def is_trainable(self) -> bool:
        """Adapters are. Packed weights stay frozen."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _renamed_bias(layer: _core.Layer) -> _core.StoredTensor | None:
    """A bias that the dialect calls something else, so that we fill it and Transformers does not."""
    return layer.bias if layer.bias is not None and not layer.bias.name.endswith(".bias") else None


def _ignore(model: Any, attribute: str, keys: set[str], modules: set[str]) -> None:
    patterns = {f"^{re.escape(key)}$" for key in keys} | {rf"^{re.escape(name)}\." for name in modules}
    setattr(model, attribute, patterns.union(getattr(model, attribute) or ()))


def name_mapping(model: Any) -> Callable[[str, str], str | None]:
    """From a module's name in the file, and that of a parameter of it, to its name in the model, by
    Transformers' own renaming rules."""
    rules = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    keys = model.state_dict()

    def name_in_model(module: str, leaf: str) -> str | None:
        for renamings in (rules, []):
            key, _ = rename_source_key(f"{module}.{leaf}", renamings, [], model.base_model_prefix, keys)
            if key in keys:
                return key.removesuffix(f".{leaf}")
        return None

    return name_in_model


def mark_as_packed(model: Any, checkpoint: _core.Checkpoint | None = None) -> None:
    """Gives the model a `save_pretrained` that writes packed layers, in the dialect that they came from."""
    if not isinstance(getattr(model, "hf_quantizer", None), _Quantizer):
        model.hf_quantizer = _Quantizer(_Config())
    if checkpoint is not None:
        model.hf_quantizer.dialect, model.hf_quantizer.settings = checkpoint.dialect, checkpoint.settings
    model.save_pretrained = partial(save_pretrained, model)


def from_pretrained(
    path: str | os.PathLike[str],
    *,
    activations: str = "auto",
    dialect: str | None = None,
    nibbles: str | None = None,
    experts_device: torch.device | str | None = None,
    **kwargs: Any,
) -> Any:
    """Loads a folder or a hub model, in the class that its config names, with its quantised layers packed.

    `activations="checkpoint"` quantises them as the checkpoint's own runtime does. `dialect` and `nibbles`
    are for files that do not state them. Packed experts go to `experts_device`, if that is given. Other
    arguments, such as `device_map`, go to Transformers.
    """
    source = Source(path, activations, dialect, nibbles, kwargs)
    folder, layers = source.checkpoint.folder, source.layers
    if not os.path.isfile(os.path.join(folder, "config.json")):
        raise Error(f"{folder}: expected a folder with a config.json; `nybble.load_into` needs none")
    # The config takes the arguments that name its fields. It would take these too, but cannot read "auto".
    dtype = kwargs.pop("dtype", kwargs.pop("torch_dtype", "auto"))
    try:
        config, kwargs = transformers.AutoConfig.from_pretrained(folder, return_unused_kwargs=True, **kwargs)
    except ValueError as error:
        reason = str(error).partition("\n")[0]
        raise Error(f"{folder}: {reason} `nybble.load_into` fills a model that you have built.") from error
    # Transformers would go by the first tensor, which may be a scale.
    if dtype == "auto" and config.dtype is None:
        floats = [tensor for tensor in source.checkpoint.plain if tensor.dtype in ("F16", "BF16", "F32")]
        dtype = torch_dtype(max(floats, key=lambda tensor: math.prod(tensor.shape))) if floats else dtype
    config.transformers_weights = source.checkpoint.entry_file
    if layers:
        config.quantization_config = {"quant_method": _METHOD}
    for part in (config, config.get_text_config(decoder=True)):
        if hasattr(part, "quantization_config") and not (layers and part is config):
            del part.quantization_config
        if any(
            layer.module.endswith(("lm_head", "embed_out")) or layer.module == "proj_out" for layer in layers
        ):
            part.tie_word_embeddings = False  # The packed head is its own weight now.

    architecture = (config.architectures or ["AutoModel"])[0]
    if not hasattr(transformers, architecture):
        raise Error(f"{folder}: expected an architecture that Transformers knows, found {architecture}")
    token = _loading.set((source, Placement(experts_device)))
    try:
        model, info = getattr(transformers, architecture).from_pretrained(
            folder, config=config, dtype=dtype, use_safetensors=True, output_loading_info=True, **kwargs
        )
    finally:
        _loading.reset(token)
    vars(model.config).pop("transformers_weights", None)
    if missing := sorted(info["missing_keys"]):
        raise Error(
            f"{folder}: expected every weight of {architecture}, found nothing for {', '.join(missing[:8])}"
        )
    if layers:
        mark_as_packed(model, source.checkpoint)
    return model
