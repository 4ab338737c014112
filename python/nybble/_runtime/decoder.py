"""A stack of decoder blocks with its KV cache, run by one call into the library."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from nybble import _core
from nybble._ops import weight as _ops
from nybble._core import Error
from nybble._layers.fused import Norm, never_compiled, projection, refuse_gradients

_CALL_TOKENS = 8192  # Prompts share a call up to this many, which bounds the workspace.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # cuDNN compiles.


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


class Decoder:
    """Runs `blocks` and then `norm` on hidden states, for `sequences` sequences at once.

    `cos` and `sin` are [capacity, head_dim / 2], where the capacity is the most tokens in a sequence. The
    layers are used where they are: make a new decoder after moving or replacing them.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        *,
        heads: int,
        kv_heads: int,
        cos: Tensor,
        sin: Tensor,
        adjacent_pairs: bool = False,
        norm: Norm | None = None,
        sequences: int = 1,
    ) -> None:
        if not blocks or min(sequences, kv_heads) < 1 or cos.dim() != 2 or cos.shape != sin.shape:
            raise Error(
                "expected blocks, sequences, KV heads and two tables of one shape; "
                f"found {len(blocks)}, {sequences}, {kv_heads}, {list(cos.shape)} and {list(sin.shape)}"
            )
        like = blocks[0].attention_norm.weight.detach()
        capacity, head_dim = len(cos), 2 * cos.shape[1]
        cos, sin = (
            table.detach().to(like.device, torch.float32, copy=True).contiguous() for table in (cos, sin)
        )
        self._attention = heads, kv_heads, head_dim, sequences, capacity, cos, sin, adjacent_pairs
        self._cache = like.new_empty(len(blocks), 2, sequences, kv_heads, capacity, head_dim)
        self._positions = like.new_zeros(sequences, dtype=torch.int32)
        self._longest, self._norm, self._windows = 0, norm, [block.window for block in blocks]
        part = partial(projection, dtype=like.dtype)
        self._blocks: list[tuple[object, ...]] = [
            (
                *(b.attention_norm, [part(layer) for layer in b.qkv], b.query_norm, b.key_norm, part(b.out)),
                *(b.mlp_norm, part(b.gate), part(b.up), part(b.down), b.window, *cache),
            )
            for b, cache in zip(blocks, self._cache, strict=True)
        ]

    @classmethod
    def from_model(cls, model: nn.Module, *, capacity: int, sequences: int = 1) -> Self:
        """For the blocks and the final norm of a Transformers Llama, Qwen2, Qwen3 or Mistral."""
        from nybble._runtime.families import decoder_arguments

        return cls(**decoder_arguments(model, capacity), sequences=sequences)

    @never_compiled
    def prefill(self, prompts: Sequence[Tensor]) -> list[Tensor]:
        """Starts each sequence anew from its [tokens, width] hidden states, and returns their outputs."""
        refuse_gradients(*prompts)
        lengths, capacity = (
            [len(prompt) if prompt.dim() == 2 else 0 for prompt in prompts],
            self._attention[4],
        )
        if len(lengths) != len(self._positions) or not all(1 <= length <= capacity for length in lengths):
            raise Error(
                f"expected {len(self._positions)} prompts of [1 to {capacity}, width], "
                f"found {[list(prompt.shape) for prompt in prompts]}"
            )
        self._positions.copy_(torch.tensor(lengths, device="cpu"))
        self._longest = max(lengths)
        outputs: list[Tensor] = []
        while (first := len(outputs)) < len(prompts):
            end = first + 1
            while end < len(prompts) and sum(lengths[first : end + 1]) <= _CALL_TOKENS:
                end += 1
            outputs += self._run_prompts(first, prompts[first:end])
        return outputs

    @never_compiled
    def step(self, x: Tensor) -> Tensor:
        """Appends one token to each sequence; `x` is [sequences, width]. A CUDA graph can capture this."""
        refuse_gradients(x)
        if x.dim() != 2 or len(x) != len(self._positions):
            raise Error(f"expected an input of [{len(self._positions)}, width], found {list(x.shape)}")
        if self._longest >= self._attention[4]:
            raise Error(f"expected room for another token, found a full cache of {self._longest}")
        y = self._run(x, self._positions, None)
        self._positions += 1
        self._longest += 1
        return y

    def _run(
        self, x: Tensor, positions: Tensor, prompt: tuple[Tensor, Tensor, Callable[[int], Tensor]] | None
    ) -> Tensor:
        y = x.new_empty(x.shape)
        arguments = _ops.as_rows(x), self._blocks, self._attention, y, positions, self._norm, prompt
        _ops.with_workspace(_core.run_decoder, x, *arguments)
        return y

    def _run_prompts(self, first: int, prompts: Sequence[Tensor]) -> Sequence[Tensor]:
        lengths = [len(prompt) for prompt in prompts]
        x = torch.cat(list(prompts)) if len(prompts) > 1 else prompts[0]
        arange = partial(torch.arange, dtype=torch.int32, device=x.device)
        positions = torch.cat([arange(length) for length in lengths])
        owners = torch.cat([positions.new_full((length,), first + i) for i, length in enumerate(lengths)])
        heads, _, head_dim = self._attention[:3]
        queries = x.new_empty(len(x), heads * head_dim)

        # Neighbours of equal length attend as one batch.
        runs, token = [], 0
        for length, equal in groupby(lengths):
            count = len(list(equal))
            own = queries[token : token + count * length].view(count, length, heads, head_dim).transpose(1, 2)
            runs.append((own, self._cache[:, :, first : first + count, :, :length]))
            first, token = first + count, token + count * length

        def attend(block: int) -> Tensor:
            parts = [_attend(own, *cache[block], self._windows[block]) for own, cache in runs]  # type: ignore[call-arg]
            return torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()

        with sdpa_kernel(_BACKENDS), torch.autocast(x.device.type, enabled=False):
            return torch.split(self._run(x, positions, (owners, queries, attend)), lengths)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, window: int) -> Tensor:
    count, heads, length, _ = queries.shape
    if 0 < window < length:
        mask = queries.new_ones(length, length, dtype=torch.bool).tril_().triu_(1 - window)
        keys, values = (
            t.repeat_interleave(heads // t.shape[1], 1) for t in (keys, values)
        )  # No fast kernel takes both.
        out = scaled_dot_product_attention(queries, keys, values, mask)
    else:
        out = scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2).reshape(count * length, -1)
