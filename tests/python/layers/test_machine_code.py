"""No instruction may overwrite a register that a running wgmma still reads as its A operand.

ptxas is meant to see to that, but it can lose track of a wgmma across a loop's back edge. The result is wrong
only if the race is lost, so tests on a GPU may miss it.
"""

import os
import re
import subprocess
import sys
from typing import NamedTuple

import pytest
from nybble import _core

Groups = tuple[frozenset[int], ...]  # The A registers of each running group, oldest first; the last is open.


class Instruction(NamedTuple):
    conditional: bool
    name: str
    operands: list[str]


def parse(listing):
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?([A-Z][^\s;]*) ?([^;]*);", listing)
    return {
        int(address, 16): Instruction(bool(guard), name, operands.strip().split(", "))
        for address, guard, name, operands in lines
    }


def registers(operand: str, count: int) -> frozenset[int]:
    found = re.match(r"R(\d+)", operand)
    return frozenset(range(int(found[1]), int(found[1]) + count) if found else ())


def written(instruction: Instruction) -> frozenset[int]:
    name, operands = instruction.name, instruction.operands
    wide = ".64" in name or ".WIDE" in name or name == "CS2R"
    after_predicate = name.startswith(("SHFL", "LOP3")) and operands[0].startswith("P")
    return registers(operands[after_predicate], 4 if ".128" in name else 2 if wide else 1)


def hazards(code: dict[int, Instruction]) -> set[int]:
    """Follows every path, with what is running on it."""
    found, seen = set(), set()
    pending: list[tuple[int, Groups]] = [(0, (frozenset(),))]
    while pending:
        state = address, groups = pending.pop()
        if state in seen or address not in code:
            continue
        seen.add(state)
        conditional, name, operands = instruction = code[address]
        if "GMMA" in name:
            groups = (*groups[:-1], groups[-1] | registers(operands[1], 4))
            groups = (*groups[-7:], frozenset()) if operands[-1] == "gsb0" else groups
        elif name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands[1], 16) :]
        elif any(written(instruction) & group for group in groups):
            found.add(address)
        if name.startswith("BRA"):
            pending.append((int(operands[-1], 16), groups))
        if conditional or not (name == "EXIT" or (name == "BRA" and len(operands) == 1)):
            pending.append((address + 16, groups))
    return found


@pytest.mark.parametrize(("register", "expected"), [("R6", {0}), ("R8", set())])
def test_the_check_follows_a_back_edge(register, expected):
    loop = [
        f"LDS.64 {register}, [R0]",
        "WARPGROUP.DEPBAR.LE gsb0, 0x0",
        "QGMMA.64x32x32.F32.E4M3.E4M3 R24, R4, gdesc[UR4], R24, gsb0",
        "@P0 BRA 0x0",
    ]
    assert hazards(parse("".join(f"/*{16 * i:04x}*/ {line} ;" for i, line in enumerate(loop)))) == expected


@pytest.mark.kernels
def test_no_kernel_touches_the_operands_of_a_running_wgmma(tmp_path):
    path = os.pathsep.join([*(f"{folder}/nvidia/cu13/bin" for folder in sys.path), os.environ["PATH"]])

    def cuobjdump(*arguments):
        return subprocess.check_output(
            ["cuobjdump", *arguments], text=True, cwd=tmp_path, env=os.environ | {"PATH": path}
        )

    cuobjdump("--extract-elf", "sm_90a", _core.__file__)
    listing = "".join(cuobjdump("--dump-sass", file) for file in tmp_path.iterdir())
    kernels = {text.split()[0]: parse(text) for text in listing.split("Function : ") if "GMMA" in text}
    assert len(kernels) > 50
    assert [name for name, code in kernels.items() if hazards(code)] == []
