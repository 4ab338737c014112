"""Rounding in which later columns make up for the errors of earlier ones. src/quant/search.h has the core."""

import torch
from torch import Tensor

from nybble import _core

_PANEL = 128


class Feedback:
    """For the layers that share an input, whose damped second moments are `hessian`."""

    def __init__(self, hessian: Tensor, format: str) -> None:
        # The columns with the largest inputs go first, while most others can still answer for them. A block
        # stays together, so that its scale is chosen when its turn comes.
        block = _core.Format(format).block_size
        sizes, within = hessian.diagonal().view(-1, block).sort(descending=True, stable=True)
        blocks = sizes[:, 0].argsort(descending=True, stable=True)
        self._order, self._format = (blocks[:, None] * block + within[blocks]).flatten(), format

        # H = R R^T with R upper triangular, from Cholesky's factor of the matrix turned round.
        backwards = self._order.flip(0)
        root = torch.linalg.cholesky(hessian[backwards[:, None], backwards]).flip(0, 1)
        identity = torch.eye(len(root), dtype=root.dtype, device=root.device)
        self._factor: Tensor = torch.linalg.solve_triangular(root, identity, upper=True).float()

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
