"""The config and the class of a model's folder: Transformers' own, or the folder's if its code is trusted."""

import json
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from nybble._core import Error

_HOW_TO_TRUST = "it brings its own code, which runs only with --trust-remote-code or trust_remote_code=True"
_QUANTIZATION_KEYS = ("quantization_config", "mage_vl_quantization")


def _is_transformers_own(fields: dict[str, Any]) -> bool:
    """Much code on the hub dates from before Transformers had the class, and no longer runs with it."""
    architecture = (fields.get("architectures") or ["AutoModel"])[0]
    return fields.get("model_type") in transformers.CONFIG_MAPPING and hasattr(transformers, architecture)


def read_config(view: Path, trusted: bool, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
    """Of a staged folder. Also returns the arguments that the config has not taken."""
    fields = json.loads((view / "config.json").read_text(encoding="utf-8"))
    needs_code = bool(fields.get("auto_map")) and not _is_transformers_own(fields)
    if needs_code and not trusted:
        raise Error(_HOW_TO_TRUST)
    try:
        found: tuple[Any, dict[str, Any]] = transformers.AutoConfig.from_pretrained(
            view, return_unused_kwargs=True, trust_remote_code=needs_code, **kwargs
        )
    except ValueError as error:
        reason = str(error).partition("\n")[0].replace(str(view), "the folder")
        raise Error(f"{reason} `nybble.load_into` fills a model that you have built.") from error
    return found


def forget_quantization(config: Any) -> None:
    """Or Transformers, or the model's own code, would swap in layers of its own."""
    for part in (config, config.get_text_config(decoder=True)):
        for key in _QUANTIZATION_KEYS:
            vars(part).pop(key, None)


def model_class(view: Path, config: Any, trusted: bool) -> Any:
    architecture = (config.architectures or ["AutoModel"])[0]
    own = {
        auto: reference
        for auto, reference in (getattr(config, "auto_map", None) or {}).items()
        if auto.startswith("AutoModel")
    }
    if not own or _is_transformers_own(config.to_dict()):
        if not hasattr(transformers, architecture):
            raise Error(f"expected an architecture that Transformers knows, found {architecture}")
        return getattr(transformers, architecture)
    if not trusted:
        raise Error(_HOW_TO_TRUST)
    # AutoModel is often the body without its head, so it is the last resort.
    auto = max(own, key=lambda auto: (own[auto].endswith(f".{architecture}"), auto != "AutoModel"))
    kind: Any = get_class_from_dynamic_module(own[auto], view)
    kind.register_for_auto_class(auto)  # Saving then copies its code.
    return kind
