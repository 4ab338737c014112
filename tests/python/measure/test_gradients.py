"""Backward passes through a model in 16 bits."""

import pytest
import torch
from nybble._base.gradients import backpropagate
from torch.utils._python_dispatch import TorchDispatchMode


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_cpu_multiplies_gradients_in_float32(dtype):
    x, weight, stack = (torch.randn(shape).to(dtype) for shape in [(2, 3, 8), (5, 8), (2, 5, 4)])
    loss, types = (x.requires_grad_() @ weight.T @ stack).sum(), []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, _, args=(), kwargs=None):
            types.extend([args[0].dtype] * func.__name__.endswith("mm.default"))
            return func(*args, **(kwargs or {}))

    with Watching():
        backpropagate(loss)
    assert types == [torch.float32] * 2
    expected = stack.float().sum(2).to(dtype).float() @ weight.float()
    torch.testing.assert_close(x.grad, expected[:, None].expand_as(x).to(dtype))
