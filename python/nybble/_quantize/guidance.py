"""What distillation knows beyond calibration: the sensitivities, and how layers will round their inputs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from nybble import _core
from nybble._core import Recipe
from nybble._layers.input_mode import InputMode
from nybble._layers.linear import Linear
from nybble._quantize.rounding.sensitivity import Sensitivity
from nybble._quantize.stages import Tensors

_RUN = 128  # A multiple of every block's size.


class Guidance:
    """An empty one gives plain calibration. Each sensitivity is handed out once, which frees its memory."""

    def __init__(
        self, sensitivities: Iterable[Sensitivity] = (), recipes: Mapping[str, Recipe] | None = None
    ) -> None:
        self._sensitivities = {frozenset(own.heights): own for own in sensitivities}
        # Eight bits add a thirteenth of the noise of four. A transform is not known before its layer's turn.
        self._modes = {
            name: recipe.activations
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
            if names.issubset(layers) and names.issubset(self._modes)
        ]
        return torch.stack(known).sum(0) if known else None

    @contextmanager
    def rounding_inputs(self, modules: Mapping[str, nn.Module]) -> Iterator[None]:
        """Inside, those linear layers that will round their inputs do so."""

        def hook(mode: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return tuple(as_rounded(x, mode) for x in inputs)

        with ExitStack() as hooks:
            for name, module in modules.items():
                if name in self._modes and isinstance(module, nn.Linear):
                    hooks.enter_context(module.register_forward_pre_hook(partial(hook, self._modes[name])))
            yield


def as_rounded(x: Tensor, mode: str) -> Tensor:
    """By a layer in that mode whose weight is the identity, so that the rule is the kernels' own."""
    dtype = torch.bfloat16 if x.is_cuda else x.dtype
    weight = _core.quantize(torch.eye(_RUN, device=x.device), mode)
    runs = functional.pad(x.flatten(), (0, -x.numel() % _RUN)).view(-1, _RUN).to(dtype)
    rounded: Tensor = Linear.from_weight(weight, dtype, InputMode.chosen(mode, 0))(runs)
    return rounded.flatten()[: x.numel()].view(x.shape).to(x.dtype)
