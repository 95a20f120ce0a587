"""One kernel's PTX as a list of statements."""

import re
from typing import NamedTuple

_PIECE = re.compile(r"\s*([{}]|[$\w]+:(?!:)|[^;]*;)")
_INSTRUCTION = re.compile(r"(?:@(!)?(\S+)\s+)?([^\s;]+)([^;]*)")
_GROUP = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")
_NAME = re.compile(r"[-!%$\w.]+")


class Statement(NamedTuple):
    opcode: str
    operands: str
    guard: str | None
    negated: bool
    scopes: tuple[dict[str, str], ...]  # inline assembly's, innermost first: from their own names to unique ones
    source: str  # its line in the kernel and that line's callers, if Triton recorded them


class Kernel(NamedTuple):
    name: str
    threads: int
    most_registers: int
    parameters: dict[str, int]  # their bytes
    statements: list[Statement]
    labels: dict[str, int]  # the index of the statement that follows each
    tables: dict[str, list[str]]  # the targets of each brx.idx


def parse(ptx):
    ptx = ptx.partition("\t.section")[0]
    name, parameters, directives = re.search(r"\.entry (\w+)\(([^)]*)\)([^{]*)", ptx).groups()
    declared = re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+).* (\w+)(?:\[(\d+)\])?", parameters)
    most_registers = re.search(r"\.maxnreg (\d+)", directives)
    return Kernel(
        name,
        int(re.search(r"\.reqntid (\d+)", directives)[1]),
        int(most_registers[1]) if most_registers else 0,
        {parameter: int(bits) // 8 * int(count or 1) for bits, parameter, count in declared},
        *_parse_body(ptx[ptx.index("\n{", ptx.index(".entry")) + 2 : ptx.rindex("\n}")]),
    )


def _parse_body(body):
    body = re.sub(r"\.loc\s[^/\n]*(?:// *(.*))?", r".loc \1;", body)
    statements, labels, tables = [], {}, {}
    scopes, source, label = (), "", ""
    for i, text in enumerate(_PIECE.findall(re.sub(r"//.*", "", body))):
        if text == "{":
            scopes = ({}, *scopes)
        elif text == "}":
            scopes = scopes[1:]
        elif text[-1] == ":":
            label = text[:-1]
            if scopes:
                label = scopes[0].setdefault(label, f"${i}{label}")
            labels[label] = len(statements)
        elif text[0] not in ".;":
            negated, guard, opcode, operands = _INSTRUCTION.match(text).groups()
            statements.append(Statement(opcode, operands, guard, bool(negated), scopes, source))
        elif text.startswith(".loc "):
            source = " < ".join(re.findall(r"[\w.]+:\d+", text)[:4])
        elif text.startswith(".branchtargets"):
            tables[label] = re.findall(r"\$\w+", text)
        elif text.startswith(".reg"):
            if scopes:
                scopes[0].update({name: f"%{i}{name}" for name in _declared_registers(text)})
        elif not text.startswith((".pragma", ".local", ";")):  # an operand in local memory raises later
            raise NotImplementedError(f"the executor does not know the directive {text}")
    return statements, labels, tables


def _declared_registers(declaration):
    for name, count in re.findall(r"[\s,]([%\w]+)(?:<(\d+)>)?", declaration):
        yield from (f"{name}{j}" for j in range(int(count))) if count else [name]


def operand_groups(statement):
    """A list of names for each operand. An address is its base and offset, or a tensor map and its coordinates."""
    groups = []
    for group in _GROUP.findall(statement.operands):
        names = _NAME.findall(group)
        groups.append([*names, "0"] if group[0] == "[" and len(names) == 1 else names)
    return groups[:-1] if "cache_hint" in statement.opcode else groups
