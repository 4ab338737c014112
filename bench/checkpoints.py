"""Time and memory of `quantize` and `convert` on generated checkpoints, beside compressed-tensors.

python bench/checkpoints.py FOLDER [GB ...]      FOLDER needs room for three times the largest size.
"""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch
from compressed_tensors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

NYBBLE = Path(__file__).parent.parent / "build/nybble"
SHAPES = {  # The 4B layer: 0.2 GB.
    "self_attn.q_proj": (4096, 2560), "self_attn.k_proj": (1024, 2560), "self_attn.v_proj": (1024, 2560),
    "self_attn.o_proj": (2560, 4096), "mlp.gate_proj": (9728, 2560), "mlp.up_proj": (9728, 2560),
    "mlp.down_proj": (2560, 9728),
}  # fmt: skip
PRESETS = {"nvfp4": "NVFP4A16", "mxfp4": "MXFP4A16", "mxfp8": "MXFP8A16", "fp8": "FP8_DYNAMIC"}


def generate(folder: Path, gigabytes: float) -> None:
    folder.mkdir(parents=True)
    layer = {name: (torch.randn(shape) * 0.02).bfloat16() for name, shape in SHAPES.items()}
    weight_map: dict[str, str] = {}
    for index in range(round(gigabytes / 0.2)):
        tensors = {f"model.layers.{index}.{name}.weight": weight for name, weight in layer.items()}
        save_file(tensors, folder / f"{index}.safetensors")
        weight_map |= dict.fromkeys(tensors, f"{index}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    subprocess.run(["sync"], check=True)


def measure(*arguments: object) -> tuple[float, float, int]:
    """Seconds, the largest anonymous memory seen in MB, and the lines of progress."""
    start, peak = time.perf_counter(), 0
    process = subprocess.Popen(
        [NYBBLE, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak = max(
            [peak, *(int(line.split()[1]) for line in status.splitlines() if line.startswith("RssAnon"))]
        )
        time.sleep(0.005)
    seconds, errors = time.perf_counter() - start, process.communicate()[1].decode()
    if process.returncode != 0:
        sys.exit(errors)
    return seconds, peak / 1e3, errors.count("% of")


def peer_seconds(folder: Path, format: str) -> tuple[float, float]:
    """Scales by minimum and maximum, rounding and packing, then a file on the disk as ours is.
    Returns the seconds without and with that file."""
    scheme = preset_name_to_scheme(PRESETS[format], ["Linear"])
    layout = {"fp8": "float-quantized", "mxfp8": "mxfp8-quantized"}.get(format, f"{format}-pack-quantized")
    compressor, arguments = BaseCompressor.get_value_from_registry(layout), scheme.weights
    start = time.perf_counter()
    tensors: dict[str, torch.Tensor] = {}
    for file in folder.glob("*.safetensors"):
        for name, weight in load_file(file).items():
            groups = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))
            low, high = groups.amin(-1), groups.amax(-1)
            state = {"weight": weight}
            if format == "nvfp4":
                state["weight_global_scale"] = generate_gparam(low.min(), high.max())
            state["weight_scale"] = calculate_qparams(low, high, arguments, state.get("weight_global_scale"))[
                0
            ]
            tensors |= {f"{name}.{key}": value for key, value in compressor.compress(state, scheme).items()}
    computed = time.perf_counter()
    save_file(tensors, output := folder.parent / "peer.safetensors")
    subprocess.run(["sync", output], check=True)
    return computed - start, time.perf_counter() - start


def main() -> None:
    sizes = [float(size) for size in sys.argv[2:]] or [0.8, 8]
    print(f"{torch.get_num_threads()} threads")
    print(f"{'GB':>4} {'command':34} {'seconds':>8} {'anon MB':>8} {'progress':>8}")
    for size in sizes:
        root = Path(sys.argv[1]) / f"nybble-{size}"
        generate(root / "bf16", size)
        jobs: list[tuple[str, ...]]
        jobs = [("quantize", "bf16", format, "--format", format, "--method", "rtn") for format in PRESETS]
        jobs += [("convert", "nvfp4", "out", "--to", to) for to in ("modelopt", "comfyui", "nybble", "bf16")]
        jobs += [("convert", "mxfp4", "out", "--to", "comfyui")]
        for command, source, target, *options in jobs:
            seconds, memory, lines = measure(command, root / source, root / target, *options)
            row = (
                f"{size:4} {' '.join([command, source, *options]):34} {seconds:8.2f} {memory:8.0f} {lines:8}"
            )
            if command == "quantize" and size == min(sizes):
                alone, whole = peer_seconds(root / "bf16", target)
                row += f"   peer {whole:.2f} s ({alone:.2f} before writing), {whole / seconds:.1f}x"
            print(row, flush=True)
            if target not in ("nvfp4", "mxfp4"):
                shutil.rmtree(root / target)
        shutil.rmtree(root)


if __name__ == "__main__":
    main()
