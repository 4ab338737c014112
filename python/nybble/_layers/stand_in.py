from typing import Any

import torch
from torch import Tensor

from nybble._core import Error

FROZEN = "expected no assignment to a packed weight: use `load_state_dict`, or a new `Linear.from_float`"


class WeightStandIn(Tensor):
    """What `Linear.weight` returns. Model code often asks a weight for its shape, dtype or device. This
    answers, and refuses arithmetic, which would bypass the kernels."""

    _is_hf_initialized = True  # Transformers leaves such tensors alone.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise Error(
            f"{func} expects a dense weight, found a packed one: call the layer, or use its dequantize()"
        )

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, _: Tensor) -> None:
        raise Error(FROZEN)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<packed weight {list(self.shape)}>"
