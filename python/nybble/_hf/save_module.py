"""Saving any nn.Module."""

import os
import warnings
from typing import Any

from torch import Tensor, nn

from nybble import _core
from nybble._base import hub
from nybble._base.modules import is_diffusers_model, is_transformers_model, unsaved_buffers
from nybble._core import Error
from nybble._files.saved import split_state
from nybble._layers.experts import holds_packed


def save(
    model: Any,
    folder: str | os.PathLike[str],
    *,
    dialect: str | None = None,
    source: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a model's packed layers and other weights as a checkpoint, which `load_into` reads.

    The config, the tokenizer and other side files are those of the checkpoint `source`. A model of
    Transformers or diffusers brings its own config, and needs none.
    """
    if not isinstance(model, nn.Module) or not holds_packed(model):
        raise Error(f"expected a module with packed layers, found none in a {type(model).__name__}")
    if os.path.isdir(folder) and os.listdir(folder) and not overwrite:
        raise Error(f"{folder}: expected a new or empty folder; overwrite=True replaces a checkpoint there")
    if is_transformers_model(model) or is_diffusers_model(model):
        if source is not None:
            raise Error(f"expected no source for a {type(model).__name__}, which has its own config")
        model.save_pretrained(folder, dialect=dialect)  # type: ignore[operator]
        return
    layers, plain = split_state(model, None)
    if any(not layer.module for layer in layers):
        raise Error("expected a module that contains packed layers, found one alone")
    notes = _core.save_module(
        layers,
        _weights_among(plain, model),
        hub.resolve(source) if source else "",
        os.fspath(folder),
        dialect or "",
    )
    for note in notes:
        warnings.warn(_core.printable(f"{folder}: {note}"), stacklevel=2)


def _weights_among(state: dict[str, Any], model: nn.Module) -> dict[str, Tensor]:
    """A tied tensor is kept under its first name."""
    unsaved = {
        f"{name}.{leaf}" for name, module in model.named_modules() for leaf in unsaved_buffers(name, module)
    }
    first_names = {name for name, _ in model.named_parameters()}
    tied = {name for name, _ in model.named_parameters(remove_duplicate=False)} - first_names
    weights = {key: value for key, value in state.items() if key not in unsaved and key not in tied}
    for key, value in weights.items():
        if not isinstance(value, Tensor) or value.is_meta:
            found = "one on the meta device" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise Error(f"{key}: expected a tensor with values, found {found}")
    return {key: value.detach().cpu().contiguous() for key, value in weights.items()}
