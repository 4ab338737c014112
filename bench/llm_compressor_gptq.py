"""The peer of bench/accuracy.py, with its own defaults. It pins other versions, so it has its own Python."""

import sys
from typing import Any

import torch
import transformers
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier


def main() -> None:
    source, windows_file, format, destination = sys.argv[1:]
    # In float32 like nybble's calibration, so that its statistics are no coarser.
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    head = next(name for name, layer in model.named_modules() if layer is model.get_output_embeddings())
    windows = [window.tolist() for window in torch.load(windows_file)]
    oneshot(
        model=model,
        dataset=Dataset.from_dict({"input_ids": windows, "attention_mask": [[1] * len(w) for w in windows]}),
        recipe=GPTQModifier(targets="Linear", scheme=f"{format.upper()}A16", ignore=[head]),
        num_calibration_samples=len(windows),
        max_seq_length=len(windows[0]),
    )
    model.save_pretrained(destination, save_compressed=True)


if __name__ == "__main__":
    main()
