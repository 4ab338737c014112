"""Checks a model's live calls against the reference."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from . import _core
from ._linear import Linear, QuantizedInput


@dataclass
class LayerCheck:
    """The errors are the worst of the checked calls, and None while there is none."""

    checked: int = 0
    unchecked: int = 0
    kernel_error: float | None = None
    total_error: float | None = None


class CheckReport(dict[str, LayerCheck]):
    def __str__(self) -> str:
        def text(error: float | None) -> str:
            return "unchecked" if error is None else f"{error:.2e}"

        lines = [f"{'kernel error':>12} {'total error':>12} {'checked calls':>14}  layer"]
        for name, layer in self.items():
            calls = f"{layer.checked} of {layer.checked + layer.unchecked}"
            lines.append(f"{text(layer.kernel_error):>12} {text(layer.total_error):>12} {calls:>14}  {name}")
        return "\n".join(lines)


def _errors(layer: Linear, x: Tensor, y: Tensor) -> tuple[float | None, float] | None:
    if not layer._portable_extras:
        bias = None if layer.bias is None else layer.bias.detach().contiguous()
        return _core.check_linear(
            x, layer._packed, bias, y, layer._shape, layer._spread, layer._full_rounding
        )
    # Against the folded weight, which knows nothing of the mode. The bias may be transformed too.
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    telling = x.isfinite().all(-1) & x.any(-1)
    if not telling.any():
        return None
    exact = (
        x[telling].double() @ layer.dequantize().double().T
        + layer.forward(x.new_zeros(layer.in_features)).detach()
    )
    error = ((y[telling] - exact).norm() / exact.norm()).nan_to_num(math.inf).item()
    return error if layer.activations == "auto" else None, error


def _check(
    record: LayerCheck, layer: Linear, args: tuple[Any, ...], kwargs: dict[str, Any], y: Tensor
) -> None:
    (x,) = (*args, *kwargs.values())
    x = (x.original if isinstance(x, QuantizedInput) else x).detach().to(y.dtype).contiguous()
    errors = None if x.is_meta else _errors(layer, x, y.detach())
    if errors is None:
        record.unchecked += 1
        return
    record.checked += 1
    if errors[0] is not None:
        record.kernel_error = max(record.kernel_error or 0.0, errors[0])
    record.total_error = max(record.total_error or 0.0, errors[1])


@contextmanager
def check_layers(model: nn.Module) -> Iterator[CheckReport]:
    """Within the block, compares each call of a packed layer with its FP64 product, which is slow.

    Yields a dictionary from each layer's name to its record; printed, it is a table.
    """
    report = CheckReport()
    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if isinstance(layer, Linear):
                report[name] = LayerCheck()
                hook = partial(torch.compiler.disable(_check), report[name])
                hooks.enter_context(layer.register_forward_hook(hook, prepend=True, with_kwargs=True))
        yield report
