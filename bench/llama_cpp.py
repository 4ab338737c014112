"""A whole model on the CPU, beside llama.cpp on the same codes, scales and threads."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nybble
import shapes
import torch
from timing import print_table

PROMPT = 512


def theirs(program: Path, file: Path, steps: int, runs: int) -> list[float]:
    """Tokens a second for a prompt, for steps from an empty cache, and for steps after the prompt."""

    def rate(prompt: int, tokens: int, depth: int) -> float:
        options = {
            "-m": file,
            "-t": torch.get_num_threads(),
            "-p": prompt,
            "-n": tokens,
            "-d": depth,
            "-r": runs,
        }
        words = [str(word) for pair in options.items() for word in pair]
        output = subprocess.run([program, *words, "-o", "json"], capture_output=True, check=True).stdout
        return float(statistics.median(json.loads(output)[0]["samples_ts"]))

    return [rate(PROMPT, 0, 0), rate(0, steps, 0), rate(0, steps, PROMPT)]


class Clock:
    """A streamer that notes when the prompt and each token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def ours(model: Any, steps: int, runs: int) -> list[float]:
    settings: dict[str, Any] = {"max_new_tokens": steps + 1, "eos_token_id": None, "do_sample": False}

    def rates(prompt: int) -> Iterator[tuple[float, float]]:
        ids = torch.randint(model.config.vocab_size, (1, prompt))
        for _ in range(runs):
            start, clock = time.perf_counter(), Clock()
            nybble.generate(model, ids, attention_mask=torch.ones_like(ids), streamer=clock, **settings)
            yield prompt / (clock.times[1] - start), steps / (clock.times[-1] - clock.times[1])

    (_, early), (prompt, late) = (map(statistics.median, zip(*rates(n), strict=True)) for n in (1, PROMPT))
    return [prompt, early, late]


def prepare(options: argparse.Namespace, folder: Path, file: Path, format: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        if options.shape:
            shapes.save_random(shapes.config_of(options.shape), options.model, Path(scratch))
        for words in (
            ["quantize", scratch if options.shape else options.model, folder, "--format", format],
            ["gguf", folder, file, "--llama-cpp", options.llama_cpp],
        ):
            subprocess.run([sys.executable, "-m", "nybble", *words], check=True, stdout=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="a checkout of llama.cpp, with build/bin/llama-bench")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shape", choices=shapes.SHAPES, help="random weights, with the model's tokenizer")
    parser.add_argument("--formats", nargs="+", default=["nvfp4", "mxfp4"])
    parser.add_argument("--steps", type=int, default=128)
    parser.add_argument("--runs", type=int, default=5)
    options, rows = parser.parse_args(), []
    program, amount = options.llama_cpp / "build" / "bin" / "llama-bench", (options.steps, options.runs)
    for format in options.formats:
        with tempfile.TemporaryDirectory() as scratch:
            folder, file = Path(scratch, format), Path(scratch, "model.gguf")
            prepare(options, folder, file, format)
            rates = {"llama.cpp": theirs(program, file, *amount)}
            for label, mode in (("nybble, int8", "int8"), ("nybble, exact", "auto")):
                rates[label] = ours(nybble.from_pretrained(folder, activations=mode), *amount)
        rows += [[f"{format}: {label}", *(f"{rate:.1f}" for rate in row)] for label, row in rates.items()]
    print(f"Tokens a second on {torch.get_num_threads()} threads")
    print_table(["", f"Prompt of {PROMPT}", "Steps", "Steps after the prompt"], rows)


if __name__ == "__main__":
    main()
