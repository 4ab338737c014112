"""Loading packed checkpoints as ordinary Transformers models."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
import transformers

from nybble import _core
from nybble._base import hub
from nybble._base.errors import naming
from nybble._core import Error
from nybble._files.source import Source
from nybble._files.unused import Unused
from nybble._hf import diffusion
from nybble._hf.classes import forget_quantization, model_class, read_config
from nybble._hf.folder import follow_links, link_shards, staged, trust_code_of
from nybble._hf.loading import Loading
from nybble._hf.names import Names
from nybble._hf.placement import Placement
from nybble._hf.quantizer import config_for
from nybble._hf.routers import keep_routers_wide

# Each of these would have Transformers read, rename or split other tensors than those that nybble has opened.
_REFUSED = (
    "variant", "gguf_file", "state_dict", "quantization_config", "key_mapping", "ignore_mismatched_sizes",
    "tp_plan", "tp_size", "device_mesh", "distributed_config",
)  # fmt: skip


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
    are for files that do not state them. Packed experts go to `experts_device`, if that is given. A class
    that the folder brings runs only with `trust_remote_code=True`. Other arguments, such as `device_map`, go
    to Transformers. A model or a pipeline of diffusers loads too.
    """
    if refused := [name for name in _REFUSED if kwargs.pop(name, None) not in (None, False)]:
        raise Error(f"expected no {refused[0]}, since nybble reads the checkpoint's safetensors as they are")
    if kwargs.pop("use_safetensors", None) is False:
        raise Error("expected no use_safetensors=False, since pickled weights are never read")
    place = hub.resolve(path, **{key: kwargs.pop(key) for key in hub.OPTIONS if key in kwargs})
    if diffusion.is_of_diffusers(place):
        reading = {"activations": activations, "dialect": dialect, "nibbles": nibbles}
        return diffusion.load(
            place,
            reading,
            kwargs,
            lambda source, dtype: load(Loading(source, Placement(experts_device)), {"dtype": dtype}),
        )
    return load(Loading(Source(place, activations, dialect, nibbles), Placement(experts_device)), kwargs)


def load(loading: Loading, kwargs: dict[str, Any]) -> Any:
    """`kwargs` are for Transformers."""
    source, wants_info = loading.source, kwargs.pop("output_loading_info", False)
    adapter = {name: kwargs.pop(name) for name in ("adapter_name", "adapter_kwargs") if name in kwargs}
    source.checkpoint.check_plain_values()
    folder = source.checkpoint.folder
    trusted = bool(kwargs.pop("trust_remote_code", False))

    with staged(folder) as view:
        link_shards(view, source.checkpoint.weight_map())
        model, info = _load(loading, view, trusted, kwargs)
        follow_links(model)
    if trusted:
        trust_code_of(model)
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel) and part.name_or_path == str(view):
            part.name_or_path = part.config.name_or_path = folder
    if os.path.isfile(os.path.join(folder, "adapter_config.json")):
        model.load_adapter(folder, **adapter)
    return (model, info) if wants_info else model


def _load(loading: Loading, view: Path, trusted: bool, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    source = loading.source
    # The config takes the arguments that name its fields. It would take these too, but cannot read "auto".
    dtype = kwargs.pop("dtype", kwargs.pop("torch_dtype", None)) or "auto"
    with naming(source.path):
        config, kwargs = _config(source, view, trusted, kwargs)
        kind = model_class(view, config, trusted)
    if trusted and getattr(config, "auto_map", None) and kind.__module__.startswith("transformers."):
        source.warn(f"Transformers has a {kind.__name__}, which runs in place of the folder's own code")
    # Transformers would go by the first tensor, which may be a scale.
    if dtype == "auto" and config.dtype is None:
        dtype = source.dtype or dtype
    if loading.is_needed:
        kwargs["quantization_config"] = config_for(loading)
    model, info = kind.from_pretrained(
        str(view),
        config=config,
        dtype=dtype,
        use_safetensors=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # They are refused here, with the tensor's name.
        **kwargs,
    )
    for name, found, expected in sorted(info["mismatched_keys"]):
        raise Error(f"{name}: expected shape {list(expected)}, found {list(found)}")
    if missing := sorted(info["missing_keys"]):
        raise Error(
            f"{source.path}: expected every weight of {kind.__name__}, found nothing for "
            f"{_core.some_of(missing)}"
        )
    names = Names(model)
    keep_routers_wide(model, source, names.renamed)
    if "quantization_config" not in kwargs:
        Unused().add_plain(source, names.is_used).give_to(model)
    return model, info


def _config(source: Source, view: Path, trusted: bool, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Also returns the arguments that the config has not taken."""
    given = kwargs.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        config = copy.deepcopy(given)
    elif given is not None:
        config, kwargs = transformers.AutoConfig.from_pretrained(
            given, return_unused_kwargs=True, trust_remote_code=trusted, **kwargs
        )
    elif (view / "config.json").is_file():
        config, kwargs = read_config(view, trusted, **kwargs)
    else:
        raise Error("expected a folder with a config.json; `nybble.load_into` needs none")
    vars(config).pop("transformers_weights", None)
    forget_quantization(config)
    if any(_core.is_head(layer.module) for layer in source.layers):  # It is its own weight now.
        config.tie_word_embeddings = config.get_text_config(decoder=True).tie_word_embeddings = False
    return config, kwargs
