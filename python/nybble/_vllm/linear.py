"""vLLM's linear layers and output head, on packed weights."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from nybble import _core
from nybble._base.errors import naming
from nybble._core import Error
from nybble._files.shards import Shard, Stored, sizes_of
from nybble._ops.dispatcher import register
from nybble._vllm.contents import Contents

# vLLM keeps compiled graphs on disk, and checks none of their constants. So a graph holds nothing of a
# layer but a tensor, by whose address the operation finds the rest.
_shards: WeakValueDictionary[int, Shard] = WeakValueDictionary()


def _run(x: Tensor, handle: Tensor, with_bias: bool, outputs: int) -> Tensor:
    return _shards[handle.data_ptr()].forward(x, with_bias)


def _fake_run(x: Tensor, handle: Tensor, with_bias: bool, outputs: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], outputs))


register("_shard(Tensor x, Tensor handle, bool with_bias, int outputs) -> Tensor", _run, _fake_run)


class LinearMethod(LinearMethodBase):
    def __init__(self, contents: Contents, parts: list[Stored]) -> None:
        self.contents, self.parts = contents, parts
        self.has_adapters = get_current_vllm_config().lora_config is not None
        self.mlp: list[nn.Module] = []  # The owner of a SwiGLU that follows this layer, if it may be fused.

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        weight_loader: Any,
        **_: Any,
    ) -> None:
        self._cols, self._all_cols = input_size_per_partition, input_size
        # The layer's own loader deals the row numbers as it would a bias.
        self._numbers = nn.Parameter(
            torch.zeros(sum(output_partition_sizes), dtype=torch.int32, device="cpu"), False
        )
        vars(self._numbers)["output_dim"] = 0

        def load(_: Tensor, stand_in: Tensor, *shard: Any, **options: Any) -> None:
            is_intact = stand_in.dtype == torch.int32 and stand_in.shape[1:] == (input_size,)
            if not is_intact or not torch.equal(stand_in[:, 0], stand_in[:, -1]):
                raise Error(
                    f"{layer.prefix}: expected a weight of {input_size} columns whose values the model "
                    f"leaves alone as it loads, found {stand_in.dtype} {list(stand_in.shape)}"
                )
            self.contents.received(stand_in[:, 0])
            weight_loader(self._numbers, stand_in[:, 0], *shard, **options)

        # Models ask a weight for its type and device. Arithmetic on this one fails for its shape.
        layer.weight = nn.Parameter(torch.zeros(1, 1, dtype=params_dtype), False)
        vars(layer.weight).update(output_dim=0, input_dim=1, weight_loader=load)

    def tie_weights(self, layer: nn.Module, embed_tokens: nn.Module) -> nn.Module:
        """A packed head is its own weight."""
        return layer

    def process_weights_after_loading(self, layer: Any) -> None:
        numbers, like = self._numbers.data, layer.weight
        if isinstance(layer, ParallelLMHead):  # The logits of its padding are dropped.
            numbers = numbers.where(numbers > 0, numbers.max())
        first = 0 if self._cols == self._all_cols else layer.tp_rank * self._cols
        with naming(layer.prefix):
            parts = self.contents.rows_of(numbers)
            self.contents.check_arrivals()
            for stored, _ in parts:
                self._check(layer, stored)
            shard = Shard(
                self.contents.source, parts, range(first, first + self._cols), like.dtype, like.device
            )
        if self.mlp and shard.end_in_swiglu():
            self.mlp[0].act_fn = nn.Identity()
        layer.register_buffer("nybble_handle", like.new_empty(1), persistent=False)
        _shards[layer.nybble_handle.data_ptr()] = self._shard = shard
        self._outputs = shard.out_features

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y: Tensor = torch.ops.nybble._shard(x, layer.nybble_handle, bias is not None, self._outputs)
        return y

    def _check(self, layer: Any, stored: Stored) -> None:
        if sizes_of(stored)[1] != self._all_cols:
            raise Error(f"expected a weight of {self._all_cols} columns, found {sizes_of(stored)[1]}")
        if isinstance(stored, _core.Layer) and stored.bias is not None:
            if layer.bias is None:
                raise Error(f"expected a bias in the model's layer for {stored.bias.name}, found none")
            if stored.output_block and getattr(layer, "skip_bias_add", False):
                raise Error("expected a layer that adds its own bias under an output transform")


def fuse_activations(model: nn.Module) -> None:
    """An adapter adds to gate and up before their SwiGLU, which must then stay apart."""
    for module in model.modules():
        children = dict(module.named_children())
        if children.keys() == {"gate_up_proj", "act_fn", "down_proj"} and type(module.act_fn) is SiluAndMul:
            method = getattr(module.gate_up_proj, "quant_method", None)
            if isinstance(method, LinearMethod) and not method.has_adapters:
                method.mlp = [module]
