"""Spends a budget of bits where rounding costs most.

An error d in a weight costs E[(g d)^2] / 2 nats, where g is the gradient of the log-probability of tokens
that the model draws. Rounding errors are independent, so their costs add up, and one backward pass prices
every layer in every format.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from nybble import _core
from nybble._base.gradients import backpropagate, recording_gradients
from nybble._base.terminal import counted
from nybble._core import Error, Recipe
from nybble._measure.blame import drawn_log_probability
from nybble._ops.weight import round_trip
from nybble._quantize.samples import quick_copy
from nybble._quantize.selection import matrices_of, weights_of
from nybble._quantize.stages import Call

PASSES = 16


class _Choice(NamedTuple):
    recipes: dict[str, Recipe]  # Of layers that engines fuse, which should have one format.
    size: int
    cost: float


def _finer(recipe: Recipe) -> Recipe:
    needs_four_bits = recipe.activations is not None and (
        _core.rounds_to_four_bits(recipe.activations) or recipe.activations == "w8a8"
    )
    return Recipe("fp8", "fp8" if needs_four_bits else recipe.activations, recipe.exact_tokens)


def _usable(tensor: Tensor) -> Tensor:
    """One that was made in inference mode cannot be saved for a backward pass."""
    return tensor.clone() if tensor.is_inference() else tensor.detach()


def _named_tensors(output: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each under the name of the field that holds it."""
    if isinstance(output, Tensor):
        yield name, output
    elif isinstance(output, tuple | list) and not hasattr(output, "_fields"):
        for index, part in enumerate(output):
            yield from _named_tensors(part, f"{name}.{index}")
    elif isinstance(output, Mapping | tuple) or dataclasses.is_dataclass(output):
        fields = output if isinstance(output, Mapping) else _fields_of(output)
        for key, part in fields.items():
            yield from _named_tensors(part, f"{name}.{key}")


def _fields_of(record: Any) -> dict[str, Any]:
    names = getattr(record, "_fields", None) or [field.name for field in dataclasses.fields(record)]
    return {name: getattr(record, name) for name in names}


def _drawn_loss(output: Any, generator: torch.Generator) -> Tensor:
    """Without logits, the cost is the squared error of the first output."""
    if isinstance(own := getattr(output, "logits", None), Tensor):
        output = {"logits": own}  # Beside them it may have others, such as its routers'.
    outputs = {name: y for name, y in _named_tensors(output) if y.requires_grad}
    if not outputs:
        raise Error(f"expected an output that depends on the layers, found none in a {type(output).__name__}")
    if logits := [y for name, y in outputs.items() if name.endswith("logits")]:
        draws = [drawn_log_probability(y.flatten(0, -2).float().log_softmax(-1), generator) for y in logits]
        return torch.stack(draws).sum()
    y = next(iter(outputs.values()))
    return (y * torch.randn(y.shape, generator=generator, device="cpu").to(y.device)).sum()


@torch.inference_mode(False)
@torch.enable_grad()
def _costs(
    model: nn.Module, recipes: Mapping[str, Recipe], samples: list[Call]
) -> dict[tuple[str, str], float]:
    costs = {(name, format): 0.0 for name, recipe in recipes.items() for format in (recipe.format, "fp8")}

    def price(name: str, weight: Tensor) -> None:
        assert weight.grad is not None
        layer = model.get_submodule(name)
        for values, gradient in zip(
            matrices_of(layer, weight.detach()), matrices_of(layer, weight.grad), strict=True
        ):
            for format in {recipes[name].format, "fp8"}:
                error = round_trip(values, format).sub_(values)
                costs[name, format] += error.mul_(gradient).square_().sum().item()
        weight.grad = None

    tensors = {name: _usable(one) for name, one in (*model.named_parameters(), *model.named_buffers())}
    for name in recipes:
        for leaf, weight in weights_of(model.get_submodule(name)).items():
            tensors[f"{name}.{leaf}"] = own = _usable(weight).requires_grad_()
            own.register_post_accumulate_grad_hook(partial(price, name))
    generator, is_wide = torch.Generator().manual_seed(0), all(p.itemsize != 2 for p in model.parameters())

    def matched(x: Tensor) -> Tensor:
        return x.float() if is_wide and x.is_floating_point() and x.itemsize == 2 else _usable(x)

    for index in counted(range(PASSES), "measuring sensitivity"):
        args, kwargs = tree_map_only(Tensor, matched, samples[index * len(samples) // PASSES])
        with recording_gradients():
            output = torch.func.functional_call(model, tensors, args, kwargs)
        backpropagate(_drawn_loss(output, generator))
    if bad := [name for (name, _), cost in costs.items() if not cost < float("inf")]:
        raise Error(f"{bad[0]}: expected finite gradients for the budget, found NaN or Inf")
    return costs


def _stacks(model: nn.Module, name: str) -> list[Tensor]:
    layer = model.get_submodule(name)
    return [matrices_of(layer, weight) for weight in weights_of(layer).values()]


def _size(model: nn.Module, name: str, recipe: Recipe) -> int:
    if not recipe.format:
        return sum(stack.nbytes for stack in _stacks(model, name))
    return sum(
        len(stack) * (recipe.stored_bytes(*stack.shape[1:]) + 8 * (len(stack) > 1))
        for stack in _stacks(model, name)
    )


def spare_bytes(model: nn.Module, recipes: Mapping[str, Recipe], bits: float) -> float:
    """What a budget leaves beyond the recipes as they are."""
    weights = sum(stack.numel() for name in recipes for stack in _stacks(model, name))
    least = sum(_size(model, name, recipe) for name, recipe in recipes.items())
    if (left := bits * weights / 8 - least) < 0:
        raise Error(
            f"expected a budget of at least {8 * least / weights + 0.0005:.3f} bits a weight, found {bits}"
        )
    return left


def spend(
    model: nn.Module, recipes: Mapping[str, Recipe], left: float, samples: list[Call]
) -> dict[str, Recipe]:
    """Each layer keeps its recipe, moves to FP8, or is left as it is, for `left` more bytes in all."""
    costs = _costs(quick_copy(model), recipes, samples)
    groups: dict[str, list[str]] = {}
    for name in recipes:
        groups.setdefault(_core.merge_key(name), []).append(name)

    def choice(given: dict[str, Recipe]) -> _Choice:
        cost = sum(costs.get((name, recipe.format), 0) for name, recipe in given.items())
        return _Choice(given, sum(_size(model, name, recipe) for name, recipe in given.items()), cost)

    steps = (lambda recipe: recipe), _finer, (lambda _: Recipe(None))
    ladders = [
        [choice({name: step(recipes[name]) for name in names}) for step in steps] for names in groups.values()
    ]
    while moves := [
        ((now.cost - to.cost) / max(to.size - now.size, 1), index, rung)
        for index, (now, *above) in enumerate(ladders)
        for rung, to in enumerate(above, 1)
        if to.size - now.size <= left and to.cost < now.cost
    ]:
        _, index, rung = max(moves)
        left -= ladders[index][rung].size - ladders[index][0].size
        del ladders[index][:rung]
    chosen = {name: recipe for ladder in ladders for name, recipe in ladder[0].recipes.items()}
    return {name: chosen[name] for name in recipes}
