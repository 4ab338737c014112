"""What vLLM knows as the quantisation "nybble". Importing this registers it."""

from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers import quantization
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.platforms import current_platform

from nybble._core import Error
from nybble._vllm.contents import Contents
from nybble._vllm.experts import ExpertsMethod
from nybble._vllm.linear import LinearMethod, fuse_activations

NAME, _PAROQUANT = "nybble", "paroquant_mxfp4"
_MERGED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


@quantization.register_quantization_config(NAME)
class Config(QuantizationConfig):
    """The files say which layers are packed, and how, so nothing is taken from `quantization_config`."""

    _mapper: Any = None
    _contents: Contents | None = None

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
        return cls()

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
        contents = self._open()
        if isinstance(layer, RoutedExperts):
            found = contents.experts.get(prefix)
            return ExpertsMethod(layer.moe_config, contents, *found) if found else None
        if isinstance(layer, LinearBase | ParallelLMHead):
            stem, dot, leaf = prefix.rpartition(".")
            leaves = (_MERGED | self.packed_modules_mapping).get(leaf, [])
            if parts := contents.parts([prefix]) or contents.parts([stem + dot + part for part in leaves]):
                return LinearMethod(contents, parts)
        if isinstance(layer, Attention) and contents.cache_scales:
            return BaseKVCacheMethod(self)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    def _open(self) -> Contents:
        """In the worker, as it builds the model."""
        if self._contents is None:
            if current_platform.is_cpu():
                torch.cpu._init_amx()  # vLLM's attention counts on a dense layer having asked Linux for AMX.
            config = get_current_vllm_config()
            options = dict(config.additional_config.get(NAME, {}))
            activations = options.pop("activations", "auto")
            if options:
                raise Error(f'expected only "activations" in additional_config, found {sorted(options)}')
            self._contents = Contents(
                *self._model, config.load_config.download_dir, activations, self._mapper
            )
        return self._contents

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_contents": None}


def weights_for_loader(loader: Any, model_config: Any, model: nn.Module) -> Any:
    """What vLLM's loader reads in place of the files."""
    found = (getattr(module, "quant_method", None) for module in model.modules())
    methods = [method for method in found if isinstance(method, LinearMethod | ExpertsMethod)]
    fuse_activations(model)
    place = model_config.model, model_config.revision, loader.load_config.download_dir
    contents = methods[0].contents if methods else Contents(*place, "auto", None)
    taken = [part for method in methods if isinstance(method, LinearMethod) for part in method.parts]
    in_experts = {
        layer.module for method in methods if isinstance(method, ExpertsMethod) for layer in method.layers
    }
    return contents.for_loader(model, taken, in_experts, model_config.dtype)
