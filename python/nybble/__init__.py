"""Makes, converts and runs NVFP4, MXFP4, MXFP8 and FP8 checkpoints of LLMs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nybble._core import Error, set_batch_invariant
from nybble._core import version as __version__

if TYPE_CHECKING:
    from nybble._measure.check import check_layers
    from nybble._runtime.decoder import Block, Decoder
    from nybble._layers.experts import Experts
    from nybble._layers.fused import Norm, fused_linear, gated_rms_norm, rms_norm, sigmoid_gate, silu_product
    from nybble._ops.gating import Gating
    from nybble._runtime.generate import generate
    from nybble._layers.linear import Linear, QuantizedInput
    from nybble._hf.load_into import load_into
    from nybble._quantize.model import quantize_
    from nybble._hf.load import from_pretrained

__all__ = [
    "Block",
    "Decoder",
    "Error",
    "Experts",
    "Gating",
    "Linear",
    "Norm",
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
    "set_batch_invariant",
    "sigmoid_gate",
    "silu_product",
]

# Imported on first use, so that the command's work on files never waits for PyTorch.
_MODULES = {
    "Linear": "._linear",
    "QuantizedInput": "._linear",
    "Experts": "._experts",
    "Gating": "._gating",
    "check_layers": "._check",
    "quantize_": "._quantize",
    "from_pretrained": "._transformers",
    "load_into": "._load_into",
    "generate": "._generate",
    "Block": "._decoder",
    "Decoder": "._decoder",
} | dict.fromkeys(
    ("Norm", "fused_linear", "gated_rms_norm", "rms_norm", "sigmoid_gate", "silu_product"), "._fused"
)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'nybble' has no attribute '{name}'")
    globals()[name] = getattr(import_module(_MODULES[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
