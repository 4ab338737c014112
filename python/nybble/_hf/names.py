"""Between the names in a model's files and those in the model, by Transformers' own renaming rules."""

from collections.abc import Callable
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, WeightRenaming, rename_source_key

from nybble._files.stored_experts import SPELLINGS


def names_in_model(model: Any) -> Callable[[str, str], str | None]:
    """From a module's name in the file, and that of a parameter of it, to its name in the model."""
    rules = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    keys = model.state_dict()

    def name_in_model(module: str, leaf: str) -> str | None:
        for renamings in (rules, []):
            key, _ = rename_source_key(f"{module}.{leaf}", renamings, [], model.base_model_prefix, keys)
            if key in keys:
                return key.removesuffix(f".{leaf}")
        return None

    return name_in_model


def names_in_file(model: Any, original_format: bool) -> Callable[[str], str]:
    """From a module's name in the model to its name in the file."""
    rules = getattr(model, "_weight_conversions", None)
    if rules is None:
        rules = [
            rule
            for rule in get_model_conversion_mapping(model, add_legacy=False)
            if not isinstance(rule, PrefixChange)
        ]
    rules = [
        rule.reverse_transform()
        for rule in rules[::-1]
        if original_format and isinstance(rule, WeightRenaming)
    ]
    return lambda module: rename_source_key(f"{module}.weight", rules, [], reverse=True)[0].removesuffix(
        ".weight"
    )


def names_of_one_expert(model: Any) -> tuple[str, ...] | None:
    """What the family's own checkpoints call an expert's projections. None if they have stacks."""
    converters = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightConverter)]
    patterns = [pattern for rule in converters for pattern in rule.source_patterns]
    return next((names for names in SPELLINGS if any(f"experts.*.{names[0]}" in p for p in patterns)), None)
