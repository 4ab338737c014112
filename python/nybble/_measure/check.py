"""Checks a model's live calls against the reference."""

import inspect
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nybble import _core
from nybble._base.modules import pickled
from nybble._layers.experts import Experts
from nybble._layers.linear import Linear, QuantizedInput
from nybble._layers.stack import Stack
from nybble._ops.dispatcher import as_rows, is_capturing
from nybble._ops.gating import gated
from nybble._ops.weight import dense

_MAX_TOKENS = 8  # Of a call on experts.


@pickled
@dataclass
class LayerCheck:
    """The errors are the worst of the checked calls, and None while there is none."""

    checked: int = 0
    unchecked: int = 0
    kernel_error: float | None = None
    total_error: float | None = None


@pickled
class CheckReport(dict[str, LayerCheck]):
    def __str__(self) -> str:
        def text(error: float | None) -> str:
            return "unchecked" if error is None else f"{error:.2e}"

        lines = [f"{'kernel error':>12} {'total error':>12} {'checked calls':>14}  layer"]
        for name, layer in self.items():
            calls = f"{layer.checked} of {layer.checked + layer.unchecked}"
            lines.append(f"{text(layer.kernel_error):>12} {text(layer.total_error):>12} {calls:>14}  {name}")
        return "\n".join(map(_core.printable, lines))


def _relative(found: Tensor, exact: Tensor) -> float:
    return float(((found - exact).norm() / exact.norm()).nan_to_num(math.inf))


def _linear_errors(
    layer: Linear, given: Tensor | QuantizedInput, y: Tensor
) -> tuple[float | None, float] | None:
    x = (given.original if isinstance(given, QuantizedInput) else given).detach().to(y.dtype).contiguous()
    if not layer.extras:
        found = _core.check_linear(x, y, layer.projection(y.dtype))
        return None if found is None else (found.kernel, found.total)
    # Against the folded weight, which knows nothing of the mode. The bias may be transformed too.
    if is_capturing(y) or not (finite_nonzero := x.isfinite().all(-1) & x.any(-1)).any():
        return None
    exact = (
        x[finite_nonzero].double() @ layer.dequantize().double().T
        + layer.forward(x.new_zeros(layer.in_features)).detach()
    )
    error = _relative(y[finite_nonzero], exact)
    return error if layer.activations == "auto" else None, error


def _experts_errors(
    layer: Experts, x: Tensor, ids: Tensor, weights: Tensor, y: Tensor
) -> tuple[float | None, float] | None:
    x, ids, weights, y = (as_rows(t.detach()) for t in (x.to(y.dtype), ids - layer.first_expert, weights, y))
    here = (ids >= 0) & (ids < layer.num_experts)
    if is_capturing(y) or not len(
        tokens := (x.isfinite().all(1) & x.any(1) & (here & (weights != 0)).any(1)).nonzero()[:, 0]
    ):
        return None
    tokens = tokens[:: -(-len(tokens) // _MAX_TOKENS)]
    exact = torch.zeros_like(y[tokens], dtype=torch.float64)

    def project(stack: Stack, expert: int, values: Tensor) -> Tensor:
        weight = dense(stack.get(expert)).to(values)
        return values @ weight.T + (0 if stack.bias is None else stack.bias[expert].to(values))

    for expert in ids[tokens][here[tokens]].unique().tolist():
        gate = None if layer.gate_proj is None else project(layer.gate_proj, expert, x[tokens].double())
        inner = gated(layer.gating, gate, project(layer.up_proj, expert, x[tokens].double()))[0]
        exact += project(layer.down_proj, expert, inner) * weights[tokens].double().where(
            ids[tokens] == expert, 0
        ).sum(1, keepdim=True)
    error = _relative(y[tokens], exact)
    return error if layer.activations == "auto" else None, error


@torch.no_grad()
def _check(
    record: LayerCheck, layer: Linear | Experts, args: tuple[Any, ...], kwargs: dict[str, Any], y: Tensor
) -> None:
    errors_of: Any = _linear_errors if isinstance(layer, Linear) else _experts_errors
    inputs = inspect.signature(layer.forward).bind(*args, **kwargs).args
    errors = None if y.is_meta else errors_of(layer, *inputs, y.detach())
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
            if isinstance(layer, Linear | Experts):
                report[name] = LayerCheck()
                hook = partial(torch.compiler.disable(_check), report[name])
                vars(hook)["only_observes"] = True  # So that a fused launch may skip it.
                hooks.enter_context(layer.register_forward_hook(hook, prepend=True, with_kwargs=True))
        yield report
