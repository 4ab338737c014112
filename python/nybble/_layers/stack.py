"""One projection of every expert, packed."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from nybble._base.errors import naming
from nybble._base.modules import pickled
from nybble._core import Error, PackedWeight, Weight, WeightShape
from nybble._layers import state
from nybble._ops.weight import arrays, moved, with_arrays


@pickled
class Stack(nn.Module):
    """Its state has the keys of a Linear's, with one more dimension in front."""

    _packed: Tensor  # [experts, bytes]
    bias: Tensor | None

    def __init__(
        self, experts: int, shape: WeightShape, bias: bool, device: Any, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.shape, self.spread = (shape.format, shape.rows, shape.cols), 0
        packed = torch.zeros(experts, shape.packed_bytes, dtype=torch.uint8, device=device)
        self.register_buffer("_packed", packed, persistent=False)
        zeros = torch.zeros(experts, shape.rows, dtype=dtype, device=device)
        self.register_buffer("bias", zeros if bias else None)

    def extra_repr(self) -> str:
        format, rows, cols = self.shape
        return f"in_features={cols}, out_features={rows}, bias={self.bias is not None}, format={format}"

    @property
    def format(self) -> str:
        return self.shape[0]

    @property
    def weight_shape(self) -> WeightShape:
        return WeightShape(*self.shape)

    @property
    def data(self) -> Tensor:
        return cast(Tensor, self._buffers["_packed"])  # The attribute takes ten times as long.

    def allocate(self, device: torch.device) -> None:
        """New memory, for put() to fill."""
        self._packed, self.spread = torch.empty_like(self._packed, device=device), 0

    def put(self, expert: int, weight: Weight) -> None:
        with naming(f"expert {expert}"):
            if not weight.shape.matches(self.weight_shape):
                raise Error(f"expected a weight of {self.weight_shape}, found {weight.shape}")
            self.spread = max(
                self.spread, moved(weight, self._packed.device).pack(self._packed[expert]).spread
            )

    def get(self, expert: int) -> Weight:
        if self._packed.is_meta:
            raise Error("expected experts with values, found them on the meta device")
        return PackedWeight(self.weight_shape, self._packed[expert], self.spread).unpack()

    def weight(self, device: torch.device | str) -> Weight:
        """The portable form of all, stacked on `device`."""
        first = self.get(0)
        stacked = [
            array.new_empty((len(self._packed), *array.shape), device=device) for array in arrays(first)
        ]
        for expert in range(len(self._packed)):
            weight = self.get(expert) if expert else first
            if weight.divide != first.divide:
                raise Error("expected row scales that all divide or all multiply, found experts with either")
            for whole, array in zip(stacked, arrays(weight), strict=True):
                whole[expert] = array
        return with_arrays(first, stacked)

    def _load(self, weight: Weight) -> None:
        """In place if there is memory already, so that captured graphs see the new weights."""
        new = Stack(len(self._packed), self.weight_shape, False, "meta", None)
        new.allocate(weight.codes.device if self._packed.is_meta else self._packed.device)
        for expert, parts in enumerate(zip(*arrays(weight), strict=True)):
            new.put(expert, with_arrays(weight, parts))
        state.check_graphs(self._packed, new.spread)
        self._packed = new.data if self._packed.is_meta else self._packed.copy_(new.data)
        self.spread = new.spread

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self._packed.is_meta and not isinstance(destination, state.PlainState):
            destination.update(state.weight_as_state(self.weight(self._packed.device), prefix))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        *rest: Any,
    ) -> None:
        left = dict(state_dict)
        if (
            weight := state.take_weight(left, prefix, missing, self.weight_shape, len(self._packed))
        ) is not None:
            with naming(prefix + "weight"):
                self._load(weight)
        super()._load_from_state_dict(left, prefix, metadata, strict, missing, *rest)

    def __getstate__(self) -> dict[str, Any]:
        fields: dict[str, Any] = super().__getstate__()
        weight = None if self._packed.is_meta else state.pickled_weight(self.weight(self._packed.device))
        return fields | {
            "_buffers": self._buffers | {"_packed": None},
            "_weight": (len(self._packed), weight),
        }

    def __setstate__(self, fields: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in fields.items() if key != "_weight"})
        experts, weight = fields["_weight"]
        self._packed = torch.empty(experts, self.weight_shape.packed_bytes, dtype=torch.uint8, device="meta")
        if weight is not None:
            self._load(Weight(self.weight_shape, *weight))
