"""How a GPU multiplies float32 matrices."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """TF32 runs on tensor cores, and has three bits more than bfloat16. The setting is the process's."""
    settings = torch.backends.cuda.matmul
    # PyTorch 2.9 brought the first name, and refuses a mixture of the two.
    name, value = (
        ("fp32_precision", "tf32" if allowed else "ieee")
        if torch.__version__ >= "2.9"
        else ("allow_tf32", allowed)
    )
    before = getattr(settings, name)
    setattr(settings, name, value)
    try:
        yield
    finally:
        setattr(settings, name, before)
