"""Decode batches on the fused decoder, over vLLM's caches.

vLLM's CUDA graphs record one call and replay it for other requests. So nothing here depends on more than the
shapes and the longest query, and all else is read on the device.
"""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from nybble import _core
from nybble._core import Error
from nybble._layers.experts import Experts
from nybble._vllm.angles import Angles
from nybble._vllm.families import sublayers_of
from nybble._vllm.parts import Parts


def _converted(layer: Any) -> Any:
    return layer.layer() if isinstance(layer, Experts) else layer


class Step:
    """The constructor raises Error, with the reason, for a model that the decoder cannot run."""

    def __init__(self, body: Any, config: Any) -> None:
        self._body, self._group = body, get_tp_group()
        dtype, shared_rotary = config.model_config.dtype, body._modules.get("rotary_emb")
        self._parts = parts = Parts(dtype, self._group.rank_in_group, self._group.world_size, shared_rotary)
        sublayers, norm = sublayers_of(parts, body), parts.norm(body.norm)
        drafts = config.speculative_config.num_speculative_tokens if config.speculative_config else 0
        if parts.delta_layers and (drafts or getattr(config.cache_config, "use_replayssm", False)):
            raise Error(
                "expected one state for each gated delta net, found speculative decoding or ReplaySSM"
            )
        if not parts.attention_layers:
            raise Error("expected a model with attention, found none")
        self._max_query = 1 + drafts
        self._max_rows = max(
            config.scheduler_config.max_num_seqs * self._max_query,
            config.compilation_config.max_cudagraph_capture_size or 0,
        )
        positions = config.model_config.max_model_len
        self._angles = [Angles(module, positions, self._max_rows) for module in parts.rotaries]
        rotary = {str(index): angles.rotary for index, angles in enumerate(self._angles)}
        self._model = _core.Model(sublayers, norm, rotary, norm.weight, _converted)
        self._sequences = torch.arange(self._max_rows, dtype=torch.int32, device=norm.weight.device)

    def takes(self, metadata: Any, rows: int) -> bool:
        """Whether this is a batch of steps, or of drafts to verify. The profiling run has no metadata."""
        if not isinstance(metadata, dict) or rows > self._max_rows:
            return False
        first = metadata.get(self._parts.attention_layers[0].layer_name)
        if first is None or first.max_query_len > self._max_query or first.causal is not True:
            return False
        return not self._parts.delta_layers or len(first.seq_lens) == rows

    def side(self, x: Tensor, ids: Tensor | None, looked_up: Tensor | None) -> Tensor | None:
        """Gemma 4's embeddings for each block, side by side. vLLM gives `ids`, or has looked them up."""
        if not getattr(self._body, "hidden_size_per_layer_input", 0):
            return None
        if ids is not None:
            looked_up = self._body.get_per_layer_inputs(ids)
        return self._body.project_per_layer_inputs(x, looked_up).flatten(1)  # type: ignore[no-any-return]

    def run(self, context: Any, x: Tensor, positions: Tensor, side: Tensor | None) -> Tensor:
        metadata, name, rows = context.attn_metadata, self._parts.attention_layers[0].layer_name, len(x)
        first = metadata[name]
        is_padding, sequences = context.slot_mapping[name][:rows] < 0, len(first.seq_lens)
        # A length below zero makes the decoder store nothing. vLLM's own lengths count the new tokens.
        if first.max_query_len == 1 and sequences == rows:
            batch, lengths = None, (first.seq_lens - 1).masked_fill_(is_padding, -1)
        else:
            starts = first.query_start_loc[: sequences + 1]
            batch = starts, self._sequences[:sequences]
            lengths = (first.seq_lens - starts.diff()).masked_fill_(is_padding[starts[:-1] % rows], -1)
        for angles in self._angles:
            angles.look_up(positions)
        y, all_reduce = torch.empty_like(x), self._group.all_reduce if self._group.world_size > 1 else None
        self._model.run(self._cache(metadata, lengths), x, y, side, batch, None, all_reduce)
        return y.masked_fill_(is_padding[:, None], 0)  # They are NaN, and vLLM samples them as it warms up.

    def _cache(self, metadata: dict[str, Any], lengths: Tensor) -> _core.Cache:
        """It is found anew for each call, since vLLM binds its caches late and more than once."""
        sequences = len(lengths)
        pages = [
            _pages_of(layer, metadata[layer.layer_name], sequences) for layer in self._parts.attention_layers
        ]
        states = [_states_of(layer, metadata[layer.prefix], sequences) for layer in self._parts.delta_layers]
        capacity = min(keys.shape[2] * table.shape[1] for keys, _, table in pages)
        return _core.Cache(pages, states, lengths, capacity)


def _pages_of(layer: Any, metadata: Any, sequences: int) -> tuple[Tensor, Tensor, Tensor]:
    cache, width = layer.kv_cache, layer.head_size
    if cache.dim() != 4 or (cache.shape[1], cache.shape[3]) != (layer.num_kv_heads, 2 * width):
        raise Error(f"expected a KV cache of [pages, heads, tokens, 2 x {width}], found {list(cache.shape)}")
    return cache[..., :width], cache[..., width:], metadata.block_table[:sequences].contiguous()


def _states_of(layer: nn.Module, metadata: Any, sequences: int) -> tuple[Tensor, Tensor, Tensor]:
    inputs, states = layer.kv_cache  # type: ignore[misc]
    slots = metadata.non_spec_state_indices_tensor[:sequences].contiguous()
    return states, inputs.mT if is_conv_state_dim_first() else inputs, slots
