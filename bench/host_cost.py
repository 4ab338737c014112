"""What one eager call costs the host, on a layer so small that its arithmetic does not count."""

import statistics
import time

import nybble
import torch
from timing import print_table

CALLS = 200  # Few enough never to fill the GPU's queue.


def microseconds(layer: torch.nn.Module, x: torch.Tensor) -> float:
    if x.is_cuda:
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        layer(x)
    return (time.perf_counter() - start) * 1e6 / CALLS


@torch.inference_mode()
def main() -> None:
    rows = []
    cases = [("cpu", torch.float32), ("cpu", torch.bfloat16)] + [
        ("cuda", torch.bfloat16)
    ] * torch.cuda.is_available()
    for device, dtype in cases:
        for bias in (False, True):
            dense = torch.nn.Linear(64, 16, bias, device=device, dtype=dtype)
            packed, x = nybble.Linear.from_float(dense), torch.randn(1, 1, 64, device=device, dtype=dtype)
            rounds = [(microseconds(dense, x), microseconds(packed, x)) for _ in range(101)]
            theirs, ours = map(statistics.median, zip(*rounds, strict=True))
            rows.append(
                [device, str(dtype), str(bias), f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.2f}"]
            )
    print_table(["device", "type", "bias", "torch.nn.Linear, us", "nybble.Linear, us", "ratio"], rows)


if __name__ == "__main__":
    main()
