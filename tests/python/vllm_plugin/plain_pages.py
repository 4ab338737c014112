"""Gives vLLM's CPU workers the cache layout of its GPU backends, so that the fused step can be tested here.

Its own CPU attention packs keys for the CPU's vector units. Workers import this as their extension.
"""

import torch
from torch.nn import functional
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl


class Extension:
    pass


def store(_impl, _layer, key, value, cache, slots):
    real = slots >= 0
    pages, places = slots[real] // cache.shape[2], slots[real] % cache.shape[2]
    cache[pages, :, places] = torch.cat([key, value], -1)[: len(slots)][real]


def attend(impl, layer, query, _key, _value, cache, metadata, output, **_):
    if metadata is None:
        return output
    starts = metadata.query_start_loc.tolist()
    for first, end, length, pages in zip(
        starts, starts[1:], metadata.seq_lens, metadata.block_table, strict=False
    ):
        seen = torch.arange(length)
        both = cache[pages[seen // cache.shape[2]], :, seen % cache.shape[2]].float().nan_to_num()
        keys, values = both.repeat_interleave(impl.num_heads // impl.num_kv_heads, 1).chunk(2, -1)
        ages = seen[length - (end - first) :, None] - seen
        scores = torch.einsum("qhd,khd->hqk", query[first:end].float(), keys) * impl.scale
        scores.masked_fill_((ages < 0) | (ages >= (layer.sliding_window or length)), -torch.inf)
        scores = functional.pad(scores, (0, 1), value=-torch.inf)
        if impl.sinks is not None:
            scores[..., -1] = impl.sinks[:, None]
        output[first:end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :-1], values)
    return output


def run_delta(layer, metadata, *operands, stock=gdn_attention._cpu_gdn_attention_nonspec):
    """Its states are [key][value], and the GPU's [value][key]."""
    states, slots = layer.kv_cache[1], metadata.non_spec_state_indices_tensor
    states[slots] = states[slots].mT
    stock(layer, metadata, *operands)
    states[slots] = states[slots].mT


def keep_weight(layer, remove_weight):
    layer.cpu_linear = functional.linear


CPUAttentionBackend.get_name = staticmethod(lambda: "TRITON_ATTN")
CPUAttentionBackendImpl.do_kv_cache_update, CPUAttentionBackendImpl.forward = store, attend
utils.dispatch_cpu_unquantized_gemm = keep_weight
gdn_attention._cpu_gdn_attention_nonspec = run_delta
torch.cpu._is_avx512_bf16_supported = lambda: False  # With it, the convolution's weights are packed too.
