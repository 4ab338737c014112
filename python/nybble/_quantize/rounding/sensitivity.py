"""How much the model's predictions depend on each token and each direction of a layer's output.

An error E in a weight costs the sum of (g^T E x)^2 over tokens, where x is the layer's input and g the
gradient at its output, for tokens that the model draws. That is about tr(G E H E^T), with the second moments
G of g and H of x. Calibration knows only H, and takes all tokens to be equal. With G, later rows can make up
for the errors of earlier ones, as later columns do. And the size of g shows which tokens H should favour: the
keys and values of a window's first token can matter more than all the others'.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nybble._base.gradients import backpropagate, recording_gradients
from nybble._base.terminal import counted
from nybble._core import Error, Weight, WeightShape
from nybble._measure.blame import drawn_log_probability
from nybble._ops.weight import arrays, dense, with_arrays
from nybble._quantize.rounding.feedback import upper_factor
from nybble._quantize.stages import Call

_MAX_ROWS = 4096  # With more, G is kept only for runs of half so many rows.
_TURNS, _DAMPING = 32, 0.1


class Sensitivity(NamedTuple):
    """Of layers that are rounded together. A row of one can make up for a row of another."""

    heights: dict[str, int]
    runs: list[Tensor]  # The blocks on G's diagonal. Each has an equal part of every layer's rows.
    tokens: Tensor  # What each token's squared error costs, with a mean of 1.

    def _rows_of_runs(self, device: torch.device) -> list[Tensor]:
        rows = torch.arange(sum(self.heights.values()), device=device)
        return _in_runs(rows.split(list(self.heights.values())), len(self.runs))

    def with_rows_divided(self, layer: str, scales: Tensor) -> "Sensitivity":
        whole = [scales if name == layer else scales.new_ones(rows) for name, rows in self.heights.items()]
        parts = _in_runs(whole, len(self.runs))
        return self._replace(
            runs=[run.to(s) * s * s[:, None] for run, s in zip(self.runs, parts, strict=True)]
        )

    def input_costs(self, weight: Tensor) -> Tensor:
        """What a squared error in each channel of the input costs: the diagonal of W^T G W."""
        parts = zip(self.runs, (weight[rows] for rows in self._rows_of_runs(weight.device)), strict=True)
        return torch.stack([(run.to(part) @ part * part).sum(0) for run, part in parts]).sum(0).clamp(min=0)

    def round(self, target: Tensor, round_rows: Callable[[Tensor], Weight]) -> Weight:
        """In turns, each of which takes the most sensitive of the rows that are left in every run."""
        orders, factors = zip(*(_factored(run.to(target.device)) for run in self.runs), strict=True)
        rows = [own[order] for own, order in zip(self._rows_of_runs(target.device), orders, strict=True)]
        values = [target[own] for own in rows]
        turns, places, count = [], [], min(_TURNS, *map(len, rows))
        for turn in range(count):
            spans = [slice(turn * len(own) // count, (turn + 1) * len(own) // count) for own in rows]
            wanted = [part[span] for part, span in zip(values, spans, strict=True)]
            turns.append(round_rows(torch.cat(wanted)))
            places += [own[span] for own, span in zip(rows, spans, strict=True)]
            found = dense(turns[-1]).split([len(part) for part in wanted])
            for part, factor, now, stored in zip(values, factors, spans, found, strict=True):
                errors = torch.linalg.solve_triangular(factor[now, now].T, part[now] - stored, upper=False)
                part[now.stop :].addmm_(factor[now, now.stop :].T, errors, alpha=-1)
        joined = [torch.cat(parts) for parts in zip(*map(arrays, turns), strict=True)]
        order = torch.cat(places).argsort()
        in_order = [array[order] if array.numel() else array for array in joined]
        return with_arrays(turns[0], in_order, WeightShape(turns[0].shape.format, *target.shape))


def _in_runs(layers: Sequence[Tensor], count: int) -> list[Tensor]:
    """Along the last dimension. So a channel's gate and up projections stay in one run."""
    cut = (layer.tensor_split(count, -1) for layer in layers)
    return [torch.cat(parts, -1) for parts in zip(*cut, strict=True)]


def _factored(moments: Tensor) -> tuple[Tensor, Tensor]:
    sizes, order = moments.diagonal().double().sort(descending=True, stable=True)
    damped = moments[order[:, None], order].double()
    damped.diagonal().add_(_DAMPING * (sizes + (sizes[sizes > 0].median() if sizes.any() else 1.0)))
    return order, upper_factor(damped.div_(damped.diagonal().mean()))


class _Gradients:
    """Sums those of one group's outputs, once every layer of it has had its own."""

    def __init__(self, heights: dict[str, int]) -> None:
        self._heights, self._runs, self._sizes = heights, list[Tensor](), list[Tensor]()
        self._waiting: dict[str, Tensor] = {}

    def watch(self, name: str, _: nn.Module, __: object, y: Tensor) -> Tensor:
        y.requires_grad_().register_hook(partial(self._see, name))
        return y.clone()  # A model that changes y in place could lose the hook.

    def _see(self, name: str, gradient: Tensor) -> None:
        self._waiting[name] = gradient.reshape(-1, self._heights[name])
        if len(self._waiting) == len(self._heights):
            parts = [self._waiting.pop(layer).float() for layer in self._heights]
            if len(set(map(len, parts))) == 1:
                self._add(parts)

    def _add(self, parts: list[Tensor]) -> None:
        """A token counts by the size of its gradient. By its square, a few would decide everything."""
        squares = torch.stack([part.square().sum(1) for part in parts])
        self._sizes.append(squares.cpu())
        shares = squares.sum(0)[:, None].pow(-0.25).nan_to_num(posinf=0)
        rows = sum(self._heights.values())
        runs = _in_runs(parts, 1 if rows <= _MAX_ROWS else -(-2 * rows // _MAX_ROWS))
        self._runs = self._runs or [run.new_zeros(run.shape[1], run.shape[1]) for run in runs]
        for total, run in zip(self._runs, runs, strict=True):
            total.addmm_(run.mul_(shares).T, run)

    def result(self) -> Sensitivity | None:
        if not self._sizes:
            return None
        sizes = torch.cat(self._sizes, 1).double()
        if not sizes.isfinite().all():
            raise Error(f"{' and '.join(self._heights)}: expected finite gradients, found NaN or Inf")
        # Half of the cost is spread evenly, since one draw tells little about a token.
        relative = (sizes / sizes.mean(1, keepdim=True)).nan_to_num(1).mean(0)
        return Sensitivity(self._heights, self._runs, ((1 + relative) / 2).float())


@torch.enable_grad()
def sensitivities(model: Any, groups: Iterable[Sequence[str]], calls: list[Call]) -> list[Sensitivity]:
    """Of those groups of linear layers that the predictions depend on."""
    frozen, generator = (
        {name: p.detach() for name, p in model.named_parameters()},
        torch.Generator().manual_seed(0),
    )
    sums = []
    with ExitStack() as hooks:
        for group in groups:
            layers = {name: model.get_submodule(name) for name in group}
            if all(isinstance(layer, nn.Linear) for layer in layers.values()):
                sums.append(_Gradients({name: layer.out_features for name, layer in layers.items()}))
                for name, layer in layers.items():
                    hooks.enter_context(layer.register_forward_hook(partial(sums[-1].watch, name)))
        for args, kwargs in counted(calls, "measuring sensitivity"):
            with recording_gradients():
                logits = torch.func.functional_call(model, frozen, args, kwargs).logits
            if logits.requires_grad:
                backpropagate(drawn_log_probability(logits.flatten(0, -2).float().log_softmax(-1), generator))
    return [found for own in sums if (found := own.result())]
