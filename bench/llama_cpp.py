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
import torch
from timing import print_table

PROMPT, STEPS, RUNS = 512, 128, 5


def theirs(program: Path, file: Path) -> list[float]:
    """Tokens a second for a prompt, for steps from an empty cache, and for steps after the prompt."""

    def rate(prompt: int, steps: int, depth: int) -> float:
        options = {
            "-m": file,
            "-t": torch.get_num_threads(),
            "-p": prompt,
            "-n": steps,
            "-d": depth,
            "-r": RUNS,
        }
        words = [str(word) for pair in options.items() for word in pair]
        output = subprocess.run([program, *words, "-o", "json"], capture_output=True, check=True).stdout
        return float(statistics.median(json.loads(output)[0]["samples_ts"]))

    return [rate(PROMPT, 0, 0), rate(0, STEPS, 0), rate(0, STEPS, PROMPT)]


class Clock:
    """A streamer that notes when the prompt and each token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def ours(model: Any) -> list[float]:
    settings: dict[str, Any] = {"max_new_tokens": STEPS + 1, "eos_token_id": None, "do_sample": False}

    def runs(prompt: int) -> Iterator[tuple[float, float]]:
        ids = torch.randint(model.config.vocab_size, (1, prompt))
        for _ in range(RUNS):
            start, clock = time.perf_counter(), Clock()
            nybble.generate(model, ids, attention_mask=torch.ones_like(ids), streamer=clock, **settings)
            yield prompt / (clock.times[1] - start), STEPS / (clock.times[-1] - clock.times[1])

    (_, early), (prompt, late) = (map(statistics.median, zip(*runs(n), strict=True)) for n in (1, PROMPT))
    return [prompt, early, late]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="a checkout of llama.cpp, with build/bin/llama-bench")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options, rows = parser.parse_args(), []
    for format in ("nvfp4", "mxfp4"):
        with tempfile.TemporaryDirectory() as scratch:
            folder, file = Path(scratch, format), Path(scratch, "model.gguf")
            for words in (
                ["quantize", options.model, folder, "--format", format],
                ["gguf", folder, file, "--llama-cpp", options.llama_cpp],
            ):
                subprocess.run([sys.executable, "-m", "nybble", *words], check=True, stdout=sys.stderr)
            rates = {"llama.cpp": theirs(options.llama_cpp / "build" / "bin" / "llama-bench", file)}
            for label, mode in (("nybble, int8", "int8"), ("nybble, exact", "auto")):
                rates[label] = ours(nybble.from_pretrained(folder, activations=mode))
        rows += [[f"{format}: {label}", *(f"{rate:.1f}" for rate in row)] for label, row in rates.items()]
    print(f"Tokens a second on {torch.get_num_threads()} threads")
    print_table(["", f"Prompt of {PROMPT}", "Steps", "Steps after the prompt"], rows)


if __name__ == "__main__":
    main()
