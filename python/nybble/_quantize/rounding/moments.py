"""What calibration knows of a layer's input."""

import math

import torch
from torch import Tensor

from nybble._core import Error
from nybble._quantize.rounding.feedback import cholesky

_DAMPING, _DOUBT = 0.005, 0.1
_RUN = 2048
_TRUST = 0.75  # The share of earlier layers' errors that a layer makes up for.


def _plus_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """In runs of tokens: tensor cores truncate their sums, and a long one can leave H indefinite."""
    total = left.new_zeros(left.shape[1], right.shape[1]) if total is None else total
    for ours, theirs in zip(left.split(_RUN), right.split(_RUN), strict=True):
        total.addmm_(ours.T, theirs)
    return total


class Moments:
    """Sums over the inputs x that a layer gets in the rounded model, and x0 in the original."""

    def __init__(self) -> None:
        self.tokens, self.largest = 0, 0.0
        self._squares: Tensor | None = None  # x^T x
        self._drift: Tensor | None = None  # (x0 - x)^T x
        self._pull: Tensor | None = None  # shortfall^T x

    def __bool__(self) -> bool:
        return self.largest > 0

    def add(
        self,
        x: Tensor,
        original: Tensor | None = None,
        shortfall: Tensor | None = None,
        costs: Tensor | None = None,
    ) -> None:
        """In place of x0, a lone layer may give what its output should gain. `costs` weigh the tokens."""
        if x.numel() == 0:
            return
        if not math.isfinite(largest := x.abs().max().item()):
            raise Error("expected finite inputs in calibration, found NaN or Inf")
        self.largest = max(self.largest, largest)
        x = x.reshape(-1, x.shape[-1]).float()
        self.tokens += len(x)
        weighted = x if costs is None else x * costs.to(x)[:, None]
        self._squares = _plus_product(self._squares, x, weighted)
        if original is not None:
            self._drift = _plus_product(self._drift, original.reshape(x.shape) - x, weighted)
        if shortfall is not None:
            self._pull = _plus_product(self._pull, shortfall.reshape(len(x), -1), weighted)

    def squares(self) -> Tensor:
        """Of each channel, summed over the tokens."""
        assert self._squares is not None
        return self._squares.diagonal()

    def hessian(self) -> Tensor:
        """In float64, with a mean of 1 on the diagonal.

        Each channel is damped by its own size, since a few are thousands of times the rest. Fewer tokens
        give less trust in the correlations.
        """
        damped = self._damped()
        return damped.div_(damped.diagonal().mean())

    def target(self, weight: Tensor) -> Tensor:
        """The weight that best gives the original's outputs, from inputs that earlier layers have changed."""
        pull = self._pull if self._drift is None else weight @ self._drift
        if pull is None:
            return weight
        change = torch.cholesky_solve(pull.double().T, cholesky(self._damped()))
        return weight.add(change.T.float(), alpha=_TRUST)

    def _damped(self) -> Tensor:
        assert self._squares is not None
        hessian = self._squares.double()
        sizes = hessian.diagonal()
        typical = sizes[sizes > 0].median() if sizes.any() else 1.0  # Squares of tiny inputs can be zero.
        sizes += (_DAMPING + _DOUBT * len(sizes) / self.tokens) * (sizes + typical)
        return hessian
