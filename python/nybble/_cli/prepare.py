"""The part of `nybble quantize` that needs PyTorch. The library chooses the layers and writes the files."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nybble import _core
from nybble._base.errors import naming
from nybble._base.terminal import counted, say
from nybble._cli.device import choose_device
from nybble._core import Command, Error, Recipe
from nybble._files.saved import separate_layers
from nybble._files.source import Source
from nybble._layers.dense_experts import holds_experts
from nybble._layers.dense_linear import conv1d_as_linear
from nybble._layers.experts import Experts
from nybble._quantize import s2_pro
from nybble._quantize.merged import SharedMaxima, rounded_together
from nybble._quantize.model import check_values, measure
from nybble._quantize.packing import Outcome, packed_without_data
from nybble._quantize.report import Report
from nybble._quantize.selection import why_unsupported


class _Tensors:
    """The source's tensors by name.

    The weight of a layer that is to be rounded is [outputs, inputs], however the files hold it.
    """

    def __init__(self, source: Source, layers: dict[str, _core.Layer]) -> None:
        self.source, self._weights = source, {f"{name}.weight": layer for name, layer in layers.items()}

    def __call__(self, name: str) -> Tensor:
        plain = self.source.plain.get(name)
        if (layer := self._weights.get(name)) is not None:
            return layer.dense("F32" if plain is None else plain.stored_type)
        if plain is None:
            raise Error(f"{self.source.path}: expected the tensor {name}, found none")
        return self.source.read(plain)


def _load(source: Source, device: str) -> Any:
    """A model that would crowd the GPU stays in host memory, and calibration takes its blocks in turn."""
    import transformers

    from nybble._hf.load import load
    from nybble._hf.loading import Loading
    from nybble._hf.placement import Placement

    transformers.logging.disable_progress_bar()
    if not os.path.isfile(os.path.join(source.checkpoint.folder, "config.json")):
        raise Error(f"{source.path}: expected a config.json, to run the model; `nybble.quantize_` needs none")
    model = load(Loading(source, Placement(None), expands=True), {})
    if device == "cuda" and model.get_memory_footprint() > torch.cuda.mem_get_info()[0] / 2:
        say("the model stays in host memory; sampling and a budget run on the CPU")
        return model
    return model.to(device)


def _names_in_model(
    tensor_of: _Tensors, model: Any, modules: list[str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Of the file's modules, and of its vectors. Those that Transformers converts are left out."""
    from nybble._hf.names import Names

    source, names, parameters = tensor_of.source, Names(model), dict(model.named_parameters())

    def unchanged(key: str) -> str | None:
        own = parameters.get(name := names.renamed(key) or "")
        return name if own is not None and torch.equal(tensor_of(key).to(own), own) else None

    layers = {}
    for module in modules:
        weight = unchanged(f"{module}.weight")
        if (
            name := weight.removesuffix(".weight")
            if weight
            else names.of_experts(_core.name_for_policy(module))
        ):
            layers[module] = name
    vectors = {key: unchanged(key) for key, stored in source.plain.items() if len(stored.shape) == 1}
    return layers, {key: name for key, name in vectors.items() if name}


def _measured(
    tensor_of: _Tensors, model: Any, recipes: dict[str, Recipe], command: Command, budget: float, device: str
) -> Outcome:
    """Under the file's names. It changes `recipes` as the budget says."""
    source = tensor_of.source
    layers, vectors = _names_in_model(tensor_of, model, list(recipes))
    obstacles = why_unsupported(model)
    layers = {module: name for module, name in layers.items() if obstacles.get(name) == ""}
    for name in dict.fromkeys(layers.values()):
        check_values(name, model.get_submodule(name))
    planned = {name: recipes[module] for module, name in layers.items()}
    own = {name: planned[name] for name, _ in model.named_modules() if name in planned}
    if not own:
        raise Error(f"{source.path}: expected its layers in {type(model).__name__}, found none of them")
    text = Path(command.text) if command.text else None
    own, outcome = measure(
        model, own, command.method, budget, text, command.tokens, device, set(vectors.values())
    )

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


def _apply_options(
    tensor_of: _Tensors, recipes: dict[str, Recipe], outcome: Outcome, search: bool, device: str
) -> None:
    """Rounds the layers whose rules have options, and those that have to share a tensor scale with them."""
    maxima = SharedMaxima(recipes)
    with_options = [name for name, recipe in recipes.items() if recipe.has_options]
    wanted = {
        partner for name in with_options for partner in (name, *maxima.partners(name))
    } - outcome.layers.keys()
    for names in counted(
        rounded_together({name: recipe for name, recipe in recipes.items() if name in wanted}),
        "applying options",
    ):
        for name in names:
            with naming(f"{name}.weight"):
                _core.max_abs(tensor_of(f"{name}.weight"))
        outcome.layers |= packed_without_data(names, tensor_of, recipes[names[0]], search, device, maxima)


@torch.no_grad()
def quantize(command: Command, job: _core.Quantization) -> None:
    source = Source(command.source, dialect=command.dialect, nibbles=command.nibbles)
    tensor_of, device, recipes = _Tensors(source, job.sources), choose_device(command.device), job.recipes
    if job.runs_model:
        with conv1d_as_linear(model := _load(source, device)):
            outcome = _measured(tensor_of, model, recipes, command, job.budget, device)
        del model
    else:
        outcome = s2_pro.apply_files(recipes, tensor_of, command.scaling_report, command.learned_rounding)
    _apply_options(tensor_of, recipes, outcome, command.method != "rtn", device)

    in_file = {(_core.name_for_policy(module), _core.expert_place(module)): module for module in recipes}
    layers, reports = [], []
    for name in sorted(outcome.layers):
        module, report = outcome.layers.pop(name)
        reports.append(replace(report, name=name).as_value())
        if isinstance(module, Experts):
            names = [
                [in_file.get((name, (role, e)), "") for e in range(module.num_experts)] for role in range(3)
            ]
            layers += separate_layers(module, names)[0]
        else:
            layers.append(module.as_stored(name))
    changed = {key: value.cpu() for key, value in outcome.changed.items()}
    job.finish(
        recipes,
        layers,
        changed,
        reports,
        Report(notes=outcome.notes, uncalibrated=outcome.uncalibrated).all_notes,
    )
