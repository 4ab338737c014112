"""nybble.Linear beside torch.nn.Linear and ggml on the CPU: the 4B layer, on the same threads."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import nybble
import torch
from ggml import Ggml
from timing import COLD_BYTES, cold_copies, host_microseconds, print_table

SHAPES = [(6144, 2560), (2560, 4096), (19456, 2560), (2560, 9728)]
TOKENS = [1, 4, 16, 256]
MOST_COLD_TOKENS = 16  # Beyond that, arithmetic sets the time and one copy of the weight will do.


def under_torch(format: str | None, mode: str, dtype: torch.dtype, rows: int, cols: int) -> Iterator[float]:
    """Microseconds for each number of tokens."""
    dense = torch.nn.Linear(cols, rows, bias=False, dtype=dtype)
    copies = cold_copies(nybble.Linear.from_float(dense, format, mode) if format else dense)

    def run(layers: list[torch.nn.Module], x: torch.Tensor) -> None:
        for layer in layers:
            layer(x)

    for tokens in TOKENS:
        layers = copies[: None if tokens <= MOST_COLD_TOKENS else 1]
        yield host_microseconds(partial(run, layers, torch.randn(tokens, cols, dtype=dtype))) / len(layers)


def under_ggml(ggml: Ggml, kind: str, rows: int, cols: int) -> Iterator[float]:
    dense = torch.randn(rows, cols)
    copies = ggml.weights(dense, kind, COLD_BYTES // (rows * cols * 17 // 32) + 2)
    for tokens in TOKENS:
        weights = copies[: None if tokens <= MOST_COLD_TOKENS else 1]
        x, y = torch.randn(tokens, cols), torch.empty(tokens, rows)
        run = ggml.products(weights, x, y)
        if not (x[:1] @ dense.T - y[:1]).norm() < 0.2 * y[:1].norm():
            raise RuntimeError("ggml did not compute the product")
        yield host_microseconds(run) / len(weights)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ggml", type=Path, help="a folder with libggml-cpu.so")
    parser.add_argument("--rows", default="", help="only those with this in their name")
    arguments = parser.parse_args()
    kernel = nybble.Linear(16, 16).kernel_for(torch.zeros(1, 16))
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads, {kernel}; milliseconds\n")

    contenders: dict[str, Callable[[int, int], Iterator[float]]] = {}
    for format in "nvfp4", "mxfp4", "mxfp8", "fp8":
        for mode in ("auto", "int8") if format.endswith("fp4") else ("auto",):
            contenders[f"nybble {format}, {mode}"] = partial(under_torch, format, mode, torch.bfloat16)
    if arguments.ggml:
        ggml = Ggml(arguments.ggml)
        for kind in ggml.kinds:
            contenders[f"ggml mxfp4, {kind} ({' '.join(ggml.features)})"] = partial(under_ggml, ggml, kind)
    for dtype in torch.float32, torch.bfloat16:
        contenders[str(dtype)] = partial(under_torch, None, "auto", dtype)

    rows = []
    for name, contender in contenders.items():
        if arguments.rows in name:
            times = zip(*(list(contender(*shape)) for shape in SHAPES), strict=True)
            rows.append([name, *(f"{sum(of_shapes) / 1e3:.2f}" for of_shapes in times)])
    print_table(["M =", *map(str, TOKENS)], rows)


if __name__ == "__main__":
    main()
