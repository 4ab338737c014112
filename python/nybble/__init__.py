"""Makes, converts and runs NVFP4, MXFP4, MXFP8 and FP8 checkpoints of LLMs."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from nybble._core import Error, set_batch_invariant
from nybble._core import version as __version__

if TYPE_CHECKING:
    from nybble._hf.load import from_pretrained
    from nybble._hf.load_into import load_into
    from nybble._hf.save_module import save
    from nybble._layers.experts import Experts
    from nybble._layers.fused import Norm, fused_linear, gated_rms_norm, rms_norm, sigmoid_gate, silu_product
    from nybble._layers.linear import Linear, QuantizedInput
    from nybble._measure.check import check_layers
    from nybble._ops.gating import Gating
    from nybble._quantize.model import quantize_
    from nybble._runtime.cache import Cache
    from nybble._runtime.decoder import Decoder
    from nybble._runtime.fish import FishDecoder
    from nybble._runtime.generate import generate
    from nybble._runtime.kv_cache import DecoderCache, Pages
    from nybble._runtime.spec import Block

__all__ = [
    "Block",
    "Cache",
    "Decoder",
    "DecoderCache",
    "Error",
    "Experts",
    "FishDecoder",
    "Gating",
    "Linear",
    "Norm",
    "Pages",
    "QuantizedInput",
    "__version__",
    "check_layers",
    "from_pretrained",
    "fused_linear",
    "gated_rms_norm",
    "generate",
    "load_into",
    "quantize_",
    "rms_norm",
    "save",
    "set_batch_invariant",
    "sigmoid_gate",
    "silu_product",
]

# Imported on first use, so that the command's work on files never waits for PyTorch.
_NAMES_BY_MODULE = {
    "_files.unused": ["Unused"],
    "_hf.load": ["from_pretrained"],
    "_hf.load_into": ["load_into"],
    "_hf.llama4": ["Llama4Mixture"],
    "_hf.lora": ["LoraLinear"],
    "_hf.quantizer": ["_Config", "_Quantizer"],
    "_hf.save": ["save_pretrained"],
    "_hf.save_module": ["save"],
    "_layers.experts": ["Experts"],
    "_layers.fused": ["Norm", "fused_linear", "gated_rms_norm", "rms_norm", "sigmoid_gate", "silu_product"],
    "_layers.linear": ["Linear", "QuantizedInput"],
    "_layers.stack": ["Stack"],
    "_measure.check": ["CheckReport", "LayerCheck", "check_layers"],
    "_ops.gating": ["Gating"],
    "_quantize.model": ["quantize_"],
    "_quantize.report": ["LayerReport", "Report"],
    "_runtime.cache": ["Cache"],
    "_runtime.decoder": ["Decoder"],
    "_runtime.fish": ["FishDecoder"],
    "_runtime.generate": ["generate"],
    "_runtime.kv_cache": ["DecoderCache", "Pages"],
    "_runtime.spec": [
        "Attention",
        "Block",
        "GatedDelta",
        "Mlp",
        "Moe",
        "Rotary",
        "Router",
        "SharedExpert",
        "Sublayer",
    ],
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

# The names that are not in __all__ are there for pickles, which name every class of ours as `nybble.X`. Those
# of the first release name these modules instead.
for _name in ("check", "decoder", "fused", "linear", "peft", "report", "save", "stack", "transformers"):
    sys.modules[f"nybble._{_name}"] = sys.modules[__name__]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'nybble' has no attribute '{name}'")
    globals()[name] = getattr(import_module(f"nybble.{_MODULES[name]}"), name)
    import_module("nybble._patches").install()
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
