"""How much the model's predictions depend on each direction of a layer's output.

An error E in a weight costs about tr(G E H E^T) nats, where H holds the second moments of the layer's input
and G those of the gradient at its output, for tokens that the model draws. Calibration knows only H. With G,
later rows can make up for the errors of earlier ones, as later columns do.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nybble._base.gradients import recording_gradients
from nybble._base.terminal import counted
from nybble._core import Error, Weight, WeightShape
from nybble._measure.blame import drawn_log_probability
from nybble._ops.weight import arrays, dense, with_arrays
from nybble._quantize.feedback import upper_factor
from nybble._quantize.stages import Call

_MAX_ROWS = 4096  # A taller layer's G is kept only for runs of half so many rows.
_TURNS, _DAMPING = 8, 0.05


class Sensitivity(NamedTuple):
    runs: list[Tensor]  # The blocks on G's diagonal.

    def with_rows_divided(self, scales: Tensor) -> "Sensitivity":
        parts = scales.split([len(run) for run in self.runs])
        return Sensitivity([run.to(s) * s * s[:, None] for run, s in zip(self.runs, parts, strict=True)])

    def round(self, target: Tensor, round_rows: Callable[[Tensor], Weight]) -> Weight:
        """In a few turns, each of which takes the most sensitive of the rows that are left in every run."""
        orders, factors = zip(*(_factored(run.to(target.device)) for run in self.runs), strict=True)
        heights = [len(order) for order in orders]
        values = [part[order] for part, order in zip(target.split(heights), orders, strict=True)]
        rows = torch.arange(len(target), device=target.device).split(heights)
        turns, places, count = [], [], min(_TURNS, *heights)
        for turn in range(count):
            spans = [slice(turn * height // count, (turn + 1) * height // count) for height in heights]
            wanted = [part[span] for part, span in zip(values, spans, strict=True)]
            turns.append(round_rows(torch.cat(wanted)))
            places += [own[order[span]] for own, order, span in zip(rows, orders, spans, strict=True)]
            found = dense(turns[-1]).split([len(part) for part in wanted])
            for part, factor, now, stored in zip(values, factors, spans, found, strict=True):
                errors = torch.linalg.solve_triangular(factor[now, now].T, part[now] - stored, upper=False)
                part[now.stop :].addmm_(factor[now, now.stop :].T, errors, alpha=-1)
        back = torch.cat(places).argsort()
        joined = [torch.cat(parts) for parts in zip(*map(arrays, turns), strict=True)]
        shape = WeightShape(turns[0].shape.format, *target.shape)
        return with_arrays(turns[0], [array[back] if array.numel() else array for array in joined], shape)


def _factored(moments: Tensor) -> tuple[Tensor, Tensor]:
    sizes, order = moments.diagonal().double().sort(descending=True, stable=True)
    damped = moments[order[:, None], order].double()
    damped.diagonal().add_(_DAMPING * (sizes + (sizes[sizes > 0].median() if sizes.any() else 1.0)))
    return order, upper_factor(damped.div_(damped.diagonal().mean()))


@torch.enable_grad()
def sensitivities(model: Any, names: Iterable[str], calls: list[Call]) -> dict[str, Sensitivity]:
    """Of those linear layers that the predictions depend on."""
    found: dict[str, Sensitivity] = {}

    def add(name: str, sizes: Tensor, gradient: Tensor) -> None:
        rows = gradient.reshape(len(sizes), -1).float() * sizes
        parts = rows.split(_MAX_ROWS // (1 if rows.shape[1] <= _MAX_ROWS else 2), 1)
        if name not in found:
            found[name] = Sensitivity([part.new_zeros(part.shape[1], part.shape[1]) for part in parts])
        for run, part in zip(found[name].runs, parts, strict=True):
            run.addmm_(part.T, part)

    def watch(name: str, _: nn.Module, inputs: tuple[Tensor, ...], y: Tensor) -> Tensor:
        """A token's error grows with its input, but a few huge ones must not decide everything."""
        sizes = inputs[0].detach().flatten(0, -2).float().norm(dim=1, keepdim=True)
        if len(sizes):
            y.requires_grad_().register_hook(partial(add, name, sizes.clamp(max=2 * sizes.median())))
        return y.clone()  # A model that changes y in place could lose the hook.

    frozen, generator = (
        {name: p.detach() for name, p in model.named_parameters()},
        torch.Generator().manual_seed(0),
    )
    with ExitStack() as hooks:
        for name in names:
            if isinstance(layer := model.get_submodule(name), nn.Linear):
                hooks.enter_context(layer.register_forward_hook(partial(watch, name)))
        for args, kwargs in counted(calls, "measuring sensitivity"):
            with recording_gradients():
                logits = torch.func.functional_call(model, frozen, args, kwargs).logits
            if logits.requires_grad:
                drawn_log_probability(logits.flatten(0, -2).float().log_softmax(-1), generator).backward()
    for name, (runs,) in found.items():
        if not all(run.isfinite().all() for run in runs):
            raise Error(f"{name}: expected finite gradients, found NaN or Inf")
    return found
