"""The shapes of some published models, and the request on which they are timed."""

from pathlib import Path
from typing import Any

import torch
import transformers

PROMPT, NEW_TOKENS, BATCHES = 128, 256, (1, 16, 64)
WEIGHT_STD = 0.002  # Small beside embeddings of 1, so that a batch's tokens and their experts stay different.

_QWEN3 = {"num_attention_heads": 32, "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960}

# The class of each one's config, and its arguments.
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3-4B": (
        "Qwen3Config",
        _QWEN3
        | {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8}
        | {"tie_word_embeddings": True},
    ),
    "Qwen3-30B-A3B": (
        "Qwen3MoeConfig",
        _QWEN3
        | {
            "hidden_size": 2048,
            "moe_intermediate_size": 768,
            "num_hidden_layers": 48,
            "num_key_value_heads": 4,
        }
        | {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
    ),
    "gpt-oss-20b": ("GptOssConfig", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "gpt-oss-120b": ("GptOssConfig", {}),
    "Qwen3.5-9B": ("Qwen3_5TextConfig", {}),
    "Gemma-3-4B": (
        "Gemma3TextConfig",
        {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024},
    ),
    # DeepSeek-V3's class, at the size of Moonlight-16B-A3B.
    "DeepSeek-V3-16B": (
        "DeepseekV3Config",
        {"vocab_size": 163840, "hidden_size": 2048, "intermediate_size": 11264, "num_hidden_layers": 27}
        | {
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "q_lora_rank": None,
            "first_k_dense_replace": 1,
        }
        | {"moe_intermediate_size": 1408, "n_routed_experts": 64, "n_shared_experts": 2}
        | {"num_experts_per_tok": 6, "n_group": 1, "topk_group": 1},
    ),
}


def config_of(name: str) -> Any:
    kind, arguments = SHAPES[name]
    architecture = kind.removesuffix("Config").removesuffix("Text") + "ForCausalLM"
    return getattr(transformers, kind)(**arguments, architectures=[architecture], dtype=torch.bfloat16)


def is_gpt_oss(name: str) -> bool:
    """It is timed as released, with MXFP4 experts and the rest in BF16. The others are in NVFP4."""
    return name.startswith("gpt-oss")


def draw(name: str, tensor: torch.Tensor) -> None:
    """Fills a tensor that is not quantised."""
    if tensor.dim() == 1 and name.endswith("weight"):
        tensor.fill_(1)
    else:
        tensor.normal_(std=1 if "embed" in name else WEIGHT_STD)


def save_random(config: Any, tokenizer: str, folder: Path) -> None:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.to_empty(device="cuda" if torch.cuda.is_available() else "cpu")
    for name, parameter in model.named_parameters():
        draw(name, parameter.data)
    model.tie_weights()
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)


def prompts(batch: int) -> torch.Tensor:
    return torch.randint(1000, 50000, (batch, PROMPT))
