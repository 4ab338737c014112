"""Rounding in which later columns make up for the errors of earlier ones. src/quant/search.h has the core."""

from typing import cast

import torch
from torch import Tensor

from nybble import _core
from nybble._core import Error

_PANEL = 128


def cholesky(hessian: Tensor) -> Tensor:
    """Sums in float32 can leave the moments of very alike inputs indefinite. Those get more damping."""
    for damping in 0, 0.01, 0.1:
        damped = hessian.diagonal_scatter(hessian.diagonal() * (1 + damping)) if damping else hessian
        root, failure = torch.linalg.cholesky_ex(damped)
        if not failure:
            return cast(Tensor, root)
    raise Error("expected inputs whose second moments fit float32, found some that do not")


def upper_factor(hessian: Tensor) -> Tensor:
    """The upper triangular U, in float32, with U^T U = H^-1."""
    # H = R R^T with R upper triangular, from Cholesky's factor of the matrix turned round.
    root = cholesky(hessian.flip(0, 1)).flip(0, 1)
    identity = torch.eye(len(root), dtype=root.dtype, device=root.device)
    factor: Tensor = torch.linalg.solve_triangular(root, identity, upper=True).float()
    return factor


class Feedback:
    """For the layers that share an input, whose damped second moments are `hessian`."""

    def __init__(self, hessian: Tensor, format: str) -> None:
        # The columns with the largest inputs go first, while most others can still answer for them. A block
        # stays together, so that its scale is chosen when its turn comes.
        block = _core.Format(format).block_size
        sizes, within = hessian.diagonal().view(-1, block).sort(descending=True, stable=True)
        blocks = sizes[:, 0].argsort(descending=True, stable=True)
        self._order, self._format = (blocks[:, None] * block + within[blocks]).flatten(), format
        self._factor = upper_factor(hessian[self._order[:, None], self._order])

    def costs(self) -> Tensor:
        """What a squared error in each column costs, after feedback."""
        return self._factor.diagonal().pow(-2)[self._order.argsort()]

    def round(self, target: Tensor, tensor_max: float) -> _core.Weight:
        weight, values = _core.quantize(target, self._format, tensor_max), target[:, self._order]
        for first in range(0, target.shape[1], _PANEL):
            now, later = slice(first, first + _PANEL), slice(first + _PANEL, None)
            panel, factor = values[:, now].contiguous(), self._factor[now, now].contiguous()
            _core.round_with_feedback(panel, factor, self._order[now].int(), weight)
            values[:, later].addmm_(panel, self._factor[now, later], alpha=-1)
        return weight
