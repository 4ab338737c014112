"""The part of `nybble quantize` that needs PyTorch. The library chooses the layers and writes the files."""

import math
import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nybble import _core
from nybble._base.errors import naming
from nybble._base.memory import free_bytes
from nybble._base.terminal import counted, say
from nybble._cli.device import choose_device
from nybble._core import Command, Error, Recipe
from nybble._files.on_disk import OnDisk
from nybble._files.source import Source
from nybble._layers.dense_experts import holds_experts
from nybble._layers.dense_linear import conv1d_as_linear
from nybble._quantize.imported.files import Imported
from nybble._quantize.journal import Journal, Stored
from nybble._quantize.measuring import measure, whole_model_needs
from nybble._quantize.merged import SharedMaxima, rounded_together
from nybble._quantize.packing import Outcome, packed_without_data
from nybble._quantize.report import Report
from nybble._quantize.samples import Data
from nybble._quantize.selection import why_unsupported


class _Tensors:
    """The source's tensors by name.

    The weight of a layer that is to be rounded is [outputs, inputs], however the files hold it.
    """

    def __init__(self, source: Source, layers: dict[str, _core.Layer]) -> None:
        self.source, self._weights = source, {f"{name}.weight": layer for name, layer in layers.items()}
        self.plain = source.plain | {one.bias.name: one.bias for one in source.layers if one.bias is not None}

    def __call__(self, name: str) -> Tensor:
        plain = self.plain.get(name)
        if (layer := self._weights.get(name)) is not None:
            return layer.dense("F32" if plain is None else plain.stored_type)
        if plain is None:
            raise Error(f"{self.source.path}: expected the tensor {name}, found none")
        return self.source.read(plain)


def _load(source: Source, job: _core.Quantization, command: Command, device: str) -> Any:
    """Its large weights stay on disk. If it has to run whole and would crowd the GPU, it runs on the CPU."""
    import transformers

    from nybble._hf.streaming import streamed_model

    transformers.logging.disable_progress_bar()
    if not os.path.isfile(os.path.join(source.checkpoint.folder, "config.json")):
        raise Error(f"{source.path}: expected a config.json, to run the model; `nybble.quantize_` needs none")
    weights = sum(max(layer.experts, 1) * layer.shape.rows * layer.shape.cols for layer in source.layers)
    size = 2 * weights + sum(math.prod(t.shape) * t.dtype.itemsize for t in source.plain.values())
    purpose, times = whole_model_needs(command.method, job.budget, bool(command.text))
    if device == "cuda" and times * size > free_bytes(device):
        say(f"the model does not fit the GPU, so {purpose} runs on the CPU")
        device = "cpu"
    if device == "cpu" and times * size > (free := free_bytes(device)):
        raise Error(
            f"{source.path}: {purpose} needs the whole model in memory, "
            f"about {times * size / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free. "
            "`--method calibrated --text FILE` needs only a few blocks"
        )
    return streamed_model(source, job.sources.values(), device, command.trust_remote_code)


def _names_in_model(
    tensor_of: _Tensors, model: Any, modules: list[str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Of the file's modules, and of its vectors. Those that Transformers converts are left out."""
    from nybble._hf.names import Names

    names, parameters = Names(model), dict(model.named_parameters())

    def unchanged(key: str) -> str | None:
        own = parameters.get(name := names.renamed(key) or "")
        if own is None:
            return None
        return name if isinstance(own, OnDisk) or torch.equal(tensor_of(key).to(own), own) else None

    layers = {}
    for module in modules:
        weight = unchanged(f"{module}.weight")
        if (
            name := weight.removesuffix(".weight")
            if weight
            else names.of_experts(_core.name_for_policy(module))
        ):
            layers[module] = name
    vectors = {key: unchanged(key) for key, stored in tensor_of.plain.items() if len(stored.shape) == 1}
    return layers, {key: name for key, name in vectors.items() if name}


def _measured(
    tensor_of: _Tensors,
    model: Any,
    recipes: dict[str, Recipe],
    command: Command,
    budget: float,
    journal: Journal,
    device: str,
) -> tuple[Outcome, dict[str, Stored]]:
    """Under the file's names, and with the layers apart. It changes `recipes` as the budget says."""
    source = tensor_of.source
    layers, vectors = _names_in_model(tensor_of, model, list(recipes))
    obstacles = why_unsupported(model)
    layers = {module: name for module, name in layers.items() if obstacles.get(name) == ""}
    planned = {name: recipes[module] for module, name in layers.items()}
    own = {name: planned[name] for name, _ in model.named_modules() if name in planned}
    if not own:
        raise Error(f"{source.path}: expected its layers in {type(model).__name__}, found none of them")
    data = Data(Path(command.text) if command.text else None, command.tokens, command.context, command.seed)
    own, outcome = measure(model, own, command.method, budget, data, device, set(vectors.values()), journal)

    recipes |= {module: own[name] for module, name in layers.items()}
    in_file = {name: key for key, name in vectors.items()}
    outcome.changed = {in_file[name]: value for name, value in outcome.changed.items()}
    if others := [module for module in recipes if module not in layers]:
        outcome.notes.append(
            f"not in the model as they are in the file, so not measured: {_core.some_of(others)}"
        )

    def place(name: str, module: str) -> tuple[str, tuple[int, int] | None]:
        return name, _core.expert_place(module) if holds_experts(model.get_submodule(name)) else None

    modules, stored = {place(name, module): module for module, name in layers.items()}, {}
    for name, (parts, report) in (journal.modules | _taken(outcome)).items():
        renamed = [part.renamed(modules[place(name, part.module)]) for part in parts]
        module = renamed[0].module
        stored[_core.name_for_policy(module) if len(parts) > 1 else module] = Stored(renamed, report)
    return outcome, stored


def _taken(outcome: Outcome) -> dict[str, Stored]:
    """One at a time, so that no layer is in memory twice for long."""
    return {name: Stored.of(name, outcome.layers.pop(name)) for name in list(outcome.layers)}


def _apply_options(
    tensor_of: _Tensors,
    recipes: dict[str, Recipe],
    outcome: Outcome,
    done: Collection[str],
    search: bool,
    device: str,
) -> None:
    """Rounds the layers whose rules have options, and those that have to share a tensor scale with them."""
    maxima = SharedMaxima(recipes)
    with_options = [name for name, recipe in recipes.items() if recipe.has_options]
    wanted = {partner for name in with_options for partner in (name, *maxima.partners(name))} - {
        *outcome.layers,
        *done,
    }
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
    source = Source(command.source, nibbles=command.nibbles, opened=job.source)
    tensor_of, device, recipes = _Tensors(source, job.sources), choose_device(command.device), job.recipes
    stored: dict[str, Stored] = {}
    files = []
    if job.runs_model:
        with conv1d_as_linear(model := _load(source, job, command, device)):
            journal = Journal(command.progress_folder, source, device)
            outcome, stored = _measured(tensor_of, model, recipes, command, job.budget, journal, device)
        del model
        files = journal.files
    else:
        given = Imported(command.scaling_report, command.learned_rounding, command.rotations)
        outcome = given.apply(recipes, tensor_of, command.method != "rtn", device)
    _apply_options(tensor_of, recipes, outcome, stored, command.method != "rtn", device)
    stored = dict(sorted((stored | _taken(outcome)).items()))
    job.finish(
        recipes,
        [layer for one in stored.values() for layer in one.layers],
        {key: value.cpu() for key, value in outcome.changed.items()},
        [replace(one.report, name=name).as_value() for name, one in stored.items()],
        Report(notes=outcome.notes + outcome.measurements, uncalibrated=outcome.uncalibrated).all_notes,
        outcome.measurements,
        files,
    )
