"""How a layer rounds its input, as plain values that a pickle, a state dict and `torch.compile` can hold."""

import json
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from nybble import _core
from nybble._core import Error, StoredActivations

KEY, _BYTES = "activations", 512  # In a state dict.

Stored = tuple[str, float | None, bool, int]  # The arguments of a StoredActivations.


Item = TypeVar("Item")


def by_role(items: Sequence[Item]) -> list[Sequence[Item]]:
    """The matrices of experts are all the gates, then the ups, then the downs."""
    count = len(items) // 3
    return [items[role * count : (role + 1) * count] for role in range(3)]


def as_tuple(stored: StoredActivations) -> Stored:
    return stored.mode, stored.scale, stored.divides, stored.exact_tokens


class InputMode(NamedTuple):
    mode: str
    exact_tokens: int
    # What a checkpoint says, for each matrix. It has the scales, and may name another mode.
    stored: Sequence[Stored]

    @classmethod
    def agreed(cls, modes: set[tuple[str, int]], stored: Sequence[Stored]) -> "InputMode":
        """From the modes and thresholds that a module's matrices ask for."""
        if len(modes) > 1:
            raise Error(f"expected one mode of activations for all experts, found {sorted(modes)}")
        return cls(*next(iter(modes)), stored)

    @classmethod
    def chosen(cls, mode: str, exact_tokens: int, matrices: int = 1) -> "InputMode":
        return cls(
            mode, exact_tokens, [as_tuple(StoredActivations(mode, exact_tokens=exact_tokens))] * matrices
        )

    def checked(self, formats: Sequence[str]) -> "InputMode":
        """With the mode under the name that it has for these weights."""
        if self.exact_tokens < 0:
            raise Error(f"expected exact_tokens of 0 or more, found {self.exact_tokens}")
        names = {_core.mode_for(self.mode, format) for format in formats}
        mode = self.mode if self.mode in names else names.pop()
        return InputMode(mode, 0 if mode == "auto" else self.exact_tokens, list(self.stored))

    @property
    def scales(self) -> list[float]:
        """Zero where the scale is measured on each call, or the mode has none."""
        return [StoredActivations(*one).scale_for(self.mode) for one in self.stored]

    def of_experts(self, experts: range) -> "InputMode":
        return self._replace(
            stored=[of_role[expert] for of_role in by_role(self.stored) for expert in experts]
        )

    def computes_as(self, other: "InputMode") -> bool:
        return (self.mode, self.exact_tokens, self.scales) == (other.mode, other.exact_tokens, other.scales)

    def encoded(self, experts: int = 0) -> Tensor:
        """JSON, as a tensor, because tools take every value of a state dict for one.

        Experts have a row each, so that their state can be sliced. Padding keeps the size fixed.
        """
        parts = [self.of_experts(range(expert, expert + 1)) for expert in range(experts)] or [self]
        data = b"".join(json.dumps(part._asdict()).encode().ljust(_BYTES) for part in parts)
        tensor = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        return tensor.view(experts, _BYTES) if experts else tensor

    @classmethod
    def decoded(cls, tensor: Tensor, experts: int = 0) -> "InputMode":
        shape, matrices = ([experts, _BYTES], 3) if experts else ([_BYTES], 1)
        if (tensor.dtype, list(tensor.shape)) != (torch.uint8, shape):
            raise Error(
                f"expected activations of torch.uint8 {shape}, found {tensor.dtype} {list(tensor.shape)}"
            )
        try:
            rows = [json.loads(bytes(row)) for row in tensor.reshape(-1, _BYTES).tolist()]
            stored = [
                as_tuple(StoredActivations(*row["stored"][role])) for role in range(matrices) for row in rows
            ]
            modes = {(str(row["mode"]), int(row["exact_tokens"])) for row in rows}
        except (ValueError, TypeError, LookupError) as error:
            raise Error(f"expected activations as `state_dict` wrote them: {error}") from None
        return cls.agreed(modes, stored)
