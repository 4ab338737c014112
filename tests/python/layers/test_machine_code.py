"""Rules that the compiler does not keep, checked in the machine code.

Two of them guard against races, which tests on a GPU may miss.
No instruction may overwrite a register that a running wgmma still reads as its A operand: ptxas can lose
track of a wgmma across a loop's back edge. And no warp may hand a stage back to the copy engine while a load
from shared memory is still on its way.
"""

import os
import re
import subprocess
import sys
from typing import NamedTuple

import pytest
from nybble import _core

Groups = tuple[frozenset[int], ...]  # The A registers of each running group, oldest first; the last is open.
RESERVED_REGISTERS = 2  # A thread gets so many more than its code names.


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
    if name.startswith("LDSM"):
        return registers(operands[0], int(name[-1]) if name[-1] in "24" else 1)
    wide = ".64" in name or ".WIDE" in name or name == "CS2R"
    after_predicate = name.startswith(("SHFL", "LOP3")) and operands[0].startswith("P")
    return registers(operands[after_predicate], 4 if ".128" in name else 2 if wide else 1)


def successors(address: int, instruction: Instruction) -> list[int]:
    conditional, name, operands = instruction
    ends = not conditional and (
        name == "EXIT" or name.startswith("RET") or (name == "BRA" and len(operands) == 1)
    )
    return ([int(operands[-1], 16)] if name.startswith("BRA") else []) + ([] if ends else [address + 16])


def breaches(code: dict[int, Instruction], start, step) -> set[int]:
    """Follows every path. step(state, instruction) gives the next state, and whether a rule is broken."""
    found, seen, pending = set(), set(), [(0, start)]
    while pending:
        place = address, state = pending.pop()
        if place in seen or address not in code:
            continue
        seen.add(place)
        state, is_broken = step(state, code[address])
        if is_broken:
            found.add(address)
        pending += [(after, state) for after in successors(address, code[address])]
    return found


def hazards(code: dict[int, Instruction]) -> set[int]:
    def step(groups: Groups, instruction: Instruction):
        _, name, operands = instruction
        if "GMMA" in name:
            groups = (*groups[:-1], groups[-1] | registers(operands[1], 4))
            return (*groups[-7:], frozenset()) if operands[-1] == "gsb0" else groups, False
        if name.startswith("WARPGROUP.DEPBAR"):
            return groups[-1 - int(operands[1], 16) :], False
        return groups, any(written(instruction) & group for group in groups)

    return breaches(code, (frozenset(),), step)


def early_releases(code: dict[int, Instruction]) -> set[int]:
    """Loads from shared memory return in order, so only the newest has to be used or fenced.

    While a wgmma runs, what is released is the stage before, whose own wgmmas have been waited for.
    """

    def step(state: tuple[frozenset[int], bool], instruction: Instruction):
        (loading, multiplies), (_, name, operands) = state, instruction
        width = 4 if "MMA" in name or ".128" in name else 1
        touched = [registers(one, width) for one in re.findall(r"\bR\d+", " ".join(operands))]
        if name.startswith(("MEMBAR", "BAR")) or any(loading & one for one in touched):
            loading = frozenset()
        if "GMMA" in name or name.startswith("WARPGROUP.DEPBAR"):
            multiplies = "GMMA" in name or (multiplies and int(operands[1], 16) > 0)
        elif name.startswith("LDS") and operands[0] != "RZ":
            loading = written(instruction)
        releases = name.startswith("SYNCS.ARRIVE") and "A1T0" in name
        return (loading, multiplies), releases and bool(loading) and not multiplies

    return breaches(code, (frozenset(), False), step)


def listed(lines):
    return parse("".join(f"/*{16 * i:04x}*/ {line} ;" for i, line in enumerate(lines)))


@pytest.mark.parametrize(("register", "expected"), [("R6", {0}), ("R8", set())])
def test_the_check_follows_a_back_edge(register, expected):
    loop = [
        f"LDS.64 {register}, [R0]",
        "WARPGROUP.DEPBAR.LE gsb0, 0x0",
        "QGMMA.64x32x32.F32.E4M3.E4M3 R24, R4, gdesc[UR4], R24, gsb0",
        "@P0 BRA 0x0",
    ]
    assert hazards(listed(loop)) == expected


@pytest.mark.parametrize(("register", "expected"), [("R4", {48}), ("R10", set())])
def test_the_other_wants_the_last_load_used(register, expected):
    step = [
        "LDSM.16.M88.4 R4, [R0]",
        "LDSM.16.M88.4 R8, [R0+0x40]",
        f"HMMA.16816.F32.BF16 R24, R16, {register}, R24",
        "@P0 SYNCS.ARRIVE.TRANS64.A1T0 RZ, [R1+URZ], RZ",
    ]
    assert early_releases(listed(step)) == expected


def cuobjdump(*arguments, cwd=None):
    path = os.pathsep.join([*(f"{entry}/nvidia/cu13/bin" for entry in sys.path), os.environ["PATH"]])
    return subprocess.check_output(
        ["cuobjdump", *arguments], text=True, cwd=cwd, env=os.environ | {"PATH": path}
    )


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    """Those that use Hopper's wgmma or its copy engine."""
    folder = tmp_path_factory.mktemp("cubins")
    cuobjdump("--extract-elf", "sm_90", _core.__file__, cwd=folder)
    texts = (
        text for file in folder.iterdir() for text in cuobjdump("--dump-sass", file).split("Function : ")
    )
    return {text.split()[0]: parse(text) for text in texts if re.search("GMMA|UBLKCP|UTMALDG", text)}


@pytest.mark.kernels
def test_no_kernel_touches_the_operands_of_a_running_wgmma(kernels):
    assert sum(any("GMMA" in one.name for one in code.values()) for code in kernels.values()) > 50
    assert [name for name, code in kernels.items() if hazards(code)] == []


@pytest.mark.kernels
def test_no_kernel_releases_a_stage_that_it_is_still_reading(kernels):
    assert any("decode" in name for name in kernels)
    assert [name for name, code in kernels.items() if early_releases(code)] == []


@pytest.mark.kernels
def test_decode_leaves_registers_for_a_transform_beside_it(kernels):
    """NVFP4's kernel for BF16 and one octet of tokens needs the most, of those that leave room."""
    (code,) = (
        code for name, code in kernels.items() if "6decodeILNS_6FormatE0ELNS_5DTypeE2ELi1ELb1ELb0E" in name
    )
    highest = max(register for instruction in code.values() for register in written(instruction))
    assert 32 < highest + RESERVED_REGISTERS < 80


@pytest.mark.kernels
def test_the_quantisers_keep_their_values_in_registers():
    """A thread's 32 floats would take 128 bytes of local memory, and the kernel up to twice the time."""
    usage = cuobjdump("--dump-resource-usage", "--gpu-architecture", "sm_90", _core.__file__)
    frames = re.findall(r"Function (\S*(?:by_token|by_group|8quantizeI)\S*):\s+REG:\d+ STACK:(\d+)", usage)
    assert len(frames) > 10
    assert [name for name, size in frames if int(size) >= 128] == []
