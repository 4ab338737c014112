"""A model as the decoder sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

from torch import Tensor, nn

from nybble._base.modules import pickled
from nybble._layers.fused import Norm


@pickled
@dataclass(frozen=True, kw_only=True)
class Block:
    """h = x + out(attention(qkv(attention_norm(x)))), then h + down(SwiGLU of mlp_norm(h))."""

    attention_norm: Norm
    qkv: Sequence[nn.Module]
    out: nn.Module
    mlp_norm: Norm
    gate: nn.Module
    up: nn.Module
    down: nn.Module
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    window: int = 0

    @property
    def layers(self) -> list[nn.Module]:
        return [*self.qkv, self.out, self.gate, self.up, self.down]


class ModelSpec(TypedDict):
    """What a family says of a model: the arguments of a Decoder."""

    blocks: list[Block]
    heads: int
    kv_heads: int
    cos: Tensor
    sin: Tensor
    norm: Norm
