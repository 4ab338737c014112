"""`save_pretrained` for a model with packed layers.

Transformers saves the config and the plain tensors into a scratch folder. The converter then writes those and
the packed layers as one checkpoint, in any dialect.
"""

import os
import re
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightRenaming, rename_source_key

from . import _core
from ._core import Error
from ._linear import Linear

_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def save_pretrained(
    model: Any, save_directory: str | os.PathLike[str], *args: Any, dialect: str | None = None, **kwargs: Any
) -> None:
    save = type(model).save_pretrained
    if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter is saved.
        return save(model, save_directory, *args, **kwargs)  # type: ignore[no-any-return]
    for option in ("push_to_hub", "variant", "distributed_checkpoint"):
        if kwargs.get(option):
            raise Error(f"expected no {option} when saving packed layers; `model.push_to_hub` uploads them")
    if not (args[0] if args else kwargs.get("is_main_process", True)):
        return None

    target = Path(save_directory)
    if target.is_file():
        raise Error(f"{target}: expected a folder to save to, found a file")
    in_use = target.exists()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".nybble-", dir=target if in_use else target.parent) as scratch:
        rest, whole = Path(scratch, "rest"), Path(scratch, "whole")
        packed = {name: m for name, m in model.named_modules(remove_duplicate=False) if isinstance(m, Linear)}
        state = _without_packed(kwargs.pop("state_dict", None) or _plain_state(model, packed), packed)
        quantizer, model.hf_quantizer = model.hf_quantizer, None  # It would refuse, and drop `state`.
        try:
            save(model, rest, state_dict=state, **kwargs)
        finally:
            model.hf_quantizer = quantizer

        name_in_file = _name_mapping(model, kwargs.get("save_original_format", True))
        shard_bytes = _bytes_in(kwargs.get("max_shard_size") or "5GB")
        layers = [layer._portable(name_in_file(name)) for name, layer in packed.items()]
        write = partial(_core.save, str(rest), layers, quantizer.settings, str(whole), shard_bytes)
        try:
            notes = write(dialect or quantizer.dialect)
        except Error as error:
            if dialect is not None:
                raise
            notes = write("nybble")
            notes.append(f"saved in nybble's own dialect, because {error}")
        _merge(whole, target) if in_use else whole.rename(target)
    for note in notes:
        warnings.warn(f"{target}: {note}", stacklevel=2)


def _bytes_in(size: int | str) -> int:
    """Transformers has checked the spelling by now: a number, then KB, MB, GB or TB."""
    if isinstance(size, int):
        return size
    text = size.strip().upper()
    return int(float(text[:-2]) * 1000 ** " KMGT".index(text[-2]))


def _plain_state(model: Any, packed: dict[str, Linear]) -> dict[str, Any]:
    """state_dict(), without unpacking every layer on its device."""
    buffers = {layer: layer._packed for layer in packed.values()}
    try:
        for layer, buffer in buffers.items():
            layer._packed = buffer.to("meta")
        return dict(model.state_dict())
    finally:
        for layer, buffer in buffers.items():
            layer._packed = buffer


def _without_packed(state: dict[str, Any], packed: dict[str, Linear]) -> dict[str, Any]:
    return {k: v for k, v in state.items() if k.endswith(".bias") or k.rpartition(".")[0] not in packed}


def _name_mapping(model: Any, original_format: bool) -> Callable[[str], str]:
    """From a module's name in the model to the one that Transformers saves its tensors under."""
    rules = getattr(model, "_weight_conversions", None)
    if rules is None:
        rules = [
            r
            for r in get_model_conversion_mapping(model, add_legacy=False)
            if not isinstance(r, PrefixChange)
        ]
    back = [
        rule.reverse_transform()
        for rule in rules[::-1]
        if original_format and isinstance(rule, WeightRenaming)
    ]
    return lambda name: rename_source_key(f"{name}.weight", back, [], reverse=True)[0].removesuffix(".weight")  # type: ignore[arg-type]


def _merge(new: Path, folder: Path) -> None:
    """Replaces the checkpoint in a folder that may hold other things. In between, it has no config."""
    (folder / "config.json").unlink(missing_ok=True)
    for file in folder.iterdir():
        if _WEIGHT_FILE.fullmatch(file.name) or file.name in _core.manifest_names():
            file.unlink()
    for file in sorted(new.iterdir(), key=lambda file: file.name == "config.json"):
        file.replace(folder / file.name)
