"""A prompt's attention, which is PyTorch's. That of a single token is the library's own."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # cuDNN compiles.
_QUERIES = 1024  # At a time, under a mask. One mask for a whole prompt would take quadratic memory.


_backends_lock = threading.Lock()  # They are a setting of the process, which two threads would not restore.


class PromptAttention:
    """`cache` is [blocks, 2, sequences, KV heads, capacity, head_dim], from the first prompt's on.

    Each prompt follows `kept` tokens that are there already.
    """

    def __init__(self, cache: Tensor, lengths: list[int], heads: int, kept: int) -> None:
        head_dim = cache.shape[-1]
        self.queries = cache.new_empty(sum(lengths), heads * head_dim)
        self._batches: list[tuple[Tensor, Tensor]] = []  # Neighbours of equal length attend as one.
        sequence = token = 0
        for length, equal in groupby(lengths):
            count = len(list(equal))
            own = (
                self.queries[token : token + count * length]
                .view(count, length, heads, head_dim)
                .transpose(1, 2)
            )
            self._batches.append((own, cache[:, :, sequence : sequence + count, :, : kept + length]))
            sequence, token = sequence + count, token + count * length

    @contextmanager
    def settings(self) -> Iterator[None]:
        with _backends_lock, sdpa_kernel(_BACKENDS), torch.autocast(self.queries.device.type, enabled=False):
            yield

    def of_block(self, index: int, window: int) -> Tensor:
        """[tokens, heads * head_dim], once the block has written its queries, keys and values."""
        parts = []
        for queries, cache in self._batches:
            keys, values = cache[index]
            if 0 < window < keys.shape[2] or queries.shape[2] < keys.shape[2]:
                out = _masked(queries, keys, values, window or keys.shape[2])
            else:
                out = scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
            parts.append(out.transpose(1, 2).reshape(-1, self.queries.shape[1]))
        return torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()


def _masked(queries: Tensor, keys: Tensor, values: Tensor, window: int) -> Tensor:
    """The queries are those of the last keys."""
    out, (_, heads, length, _) = torch.empty_like(queries), queries.shape
    kept = keys.shape[2] - length
    for start in range(0, length, _QUERIES):
        end, first_key = min(start + _QUERIES, length), max(kept + start + 1 - window, 0)
        diagonal = kept + start - first_key
        mask = queries.new_ones(end - start, kept + end - first_key, dtype=torch.bool)
        mask.tril_(diagonal).triu_(diagonal + 1 - window)
        # No fast kernel takes both a mask and shared heads.
        k, v = (
            part[:, :, first_key : kept + end].repeat_interleave(heads // keys.shape[1], 1)
            for part in (keys, values)
        )
        out[:, :, start:end] = scaled_dot_product_attention(queries[:, :, start:end], k, v, mask)
    return out
