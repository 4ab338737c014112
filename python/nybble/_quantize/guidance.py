"""What distillation knows beyond calibration: the sensitivities, and which layers will round their inputs.

The inputs are not rounded while calibrating. That made SmolLM2 and Pythia worse on other text.
"""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from nybble import _core
from nybble._core import Recipe
from nybble._quantize.rounding.sensitivity import Sensitivity
from nybble._quantize.stages import Tensors


class Guidance:
    """An empty one gives plain calibration. Each sensitivity is handed out once, which frees its memory."""

    def __init__(
        self, sensitivities: Iterable[Sensitivity] = (), recipes: Mapping[str, Recipe] | None = None
    ) -> None:
        self._sensitivities = {frozenset(own.heights): own for own in sensitivities}
        # Eight bits add a thirteenth of the noise of four. A transform mixes the channels first.
        self._round_inputs = {
            name
            for name, recipe in (recipes or {}).items()
            if recipe.activations
            and _core.rounds_to_four_bits(recipe.activations)
            and not (recipe.hadamard or recipe.rotations)
        }

    def take(self, layers: Sequence[str]) -> Sensitivity | None:
        return self._sensitivities.pop(frozenset(layers), None)

    def divide_rows(self, layer: str, scales: Tensor) -> None:
        for layers, own in self._sensitivities.items():
            if layer in layers:
                self._sensitivities[layers] = own.with_rows_divided(layer, scales)

    def token_costs(self, layers: Sequence[str], batches: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """For layers with one input, in each batch of hidden states. None if its tokens are not theirs."""
        counts = [batch.shape[:-1].numel() for batch in batches]
        known = [
            own.tokens
            for names, own in self._sensitivities.items()
            if names.issubset(layers) and len(own.tokens) == sum(counts)
        ]
        return torch.stack(known).mean(0).split(counts) if known else [None] * len(counts)

    def input_costs(self, layers: Sequence[str], tensors: Tensors) -> Tensor | None:
        """For each channel of the input that these layers share. None unless they will round it."""
        known = [
            own.input_costs(torch.cat([tensors[f"{name}.weight"] for name in own.heights]))
            for names, own in self._sensitivities.items()
            if names.issubset(layers) and names.issubset(self._round_inputs)
        ]
        return torch.stack(known).sum(0) if known else None
