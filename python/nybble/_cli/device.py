"""What the commands that run a model share."""

import torch

from nybble import _core
from nybble._base.terminal import say
from nybble._core import Error


def choose_device(requested: str) -> str:
    if requested == "cpu":
        return "cpu"
    if torch.cuda.is_available() and _core.cuda_device_count() > 0:
        return "cuda"
    reason = "PyTorch finds no GPU"
    if torch.cuda.is_available():
        reason = "this nybble was built without nvcc, or for a newer driver"
    if requested == "cuda":
        raise Error(f"expected a usable GPU, but {reason}")
    say(f"running on the CPU: {reason}")
    return "cpu"
