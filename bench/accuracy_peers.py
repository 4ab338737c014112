"""The peers of bench/accuracy.py. They pin other versions, so they have their own Python.

Each recipe has llm-compressor's defaults, but for what its name says. AutoRound is one of its modifiers.
"""

import sys
from typing import Any

import torch
import transformers
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.autoround import AutoRoundModifier
from llmcompressor.modifiers.qad import QADModifier
from llmcompressor.modifiers.quantization import GPTQModifier


def modifiers(recipe: str, scheme: str, head: str) -> list[Any]:
    layers = {"targets": "Linear", "scheme": scheme, "ignore": [head]}
    if recipe == "AutoRound":
        return [AutoRoundModifier(**layers, enable_torch_compile=False)]
    observer = "nvfp4_expanded_imatrix" if scheme.startswith("NVFP4") else "imatrix_mse"
    gptq = GPTQModifier(**layers, weight_observer=observer if "imatrix" in recipe else None)
    return [gptq, QADModifier()] if "QAD" in recipe else [gptq]


def main() -> None:
    source, windows_file, recipe, scheme, destination = sys.argv[1:]
    # In float32 like nybble's calibration, so that its statistics are no coarser.
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    head = next(name for name, layer in model.named_modules() if layer is model.get_output_embeddings())
    windows = [window.tolist() for window in torch.load(windows_file)]
    oneshot(
        model=model,
        dataset=Dataset.from_dict({"input_ids": windows, "attention_mask": [[1] * len(w) for w in windows]}),
        recipe=modifiers(recipe, scheme, head),
        num_calibration_samples=len(windows),
        max_seq_length=len(windows[0]),
        pipeline="sequential" if "QAD" in recipe else "independent",
    )
    model.save_pretrained(destination, save_compressed=True)


if __name__ == "__main__":
    main()
