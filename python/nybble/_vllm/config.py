"""What vLLM knows as the quantisation "nybble". Importing this registers it."""

from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers import quantization
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.platforms import current_platform

from nybble import _core
from nybble._base.errors import refuse
from nybble._vllm.contents import RELOADED, Contents
from nybble._vllm.dummy import Draws, DummyExperts, DummyLinear
from nybble._vllm.experts import StoredExpertsMethod
from nybble._vllm.linear import StoredLinear
from nybble._vllm.routes import add_fused_route
from nybble._vllm.settings import NAME, Options, check_engine, is_dummy, options_of
from nybble._vllm.swiglu import fuse_swiglu

_PAROQUANT = "paroquant_mxfp4"
_MERGED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


class _CacheScales(BaseKVCacheMethod):
    """It sets them itself, since vLLM's loader finds no name for those of latent attention."""

    def __init__(self, config: QuantizationConfig, contents: Contents, prefix: str) -> None:
        super().__init__(config)
        self._contents, self._prefix = contents, prefix

    def create_weights(self, layer: nn.Module) -> None:
        super().create_weights(layer)
        for name, scale in self._contents.take_cache_scales(self._prefix).items():
            layer.get_parameter(name).data.fill_(scale)


@quantization.register_quantization_config(NAME)
class Config(QuantizationConfig):
    """The files say which layers are packed, and how, so `quantization_config` serves only dummy weights."""

    _mapper: Any = None
    _weights: Contents | Draws | None = None
    _stated: dict[str, Any] | None = None

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Config":
        own = cls()
        own._stated = config
        return own

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        is_orphan = hf_quant_cfg.get("quant_method") == _PAROQUANT and user_quant is None
        if user_quant == NAME or (is_orphan and _PAROQUANT not in quantization.QUANTIZATION_METHODS):
            return NAME
        return None

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        self._model = model_name, revision

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self._mapper = hf_to_vllm_mapper

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        weights = self._open()
        stem, dot, leaf = prefix.rpartition(".")
        merged = [stem + dot + part for part in (_MERGED | self.packed_modules_mapping).get(leaf, [])]
        method = (
            _dummy_method(weights, layer, [prefix, *merged])
            if isinstance(weights, Draws)
            else self._stored_method(weights, layer, prefix, merged)
        )
        return method or (UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None)

    def _stored_method(self, contents: Contents, layer: nn.Module, prefix: str, merged: list[str]) -> Any:
        if isinstance(layer, RoutedExperts):
            found = contents.experts.get(prefix)
            return StoredExpertsMethod(layer.moe_config, contents, *found) if found else None
        if isinstance(layer, LinearBase | ParallelLMHead):
            parts = contents.parts([prefix]) or contents.parts(merged)
            return StoredLinear(contents, parts) if parts else None
        has_scales = isinstance(layer, Attention | MLAAttention) and contents.has_cache_scales
        return _CacheScales(self, contents, prefix) if has_scales else None

    def _open(self) -> Contents | Draws:
        """In the worker, as it builds the model."""
        if self._weights is None:
            if current_platform.is_cpu():
                torch.cpu._init_amx()  # vLLM's attention counts on a dense layer having asked Linux for AMX.
            if envs.VLLM_BATCH_INVARIANT:
                _core.set_batch_invariant(True)
            config = get_current_vllm_config()
            check_engine(config)
            options, cache = options_of(config), config.load_config.download_dir
            self._weights = (
                Draws(self._stated or {}, options)
                if is_dummy(config)
                else Contents(*self._model, cache, options, self._mapper)
            )
        return self._weights

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_weights": None}


def _dummy_method(draws: Draws, layer: Any, names: list[str]) -> Any:
    if not all(map(draws.packs, names)):
        return None
    if isinstance(layer, RoutedExperts):
        return DummyExperts(layer.moe_config, draws)
    return DummyLinear(draws) if isinstance(layer, LinearBase) else None


def weights_for_loader(loader: Any, model_config: Any, model: Any) -> Any:
    """What vLLM's loader reads in place of the files."""
    refuse(RELOADED if getattr(model, "has_nybble_weights", False) else "")
    model.has_nybble_weights = True
    methods: Any = {module: getattr(module, "quant_method", None) for module in model.modules()}
    linears = {module: method for module, method in methods.items() if isinstance(method, StoredLinear)}
    experts = [method for method in methods.values() if isinstance(method, StoredExpertsMethod)]
    for module, method in linears.items():
        method.take_stand_ins(module)
    place = model_config.model, model_config.revision, loader.load_config.download_dir
    ours: list[Any] = [*linears.values(), *experts]
    contents = ours[0].contents if ours else Contents(*place, Options("auto", 0), None)
    taken = [part for method in linears.values() for part in method.parts]
    in_experts = {layer.module for method in experts for layer in method.layers}
    mixtures = sum(isinstance(module, RoutedExperts) for module in methods)
    lacks_experts = model_config.runner_type != "draft" and len(experts) < max(mixtures, 1)
    return contents.for_loader(model, taken, in_experts, lacks_experts, model_config.dtype)


def finish_loading(model: nn.Module, config: Any, model_config: Any) -> None:
    if config.lora_config is None:  # An adapter adds to gate and up before their SwiGLU.
        fuse_swiglu(model)
    if model_config.runner_type != "draft":  # A drafter's batches have rejected tokens between the others.
        add_fused_route(model, config)
