"""Channel scales that move from a layer's input into its weight, and cost nothing at run time.

The input's producer, a norm or a projection, takes their inverse. Models are code, so a producer is found by
trial: scales that are powers of two must leave the block's results as they were.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nybble._ops.weight import round_trip
from nybble._quantize.stages import Tensors

_STRENGTHS = (0, 0.25, 0.5, 0.75, 1, 1.25)
_LIMIT = 16  # Either way. More would waste FP16's range.
_INPUT_SHARE = 0.75  # Of the divergence, where weights and inputs both have four bits.
_SAMPLED_ROWS, _TRIED_PRODUCERS = 512, 4


class Fold(NamedTuple):
    producer: str
    consumers: Sequence[str]
    sources: Tensor  # For each channel, the producer's row. Attention heads may share theirs.
    offset: int  # Some norms multiply by 1 + weight.

    def applied(self, tensors: Tensors, scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensors:
        """The tensors that change. A norm's weight and a bias are rounded to `dtype`."""
        weight, bias = (tensors.get(f"{self.producer}.{leaf}") for leaf in ("weight", "bias"))
        assert weight is not None
        if weight.dim() == 1:  # The scales follow the rounding, so that it costs nothing.
            new = ((weight + self.offset) / scales - self.offset).to(dtype).float()
            ratio = (weight + self.offset) / (new + self.offset)
            usable = ratio.isfinite() & (ratio > 0)
            new, scales = new.where(usable, weight), ratio.where(usable, 1)
        else:
            new = weight / scales[:, None]
        changed = {
            f"{name}.weight": tensors[f"{name}.weight"] * scales[self.sources] for name in self.consumers
        }
        changed[f"{self.producer}.weight"] = new
        return changed | (
            {} if bias is None else {f"{self.producer}.bias": (bias / scales).to(dtype).float()}
        )


def _candidates(
    consumers: Sequence[str], earlier: Sequence[str], tensors: Tensors, modules: dict[str, nn.Module]
) -> Iterator[Fold]:
    cols = tensors[f"{consumers[0]}.weight"].shape[1]
    channels = torch.arange(cols, device=tensors[f"{consumers[0]}.weight"].device)
    for producer in earlier[::-1][:_TRIED_PRODUCERS]:
        weight = tensors[f"{producer}.weight"]
        head = getattr(modules.get(producer.rpartition(".")[0]), "head_dim", None)
        if len(weight) == cols:
            yield from (Fold(producer, consumers, channels, offset) for offset in range(3 - weight.dim()))
        elif weight.dim() == 2 and isinstance(head, int) and cols % len(weight) == 0 == len(weight) % head:
            yield Fold(
                producer, consumers, channels // (head * cols // len(weight)) * head + channels % head, 0
            )


def find_fold(
    consumers: Sequence[str],
    earlier: Sequence[str],
    tensors: Tensors,
    modules: dict[str, nn.Module],
    results_of: Callable[[Tensors], list[Tensor]],
) -> Fold | None:
    """`earlier` are the modules that may change, in the order in which they ran before the consumers."""
    expected, generator = results_of(tensors), torch.Generator().manual_seed(0)
    for fold in _candidates(consumers, earlier, tensors, modules):
        weight = tensors[f"{fold.producer}.weight"]
        scales = torch.randint(-2, 3, [len(weight)], generator=generator, device="cpu").to(weight).exp2()
        found = results_of(tensors | fold.applied(tensors, scales))
        if len(found) == len(expected) and all(
            a.shape == b.shape and ((a - b).norm(dim=-1) <= 1e-4 * b.norm(dim=-1)).all()
            for a, b in zip(found, expected, strict=True)
        ):
            return fold
    return None


def _balance(fold: Fold, divided: Tensor, multiplied: Tensor) -> Tensor:
    """The logarithms of the s with the least sum(divided / s^2) * sum(multiplied * s^2).

    That is what rounding a block costs: one sum sets the size of its noise, and the other weighs it.
    """

    def pooled(values: Tensor) -> Tensor:
        sums = values[fold.sources.argsort(stable=True)].view(int(fold.sources.max()) + 1, -1).sum(1)
        return (sums + sums.mean() * 1e-6 + 1e-30).log()

    logs = (pooled(divided) - pooled(multiplied)) / 4
    return logs - logs.mean()


def _limited(logs: Tensor) -> Tensor:
    return logs.exp().clamp(1 / _LIMIT, _LIMIT)


def best_scales(fold: Fold, tensors: Tensors, costs: Tensor, format: str) -> Tensor:
    """`costs` are those of a squared error in each column. A channel with a high one gets a finer grid."""
    weight = torch.cat([tensors[f"{name}.weight"] for name in fold.consumers])
    logs = _balance(fold, costs, weight.square().mean(0))
    sample = weight[:: -(-len(weight) // _SAMPLED_ROWS)]

    def cost(scales: Tensor) -> float:
        scaled = sample * scales[fold.sources]
        error = round_trip(scaled, format, True) - scaled
        return float((error.square().sum(0) * costs / scales[fold.sources].square()).sum())

    return min((_limited(logs * strength) for strength in _STRENGTHS), key=cost)


def for_rounded_input(fold: Fold, scales: Tensor, squares: Tensor, costs: Tensor) -> Tensor:
    """Moves the weight's best `scales` towards those of an input with such `squares` and `costs`."""
    return _limited(scales.log().lerp(_balance(fold, squares, costs), _INPUT_SHARE))
