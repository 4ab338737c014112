"""Variants of Qwen3-4B with random weights, on a GPU, by the method of bench/models.py."""

import os
from functools import partial
from typing import Any
from unittest import mock

import nybble
import torch
from models import random_model
from nybble._layers.input_mode import InputMode
from shapes import NEW_TOKENS, PROMPT
from timing import median_seconds, print_header, print_row

LONG_PROMPT = 32768


def packed_layers(model: Any) -> list[nybble.Linear]:
    return [layer for layer in model.modules() if isinstance(layer, nybble.Linear)]


def rotate(model: Any) -> None:
    """As ParoQuant: channel scales and eight layers of rotations, different for every projection."""
    for layer in packed_layers(model):
        cols = layer.in_features
        extras = {
            "weight_channel_scales": torch.rand(cols) + 0.5,
            "weight_rotation_pairs": torch.rand(8, cols // 128, 128).argsort().flatten(1).short(),
            "weight_rotation_angles": torch.randn(8, cols // 2),
        }
        layer.load_state_dict(layer.state_dict() | extras)


def measure(label: str, model: Any, prompt: int = PROMPT, **settings: Any) -> None:
    ids = torch.randint(model.config.vocab_size, (1, prompt), device="cuda")
    run = partial(nybble.generate, model, ids, eos_token_id=None, **settings)
    run(max_new_tokens=NEW_TOKENS)
    torch.cuda.reset_peak_memory_stats()
    whole, first = (median_seconds(partial(run, max_new_tokens=tokens), 3) for tokens in (NEW_TOKENS, 1))
    step, peak = (whole - first) / (NEW_TOKENS - 1), torch.cuda.max_memory_allocated()
    print_row(
        [label, f"{NEW_TOKENS / whole:.0f}", f"{first * 1e3:.1f}", f"{step * 1e6:.0f}", f"{peak / 1e9:.2f}"]
    )


@torch.no_grad()
def main() -> None:
    print(torch.cuda.get_device_name())
    print_header(["", "Tokens/s", "First token, ms", "Each further step, us", "Peak GB"])
    model = random_model("Qwen3-4B")
    measure("NVFP4", model)
    with mock.patch.dict(os.environ, NYBBLE_SCREEN="0"):
        measure("No screen", model)
    measure("Sampled", model, do_sample=True, temperature=0.7, top_k=50, top_p=0.9)
    measure("Sampled, with no top-k", model, do_sample=True, temperature=0.7, top_k=0, top_p=0.9)
    measure("A prompt of 4096", model, 4096)
    measure(f"A prompt of {LONG_PROMPT}", model, LONG_PROMPT)
    measure("And an FP8 cache", model, LONG_PROMPT, kv_cache_dtype="fp8")
    for layer in packed_layers(model):
        layer.set_input_mode(InputMode.chosen("w8a8", exact_tokens=16))
    measure("And FP8 activations for the prompt", model, LONG_PROMPT, kv_cache_dtype="fp8")
    for layer in packed_layers(model):
        layer.set_input_mode(InputMode("nvfp4", 0, [("nvfp4", 0.01, False, 0)]))
    measure("NVFP4 activations with a stored scale", model)
    for layer in packed_layers(model):
        layer.set_input_mode(InputMode.chosen("fp8", 0))
    measure("FP8 activations", model)
    del model, layer
    model = random_model("Qwen3-4B", "mxfp4")
    measure("MXFP4", model)
    measure("MXFP4, a prompt of 4096", model, 4096)
    rotate(model)
    measure("MXFP4, rotated", model)
    measure("MXFP4, rotated, a prompt of 4096", model, 4096)


if __name__ == "__main__":
    main()
