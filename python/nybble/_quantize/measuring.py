"""The steps that run a model: finding its inputs, spending a budget, calibrating and distilling."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from nybble._base.modules import is_transformers_model
from nybble._core import Error, Recipe
from nybble._files.on_disk import in_memory, read_for_each_call
from nybble._quantize import distillation, samples
from nybble._quantize.budget import PASSES, spare_bytes, spend
from nybble._quantize.calibration import Calibration
from nybble._quantize.journal import Journal
from nybble._quantize.packing import Outcome
from nybble._quantize.samples import Data

CALIBRATING = ("calibrated", "distilled")


def whole_model_needs(method: str, budget: float, has_text: bool) -> tuple[str, float]:
    """The step that holds the whole model, and how many times its size that takes. Zero if there is none."""
    if method == "distilled":
        return "distillation", 3.5
    if budget:
        return "a budget", 2
    return ("", 0) if has_text else ("sampling a text", 1.5)


def measure(
    model: nn.Module,
    recipes: dict[str, Recipe],
    method: str,
    budget: float,
    data: Data,
    device: str | None,
    foldable: set[str] | None = None,
    journal: Journal | None = None,
) -> tuple[dict[str, Recipe], Outcome]:
    """The model stays as it is. The outcome lacks the layers that are final in the journal."""
    distils = method == "distilled"
    if distils and not samples.can_sample(model):
        raise Error(f"expected a causal language model to distil, found a {type(model).__name__}")
    spare = spare_bytes(model, recipes, budget) if budget else 0
    with samples.evaluating(model):
        enough = samples.enough_tokens(model, recipes) if method in CALIBRATING else PASSES * 512
        notes: list[str] = []
        inputs = _inputs(
            model, data, distillation.TOKENS if distils else enough, list(recipes), journal, notes
        )
        inputs, held_out = distillation.split(inputs) if distils else (inputs, [])
        if budget:
            with in_memory(model):
                recipes = spend(model, recipes, spare, samples.as_calls(model, inputs, batch_tokens=1))
        outcome, chosen = Outcome(), {name: recipe for name, recipe in recipes.items() if recipe.format}
        calls = samples.as_calls(model, inputs) if method in CALIBRATING else []
        calibration = partial(Calibration, model, chosen, device, foldable)
        if calls:
            with read_for_each_call(model):
                outcome = calibration(journal, holds_layers=distils or journal is None).run(calls)
        if distils:
            with in_memory(model):
                outcome = distillation.distil(
                    model,
                    chosen,
                    outcome,
                    lambda guidance: calibration(guidance=guidance).run(calls),
                    inputs,
                    held_out,
                )
        outcome.notes += notes
        return recipes, outcome


def _inputs(
    model: Any, data: Data, tokens: int, layers: list[str], journal: Journal | None, notes: list[str]
) -> list[Any]:
    if data.given is not None:
        return samples.given_inputs(model, data, tokens, notes)
    if not is_transformers_model(model):
        raise Error(f"expected a list of inputs for a {type(model).__name__}, which has no tokenizer")
    if not samples.can_sample(model):
        raise Error(f"expected a text to calibrate on, since a {type(model).__name__} cannot sample one")
    amount = samples.amount_for(model, data, tokens)

    def sample() -> list[Tensor]:
        with in_memory(model):
            return samples.sampled(model, amount, layers)

    return journal.text((amount, layers), sample) if journal else sample()
