"""What `nybble quantize` takes to calibrate a model of a published shape, with random weights and text."""

import argparse
import random
import statistics
import string
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import shapes
import torch
import transformers
from nybble._cli.main import run
from nybble._quantize.journal import Journal

LLAMA_8B = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


def config_of(name: str) -> Any:
    if name in shapes.SHAPES:
        return shapes.config_of(name)
    return transformers.LlamaConfig.from_dict(LLAMA_8B | {"dtype": "bfloat16"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=["Llama-8B", *shapes.SHAPES])
    parser.add_argument("--blocks", type=int, help="fewer than the model has")
    parser.add_argument("--method", default="calibrated")
    parser.add_argument("--tokens", type=int, default=1 << 17)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    config = config_of(options.shape)
    config.num_hidden_layers = options.blocks or config.num_hidden_layers
    keep, finished = Journal.keep, []

    def keep_and_note(*arguments: Any) -> None:
        keep(*arguments)
        finished.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(Journal, "keep", keep_and_note):
        source, text = Path(scratch, "source"), Path(scratch, "text.txt")
        shapes.save_random(config, options.tokenizer, source)
        text.write_text(
            "".join(random.Random(0).choices(string.ascii_letters + " " * 9, k=4 * options.tokens))
        )
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        words = ["quantize", source, Path(scratch, "out"), "--format", "nvfp4", "--method", options.method]
        start = time.perf_counter()
        if status := run(list(map(str, [*words, "--text", text, "--tokens", options.tokens]))):
            sys.exit(status)
        whole = time.perf_counter() - start
    each = statistics.median(later - earlier for earlier, later in pairwise(finished))
    print(f"{options.shape}, {options.method}: {each:.1f} s a block, and {whole:.0f} s in all")
    print(f"At most {torch.cuda.max_memory_allocated() / 1e9:.1f} GB of the GPU's memory")


if __name__ == "__main__":
    main()
