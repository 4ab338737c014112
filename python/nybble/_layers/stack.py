"""One projection of every expert, packed."""

from typing import Any

import torch
from torch import Tensor, nn

from nybble import _core
from nybble._ops import weight as _ops
from nybble._core import Error
from nybble._base.errors import naming


class Stack(nn.Module):
    """Its state has the keys of a Linear's, with one more dimension in front."""

    _packed: Tensor  # [experts, bytes]
    bias: Tensor | None

    def __init__(
        self, experts: int, shape: _ops.Shape, bias: bool, device: Any, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.shape, self.spread = shape, 0
        packed = torch.zeros(experts, _core.packed_bytes(shape), dtype=torch.uint8, device=device)
        self.register_buffer("_packed", packed, persistent=False)
        zeros = torch.zeros(experts, shape[1], dtype=dtype, device=device)
        self.register_buffer("bias", zeros if bias else None)

    def extra_repr(self) -> str:
        format, rows, cols = self.shape
        return f"in_features={cols}, out_features={rows}, bias={self.bias is not None}, format={format}"

    def allocate(self, device: torch.device) -> None:
        """New memory, for put() to fill."""
        self._packed, self.spread = torch.empty_like(self._packed, device=device), 0

    def put(self, expert: int, weight: _ops.Weight) -> None:
        arrays = weight.to(self._packed.device).arrays
        with naming(f"expert {expert}"):
            spread = _core.pack(self.shape, arrays, weight.divide, self._packed[expert])
        self.spread = max(self.spread, spread)

    def weight(self, device: torch.device | str) -> _ops.Weight:
        """The portable form of all, stacked on `device`."""
        if self._packed.is_meta:
            raise Error("expected experts with values, found them on the meta device")
        like = _ops.empty_weight(self.shape, "meta").arrays
        codes, scales, row_scales = (a.new_empty((len(self._packed), *a.shape), device=device) for a in like)
        divides = set()
        for expert, packed in enumerate(self._packed):
            codes[expert], scales[expert], row_scales[expert], divide = _ops.unpack(packed, self.shape)
            divides.add(divide)
        if len(divides) > 1:
            raise Error("expected row scales that all divide or all multiply, found experts with either")
        return _ops.Weight(codes, scales, row_scales, divides.pop())

    def _take(self, weight: _ops.Weight) -> None:
        """In place if there is memory already, so that captured graphs see the new weights."""
        new = Stack(len(self._packed), self.shape, False, "meta", None)
        new.allocate(weight.codes.device if self._packed.is_meta else self._packed.device)
        for expert, (codes, scales, row_scales) in enumerate(zip(*weight.arrays, strict=True)):
            new.put(expert, _ops.Weight(codes, scales, row_scales, weight.divide))
        self._packed = new._packed if self._packed.is_meta else self._packed.copy_(new._packed)
        self.spread = new.spread

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self._packed.is_meta:
            weight = self.weight(self._packed.device)
            destination.update(zip(_ops.state_keys(prefix, weight.divide), weight.arrays, strict=True))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        *rest: Any,
    ) -> None:
        keys, weight = _ops.weight_in_state(state_dict, prefix, self.shape, len(self._packed))
        others = {key: value for key, value in state_dict.items() if key not in keys}
        super()._load_from_state_dict(others, prefix, metadata, strict, missing, *rest)
        if weight is None:
            missing.extend(key for key in keys if key not in state_dict)
            return
        with naming(prefix + "weight"):
            self._take(weight)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        weight = None if self._packed.is_meta else tuple(self.weight(self._packed.device))
        return state | {"_buffers": self._buffers | {"_packed": None}, "_weight": (len(self._packed), weight)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "_weight"})
        experts, weight = state["_weight"]
        self._packed = torch.empty(experts, _core.packed_bytes(self.shape), dtype=torch.uint8, device="meta")
        if weight is not None:
            self._take(_ops.Weight(*weight))
