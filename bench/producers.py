"""The producers at 4096 tokens on a GPU: the bytes that they move a second, as a share of a copy's."""

from collections.abc import Callable
from typing import Any

import nybble
import torch
from nybble._layers.input_mode import InputMode
from timing import COLD_BYTES, graph_microseconds, print_table

TOKENS = 4096
# The mode, the stored scale and the bytes an element. On Hopper, NVFP4 values go to the 16-bit kernels.
OUTPUTS = {
    "16 bits": ("auto", 0.0, 2),
    "FP8": ("fp8", 0.0, 1),
    "MXFP8": ("mxfp8", 0.0, 1),
    "NVFP4, stored scale": ("nvfp4", 0.01, 2),
    "NVFP4, measured scale": ("nvfp4", 0.0, 2),
}
# The width in the 4B layer, the bytes an element beside the output, and the call.
PRODUCERS: dict[str, tuple[int, int, Callable[..., Any]]] = {
    "RMSNorm": (2560, 2, lambda x, z, w, to: nybble.rms_norm(x, nybble.Norm(w), into=to)),
    "Add, Gemma RMSNorm": (
        2560,
        6,
        lambda x, z, w, to: nybble.rms_norm(x, nybble.Norm(w, style="gemma"), z, into=to),
    ),
    "SiLU product": (9728, 4, lambda x, z, w, to: nybble.silu_product(x, z, into=to)),
    "Sigmoid gate": (4096, 4, lambda x, z, w, to: nybble.sigmoid_gate(x, z, into=to)),
    "Gated RMSNorm": (
        4096,
        4,
        lambda x, z, w, to: nybble.gated_rms_norm(x, z, nybble.Norm(w[:128]), into=to),
    ),
}


def microseconds(call: Callable[..., Any], inputs: torch.Tensor, *constants: Any) -> float:
    """Every result is kept, so that outputs are as cold as inputs."""
    call(*inputs[0], *constants)
    return graph_microseconds(lambda: [call(x, z, *constants) for x, z in inputs]) / len(inputs)


@torch.inference_mode()
def main() -> None:
    rows = []
    for name, (width, read, call) in PRODUCERS.items():
        elements = TOKENS * width
        inputs = torch.randn(
            COLD_BYTES // (2 * elements) + 2, 2, TOKENS, width, device="cuda", dtype=torch.bfloat16
        )
        copy_speed = 4 * elements / microseconds(lambda x, z: z.copy_(x), inputs)
        row = [f"{name}, {width} channels", f"{copy_speed / 1e6:.2f}"]
        for mode, scale, written in OUTPUTS.values():
            layer = nybble.Linear(width, 16, format="fp8", device="cuda")
            layer.set_input_mode(InputMode(mode, 0, [(mode, scale, False, 0)]))
            time = microseconds(call, inputs, inputs[0, 0, 0], layer)
            row.append(f"{time:.1f} ({(read + written) * elements / time / copy_speed:.0%})")
        rows.append(row)
    print_table([f"{torch.cuda.get_device_name()}, us", "Copy, TB/s", *OUTPUTS], rows)


if __name__ == "__main__":
    main()
