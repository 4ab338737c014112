"""A tiny model of each family that the decoder runs, with every option that changes its arithmetic."""

import nybble
import torch

import architectures
from support import converted

WINDOW = 6
EIGHT = {"num_experts_per_tok": 3}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25},
}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA4 = {"sliding_window": WINDOW, "final_logit_softcapping": 3.0}

# By name: the model type, and what differs from tests/python/architectures.py.
CASES = {
    "phi3": ("phi3", {"sliding_window": WINDOW, "partial_rotary_factor": 0.75}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 8, "mlp_only_layers": [1], "num_hidden_layers": 3} | EIGHT),
    "qwen3_moe_renormalised": ("qwen3_moe", {"norm_topk_prob": True}),
    "mixtral": ("mixtral", {"sliding_window": WINDOW}),
    "glm4_moe": (
        "glm4_moe",
        {"n_routed_experts": 8, "use_qk_norm": True, "routed_scaling_factor": 2.5} | EIGHT,
    ),
    "gpt_oss": ("gpt_oss", {"sliding_window": WINDOW}),
    "gemma3": ("gemma3_text", {"sliding_window": WINDOW, "head_dim": 256}),
    "gemma4_experts": ("gemma4_text", GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "gemma4_shared": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": architectures.VOCABULARY}
        | {"global_head_dim": 512, "use_double_wide_mlp": True, "enable_moe_block": False},
    ),
    "qwen3_next": ("qwen3_next", HYBRID | {"linear_key_head_dim": 32, "linear_value_head_dim": 48}),
    "qwen3_5": ("qwen3_5_text", HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe_text", HYBRID),
}


def telling(model):
    """No norm, sink or scale is left at a value that could hide a fault."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.dim() == 1 and "inv_freq" not in name:
            tensor.data = (tensor + torch.randn_like(tensor) * (1 if "sinks" in name else 0.1)).to(tensor)
        if name.endswith("A_log"):  # States that last.
            tensor.data = torch.linspace(-4, 0, len(tensor)).to(tensor)
        if "conv1d" in name:
            tensor.data = torch.randn_like(tensor) / 2
    return model


def packed_and_dequantised(name, changes, folder, device, dtype):
    """The second is Transformers' alone, in float32 on the CPU."""
    model = telling(architectures.build(name, **changes))
    nybble.quantize_(model, "mxfp4" if name == "gpt_oss" else "nvfp4")
    model.save_pretrained(folder / "packed")
    reference = architectures.stock(name, converted(folder / "packed", "f32"))
    return nybble.from_pretrained(folder / "packed", dtype=dtype, device_map=device), reference
