"""What each method and option loses on a real model: the tables of docs/accuracy.md.

python bench/accuracy.py MODEL TEXT_FILE [--peer PYTHON] [--rows REGEX]
"""

import argparse
import copy
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import nybble
import torch
import transformers
from nybble._base import hub
from nybble._core import Recipe
from nybble._measure import texts
from nybble._quantize import samples, selection
from torch import Tensor

TOKENS, CONTEXT = 8192, 512
PEER_RECIPES = ("GPTQ", "GPTQ imatrix", "GPTQ QAD", "AutoRound")
PEER_SCHEMES = {"nvfp4 {}": "NVFP4A16", "mxfp4 {}": "MXFP4A16", "nvfp4 {}, 4-bit activations": "NVFP4"}


def rows(model: Any) -> dict[str, dict[str, Any]]:
    """The arguments of `quantize_` for each."""
    layers = {n: m for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    del layers[next(name for name, layer in layers.items() if layer is model.get_output_embeddings())]
    rotatable = [name for name, layer in layers.items() if layer.in_features % 128 == 0]
    rest: list[dict[str, Any]] = [{}] * (len(rotatable) < len(layers))
    table: dict[str, dict[str, Any]] = {}
    for format, block in ("nvfp4", 16), ("mxfp4", 32):
        options = {
            f"hadamard {block}": [{"hadamard": block}],
            "clip 0.9": [{"clip": 0.9}],
            "low_rank 8": [{"low_rank": 8}],
            "sparse_channels 8": [{"sparse_channels": 8}],
            "rotations 8": [{"modules": rotatable, "rotations": 8}, *rest],
        }
        for method in "rtn", "search", "calibrated":
            table[f"{format} {method}"] = plain = {"format": format, "method": method}
            if method != "rtn":
                table |= {
                    f"{format} {method}, {key}": plain | {"policy": rules} for key, rules in options.items()
                }
            table[f"{format} {method}, 4-bit activations"] = plain | {"activations": format}
        table[f"{format} distilled"] = distilled = {"format": format, "method": "distilled"}
        table[f"{format} distilled, 4-bit activations"] = distilled | {"activations": format}
        table[f"{format} calibrated, 4-bit activations, hadamard {block}"] = plain | {
            "policy": [{"hadamard": block, "activations": format}]
        }
    table |= {f"{format} rtn": {"format": format, "method": "rtn"} for format in ("fp8", "mxfp8")}
    for preset in (
        "w4a4_all",
        "w4a4_mlp_mxfp8_attention",
        "w4a16_mlp_mxfp8_attention",
        "w4a16_down_mxfp8_rest",
        "w4a16_gate_up_mxfp8_rest",
    ):
        table[f"{preset} search"] = {"policy": preset}
    for policy in "w4a16_mlp_mxfp8_attention", "budget:5.5":
        table |= {
            f"{policy} {method}": {"policy": policy, "method": method} for method in ("search", "calibrated")
        }
    return table


def ours(original: Any, windows: list[Tensor], options: dict[str, Any]) -> tuple[Any, float]:
    runs_model = options.get("method") in ("calibrated", "distilled") or "budget" in str(
        options.get("policy")
    )
    model = copy.deepcopy(original)
    report = nybble.quantize_(model, **options, calibration=windows if runs_model else None)
    plain = [
        model.get_submodule(name).weight for name, why in report.skipped.items() if why != "an output head"
    ]
    size = sum(layer.stored_bytes for layer in report.layers) + sum(weight.nbytes for weight in plain)
    return model, 8 * size / (sum(layer.weights for layer in report.layers) + sum(w.numel() for w in plain))


def peer(python: str, folder: str, windows: list[Tensor], recipe: str, scheme: str) -> tuple[Any, float]:
    with tempfile.TemporaryDirectory() as scratch:
        torch.save(windows, f"{scratch}/windows.pt")
        script = Path(__file__).with_name("accuracy_peers.py")
        command = [python, str(script), folder, f"{scratch}/windows.pt", recipe, scheme, f"{scratch}/out"]
        if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise RuntimeError(result.stderr[-2000:])
        model = nybble.from_pretrained(f"{scratch}/out", activations="checkpoint")
        return model, 4.5 if scheme.startswith("NVFP4") else 4.25


def in_float32(model: Any, like: Any) -> Any:
    """Packed layers take float32 only on the CPU. On a GPU they are folded, unless they round their input."""
    model = model.to(like.device)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nybble.Linear) and like.device.type == "cuda":
            if layer.activations == "auto":
                dense: Any = torch.nn.Linear(1, 1, device="meta")
                model.set_submodule(name, dense)
                dense.weight, dense.bias = torch.nn.Parameter(layer.dequantize()), layer.bias
            else:
                layer.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
                layer.register_forward_hook(lambda _, __, y: y.float())
    return torch.nn.Module.float(model)  # Transformers refuses its own on a quantised model.


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text")
    parser.add_argument("--peer", help="a Python that has llmcompressor and auto-round")
    parser.add_argument("--rows", default="", help="only those that match")
    parser.add_argument("--tokens", type=int, help="how many are sampled to calibrate on")
    parser.add_argument("--windows", type=Path, help="keeps the sampled calibration text for further runs")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    folder, device = hub.resolve(arguments.model), "cuda" if torch.cuda.is_available() else "cpu"
    original = nybble.from_pretrained(folder, device_map=device)
    text = texts.from_file(arguments.text, original, texts.Amount(TOKENS, CONTEXT))
    batches = torch.stack([texts.tokens_of(window) for window in text]).to(device).split(2)

    def log_probabilities(model: Any, batch: Tensor) -> Tensor:
        logits: Tensor = model(batch, use_cache=False).logits[:, :-1]
        return logits.log_softmax(-1)

    reference = in_float32(copy.deepcopy(original), original)
    expected = [log_probabilities(reference, batch) for batch in batches]

    def figures(model: Any) -> str:
        kl, loss = [], []
        for batch, theirs in zip(batches, expected, strict=True):
            found = log_probabilities(model, batch)
            kl.append((theirs.exp() * (theirs - found)).sum(-1).mean())
            loss.append(-found.gather(2, batch[:, 1:, None]).mean())
        return f"{torch.stack(kl).mean():.4f} | {torch.stack(loss).mean().exp():.2f}"

    print(f"| {arguments.model}, on {device} | KL | Perplexity | Bits | Seconds |\n{'| --- ' * 5}|")
    print(f"| original | {figures(reference)} | 16 | |")
    if arguments.windows and arguments.windows.exists():
        windows = torch.load(arguments.windows)
    else:
        start, layers = (
            time.perf_counter(),
            selection.select(original, None, Recipe("nvfp4"), []).recipes,
        )
        windows = samples.sampled(
            original,
            texts.Amount(arguments.tokens or samples.enough_tokens(original, layers), CONTEXT),
            layers,
        )
        print(f"| sampling {sum(map(len, windows))} tokens | | | | {time.perf_counter() - start:.0f} |")
        if arguments.windows:
            torch.save(windows, arguments.windows)

    makers: dict[str, Callable[[], tuple[Any, float]]] = {
        label: partial(ours, original, windows, options) for label, options in rows(original).items()
    }
    for (label, scheme), recipe in product(PEER_SCHEMES.items(), PEER_RECIPES if arguments.peer else ()):
        makers[label.format(recipe)] = partial(peer, arguments.peer, folder, windows, recipe, scheme)
    for label in filter(partial(re.search, arguments.rows), makers):
        start = time.perf_counter()
        model, bits = makers[label]()
        seconds = time.perf_counter() - start
        print(
            f"| {label} | {figures(in_float32(model, original))} | {bits:.2f} | {seconds:.1f} |", flush=True
        )


if __name__ == "__main__":
    main()
