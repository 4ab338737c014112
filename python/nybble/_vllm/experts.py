"""vLLM's routed experts, on packed weights. Routing, shared experts and the sum over ranks stay vLLM's."""

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from nybble import _core
from nybble._base.errors import naming, refuse
from nybble._core import Error
from nybble._files.stored_experts import StoredExperts
from nybble._layers.experts import Experts, with_weighted_inputs
from nybble._ops.gating import Gating
from nybble._vllm.contents import RELOADED, Contents

_NO_GATE = "_no_mul"


def gating_of(layer: Any) -> Gating:
    name, given = layer.activation.value, (layer.swiglu_alpha, layer.swiglu_limit, layer.swiglu_beta)
    if name.endswith(_NO_GATE) and given == (None, None, None):
        return Gating(name.removesuffix(_NO_GATE))
    if name == "swigluoai":
        alpha, limit, shift = (
            a if a is not None else b for a, b in zip(given, (1.702, 7.0, 1.0), strict=True)
        )
        return Gating("silu", alpha, limit, shift)
    if name == "silu" and given[0] is None and given[2] is None:
        return Gating(limit=given[1] or math.inf)
    if name in ("gelu", "gelu_tanh") and given == (None, None, None):
        return Gating(name)
    raise Error(f"expected a gating of silu, gelu, gelu_tanh or swigluoai, found {name} with {given}")


def is_gated(layer: Any) -> bool:
    return not layer.activation.value.endswith(_NO_GATE)


def local_experts(layer: Any) -> range:
    if layer.expert_map is None:
        return range(layer.global_num_experts)
    mine = (layer.expert_map >= 0).nonzero().flatten().tolist()
    if not mine or mine[-1] - mine[0] >= len(mine):
        raise Error(f"expected a run of consecutive experts on each rank, found {mine}")
    return range(mine[0], mine[-1] + 1)


class ExpertsMethod(FusedMoEMethodBase):
    """A subclass says where the weights come from."""

    experts: Experts

    def __init__(self, moe: Any) -> None:
        if get_current_vllm_config().lora_config is not None:
            raise Error("--quantization nybble cannot run a mixture of experts with --enable-lora")
        super().__init__(moe)

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: Any, **__: Any
    ) -> tuple[int, int]:
        return hidden_size, intermediate_size_per_partition

    def create_weights(self, layer: Any, params_dtype: torch.dtype, **_: Any) -> None:
        self._like = torch.empty(0, dtype=params_dtype)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        refuse(RELOADED if hasattr(self, "experts") else "")
        self.experts = self._read(layer)

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
        if layer.apply_router_weight_on_input:
            return with_weighted_inputs(self.experts.forward, x, topk_ids, topk_weights)
        return self.experts.forward(x, topk_ids, topk_weights)

    @abstractmethod
    def _read(self, layer: Any) -> Experts: ...


class StoredExpertsMethod(ExpertsMethod):
    def __init__(self, moe: Any, contents: Contents, owner: str, layers: list[_core.Layer]) -> None:
        super().__init__(moe)
        self.contents, self._owner, self.layers = contents, owner, layers

    def _read(self, layer: Any) -> Experts:
        moe = self.moe
        with naming(self._owner):
            gating, experts = gating_of(layer), local_experts(layer)
        sizes = moe.num_experts, moe.hidden_dim, moe.intermediate_size
        whole = Experts(
            *sizes,
            moe.has_bias,
            format="fp8",
            gating=gating,
            gated=is_gated(layer),
            device="meta",
            dtype=self._like.dtype,
        )
        whole.interleaved = layer.activation.value == "swigluoai"
        stored = StoredExperts(self.contents.source, self._owner, self.layers, whole)
        return stored.fill(self._like.device, experts, moe.tp_rank, moe.tp_size)
