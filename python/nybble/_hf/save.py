"""`save_pretrained` for a model with packed layers.

Transformers saves the config and the plain tensors into a scratch folder. The converter then writes those and
the packed layers as one checkpoint, in any dialect.
"""

import os
import re
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, WeightRenaming, rename_source_key

from nybble import _core
from nybble._core import Error
from nybble._layers.experts import Experts
from nybble._layers.linear import Linear
from nybble._layers.stack import Stack
from nybble._files.stored_experts import SPELLINGS, saved_form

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
        modules = dict(model.named_modules(remove_duplicate=False))
        packed = {name: module for name, module in modules.items() if isinstance(module, Linear)}
        experts = {name: module for name, module in modules.items() if isinstance(module, Experts)}
        state = _without_packed(kwargs.pop("state_dict", None) or _plain_state(model), packed, experts)
        rules = _conversions(model, kwargs.get("save_original_format", True))
        layers = [layer._portable(_name_in_file(rules, name)) for name, layer in packed.items()]
        for name, module in experts.items():
            stacks, biases = saved_form(module, name, _names_of_one_expert(model))
            layers += [(_name_in_file(rules, layer[0]), *layer[1:]) for layer in stacks]
            state |= biases
        quantizer, model.hf_quantizer = model.hf_quantizer, None  # It would refuse, and drop `state`.
        try:
            save(model, rest, state_dict=state, **kwargs)
        finally:
            model.hf_quantizer = quantizer

        shard_bytes = _bytes_in(kwargs.get("max_shard_size") or "5GB")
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


def _plain_state(model: Any) -> dict[str, Any]:
    """state_dict(), without unpacking every layer on its device."""
    buffers = {module: module._packed for module in model.modules() if isinstance(module, Linear | Stack)}
    try:
        for layer, buffer in buffers.items():
            layer._packed = buffer.to("meta")
        return dict(model.state_dict())
    finally:
        for layer, buffer in buffers.items():
            layer._packed = buffer


def _without_packed(
    state: dict[str, Any], packed: dict[str, Linear], experts: dict[str, Experts]
) -> dict[str, Any]:
    return {
        key: value
        for key, value in state.items()
        if (key.endswith(".bias") or key.rpartition(".")[0] not in packed)
        and key.rsplit(".", 2)[0] not in experts
    }


def _names_of_one_expert(model: Any) -> tuple[str, ...] | None:
    """What the family's own checkpoints call an expert's projections. None if they have stacks."""
    converters = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightConverter)]
    patterns = [pattern for rule in converters for pattern in rule.source_patterns]
    return next((names for names in SPELLINGS if any(f"experts.*.{names[0]}" in p for p in patterns)), None)


def _conversions(model: Any, original_format: bool) -> list[Any]:
    """Transformers' renamings, from the model to its files."""
    rules = getattr(model, "_weight_conversions", None)
    if rules is None:
        rules = [
            r
            for r in get_model_conversion_mapping(model, add_legacy=False)
            if not isinstance(r, PrefixChange)
        ]
    return [
        rule.reverse_transform()
        for rule in rules[::-1]
        if original_format and isinstance(rule, WeightRenaming)
    ]


def _name_in_file(rules: list[Any], module: str) -> str:
    return rename_source_key(f"{module}.weight", rules, [], reverse=True)[0].removesuffix(".weight")


def _merge(new: Path, folder: Path) -> None:
    """Replaces the checkpoint in a folder that may hold other things. In between, it has no config."""
    (folder / "config.json").unlink(missing_ok=True)
    for file in folder.iterdir():
        if _WEIGHT_FILE.fullmatch(file.name) or file.name in _core.manifest_names():
            file.unlink()
    for file in sorted(new.iterdir(), key=lambda file: file.name == "config.json"):
        file.replace(folder / file.name)
