"""The rotary angles of a batch's tokens. After an image they do not follow a token's place in the cache."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding, RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.mrope import apply_interleaved_rope

from nybble._core import Error
from nybble._runtime.spec import Rotary


def _table_of_transformers(module: Any, positions: int) -> Tensor:
    if "dynamic" in module.rope_type or module.rope_type == "longrope":
        raise Error(
            f"expected rotary frequencies that do not change with the length, found {module.rope_type}"
        )
    like = module.inv_freq.float()
    both = module(like, torch.arange(positions, device=like.device)[None])
    return torch.cat([table[0, :, : len(like)] for table in both], 1)


def _axes_of(module: Any) -> Tensor:
    """Which of a token's three positions turns each column of the table."""
    sections, axes = module.mrope_section, torch.arange(3, device=module.cos_sin_cache.device)
    if module.mrope_interleaved:
        return apply_interleaved_rope(axes[:, None, None].expand(3, 1, sum(sections)), sections)[0].repeat(2)  # type: ignore[no-any-return]
    return axes.repeat_interleave(axes.new_tensor(sections)).repeat(2)


class Angles:
    """`rotary` has room for `rows` tokens, and holds those that `look_up` last got."""

    def __init__(self, module: Any, positions: int, rows: int) -> None:
        kind: Any = type(module)
        self._axes, adjacent = None, False
        if kind.__module__.startswith("transformers."):
            self._table = _table_of_transformers(module, positions)
        elif (
            kind is MRotaryEmbedding
            or getattr(kind, "forward_native", None) is RotaryEmbedding.forward_native
        ):
            self._table, adjacent = module.cos_sin_cache, not module.is_neox_style
            self._axes = _axes_of(module) if getattr(module, "mrope_section", None) else None
        else:
            raise Error(f"expected rotary angles from one table, found {kind.__name__}")
        self._both = self._table.new_zeros(2, rows, self._table.shape[1] // 2, dtype=torch.float32)
        self.rotary = Rotary(self._both[0], self._both[1], adjacent, by_row=True)

    def look_up(self, positions: Tensor) -> None:
        """They are [tokens], or [3, tokens] for a model that takes images."""
        if positions.dim() == 1:
            found = self._table.index_select(0, positions)
        elif self._axes is None:
            raise Error("expected one position for each token, found three")
        else:
            found = self._table.gather(0, positions.index_select(0, self._axes).T)
        self._both[:, : len(found)] = found.unflatten(1, (2, -1)).transpose(0, 1)
