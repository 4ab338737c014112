"""Every change that nybble makes to another library. Each leaves a model without packed layers as it was.

Where a library has a hook, that is used instead: Transformers' registry of quantisers, PEFT's custom modules,
and vLLM's plugins.
"""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache, wraps
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from nybble._base.modules import is_marked_packed
from nybble._layers.experts import holds_packed

# What has been read and tested. Outside these, a patch still applies, with a warning.
VERSIONS = {
    "transformers": ">=5.17,<6",
    "peft": ">=0.22,<1",
    "diffusers": ">=0.43,<1",
    "vllm": ">=0.32,<0.37",
}


def _check_version(package: str) -> None:
    from packaging.specifiers import SpecifierSet  # Each of them depends on it.

    found = sys.modules[package].__version__
    if not SpecifierSet(VERSIONS[package]).contains(found, prereleases=True):
        warnings.warn(
            f"nybble extends {package}{VERSIONS[package]}, and has not been tested with {found}", stacklevel=3
        )


def _patch_saving(package: str, kind: Any) -> None:
    """A quantiser has no say in the files that are written, and a model whose layers were swapped by hand has
    none.
    """
    stock = kind.save_pretrained

    @wraps(stock)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        # With an adapter, Transformers saves only that.
        saves_adapter = package == "transformers" and getattr(model, "_hf_peft_config_loaded", False)
        if not holds_packed(model) or saves_adapter:
            return stock(model, *args, **kwargs)
        from nybble._hf.save import save_packed

        _check_version(package)
        return save_packed(stock, model, *args, **kwargs)

    kind.save_pretrained = save_pretrained


@cache
def _say_once(reason: str) -> None:
    logging.getLogger("nybble").warning(
        "nybble: generating with Transformers, not the fused decoder: %s", reason
    )


def _patch_generate(module: Any) -> None:
    """Transformers takes another loop only as an argument of each call, which pipelines do not pass."""
    stock = module.GenerationMixin.generate

    @wraps(stock)
    def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
        if is_marked_packed(model) and kwargs.pop("fused", os.environ.get("NYBBLE_FUSED") != "0"):
            from nybble._runtime.generate import in_place_of_generate

            if not isinstance(result := in_place_of_generate(model, args, kwargs), str):
                return result
            _say_once(result)
        return stock(model, *args, **kwargs)

    module.GenerationMixin.generate = generate


def _patch_peft(module: Any) -> None:
    """Custom modules are registered on each config, and `load_adapter` makes its config itself."""
    stock = module.LoraModel._prepare_model

    @wraps(stock)
    def prepare_model(tuner: Any, config: Any, model: Any) -> None:
        stock(tuner, config, model)
        if holds_packed(model):
            from nybble._hf.lora import adapt_config

            _check_version("peft")
            adapt_config(config, model)

    module.LoraModel._prepare_model = prepare_model


_PATCHES: dict[str, Callable[[Any], None]] = {
    "transformers.modeling_utils": lambda module: _patch_saving("transformers", module.PreTrainedModel),
    "diffusers.models.modeling_utils": lambda module: _patch_saving("diffusers", module.ModelMixin),
    "transformers.generation.utils": _patch_generate,
    "peft.tuners.lora.model": _patch_peft,
}


class _AfterImport(MetaPathFinder):
    """These libraries take seconds to import, so one that is not in use yet is patched when it is."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in _PATCHES else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            _PATCHES[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec  # type: ignore[no-any-return]


@cache
def install() -> None:
    """The first use of any of nybble's layers or functions calls this."""
    sys.meta_path.insert(0, _AfterImport())
    for name, patch in _PATCHES.items():
        if name in sys.modules:
            patch(sys.modules[name])


@cache
def register_vllm_plugin() -> None:
    """The entry point, which vLLM calls in each of its processes.

    A quantisation has no say in what its loader reads, and never sees the whole model.
    """
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    from nybble._vllm.config import finish_loading, weights_for_loader
    from nybble._vllm.settings import NAME

    stock_weights, stock_load = DefaultModelLoader.get_all_weights, BaseModelLoader.load_model

    @wraps(stock_weights)
    def get_all_weights(loader: Any, model_config: Any, model: Any) -> Any:
        read = weights_for_loader if model_config.quantization == NAME else stock_weights
        return read(loader, model_config, model)

    @wraps(stock_load)
    def load_model(loader: Any, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any) -> Any:
        if model_config.quantization != NAME:
            return stock_load(loader, vllm_config, model_config, *args, **kwargs)
        _check_version("vllm")
        model = stock_load(loader, vllm_config, model_config, *args, **kwargs)
        finish_loading(model, vllm_config, model_config)
        return model

    DefaultModelLoader.get_all_weights, BaseModelLoader.load_model = get_all_weights, load_model
