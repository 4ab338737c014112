"""The part of `nybble quantize` that needs PyTorch. The library chooses the layers and writes the files."""

import os
import sys
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nybble import _core
from nybble._quantize import s2_pro as _s2_pro
from nybble._quantize import samples as _samples
from nybble._measure import texts as _texts
from nybble._files.source import Source
from nybble._cli.device import choose_device
from nybble._core import Error
from nybble._layers.dense_experts import holds_experts
from nybble._files.dtypes import stored_name
from nybble._base.errors import naming
from nybble._layers.experts import Experts
from nybble._quantize.packing import Outcome, packed_without_data
from nybble._quantize.selection import Recipe, fused_groups, select
from nybble._base.terminal import counted
from nybble._quantize.model import check_values, measure
from nybble._quantize.report import Report
from nybble._files.stored_experts import SPELLINGS, saved_form


def _tensor(source: Source, name: str) -> Tensor:
    if name not in source.plain:
        raise Error(f"{source.path}: expected the tensor {name}, found none")
    return source.read(source.plain[name])


def _load(source: Source, device: str) -> Any:
    """A model that would crowd the GPU stays in host memory, and calibration takes its blocks in turn."""
    import transformers

    from nybble._hf.load import from_pretrained

    transformers.logging.disable_progress_bar()
    if not os.path.isfile(os.path.join(source.checkpoint.folder, "config.json")):
        raise Error(f"{source.path}: expected a config.json, to run the model; `nybble.quantize_` needs none")
    model = from_pretrained(source.path)
    if device == "cuda" and model.get_memory_footprint() > torch.cuda.mem_get_info()[0] / 2:
        print("the model stays in host memory; sampling and a budget run on the CPU", file=sys.stderr)
        return model
    return model.to(device)


def _names_in_model(source: Source, model: Any, modules: list[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Of the file's modules, and of its vectors. Those that Transformers converts are left out."""
    from nybble._hf.load import name_mapping

    mapped, parameters = name_mapping(model), dict(model.named_parameters())

    def unchanged(key: str) -> str | None:
        module, _, leaf = key.rpartition(".")
        own = parameters.get(name := f"{mapped(module, leaf)}.{leaf}")
        return name if own is not None and torch.equal(_tensor(source, key).to(own), own) else None

    layers = {}
    for module in modules:
        weight = unchanged(f"{module}.weight") if f"{module}.weight" in source.plain else None
        if (
            name := weight.removesuffix(".weight")
            if weight
            else mapped(_core.name_for_policy(module), "down_proj")
        ):
            layers[module] = name
    vectors = {key: unchanged(key) for key, stored in source.plain.items() if len(stored.shape) == 1}
    return layers, {key: name for key, name in vectors.items() if name}


def _measured(
    source: Source,
    recipes: dict[str, Recipe],
    method: str,
    budget: float,
    text: str,
    tokens: int,
    device: str,
) -> Outcome:
    """Under the file's names. It changes `recipes` as the budget says."""
    model = _load(source, device)
    layers, vectors = _names_in_model(source, model, list(recipes))
    usable = select(model, None, Recipe("fp8"), [])
    reserved = {name for name, reason in usable.skipped.items() if reason == _core.reason_to_keep(name)}
    layers = {module: name for module, name in layers.items() if name in usable.recipes or name in reserved}
    for name in dict.fromkeys(layers.values()):
        check_values(name, model.get_submodule(name))
    planned = {name: recipes[module] for module, name in layers.items()}
    own = {name: planned[name] for name, _ in model.named_modules() if name in planned}
    if not own:
        raise Error(f"{source.path}: expected its layers in {type(model).__name__}, found none of them")
    samples = None
    if text:
        wanted = tokens or _samples.enough_tokens(model, own)
        samples = _texts.from_file(text, _samples.tokenizer_of(model), wanted, _samples.context_of(model))
        if (found := sum(map(len, samples))) < wanted:
            print(f"warning: {text} has only {found} tokens of the {wanted} that are wanted", file=sys.stderr)
    own, outcome = measure(model, own, method, budget, samples, tokens, device, set(vectors.values()))

    recipes |= {module: own[name] for module, name in layers.items()}
    in_file = {name: key for key, name in vectors.items()}
    for module, name in layers.items():
        in_file[name] = _core.name_for_policy(module) if holds_experts(model.get_submodule(name)) else module
    if others := [module for module in recipes if module not in layers]:
        outcome.notes.append(
            f"not in the model as they are in the file, so not measured: {_core.some_of(others)}"
        )
    return replace(
        outcome,
        layers={in_file[name]: packed for name, packed in outcome.layers.items()},
        changed={in_file[name]: value for name, value in outcome.changed.items()},
    )


@torch.no_grad()
def prepare(
    path: str,
    planned: dict[str, "_core._Recipe"],
    method: str,
    budget: float,
    text: str,
    tokens: int,
    device: str,
    scaling_report: str,
    learned_rounding: str,
) -> tuple[Any, ...]:
    """Returns the recipes, the layers that are done, the changed tensors, the reports and the notes."""
    source, device = Source(path, "auto", "plain", None, {}), choose_device(device)
    recipes = {module: Recipe(*recipe) for module, recipe in planned.items()}
    if method == "calibrated" or budget:
        outcome = _measured(source, recipes, method, budget, text, tokens, device)
    else:
        outcome = _s2_pro.apply_files(
            recipes, lambda name: _tensor(source, name), scaling_report, learned_rounding
        )
    rest = {
        name: recipe for name, recipe in recipes.items() if recipe.has_options and name not in outcome.layers
    }
    for names in counted(fused_groups(rest), "applying options"):
        for name in names:
            with naming(f"{name}.weight"):
                _core.max_abs(_tensor(source, f"{name}.weight"))
        outcome.layers |= packed_without_data(
            names, lambda key: _tensor(source, key), rest[names[0]], method != "rtn", device
        )

    layers, reports = [], []
    for name in sorted(outcome.layers):
        module, report = outcome.layers.pop(name)
        reports.append(replace(report, name=name)._fields)
        if isinstance(module, Experts):
            spelling = next(
                (roles for roles in SPELLINGS if f"{name}.0.{roles[0]}.weight" in source.plain), None
            )
            layers += saved_form(module, name, spelling)[0]
        else:
            layers.append(module._portable(name))
    changed = [
        (key, stored_name(value.dtype), list(value.shape), value.cpu().contiguous())
        for key, value in outcome.changed.items()
    ]
    notes = Report(notes=outcome.notes, uncalibrated=outcome.uncalibrated)._all_notes
    return recipes, layers, changed, reports, notes
