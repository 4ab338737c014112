"""`nybble gguf`. llama.cpp's converter does the names, the tokenizer and each family's reordering."""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import gguf
import torch

from nybble import _core
from nybble._base import hub
from nybble._base.terminal import say
from nybble._core import Error, Layer
from nybble._files.gguf_blocks import repack
from nybble._files.source import Source

_CONVERTER = "convert_hf_to_gguf.py"
_NVFP4_COLUMNS = 64  # ggml keeps four blocks together.


def _weights(layers: list[Layer]) -> int:
    return sum(max(layer.experts, 1) * layer.shape.rows * layer.shape.cols for layer in layers)


def _format_of(source: Source) -> str:
    formats = {layer.shape.format for layer in source.layers}
    if formats not in ({"nvfp4"}, {"mxfp4"}):
        found = " and ".join(sorted(formats)) or "no quantised layer"
        raise Error(f"{source.path}: expected NVFP4 alone or MXFP4 alone, found {found}")
    for layer in source.layers:
        if layer.extras or layer.input_block or layer.output_block:
            extra = min(layer.extras, default="a Hadamard transform")
            raise Error(f"{layer.module}: expected a weight alone, found {extra}, which GGUF lacks")
        if layer.shape.format == "nvfp4" and layer.shape.cols % _NVFP4_COLUMNS:
            raise Error(
                f"{layer.module}: expected a multiple of {_NVFP4_COLUMNS} columns, found {layer.shape.cols}"
            )
    return formats.pop()


def _check_destination(path: Path, overwrite: bool) -> None:
    if not path.parent.is_dir() or path.is_dir():
        raise Error(f"{path}: expected a file in a folder that exists")
    if not os.path.lexists(path):
        return
    if not overwrite:
        raise Error(f"{path}: expected a new file, found one; --overwrite replaces a GGUF file")
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise Error(f"{path}: expected to replace only a GGUF file, found another kind")


def _run(what: str, *words: str | Path) -> None:
    say(what)
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        reason = done.stderr.strip().rpartition("\n")[2].removeprefix("nybble: ")
        raise Error(f"{what} failed: {reason or f'exit code {done.returncode}'}")


def export(
    source: str,
    revision: str | None,
    trust_remote_code: bool,
    destination: str,
    llama_cpp: str,
    overwrite: bool,
) -> None:
    converter, target = Path(llama_cpp, _CONVERTER).expanduser().absolute(), Path(destination).expanduser()
    if not converter.is_file():
        raise Error(f"{llama_cpp}: expected a checkout of llama.cpp, found no {_CONVERTER}")
    _check_destination(target, overwrite)
    opened = Source(os.path.abspath(hub.resolve(source, revision=revision)))
    format, folder = _format_of(opened), Path(opened.checkpoint.folder)
    if (folder / "adapter_config.json").exists():
        raise Error(f"{source}: expected a model without an adapter, found adapter_config.json: merge it")
    # The converter runs some families' code without asking.
    if not trust_remote_code and any(
        b'"auto_map"' in one.read_bytes() for one in folder.glob("*config.json")
    ):
        raise Error(
            f"{source}: it brings its own code, which the converter may run only with --trust-remote-code"
        )

    wide = "bf16" if opened.dtype == torch.bfloat16 else "f32"
    with closing(_core.ScratchFolder(str(target.absolute().parent))) as scratch:
        staged, made = (
            Path(scratch.path, "source", Path(source).resolve().name),
            Path(scratch.path, "made.gguf"),
        )
        staged.parent.mkdir()
        layout = "modelopt" if format == "nvfp4" else wide
        _run(f"converting to {layout}", "-m", "nybble", "convert", opened.path, staged, "--to", layout)
        _run(f"running {_CONVERTER}", converter, staged, "--outfile", made, "--outtype", wide)
        if format == "mxfp4":
            repack(made, made := made.with_name("packed.gguf"))
        tensors = gguf.GGUFReader(made).tensors
        packed = sum(int(one.n_elements) for one in tensors if one.tensor_type.name == format.upper())
        if not packed:
            raise Error(f"{source}: expected the converter to keep its {format} weights, found none")
        with made.open("rb") as file:
            os.fsync(file.fileno())
        _check_destination(target, overwrite)
        made.replace(target)
    if packed < _weights(opened.layers):
        say(f"note: the converter expanded or left out {_weights(opened.layers) - packed} packed weights")
    print(
        _core.printable(f"{destination}: {packed} weights in {format}, {target.stat().st_size / 1e6:.1f} MB")
    )
