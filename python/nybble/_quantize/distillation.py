"""`method="distilled"`: rounds a model again, this time for the error in its predictions.

Gradient steps on the divergence itself are left out. With 10^5 tokens, those on the norms gained nothing on
other text, and those on the weights either changed no code or made the model worse.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from nybble._core import Error, Recipe
from nybble._hf.mixtures import adapt_mixtures
from nybble._layers.linear import Linear
from nybble._quantize import samples
from nybble._quantize.guidance import Guidance
from nybble._quantize.merged import rounded_together
from nybble._quantize.packing import Outcome
from nybble._quantize.rounding.sensitivity import sensitivities
from nybble._quantize.stages import Call

TOKENS = 1 << 17
_HELD_OUT_SHARE, _MAX_HELD_OUT = 1 / 8, 1 << 14
_GPU_BATCH_TOKENS, _CPU_BATCH_TOKENS = 2048, 512  # A backward pass holds every block's activations.


def split(inputs: list[Any]) -> tuple[list[Any], list[Any]]:
    """Those to learn from, and the last few, which only judge the result."""
    if len(inputs) < 2:
        raise Error("expected two windows or more to distil on, since one is held out; found one")
    wanted = min(int(_HELD_OUT_SHARE * sum(map(samples.count_tokens, inputs))), _MAX_HELD_OUT)
    count = len(samples.first_tokens(inputs[:0:-1], wanted))
    return inputs[:-count], inputs[-count:]


def distil(
    model: Any,
    recipes: Mapping[str, Recipe],
    calibrated: Outcome,
    calibrate: Callable[[Guidance], Outcome],
    inputs: list[Any],
    held_out: list[Any],
) -> Outcome:
    """Returns `calibrated` unless the new rounding is closer on the held-out inputs."""
    calls = samples.as_calls(
        model, inputs, _GPU_BATCH_TOKENS if model.device.type == "cuda" else _CPU_BATCH_TOKENS
    )
    guidance = Guidance(sensitivities(samples.quick_copy(model), rounded_together(recipes), calls), recipes)
    guided = calibrate(guidance)
    judges = samples.as_calls(model, held_out, batch_tokens=1)
    before, after = (_divergence(model, outcome, judges) for outcome in (calibrated, guided))
    outcome, least = (guided, after) if after < before else (calibrated, before)
    if outcome is calibrated:
        outcome.notes.append(
            f"distillation gave a divergence of {after:.4g}, so the calibrated result is kept"
        )
    outcome.measurements.append(
        f"KL divergence from the original: {least:.4g} nats a token, and {before:.4g} by calibration alone, "
        f"on {sum(map(samples.count_tokens, held_out))} held-out tokens of the calibration's data"
    )
    return outcome


@torch.no_grad()
def _divergence(model: Any, outcome: Outcome, calls: list[Call]) -> float:
    """Of a twin that has the outcome's layers, with their activations, and shares all else with the model."""
    shared: dict[int, Any] = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    for name, (packed, _) in outcome.layers.items():
        old = model.get_submodule(name)
        shared[id(old)] = packed
        if isinstance(packed, Linear):
            packed.copy_bias(old.bias)
    adapt_mixtures(twin := copy.deepcopy(model, shared))

    def by_token(call: Call) -> Tensor:
        expected = model(*call.args, **call.kwargs).logits.float().log_softmax(-1)
        found = torch.func.functional_call(twin, outcome.changed, *call).logits.float().log_softmax(-1)
        divergences: Tensor = (expected.exp() * (expected - found)).sum(-1).flatten()
        return divergences

    return torch.cat([by_token(call) for call in calls]).mean().item()
