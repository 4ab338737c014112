"""Does stock vLLM compute what `nybble quantize` writes by default? It needs a GPU and vLLM.

python scripts/stock_vllm.py [--engines 8] [MODEL_TYPE:FORMAT ...]

Each case is a tiny random model. vLLM runs its checkpoint without plugins, and scores a prompt. The reference
is Transformers in float32 on the checkpoint's values. A case passes if the mean error of the
log-probabilities is under 0.05. `rounding` is how far the unquantised model is from the reference, for scale.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers
from nybble._cli.main import run

TESTS = Path(__file__).parents[1] / "tests" / "python"
sys.path.insert(0, str(TESTS))

import architectures  # type: ignore[import-not-found]  # noqa: E402

LIMIT = 0.05
# The slowest to start come first.
MODELS = ("qwen3_5_text", "nemotron_h", "llama", "qwen3_moe", "gemma3_text")
CASES = ["gpt_oss:mxfp4", *(f"{model}:{format}" for model in MODELS for format in ("nvfp4", "mxfp4", "fp8"))]
PROMPT = architectures.prompt(48)


def scores_in_transformers(name: str, folder: Path) -> torch.Tensor:
    logits: torch.Tensor = architectures.logits_of(architectures.stock(name, folder), PROMPT)
    return logits[:-1].log_softmax(-1).gather(1, PROMPT[0, 1:, None])[:, 0]


def scores_in_vllm(folder: Path, seconds: int, more: dict[str, object]) -> torch.Tensor | str:
    """Or else why there are none. The engine's log stays beside the checkpoint."""
    answer, log = folder.with_name("answer.json"), folder.with_name("engine.log")
    options = {"model": str(folder), "skip_tokenizer_init": True, "gpu_memory_utilization": 0.02}
    request = json.dumps({"options": options | more, "prompt": PROMPT[0].tolist()})
    command = [os.environ.get("NYBBLE_TEST_VLLM", sys.executable), str(TESTS / "vllm_plugin/vllm_engine.py")]
    environment = os.environ | {
        "VLLM_PLUGINS": "",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_NO_USAGE_STATS": "1",
    }
    with log.open("w") as file:
        try:
            subprocess.run(
                [*command, request, answer], stdout=file, stderr=file, env=environment, timeout=seconds
            )
        except subprocess.TimeoutExpired:
            file.write(f"\nError: no answer in {seconds} s\n")
    if answer.exists():
        return torch.tensor(json.loads(answer.read_text())["scores"])
    return next((line for line in reversed(log.read_text().splitlines()) if "Error" in line), "no answer")[
        :300
    ]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--engines", type=int, default=8, help="how many run side by side")
    parser.add_argument("--seconds", type=int, default=900, help="for each engine")
    parser.add_argument("--options", type=json.loads, default={}, help="more arguments of vllm.LLM, as JSON")
    parser.add_argument("--keep", type=Path, help="a new folder for the checkpoints and the engines' logs")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()

    def judge(case: str, folder: Path, expected: torch.Tensor, original: torch.Tensor) -> bool:
        found = scores_in_vllm(folder, arguments.seconds, arguments.options)
        if isinstance(found, str):
            print(f"FAIL {case:28} {found}", flush=True)
            return False
        error, rounding = ((scores - expected).abs().mean().item() for scores in (found, original))
        print(
            f"{'ok' if error < LIMIT else 'FAIL':4} {case:28} error {error:.4f}  rounding {rounding:.4f}",
            flush=True,
        )
        return error < LIMIT

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.engines) as engines:
        verdicts = []
        for case in arguments.cases:
            name, format = case.split(":")
            root = (arguments.keep or Path(scratch)) / f"{name}-{format}"
            plain, packed, values = architectures.save(name, root / "plain"), root / "packed", root / "values"
            if run(["quantize", str(plain), str(packed), "--format", format]) or run(
                ["convert", str(packed), str(values), "--to", "f32"]
            ):
                return 1
            scores = (scores_in_transformers(name, folder) for folder in (values, plain))
            verdicts.append(engines.submit(judge, case, packed, *scores))
        return int(not all(verdict.result() for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
