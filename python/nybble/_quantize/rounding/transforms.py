"""Transforms of a layer's input that make its weight easier to round."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nybble import _core
from nybble._ops.extras import Extras
from nybble._quantize.rounding.feedback import cholesky

GROUP = 128
_STEPS, _RATE, _SAMPLED_ROWS = 100, 0.05, 1024


def _by_block(rows: Tensor, blocks: Tensor) -> Tensor:
    split = rows.reshape(len(rows), -1, blocks.shape[-1]).transpose(0, 1)
    return (split @ blocks.to(rows)).transpose(0, 1).flatten(1)


class Transform(NamedTuple):
    """The input becomes (x * scales) B, where B has orthogonal `blocks` on its diagonal."""

    scales: Tensor
    blocks: Tensor
    extras: Extras

    def of_weight(self, weight: Tensor) -> Tensor:
        return _by_block(weight / self.scales, self.blocks)

    def undone(self, weight: Tensor) -> Tensor:
        return _by_block(weight, self.blocks.mT) * self.scales

    def of_hessian(self, hessian: Tensor) -> Tensor:
        return _by_block(_by_block(hessian * self.scales, self.blocks).T * self.scales, self.blocks)


def hadamard(size: int, device: torch.device) -> Transform:
    signs = torch.ones(1, 1, dtype=torch.float32, device=device)
    while len(signs) < size:
        signs = torch.cat([torch.cat([signs, signs], 1), torch.cat([signs, -signs], 1)])
    extras = {"blocks": torch.tensor([[size, 0, 0], [0, 0, 0]], device="cpu")}
    return Transform(signs.new_ones(()), signs / math.sqrt(size), extras)


def _rotation_blocks(pairs: Tensor, angles: Tensor) -> Tensor:
    """Of [layers, groups, 128] and [layers, groups, 64]."""
    places = pairs.argsort()
    partners = pairs.gather(2, places ^ 1)
    turns = angles.gather(2, places // 2) * (1 - places % 2 * 2)
    blocks = torch.eye(GROUP, dtype=angles.dtype, device=angles.device).expand(pairs.shape[1], -1, -1)
    groups = torch.arange(pairs.shape[1], device=pairs.device)[:, None]
    for partner, turn in zip(partners, turns[..., None], strict=True):  # Transposed: rows gather faster.
        blocks = turn.cos() * blocks + turn.sin() * blocks[groups, partner]
    return blocks.mT


def rotations(pairs: Tensor, angles: Tensor, scales: Tensor) -> Transform:
    """The angles and scales are in float16, as they are stored."""
    extras = {
        "channel_scales": scales.cpu(),
        "rotation_pairs": pairs.flatten(1).short().cpu(),
        "rotation_angles": angles.flatten(1).cpu(),
    }
    return Transform(scales.float(), _rotation_blocks(pairs, angles.float()), extras)


@torch.inference_mode(False)
@torch.enable_grad()
def learned_rotations(weight: Tensor, hessian: Tensor | None, layers: int, format: str) -> Transform:
    """ParoQuant's: channel scales, then layers of rotations between random pairs in each group of 128.

    A block's rounding noise grows with the square of its largest weight. What that noise costs in a column
    is the part of its input that later columns cannot stand in for. Adam lowers the sum of their products.
    """
    (rows, cols), device, block = weight.shape, weight.device, max(_core.Format(format).block_size, 16)
    groups, generator = cols // GROUP, torch.Generator().manual_seed(0)
    pairs = torch.rand(layers, groups, GROUP, generator=generator, device="cpu").argsort().to(device)
    if hessian is None:
        inverse = torch.eye(GROUP, dtype=torch.float64, device=device)
    else:
        whole = torch.cholesky_inverse(cholesky(hessian)).reshape(groups, GROUP, groups, GROUP)
        inverse = whole.diagonal(dim1=0, dim2=2).permute(2, 0, 1).clone()
    values = (weight / weight.abs().max().clamp(min=1e-30)).view(rows, groups, GROUP).transpose(0, 1).clone()

    angles = values.new_zeros(layers, groups, GROUP // 2, requires_grad=True)
    logs = values.new_zeros(groups, GROUP, 1, requires_grad=True)
    optimiser = torch.optim.Adam([angles, logs], _RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, _STEPS)
    for _ in range(_STEPS):
        turned = _rotation_blocks(pairs, angles) / logs.exp()
        sample = torch.randperm(rows, generator=generator, device="cpu")[:_SAMPLED_ROWS].to(device)
        noise = (values[:, sample] @ turned).unflatten(2, (-1, block)).abs().amax(3).square().mean(1)
        root = torch.linalg.cholesky(turned.double().mT @ inverse @ turned.double())
        costs = root.diagonal(dim1=1, dim2=2).pow(-2).unflatten(1, (-1, block)).sum(2)
        optimiser.zero_grad()
        ((noise * costs).sum(1) + 1e-30).log().sum().backward()
        optimiser.step()
        schedule.step()

    scales = (logs.detach() - logs.detach().mean(1, True)).exp().flatten()
    return rotations(pairs, angles.detach().half(), scales.half())
