"""A whole model of Qwen3-4B's shape with random weights, on a GPU, by the wall clock."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import nybble
import torch
import transformers
from timing import print_table

NEW_TOKENS = 256


def random_model() -> Any:
    config = transformers.Qwen3Config(
        vocab_size=151936,
        hidden_size=2560,
        intermediate_size=9728,
        num_hidden_layers=36,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=True,
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def packed(original: Any, format: str) -> Any:
    model = copy.deepcopy(original)
    nybble.quantize_(model, format)
    return model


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


def seconds(work: Callable[[], object], runs: int) -> float:
    def run() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return statistics.median(run() for _ in range(runs))


def measure(
    label: str, model: Any, generate: Any, batch: int = 1, prompt: int = 128, runs: int = 3
) -> list[str]:
    ids = torch.randint(model.config.vocab_size, (batch, prompt), device="cuda")
    generate(ids, max_new_tokens=NEW_TOKENS)
    others = torch.cuda.memory_allocated() - model.get_memory_footprint()
    torch.cuda.reset_peak_memory_stats()
    whole = seconds(lambda: generate(ids, max_new_tokens=NEW_TOKENS), runs)
    peak = torch.cuda.max_memory_allocated() - others
    first = seconds(lambda: generate(ids, max_new_tokens=1), 5)
    step = (whole - first) / (NEW_TOKENS - 1)
    return [
        label,
        f"{batch * NEW_TOKENS / whole:.0f}",
        f"{first * 1e3:.1f}",
        f"{step * 1e6:.0f}",
        f"{peak / 1e9:.2f}",
    ]


def print_rows(rows: list[list[str]]) -> None:
    print_table(["", "Tokens/s", "First token, ms", "Each further step, us", "Peak GB"], rows)


def ours(label: str, model: Any, batch: int = 1, prompt: int = 128, **settings: Any) -> list[str]:
    return measure(label, model, partial(nybble.generate, model, **settings), batch, prompt)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="also time Transformers under torch.compile")
    compiles, original = parser.parse_args().compile, random_model()
    print(f"{torch.cuda.get_device_name()}, Transformers {transformers.__version__}")

    before = torch.cuda.memory_allocated()
    model = packed(original, "nvfp4")
    least = sum(layer.in_features * layer.out_features * 4.5 / 8 for layer in packed_layers(model))
    held = torch.cuda.memory_allocated() - before - sum(parameter.nbytes for parameter in model.parameters())
    tensors = sum(buffer.nbytes for layer in packed_layers(model) for buffer in layer.buffers())
    print(f"Packed layers over their codes and scales: {tensors / least:.4f}, allocated {held / least:.4f}\n")
    rows = [
        ours("NVFP4", model),
        ours("NVFP4, sampled", model, do_sample=True, top_k=50, top_p=0.9),
        ours("NVFP4, batch 16", model, batch=16),
        ours("NVFP4, 4096-token prompt", model, prompt=4096),
    ]
    model.lm_head = nybble.Linear.from_float(model.lm_head, "nvfp4")
    rows.append(ours("NVFP4, packed head", model))
    model = packed(original, "mxfp4")
    rows += [ours("MXFP4", model), ours("MXFP4, 4096-token prompt", model, prompt=4096)]
    rotate(model)
    rows += [ours("MXFP4, rotated", model), ours("MXFP4, rotated, 4096-token prompt", model, prompt=4096)]
    rows.append(measure("Transformers BF16", original, original.generate, runs=1))
    if compiles:
        static = partial(original.generate, cache_implementation="static")
        rows.append(measure("Transformers BF16, compiled", original, static))
    print_rows(rows)


if __name__ == "__main__":
    main()
