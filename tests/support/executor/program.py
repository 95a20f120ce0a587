"""A kernel as the machine takes it: a list of instructions in which every operand, even a number, is a register."""

import ctypes
import re
import struct
from array import array

from support.executor.opcodes import OPERATIONS, decode
from support.executor.parser import operand_groups, parse

# These follow interface.h.
INSTRUCTION = struct.Struct("10i3P")
SHARED_BASE = 1024
SPECIAL = ["%tid.x", "%laneid", "%ctaid.x", "%ctaid.y", "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z", "_"]

PARAMETER_STEP = 128  # each has room for a tensor map
_NOTHING = OPERATIONS.index("NOTHING")
_VIRTUAL = re.compile(r"%(p|rs|r|rd|f|fd|h|hh)\d+|%\d.*")
_texts = {}  # the machine keeps pointers to these from launch to launch


def _address_of(text):
    if text not in _texts:
        _texts[text] = ctypes.create_string_buffer(text.encode())
    return ctypes.addressof(_texts[text])


def _bits_of(number):
    if number[:2] in ("0f", "0d"):
        return int(number[2:], 16)
    if "." in number:  # from inline assembly
        return struct.unpack("I", struct.pack("f", float(number)))[0]
    return int(number.removesuffix("U"), 0) % 2**64


class Registers(dict):
    """Numbers the names as they appear. `constants` holds the values of those that no instruction writes."""

    def __init__(self, symbols):
        super().__init__({name: i for i, name in enumerate(SPECIAL)})
        self.symbols, self.constants = symbols, {}

    def __missing__(self, name):
        if name in self.symbols:
            self.constants[len(self)] = self.symbols[name]
        elif name[0] in "-0123456789":
            self.constants[len(self)] = _bits_of(name)
        elif not _VIRTUAL.fullmatch(name):
            raise NotImplementedError(f"the executor does not know the operand {name}")
        return self.setdefault(name, len(self))


class Program:
    def __init__(self, ptx):
        kernel = parse(ptx)
        self.name, self.threads, self.most_registers = kernel.name, kernel.threads, kernel.most_registers
        self.parameter_sizes = list(kernel.parameters.values())
        addresses = {name: i * PARAMETER_STEP for i, name in enumerate(kernel.parameters)}
        registers = Registers(kernel.labels | addresses | {"global_smem": SHARED_BASE})
        self.operands, self.code = array("i"), array("B")
        for statement in kernel.statements:
            self.code.frombytes(self._assemble(statement, registers, kernel.tables))
        self.register_count = len(registers)
        self.constants = array("Q", [x for pair in registers.constants.items() for x in pair])

    def _assemble(self, statement, registers, tables):
        opcode, groups, guard = statement.opcode, operand_groups(statement), statement.guard
        if opcode == "brx.idx":
            groups[1] = tables[groups[1][0]]
        operation, results, modifiers, function = decode(opcode, tuple(map(len, groups)))
        names = [] if operation == _NOTHING else [name for group in groups for name in group]
        if statement.scopes:
            *names, guard = (next((s[x] for s in statement.scopes if x in s), x) for x in (*names, guard))
        first = len(self.operands)
        self.operands.extend([registers[name] for name in names])
        where = _address_of(f"{opcode} at {statement.source}" if statement.source else opcode)
        return INSTRUCTION.pack(
            operation, registers[guard] if guard else -1, statement.negated, ".sync" in opcode, results, len(names),
            *modifiers, first, function, where,
        )  # fmt: skip
