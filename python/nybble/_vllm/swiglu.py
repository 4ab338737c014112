"""Which of vLLM's MLPs are just down(act(gate_up(x))). Falcon-H1's looks the same, but scales its gate."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul

from nybble._vllm.linear import LinearMethod

_KNOWN = {
    f"{family}MLP"
    for family in ("Llama", "Mistral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe", "Glm4Moe", "DeepseekV2")
} | {"Gemma3MLP", "Gemma4MLP"}


class _Done(nn.Module):
    """In the place of a SwiGLU that gate and up have applied. Some callers also pass the next layer."""

    def forward(self, x: Tensor, _next: Any = None) -> Tensor:
        return x


def function_of(module: Any) -> str | None:
    """The decoder's name for the activation, if the module is such an MLP."""
    kind, activation = type(module), module._modules.get("act_fn")
    if kind.__module__.startswith("transformers."):
        if kind.__name__ == "Phi3MLP":  # Its own class has gate and up as one layer.
            return "silu" if module.config.hidden_act == "silu" else None
        # Only vLLM's tracer puts its activations into Transformers' classes, once it has found this form.
        activation = getattr(activation, "act", activation)
    elif not kind.__module__.startswith("vllm.") or kind.__name__ not in _KNOWN:
        return None
    if type(activation) in (SiluAndMul, _Done):
        return "silu"
    return "gelu_tanh" if type(activation) is GeluAndMul and activation.approximate == "tanh" else None


def fuse_swiglu(model: nn.Module) -> None:
    module: Any
    for module in list(model.modules()):
        method = getattr(module._modules.get("gate_up_proj"), "quant_method", None)
        is_ours = isinstance(method, LinearMethod) and "act_fn" in module._modules
        if (
            is_ours
            and function_of(module) == "silu"
            and module.gate_up_proj.quant_method.shard.end_in_swiglu()
        ):
            module.act_fn = _Done()
