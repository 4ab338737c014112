"""Small dense terms that take back part of a weight's rounding error.

Each minimises trace(E H E^T), where E is the error that is left and H the input's second moments. With no
data, H is the identity. Each returns its parts, and the matrix that they stand for.
"""

import torch
from torch import Tensor

from nybble._ops.extras import Extras
from nybble._quantize.rounding.feedback import cholesky


def sparse(error: Tensor, hessian: Tensor | None, channels: int) -> tuple[Extras, Tensor]:
    """Channels are taken one by one: each time, the one that explains most of what is left."""
    if hessian is None:
        indices = error.square().sum(0).topk(channels).indices.sort().values
        weight = error[:, indices]
    else:
        pull = error.double() @ hessian
        left, variances = pull.clone(), hessian.diagonal().clone()
        taken: list[int] = []
        basis = hessian.new_zeros(channels, len(hessian))
        for step in range(channels):
            gains = left.square().sum(0) / variances
            gains[taken] = -1
            taken.append(best := int(gains.argmax()))
            spread = variances[best].sqrt()
            basis[step] = (hessian[best] - basis[:, best] @ basis) / spread
            left -= (left[:, best] / spread)[:, None] * basis[step]
            variances -= basis[step].square()
        indices = torch.tensor(sorted(taken), device=error.device)
        weight = torch.linalg.solve(hessian[indices[:, None], indices], pull[:, indices], left=False)
    weight = weight.bfloat16().contiguous()
    parts = {"sparse_indices": indices.cpu(), "sparse_weight": weight.cpu()}
    return parts, torch.zeros_like(error).index_copy_(1, indices, weight.float())


def low_rank(error: Tensor, hessian: Tensor | None, rank: int) -> tuple[Extras, Tensor]:
    """The outputs that suffer most, by subspace iteration."""
    weighted = error.double() if hessian is None else error.double() @ cholesky(hessian)
    width, generator = min(2 * rank + 8, *error.shape), torch.Generator().manual_seed(0)
    span = torch.randn(len(error), width, generator=generator, device="cpu").to(weighted)
    for _ in range(8):
        span = torch.linalg.qr(weighted @ (weighted.T @ span)).Q
    up = (span @ torch.linalg.svd(span.T @ weighted, full_matrices=False).U[:, :rank]).bfloat16().contiguous()
    down = (up.float().T @ error).bfloat16()
    return {"low_rank_down": down.cpu(), "low_rank_up": up.cpu()}, up.float() @ down.float()
