"""PEFT's LoRA adapters on packed layers."""

from typing import Any

from peft.tuners import lora, tuners_utils

from nybble._base.modules import pickled
from nybble._core import Error
from nybble._layers.linear import Linear


@pickled
class LoraLinear(lora.Linear):
    def merge(self, *args: Any, **kwargs: Any) -> None:
        raise Error(
            "expected a dense weight to merge an adapter into, found a packed one, whose rounding would lose "
            "it: keep the adapter apart, or merge it into `nybble convert --to bf16` of the model"
        )


def adapt_config(config: Any, model: Any) -> None:
    """PEFT knows layers by their class, both to wrap them and to spell out "all-linear"."""
    if Linear not in (config._custom_modules or {}):
        config._register_custom_module({Linear: LoraLinear})
    if str(config.target_modules).lower() == "all-linear":
        tuners_utils._maybe_include_all_linear_layers(config, model)
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        config.target_modules |= {
            name
            for name, module in model.named_modules()
            if isinstance(module, Linear) and module is not head and not name.endswith(".base_layer")
        }
