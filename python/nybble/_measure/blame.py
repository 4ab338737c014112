"""How much of a model's divergence from its original each packed layer causes, from backward passes.

A small error d in a layer's output costs E[(g . d)^2] / 2 nats, where g is the gradient there of the
log-probability of tokens drawn from the original. The product must span a whole window: attention adds up the
errors of many positions, and taking them one by one can miss four fifths of the cost of a value projection.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nybble._base.gradients import backpropagate, recording_gradients
from nybble._core import Error
from nybble._layers.dense_experts import holds_experts, routed_call
from nybble._layers.dense_linear import is_linear, matrix_of
from nybble._layers.experts import Experts
from nybble._layers.linear import Linear

_DRAWS = 64  # At least, over all windows. An estimate is then off by about sqrt(2 / 64).


@dataclass(frozen=True)
class LayerBlame:
    name: str
    format: str
    relative_error: float  # Of its output, on the original's input.
    kl: float  # An estimate, for a token.


def drawn_log_probability(logs: Tensor, generator: torch.Generator) -> Tensor:
    """Of a token drawn from each row's own distribution, with the same numbers on every device."""
    shares = logs.detach().exp().cumsum(-1)
    levels = torch.rand(len(logs), 1, generator=generator, device="cpu").to(shares) * shares[:, -1:]
    return logs.gather(1, torch.searchsorted(shares, levels).clamp(max=logs.shape[1] - 1)).sum()


def _weight(layer: Any) -> Tensor:
    weight: Tensor = layer.dequantize() if isinstance(layer, Linear) else matrix_of(layer).float()
    return weight


def _folded_scales(packed: Linear, original: nn.Module) -> tuple[Tensor, Tensor]:
    """The r and c with which the packed weight is nearest to diag(r) W diag(c)."""
    found, weight = _weight(packed), _weight(original)
    rows, cols = weight.new_ones(len(weight), 1), weight.new_ones(weight.shape[1])

    def fit(scaled: Tensor, target: Tensor, dim: int) -> Tensor:
        ratio = (scaled * target).sum(dim, keepdim=True) / scaled.square().sum(dim, keepdim=True)
        return ratio.where(ratio.isfinite() & (ratio != 0), 1)

    for _ in range(3):
        cols = fit(weight, found / rows, 0)[0]
        rows = fit(weight * cols, found, 1)
    return rows[:, 0], cols


class _Probe:
    def __init__(self, packed: Linear | Experts, scales: tuple[Tensor, Tensor] | None) -> None:
        self.packed, self._scales = packed, scales
        self.error = self.norm = self.cost = 0.0

    def __call__(
        self, original: Any, inputs: tuple[Tensor, ...], options: dict[str, Any], y: Tensor
    ) -> Tensor:
        with torch.set_grad_enabled(False):  # `no_grad` does nothing here.
            x, *routing = routed_call(
                original, inspect.signature(original.forward).bind(*inputs, **options).args
            )
            if self._scales is None:
                error = self.packed(x, *routing).float() - y
            else:
                rows, cols = self._scales
                found = self.packed((x / cols).to(x.dtype)).float() - _bias(self.packed)
                error = found / rows + _bias(original) - y
            self.error += error.square().sum().item()
            self.norm += y.float().square().sum().item()
            error = error.to(y.dtype)

        def weigh(gradient: Tensor) -> None:
            self.cost += (gradient.float() * error).sum().item() ** 2 / 2

        if y.requires_grad:
            y.register_hook(weigh)
        return y.clone()  # A model that changes y in place could lose the hook.


def _bias(layer: Any) -> Any:
    return 0 if layer.bias is None else layer.bias


class Blame:
    """Call `add` on the original's log-probabilities, computed inside `watching()`."""

    def __init__(self, model: nn.Module, original: nn.Module, windows: int) -> None:
        self._originals = dict(original.named_modules())
        layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, Linear | Experts)}
        for name, layer in layers.items():
            theirs: Any = self._originals.get(name)
            if isinstance(layer, Experts):
                if theirs is None or not (isinstance(theirs, Experts) or holds_experts(theirs)):
                    raise Error(f"{name}: expected experts in the original too")
            elif (
                not (is_linear(theirs) or isinstance(theirs, Linear))
                or matrix_of(theirs).shape != layer.weight.shape
            ):
                raise Error(f"{name}: expected a Linear of {list(layer.weight.shape)} in the original too")
        # Smoothing moves channel scales between neighbours, so a layer's input is not the original's.
        own = dict(original.named_parameters())
        smoothed = any(not torch.equal(p, own[name]) for name, p in model.named_parameters() if name in own)
        self._probes = {
            name: _Probe(
                layer,
                _folded_scales(layer, self._originals[name])
                if smoothed and isinstance(layer, Linear)
                else None,
            )
            for name, layer in layers.items()
        }
        self._draws = -(-_DRAWS // windows)
        self._tokens, self._generator = 0, torch.Generator().manual_seed(0)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with recording_gradients(), ExitStack() as hooks:
            for name, probe in self._probes.items():
                hooks.enter_context(self._originals[name].register_forward_hook(probe, with_kwargs=True))
            yield

    @torch.enable_grad()
    def add(self, log_probabilities: Tensor) -> None:
        for left in reversed(range(self._draws)):
            backpropagate(drawn_log_probability(log_probabilities, self._generator), retain_graph=left > 0)
        self._tokens += self._draws * len(log_probabilities)

    def layers(self) -> list[LayerBlame]:
        """In the model's order, without those that never saw anything but zeros."""
        return [
            LayerBlame(name, p.packed.format, (p.error / p.norm) ** 0.5, p.cost / self._tokens)
            for name, p in self._probes.items()
            if p.norm > 0
        ]
