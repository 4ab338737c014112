"""From rounded weights to packed modules and their reports."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nybble import _core
from nybble._base.errors import naming
from nybble._base.streams import side_by_side
from nybble._core import Fidelity, Recipe, StoredActivations
from nybble._layers.dense_experts import DenseExperts
from nybble._layers.experts import Experts
from nybble._layers.input_mode import InputMode, as_tuple
from nybble._layers.linear import Linear
from nybble._ops.gating import gated
from nybble._ops.weight import moved
from nybble._quantize.merged import SharedMaxima
from nybble._quantize.report import LayerReport
from nybble._quantize.rounding.moments import Moments
from nybble._quantize.rounding.weights import Rounded, round_together

_TOKENS_A_CHANNEL, _BORROWED_SHARE = 2, 0.5


class Packed(NamedTuple):
    module: Linear | Experts  # A Linear has no bias yet.
    report: LayerReport


@dataclass
class Outcome:
    """Nothing in it has been applied to the model."""

    layers: dict[str, Packed] = field(default_factory=dict)
    changed: dict[str, Tensor] = field(default_factory=dict)  # Norms and biases that took in channel scales.
    uncalibrated: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    measurements: list[str] = field(default_factory=list)  # Of the result's accuracy.


def _input_mode(recipe: Recipe, largest_inputs: Sequence[float]) -> InputMode:
    """From the largest input of each matrix, or zero where that is not known.

    Only a mode that somebody chose is stored.
    """
    mode = recipe.activations or "auto"
    limit = _core.scaled_range(mode)
    scales = [largest / limit if limit and largest > 2.0**-100 else None for largest in largest_inputs]
    return InputMode(
        mode,
        recipe.exact_tokens,
        [as_tuple(StoredActivations(mode, scale, False, recipe.exact_tokens)) for scale in scales],
    )


def packed_linear(
    name: str, like: Tensor, source: Tensor, rounded: Rounded, recipe: Recipe, largest_input: float = 0
) -> Packed:
    """`like` is the model's weight, and `source` the same with any channel scales."""
    rows, cols = like.shape
    transformed = recipe.hadamard or recipe.rotations  # The input was measured before the transform.
    mode = _input_mode(recipe, [0 if transformed else largest_input])
    layer = Linear.from_weight(moved(rounded.weight, like.device), like.dtype, mode, rounded.extras)
    fidelity = Fidelity()
    fidelity.add(rounded.dense, source.to(rounded.dense.device))
    held = sum(buffer.nbytes for buffer in layer.buffers())
    sizes = like.nbytes, held, like.numel(), recipe.stored_bytes(rows, cols)
    return Packed(
        layer, LayerReport(name, recipe.format, *sizes, fidelity.relative_error, fidelity.probe_cosine)
    )


def packed_without_data(
    names: Sequence[str],
    weight_of: Callable[[str], Tensor],
    recipe: Recipe,
    search: bool,
    device: str | None,
    maxima: SharedMaxima,
) -> dict[str, Packed]:
    """For linear layers that are merged, and have one recipe."""
    weights = [weight_of(f"{name}.weight").detach() for name in names]
    if len({(weight.shape[1], weight.device) for weight in weights}) > 1:
        return {n: packed_without_data([n], weight_of, recipe, search, device, maxima)[n] for n in names}
    with naming(" and ".join(f"{name}.weight" for name in names)):
        rounded = round_together(
            [weight.to(device) for weight in weights], recipe, search, None, maxima.of(names, weight_of)
        )
        return {n: packed_linear(n, w, w, r, recipe) for n, w, r in zip(names, weights, rounded, strict=True)}


class Routed(NamedTuple):
    """All that calibration gave a module of experts."""

    x: Tensor
    ids: Tensor
    weights: Tensor

    def of_expert(self, expert: int, channels: int) -> tuple[Tensor, Tensor]:
        """Its inputs, and how much each counts. One that is rarely chosen borrows the others' tokens."""
        tokens, choices = (self.ids == expert).nonzero(as_tuple=True)
        shares = self.weights[tokens, choices]
        if (lacking := min(_TOKENS_A_CHANNEL * channels, len(self.x)) - len(tokens)) > 0:
            borrowed = torch.arange(lacking, device=tokens.device) * len(self.x) // lacking
            tokens = torch.cat([tokens, borrowed])
            shares = torch.cat(
                [shares, (_BORROWED_SHARE * self.weights.abs().double().mean()).to(shares).expand(lacking)]
            )
        return self.x[tokens], shares[:, None]


class ExpertsPacker:
    """Rounds one expert at a time, each against its own tokens if there are any."""

    def __init__(
        self, name: str, module: nn.Module, recipe: Recipe, search: bool, device: str | None
    ) -> None:
        self._name, self._dense, self._recipe = name, DenseExperts(module), recipe
        self._search, self._device = search, device
        self.uncalibrated: list[str] = []

    def pack(self, routed: Routed | None = None) -> Packed:
        dense, recipe = self._dense, self._recipe
        count, inner, hidden = dense.weights[0].shape
        experts = Experts.like(dense, recipe.format)
        experts.allocate(dense.weights[0].device, dense.biases)
        fidelity, largest_inputs = Fidelity(), []

        def work(expert: int) -> tuple[list[Tensor], list[Rounded], list[float]]:
            sources = [stack[expert].detach().to(self._device) for stack in dense.weights]
            with naming(f"{self._name}: expert {expert}"):
                return sources, *self._round(expert, sources, routed)

        device = torch.device(self._device or dense.weights[0].device)
        results = side_by_side(work, count, device) if routed else map(work, range(count))
        for expert, (sources, rounded, largest) in enumerate(results):
            experts.put(expert, [part.weight for part in rounded])
            largest_inputs.append(largest)
            if routed and not all(largest):
                self.uncalibrated.append(f"{self._name}.{expert}")
            for part, source in zip(rounded, sources, strict=True):
                fidelity.add(part.dense, source)
        # An expert that saw nothing takes the largest of the others' inputs.
        first, second = ([value or max(side) for value in side] for side in zip(*largest_inputs, strict=True))
        experts.set_input_mode(_input_mode(recipe, first + first + second))
        sizes = (
            sum(stack.nbytes for stack in dense.weights),
            sum(stack.data.nbytes for stack in experts.stacks),
            len(dense.weights) * count * inner * hidden,
            count * sum(recipe.stored_bytes(*stack.shape[1:]) for stack in dense.weights),
        )
        return Packed(
            experts,
            LayerReport(self._name, recipe.format, *sizes, fidelity.relative_error, fidelity.probe_cosine),
        )

    def _round(
        self, expert: int, sources: list[Tensor], routed: Routed | None
    ) -> tuple[list[Rounded], list[float]]:
        """Also returns the largest inputs of gate and up, and of down."""
        first, second, largest = Moments(), Moments(), [0.0, 0.0]
        if routed is None or len(routed.x) == 0:
            rounded = round_together(sources[:-1], self._recipe, self._search)
        else:  # A token counts by its routing weight, as its error does.
            x, share = (
                t.to(sources[0].device).float() for t in routed.of_expert(expert, max(sources[0].shape))
            )
            first.add(x * share)
            rounded = round_together(sources[:-1], self._recipe, self._search, first)
            biases = [bias[expert].to(x) for bias in self._dense.biases] if self._dense.biases else [0, 0]
            *gate, up = (x @ part.dense.T + bias for part, bias in zip(rounded, biases, strict=False))
            inner = gated(self._dense.gating, gate[0] if gate else None, up)[0]
            second.add(inner * share)
            largest = [x.abs().max().item(), inner.abs().max().item()]
        return rounded + round_together(sources[-1:], self._recipe, self._search, second), largest
