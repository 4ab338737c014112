"""nybble.Linear beside torch.nn.Linear on the CPU: the 4B layer, on the same threads."""

import nybble
import torch
from timing import cold_copies, host_microseconds, print_table

SHAPES = [(6144, 2560), (2560, 4096), (19456, 2560), (2560, 9728)]
TOKENS = [1, 4, 16, 256]


def layer_milliseconds(format: str | None, dtype: torch.dtype) -> list[float]:
    totals = [0.0] * len(TOKENS)
    for rows, cols in SHAPES:
        dense = torch.nn.Linear(cols, rows, bias=False, dtype=dtype)
        copies = cold_copies(nybble.Linear.from_float(dense, format) if format else dense)
        for i, tokens in enumerate(TOKENS):
            # Beyond 16 tokens, arithmetic sets the time and one copy will do.
            totals[i] += microseconds_per_call(
                copies[: None if tokens <= 16 else 1], torch.randn(tokens, cols, dtype=dtype)
            )
    return [total / 1e3 for total in totals]


def microseconds_per_call(layers: list[torch.nn.Module], x: torch.Tensor) -> float:
    return host_microseconds(lambda: [layer(x) for layer in layers]) / len(layers)


@torch.inference_mode()
def main() -> None:
    kernel = nybble.Linear(16, 16).kernel_for(torch.zeros(1, 16))
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads, {kernel}; milliseconds\n")
    contenders: dict[str, tuple[str | None, torch.dtype]] = {
        "PyTorch F32": (None, torch.float32),
        "PyTorch BF16": (None, torch.bfloat16),
        **{f"nybble {format}": (format, torch.bfloat16) for format in ("nvfp4", "mxfp4", "mxfp8", "fp8")},
    }
    rows = [[name, *(f"{time:.2f}" for time in layer_milliseconds(*how))] for name, how in contenders.items()]
    print_table(["M =", *map(str, TOKENS)], rows)


if __name__ == "__main__":
    main()
