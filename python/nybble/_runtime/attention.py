"""PyTorch's attention, for prompts that the library has no fast kernel for, and for the masks of images."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from nybble._runtime.kv_cache import DecoderCache
from nybble._runtime.spec import Attention

_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # cuDNN compiles.
_QUERIES = 1024  # At a time, under a mask. One mask for a whole prompt would take quadratic memory.
_FLASH_CHANNELS = 256

_backends_lock = threading.Lock()  # They are a setting of the process, which two threads would not restore.


class Chunk(NamedTuple):
    """Some tokens of one sequence. `masks` has [tokens, end] for attention that is not causal."""

    sequence: int
    start: int
    end: int
    masks: dict[str, Tensor] | None = None


@contextmanager
def attention_settings(device: torch.device) -> Iterator[None]:
    with _backends_lock, sdpa_kernel(_BACKENDS), torch.autocast(device.type, enabled=False):
        yield


def attend(spec: Attention, cache: DecoderCache, chunks: Sequence[Chunk], queries: Tensor) -> Tensor:
    """[tokens, heads * head_dim], like the queries. The chunks' keys and values are in the cache."""
    parts, row = [], 0

    def likeness(item: tuple[int, Chunk]) -> object:
        index, chunk = item
        return index if chunk.masks else (chunk.sequence - index, chunk.start, chunk.end)

    for _, neighbours in groupby(enumerate(chunks), likeness):  # They attend as one batch.
        (_, (sequence, start, end, masks)), *others = neighbours
        count, first = 1 + len(others), max(start + 1 - (spec.window or end), 0)
        own = queries[row : row + count * (end - start)].view(count, -1, spec.heads, spec.head_dim)
        keys, values = (
            part.to(own.dtype)
            for part in cache.between(spec.cache, slice(sequence, sequence + count), first, end)
        )
        mask = masks[spec.kind][:, first:] if masks and spec.kind in masks else None
        parts.append(
            _attend(spec, own.transpose(1, 2), keys, values, mask).transpose(1, 2).flatten(2).flatten(0, 1)
        )
        row += count * (end - start)
    return torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()


def _attend(spec: Attention, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """The queries are those of the last keys."""
    scale, seen = spec.scale or spec.head_dim**-0.5, keys.shape[2]
    if spec.sinks is not None:
        queries, keys, values = _with_sinks(queries, keys, values, spec.sinks.detach().float() / scale)
    is_causal = mask is None and not 0 < spec.window < seen
    has_flash = queries.is_cuda and queries.shape[3] <= _FLASH_CHANNELS
    if is_causal and queries.shape[2] == keys.shape[2] and (has_flash or queries.is_cpu):
        out = scaled_dot_product_attention(
            queries, keys, values, is_causal=True, scale=scale, enable_gqa=True
        )
    elif is_causal and has_flash:
        from torch.nn.attention.bias import causal_lower_right  # It imports the compiler.

        bias = causal_lower_right(queries.shape[2], keys.shape[2])
        out = scaled_dot_product_attention(queries, keys, values, bias, scale=scale, enable_gqa=True)
    else:
        out = _masked(queries, keys, values, scale, spec.window or seen, keys.shape[2] - seen, mask)
    return out[..., : spec.head_dim]


def _with_sinks(
    queries: Tensor, keys: Tensor, values: Tensor, scores: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """A sink becomes a first key with no value. Two more channels carry 16 bits of its score."""
    dim, high = queries.shape[3], scores.to(queries.dtype)
    queries, keys, values = pad(queries, (0, 8)), pad(keys, (0, 8, 1, 0)), pad(values, (0, 8, 1, 0))
    queries[..., dim : dim + 2] = torch.stack([high, (scores - high).to(high)], 1)[:, None]
    keys[:, :, 0, dim : dim + 2] = 1
    return queries, keys, values


def _masked(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int, sinks: int, given: Tensor | None
) -> Tensor:
    """The first `sinks` keys are seen by all."""
    out, (_, heads, length, _) = torch.empty_like(queries), queries.shape
    kept = keys.shape[2] - sinks - length
    for start in range(0, length, _QUERIES):
        end = min(start + _QUERIES, length)
        if given is None:
            first, last = max(kept + start + 1 - window, 0), kept + end
            mask = queries.new_ones(end - start, last - first, dtype=torch.bool)
            mask.tril_(kept + start - first).triu_(kept + start - first + 1 - window)
        else:
            first, last, mask = 0, kept + length, given[start:end]
        k, v = (part[:, :, sinks + first : sinks + last] for part in (keys, values))
        if sinks:
            k, v = (torch.cat([whole[:, :, :sinks], part], 2) for whole, part in ((keys, k), (values, v)))
            mask = pad(mask, (sinks, 0), value=True)
        # No fast kernel takes both a mask and shared heads.
        k, v = (part.repeat_interleave(heads // keys.shape[1], 1) for part in (k, v))
        out[:, :, start:end] = scaled_dot_product_attention(queries[:, :, start:end], k, v, mask, scale=scale)
    return out
