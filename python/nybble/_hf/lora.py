"""Lets PEFT put LoRA adapters on packed layers. Importing this attaches it.

PEFT knows layers by their class and has no registry for others, so two of its functions are wrapped.
"""

from typing import Any

from peft.tuners import lora, tuners_utils
from peft.tuners.lora import model as lora_model
from torch import nn

from nybble._core import Error
from nybble._layers.linear import Linear


class LoraLinear(lora.Linear):
    def merge(self, *args: Any, **kwargs: Any) -> None:
        raise Error(
            "expected a dense weight to merge an adapter into, found a packed one, whose rounding would lose "
            "it: keep the adapter apart, or merge it into `nybble convert --to bf16` of the model"
        )


def _dispatch(target: nn.Module, adapter_name: str, **options: Any) -> Any:
    base = target.get_base_layer() if isinstance(target, tuners_utils.BaseTunerLayer) else target
    return (LoraLinear if isinstance(base, Linear) else _their_dispatch)(target, adapter_name, **options)


def _all_linear(config: Any, model: Any) -> Any:
    asked = getattr(config, "target_modules", None)
    config = _their_all_linear(config, model)
    if isinstance(asked, str) and asked.lower() == "all-linear":
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        config.target_modules |= {
            name
            for name, module in model.named_modules()
            if isinstance(module, Linear) and module is not head and not name.endswith(".base_layer")
        }
    return config


_their_dispatch: Any = vars(lora_model)["dispatch_default"]
_their_all_linear = tuners_utils._maybe_include_all_linear_layers
vars(lora_model)["dispatch_default"] = _dispatch
vars(tuners_utils)["_maybe_include_all_linear_layers"] = _all_linear
