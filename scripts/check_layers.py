"""Checks that the C++ code's includes run one way, and that no folder of source has grown too large.

pyproject.toml has the order of the Python package's parts.
"""

import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

CORE = ["support", "formats", "quant"]
CUDA = [*CORE, "backend", "cuda/plan", "cuda/runtime", "cuda/device"]
LINEAR = ["cuda/linear", "cuda/linear/decode", "cuda/linear/prefill", "cuda/linear/generic"]
CHECKPOINT = [
    f"checkpoint/{part}"
    for part in ("files", "models", "layers", "dialects", "read", "policy", "write", "jobs")
]


def chain(base: list[str], parts: list[str]) -> dict[str, list[str]]:
    """Each part may use the base, and the parts before it."""
    return {part: base + parts[:index] for index, part in enumerate(parts)}


# The folders and headers under src/ that each folder may include, beside its own files and include/nybble.
ALLOWED = {
    **chain([], CUDA),
    "backend/choose": [*CORE, "backend/argmax.h"],
    "cpu/isa": CORE,
    "cpu": [*CORE, "backend", "backend/choose", "cpu/isa"],
    "cuda/linear": CUDA,
    **{kernels: [*CUDA, "cuda/linear"] for kernels in LINEAR[1:]},
    "cuda/produce": CUDA,
    "cuda/mixers": CUDA,
    "cuda/choose": [*CUDA, "backend/choose"],
    "cuda/experts": [*CUDA, *LINEAR, "cuda/produce"],
    "cuda": [*CUDA, *LINEAR, "cuda/produce", "cuda/mixers", "cuda/choose", "cuda/experts"],
    "ops": [*CORE, "backend", "cpu/backend.h", "cuda/backend.h"],
    "ops/weights": [*CORE, "backend", "ops"],
    "ops/experts": [*CORE, "backend", "ops"],
    "decoder": [*CORE, "backend", "ops", "ops/experts"],
    **chain([*CORE, "ops", "ops/weights"], CHECKPOINT),
    "bench": [*CUDA, "ops", "ops/weights"],
    "cli": [*CORE, *CHECKPOINT, "bench"],
    "python/binding": [
        *CORE,
        "backend/choose",
        "backend/product.h",
        "ops",
        "ops/weights",
        *CHECKPOINT,
        "cli",
    ],
    "include/nybble": [],
}
MOST_FILES = 20


def faults(files: list[Path]) -> Iterator[str]:
    for folder, count in Counter(file.parent for file in files).items():
        if count > MOST_FILES:
            yield f"{folder}: expected at most {MOST_FILES} files, found {count}"
    for file in files:
        if file.suffix not in (".h", ".cuh", ".cpp", ".cu") or file.parts[0] == "tests":
            continue
        own = str(file.parent).removeprefix("src/")
        if own not in ALLOWED:
            yield f"{file}: expected a folder that {Path(__file__).name} lists"
            continue
        for header in re.findall(r'^#include "(.*)"', file.read_text(encoding="utf-8"), re.MULTILINE):
            folder = header.rpartition("/")[0]
            if folder not in ("", "nybble", own, *ALLOWED[own]) and header not in ALLOWED[own]:
                yield f"{file}: {own} may not include {header}"


if __name__ == "__main__":
    command = [
        "git",
        "ls-files",
        "--cached",
        "--others",
        "--exclude-standard",
        "include",
        "src",
        "python",
        "tests",
    ]
    listed = subprocess.check_output(command, text=True).splitlines()
    sys.exit("\n".join(faults([path for path in map(Path, listed) if path.exists()])) or None)
