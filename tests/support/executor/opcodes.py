"""Which of the machine's operations an opcode is. Each operation's C++ says what its modifiers mean."""

import functools
import re
from typing import NamedTuple

from support.executor.arithmetic import function_for
from support.executor.native import SOURCES

# These follow the enumerations in machine/.
OPERATIONS = re.findall(r"\w+", re.search(r"enum Op \{(.*?)\}", (SOURCES / "interface.h").read_text(), re.DOTALL)[1])
SPACES = ["global", "shared", "param"]
FORMATS = ["e4m3", "f16", "bf16", "tf32"]
ATOMICS = ["add", "min", "max", "and", "or", "xor", "exch"]
ORDERS = ["relaxed", "acquire", "release", "acq_rel"]
ENGINES = ["cp.async", "wgmma", "cp.async.bulk"]

HINTS = r"\.(L1::\w+|L2::\w+|ca|cg|cs|nc|wb|wt|aligned)\b|::cta|::cluster"
ATOMIC = rf"(atom|red)\.(global|shared)\.gpu\.({'|'.join(ORDERS)})\.({'|'.join(ATOMICS)})\.([sub])32"
PLAIN = {  # opcodes, less their hints, whose operands are all sources
    r"ret|exit": "EXIT",
    r"bra(\.uni)?": "BRANCH",
    r"brx\.idx": "SWITCH",
    r"bar(rier)?\.sync": "BARRIER",
    r"bar\.warp\.sync|wgmma\.fence\.sync|prefetch\.global\.L2|createpolicy\..*": "NOTHING",
    r"fence\.proxy\.async(\.shared)?": "PROXY_FENCE",
    r"setmaxnreg\.(inc|dec)\.sync\.u32": "SET_REGISTERS",
    r"griddepcontrol\.wait": "AWAIT_GRID",
    r"griddepcontrol\.launch_dependents": "RELEASE_GRID",
    r"mbarrier\.init\.shared\.b64": "MBARRIER_INIT",
    r"mbarrier\.inval\.shared\.b64": "MBARRIER_END",
    r"cp\.async\.shared\.global": "COPY",
    r"cp\.async\.mbarrier\.arrive\.noinc\.shared\.b64": "COPY_ARRIVE",
    r"cp\.async\.bulk\.tensor\.\dd\.shared\.global\.mbarrier::complete_tx::bytes": "TMA_LOAD",
    r"cp\.async\.bulk\.tensor\.\dd\.global\.shared\.bulk_group": "TMA_STORE",
}


class Decoded(NamedTuple):
    operation: int
    results: int  # how many of the first operands are written
    modifiers: tuple[int, int, int, int]
    function: int  # its address, for arithmetic


def _decoded(operation, results=0, *modifiers, function=0):
    return Decoded(OPERATIONS.index(operation), results, (*modifiers, 0, 0, 0, 0)[:4], function)


@functools.cache
def decode(opcode, sizes):
    """`sizes` counts the names in each operand. An unknown opcode raises NotImplementedError."""
    bare, first = re.sub(HINTS, "", opcode), sizes[0] if sizes else 0
    for pattern, operation in PLAIN.items():
        if re.fullmatch(pattern, bare):
            return _decoded(operation)
    if m := re.fullmatch(r"(ld|st)\.(global|shared|param)(\.gpu\.acquire)?(?:\.v(\d))?\.([subf])(\d+)", bare):
        operation, results = ("STORE", 0) if m[1] == "st" else ("LOAD_ACQUIRE" if m[3] else "LOAD", first)
        return _decoded(operation, results, SPACES.index(m[2]), int(m[6]) // 8, int(m[4] or 1), m[5] == "s")
    if m := re.fullmatch(ATOMIC, bare):
        modifiers = SPACES.index(m[2]), ATOMICS.index(m[4]), ORDERS.index(m[3]), m[5] == "s"
        return _decoded("ATOMIC", int(m[1] == "atom"), *modifiers)
    if m := re.fullmatch(r"(ld|st)matrix\.sync\.m8n8\.x(\d)(\.trans)?\.shared\.b16", bare):
        return _decoded("MOVE_MATRIX", first if m[1] == "ld" else 0, int(m[2]), bool(m[3]))
    if m := re.fullmatch(r"(cp\.async|wgmma|cp\.async\.bulk)\.(commit|wait)_group(\.sync|\.read)?", bare):
        return _decoded(m[2].upper(), 0, ENGINES.index(m[1]))
    if m := re.fullmatch(r"mbarrier\.arrive(\.expect_tx)?\.shared\.b64", bare):
        return _decoded("MBARRIER_ARRIVE", 1, bool(m[1]))
    if bare == "mbarrier.try_wait.parity.shared.b64":
        return _decoded("MBARRIER_WAIT", 1)
    if m := re.fullmatch(r"mma\.sync\.m16n8k\d+\.row\.col\.f32\.(\w+)\.\1\.f32", bare):
        return _decoded("MMA", first, FORMATS.index(m[1]), sizes[2])
    if m := re.fullmatch(r"wgmma\.mma_async\.sync\.m64n\d+k\d+\.f32\.(\w+)\.\1", bare):
        return _decoded("WGMMA", first, FORMATS.index(m[1]), sizes[1])
    function = function_for(opcode, first, sum(sizes[1:]))
    return _decoded("MOVE" if opcode.startswith("mov.") else "ARITHMETIC", first, function=function)
