"""Loading the models and pipelines of diffusers."""

import json
import os
from collections.abc import Callable
from typing import Any

import torch

from nybble import _core
from nybble._core import Error
from nybble._files.source import Source
from nybble._hf.load_into import fill_from


def _json_in(folder: str, name: str) -> dict[str, Any]:
    """Empty if it is absent or damaged. Opening the checkpoint says what is wrong."""
    try:
        with open(os.path.join(folder, name), encoding="utf-8-sig") as file:
            return dict(json.load(file))
    except (OSError, ValueError, TypeError, RecursionError):
        return {}


def is_of_diffusers(folder: str) -> bool:
    config = _json_in(folder, "config.json")
    return _core.is_pipeline(folder) or ("_class_name" in config and "model_type" not in config)


def load(
    folder: str, reading: dict[str, Any], kwargs: dict[str, Any], load_other: Callable[[Source, Any], Any]
) -> Any:
    """`reading` is for the checkpoints, and `load_other` for a packed text encoder.

    A pipeline's other `kwargs` go to diffusers.
    """
    import diffusers

    dtype, device = kwargs.pop("dtype", kwargs.pop("torch_dtype", None)), kwargs.pop("device_map", None)
    dtype = None if dtype == "auto" else dtype
    if isinstance(device, dict) or device in ("auto", "balanced", "sequential"):
        raise Error(f"expected one device as the device_map of a diffusion model, found {device!r}")
    if not _core.is_pipeline(folder):
        if kwargs:
            raise Error(f"expected only dtype and device_map for a model of diffusers, found {min(kwargs)}")
        return _model(Source(folder, **reading), dtype, device)
    for name in _json_in(folder, "model_index.json").keys() - kwargs.keys():
        if "quantization_config" in _json_in(component := os.path.join(folder, name), "config.json"):
            source = Source(component, **reading)
            dtype = dtype or source.dtype
            is_model = is_of_diffusers(component)
            kwargs[name] = _model(source, dtype, device) if is_model else load_other(source, dtype)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype, **kwargs)
    return pipeline if device is None else pipeline.to(device)


def _model(source: Source, dtype: torch.dtype | None, device: Any) -> Any:
    import diffusers
    from accelerate import init_empty_weights

    config = _json_in(source.path, "config.json")
    config.pop("quantization_config", None)
    if not hasattr(diffusers, name := str(config["_class_name"])):
        raise Error(f"{source.path}: expected a class that diffusers knows, found {name}")
    with init_empty_weights(include_buffers=False):
        model = getattr(diffusers, name).from_config(config)
    kept = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for key, parameter in model.named_parameters():
        if parameter.is_floating_point() and kept.isdisjoint(key.split(".")):
            parameter.data = parameter.data.to(dtype or source.dtype)
    fill_from(source, model, device, None)
    return (model if device is None else model.to(device)).eval()
