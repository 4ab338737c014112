"""Quantising a model in memory."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from nybble import _core
from nybble._base.modules import is_transformers_model
from nybble._base.slabs import slabs
from nybble._core import Error, PackedWeight, Recipe
from nybble._hf.mixtures import adapt_mixtures
from nybble._layers.dense_experts import holds_experts
from nybble._layers.dense_linear import conv1d_as_linear, is_linear
from nybble._layers.linear import Linear
from nybble._quantize.imported.files import Imported
from nybble._quantize.imported.s2_pro import File
from nybble._quantize.measuring import CALIBRATING, measure
from nybble._quantize.merged import SharedMaxima, rounded_together
from nybble._quantize.packing import ExpertsPacker, Outcome, Packed, packed_without_data
from nybble._quantize.report import LayerReport, Report
from nybble._quantize.samples import Data, Samples
from nybble._quantize.selection import Policy, Selection, check_values, names_of_layers, select

_METHODS = ("rtn", "search", "calibrated", "distilled")


@torch.no_grad()
def quantize_(
    model: nn.Module,
    format: str = "nvfp4",
    *,
    ignore: Iterable[str] = (),
    method: str = "search",
    policy: Policy = None,
    activations: str | None = None,
    calibration: Samples = None,
    tokens: int = 0,
    context: int = 0,
    seed: int = 0,
    device: torch.device | str | None = None,
    scaling_report: File = None,
    learned_rounding: File = None,
    rotations: File = None,
) -> Report:
    """Replaces `model`'s `torch.nn.Linear` layers and stacked experts with packed ones, one at a time.

    `ignore` holds shell patterns of module names. `policy` is a preset, a file or a list of rules; `format`
    and `activations` serve the rules that give none. `calibration` is a text, a file, or a list of
    conversations or of the model's inputs, and by default a text that it samples. `tokens` of it are used, in
    windows of `context`; zero suits either to the model. `seed` is for sampling and shuffling. `rotations`
    is a ParoQuant checkpoint of this model, whose trained rotations are used.

    The work is done on `device`, or where each weight is. If a weight cannot be quantised, nothing changes.
    """
    if is_linear(model):
        raise Error("expected a module that contains linear layers, found one alone: use Linear.from_float")
    if holds_experts(model):
        raise Error("expected a module that contains experts, found them alone: use Experts.from_float")
    if method not in _METHODS:
        raise Error(f"expected a method out of {', '.join(_METHODS)}; found {method!r}")
    if min(tokens, context, seed) < 0 or 1 in (tokens, context):
        raise Error(
            f"expected two tokens or more, and a seed from 0; found {tokens=}, {context=} and {seed=}"
        )
    data = Data(calibration, tokens, context, seed)
    patterns = [ignore] if isinstance(ignore, str) else list(ignore)
    with conv1d_as_linear(model):
        selection = select(model, policy, Recipe(format, activations or None), patterns)
        imported = Imported(scaling_report, learned_rounding, rotations)
        report = _quantize(model, selection, method, data, device, imported)
    adapt_mixtures(model)
    if report.layers and is_transformers_model(model):
        from nybble._hf.quantizer import mark_as_packed

        mark_as_packed(model)
    return report


def _quantize(
    model: nn.Module,
    selection: Selection,
    method: str,
    data: Data,
    device: torch.device | str | None,
    imported: Imported,
) -> Report:
    recipes, skipped, budget = selection
    if not recipes:
        raise Error(f"expected torch.nn.Linear layers to quantise, found none\n{Report([], skipped)}")
    for name in recipes:
        check_values(name, model.get_submodule(name))
    for name, parameter in model.named_parameters():
        if (
            not parameter.is_meta
            and parameter.numel()
            and parameter.is_floating_point()
            and parameter.itemsize > 1
            and parameter.max().isnan()
        ):
            raise Error(f"{name}: expected numbers, found NaN")

    place, outcome = None if device is None else str(device), Outcome()
    if method in CALIBRATING or budget:
        if any(imported):
            raise Error(
                "expected S2-Pro's files or rotations in place of calibration and a budget, found both"
            )
        recipes, outcome = measure(model, recipes, method, budget, data, place)
        skipped |= {name: "the budget leaves room for it" for name in recipes if not recipes[name].format}
        recipes = {name: recipe for name, recipe in recipes.items() if recipe.format}
    elif data.given is not None or any(data[1:]):
        raise Error(f'expected method="calibrated" or a budget to go with `calibration`, found {method!r}')
    elif any(imported):
        outcome = imported.apply(recipes, partial(_parameter, model), method != "rtn", place)

    layers = _install(model, recipes, outcome, method != "rtn", place)
    return Report(layers, skipped, outcome.notes + outcome.measurements, outcome.uncalibrated)


def _parameter(model: nn.Module, name: str) -> Tensor:
    try:
        return model.get_parameter(name)
    except AttributeError:
        raise Error(f"{name}: expected this parameter in the model, found none") from None


def _install(
    model: nn.Module, recipes: dict[str, Recipe], outcome: Outcome, search: bool, device: str | None
) -> list[LayerReport]:
    """Rounds what the outcome lacks as it goes, so that old weights are freed on the way."""
    ready = outcome.layers
    aliases = {names[0]: names for names in names_of_layers(model).values()}
    linears = {n: r for n, r in recipes.items() if isinstance(model.get_submodule(n), nn.Linear)}
    groups = rounded_together({name: recipe for name, recipe in linears.items() if name not in ready})
    partners, maxima = {name: group for group in groups for name in group}, SharedMaxima(linears)

    def request(name: str) -> tuple[int, torch.device]:
        weight = model.get_parameter(f"{name}.weight")
        return _core.WeightShape(linears[name].format, *weight.shape).packed_bytes, weight.device

    def packed(name: str) -> Packed:
        if name not in ready and name not in linears:
            return ExpertsPacker(name, model.get_submodule(name), recipes[name], search, device).pack()
        if name not in ready:
            ready.update(
                packed_without_data(
                    partners[name], model.get_parameter, recipes[name], search, device, maxima
                )
            )
        return ready.pop(name)

    # These can still be refused, and need their partners' old weights, so they come before any change to the
    # model.
    for group in groups:
        if len(maxima.partners(group[0])) > len(group):
            ready.update(
                packed_without_data(group, model.get_parameter, recipes[group[0]], search, device, maxima)
            )
    memory, reports = slabs([request(name) for name in linears]), []
    for name, value in outcome.changed.items():
        model.get_parameter(name).data = value
    for name in recipes:
        (new, report), old = packed(name), model.get_submodule(name)
        if isinstance(new, Linear) and isinstance(old, nn.Linear):
            own = new.packed
            new.adopt(PackedWeight(own.shape, next(memory).copy_(own.data), own.spread))
            new.copy_bias(old.bias)
        for alias in aliases[name]:
            model.set_submodule(alias, new.train(old.training))
        reports.append(report)
    return reports
