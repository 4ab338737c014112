"""A model as the decoder sees it: sublayers, each of which adds to the residual stream.

include/nybble/model.h says what each field means, and python/binding/model.cpp reads them by name.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor, nn

from nybble._base.modules import pickled
from nybble._layers.experts import Experts
from nybble._layers.fused import Norm

FULL = "full_attention"  # Transformers' name for the usual kind.


@pickled
class Rotary(NamedTuple):
    """Tables in float32 of [positions, pairs], or [sequences, positions, pairs].

    With `by_row` they have the angles of each row of a call, and not of each position.
    """

    cos: Tensor
    sin: Tensor
    adjacent_pairs: bool = False
    by_row: bool = False


@pickled
@dataclass(frozen=True, kw_only=True)
class Attention:
    qkv: Sequence[nn.Module]
    out: nn.Module
    heads: int
    kv_heads: int
    head_dim: int
    cache: int
    kind: str = FULL  # It names the rotary tables, and a prompt's mask.
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    normalises_values: bool = False
    source: Literal["both", "keys", "cached"] = "both"
    scale: float = 0.0
    window: int = 0
    sinks: Tensor | None = None
    gated: bool = False


@pickled
@dataclass(frozen=True, kw_only=True)
class GatedDelta:
    inputs: Sequence[nn.Module]
    out: nn.Module
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    grouped: bool
    convolution: Tensor
    log_rates: Tensor
    time_bias: Tensor
    norm: Norm
    cache: int


@pickled
@dataclass(frozen=True, kw_only=True)
class Mlp:
    gate_up: Sequence[nn.Module]
    down: nn.Module
    function: str = "silu"
    side_column: int | None = None


@pickled
@dataclass(frozen=True, kw_only=True)
class Router:
    weight: Tensor
    choices: int
    bias: Tensor | None = None
    norm: Norm | None = None
    sigmoid: bool = False
    renormalises: bool = True
    logit_scale: float = 1.0
    weight_scale: float = 1.0
    choice_bias: Tensor | None = None
    expert_scales: Tensor | None = None


@pickled
@dataclass(frozen=True, kw_only=True)
class SharedExpert:
    mlp: Mlp
    gate: Tensor | None = None
    norm: Norm | None = None
    post_norm: Norm | None = None


@pickled
@dataclass(frozen=True, kw_only=True)
class Moe:
    router: Router
    experts: Experts
    shared: SharedExpert | None = None
    post_norm: Norm | None = None


@pickled
@dataclass(frozen=True)
class Sublayer:
    """x = (x + post_norm(operation(norm(x)))) * scale."""

    norm: Norm | None
    operation: Attention | GatedDelta | Mlp | Moe
    post_norm: Norm | None = None
    scale: Tensor | None = None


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


def sublayers_of(blocks: Sequence[Block], heads: int, kv_heads: int, head_dim: int) -> list[Sublayer]:
    sublayers = []
    for index, block in enumerate(blocks):
        attention = Attention(
            qkv=block.qkv,
            out=block.out,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            cache=index,
            query_norm=block.query_norm,
            key_norm=block.key_norm,
            window=block.window,
        )
        mlp = Mlp(gate_up=(block.gate, block.up), down=block.down)
        sublayers += [Sublayer(block.attention_norm, attention), Sublayer(block.mlp_norm, mlp)]
    return sublayers
