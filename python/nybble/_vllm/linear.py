"""vLLM's linear layers and output head, on packed weights."""

from abc import abstractmethod
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from nybble import _core
from nybble._base.errors import naming, refuse
from nybble._core import Error
from nybble._files.shards import Shard, Stored, sizes_of
from nybble._ops.dispatcher import register
from nybble._vllm.contents import RELOADED, Contents

# vLLM keeps compiled graphs on disk, and checks none of their constants. So a graph holds nothing of a
# layer but a tensor, by whose address the operation finds the rest.
_shards: WeakValueDictionary[int, Shard] = WeakValueDictionary()


def _run(x: Tensor, handle: Tensor, with_bias: bool, outputs: int) -> Tensor:
    return _shards[handle.data_ptr()].forward(x, with_bias)


def _fake_run(x: Tensor, handle: Tensor, with_bias: bool, outputs: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], outputs))


register("_shard(Tensor x, Tensor handle, bool with_bias, int outputs) -> Tensor", _run, _fake_run)


class LinearMethod(LinearMethodBase):
    """A subclass says where the weights come from."""

    shard: Shard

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
        self._rows, self._cols, self._all_cols = output_partition_sizes, input_size_per_partition, input_size
        # Models ask a weight for its type and device. Arithmetic on this one fails for its shape.
        layer.weight = nn.Parameter(torch.zeros(1, 1, dtype=params_dtype), False)
        vars(layer.weight).update(output_dim=0, input_dim=1, weight_loader=weight_loader)

    def tie_weights(self, layer: nn.Module, embed_tokens: nn.Module) -> nn.Module:
        """A packed head is its own weight."""
        return layer

    def process_weights_after_loading(self, layer: Any) -> None:
        with naming(layer.prefix):
            refuse(RELOADED if hasattr(self, "shard") else "")
            self.shard = self._read(layer)
        layer.register_buffer("nybble_handle", layer.weight.new_empty(1), persistent=False)
        _shards[layer.nybble_handle.data_ptr()] = self.shard

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y: Tensor = torch.ops.nybble._shard(x, layer.nybble_handle, bias is not None, self.shard.out_features)
        return y

    @abstractmethod
    def _read(self, layer: Any) -> Shard: ...


class StoredLinear(LinearMethod):
    def __init__(self, contents: Contents, parts: list[Stored]) -> None:
        self.contents, self.parts = contents, parts

    def take_stand_ins(self, layer: Any) -> None:
        """The layer's loader deals the row numbers as it would a bias. Mamba's mixers have their own."""
        self._numbers = nn.Parameter(torch.zeros(sum(self._rows), dtype=torch.int32, device="cpu"), False)
        vars(self._numbers)["output_dim"] = 0
        deal = layer.weight.weight_loader

        def load(_: Tensor, stand_in: Tensor, *shard: Any, **options: Any) -> None:
            is_intact = stand_in.dtype == torch.int32 and stand_in.shape[1:] == (self._all_cols,)
            if not is_intact or not torch.equal(stand_in[:, 0], stand_in[:, -1]):
                raise Error(
                    f"{layer.prefix}: expected a weight of {self._all_cols} columns whose values the model "
                    f"leaves alone as it loads, found {stand_in.dtype} {list(stand_in.shape)}"
                )
            self.contents.received(stand_in[:, 0])
            deal(self._numbers, stand_in[:, 0], *shard, **options)

        layer.weight.weight_loader = load

    def _read(self, layer: Any) -> Shard:
        numbers, like = self._numbers.data, layer.weight
        if isinstance(layer, ParallelLMHead):  # The logits of its padding are dropped.
            numbers = numbers.where(numbers > 0, numbers.max())
        first = 0 if self._cols == self._all_cols else layer.tp_rank * self._cols
        parts = self.contents.rows_of(numbers)
        self.contents.check_arrivals()
        for stored, _ in parts:
            self._check(layer, stored)
        # Latent attention gets this layer's weight by multiplying an identity, which must not be rounded.
        source = self.contents.source.exact() if layer.prefix.endswith("kv_b_proj") else self.contents.source
        return Shard.read(source, parts, range(first, first + self._cols), like.dtype, like.device)

    def _check(self, layer: Any, stored: Stored) -> None:
        if sizes_of(stored)[1] != self._all_cols:
            raise Error(f"expected a weight of {self._all_cols} columns, found {sizes_of(stored)[1]}")
        if isinstance(stored, _core.Layer) and stored.bias is not None:
            if layer.bias is None:
                raise Error(f"expected a bias in the model's layer for {stored.bias.name}, found none")
            if stored.output_block and getattr(layer, "skip_bias_add", False):
                raise Error("expected a layer that adds its own bias under an output transform")
