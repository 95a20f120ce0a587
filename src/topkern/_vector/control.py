"""Variables, loops and branches."""

import contextlib
from collections.abc import Callable, Iterator

from llvmlite import ir

from topkern._vector.values import ADDRESS, Index, Kind, Operand, Pointer, Value, alike, const, trace, type_of


def stack(kind: Kind, count: int, align: int = 64) -> Pointer:
    """Memory of this thread's own, not cleared. Stacks may be small: use a `Scratch` for more than a few kilobytes."""
    builder, block = trace.builder, trace.builder.block
    builder.position_at_start(builder.function.entry_basic_block)
    slot = builder.alloca(type_of(kind), count)
    builder.position_at_end(block)
    slot.type, slot.align = ADDRESS, align
    return Pointer(slot, kind)


class Var:
    """A value that changes in a loop or a branch, as `total.value += x`. LLVM keeps it in a register."""

    def __init__(self, first: Operand) -> None:
        (start,) = alike(first)
        self.lanes, self.slot = start.lanes, stack(start.kind, max(start.lanes, 1))
        self.value = start

    @property
    def value(self) -> Value:
        return self.slot.load(self.lanes)

    @value.setter
    def value(self, x: Operand) -> None:
        self.slot.store(x.splat(self.lanes) if isinstance(x, Value) else const(x, self.slot.kind, self.lanes))


def _in_register(x: Value, constraint: str) -> Value:
    """The same value, of which LLVM knows only that it is in such a register by here."""
    signature = ir.FunctionType(x.node.type, [x.node.type])
    return Value(trace.builder.asm(signature, "", f"={constraint},0", [x.node], True))


def settle(*variables: Var, always: bool = False) -> None:
    """These vectors are computed by here, and later loads stay later.

    With 16 registers, LLVM's scheduler otherwise starts so much of an unrolled loop at once that it spills. With more,
    this does nothing unless `always`: for a loop that fills them, or whose prefetches must stay spread out.
    """
    if always or trace.unit.registers == 16:
        is_posed = trace.unit.lanes == 16 and not trace.unit.has("avx512bw")  # then no register holds a vector
        for x in () if is_posed else variables:
            x.value = _in_register(x.value, "v" if trace.unit.is_x86 else "w")  # any vector register
        trace.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)


class Cursor(Var):
    """A pointer that a hot loop advances, in a register of its own.

    In a large kernel LLVM otherwise rebuilds an address from several registers, or reloads it for each use.
    """

    def __init__(self, start: Pointer) -> None:
        super().__init__(start.address)
        self.kind = start.kind

    def take(self, elements: Index) -> Pointer:
        """Where it stands. It then moves on."""
        here = Pointer.at(_in_register(self.value, "r"), self.kind)
        self.value = (here + elements).address
        return here


def loop(start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
    """As `range`, upward. The body is traced once, with an i64."""
    start, stop = (0, start) if stop is None else (start, stop)
    counter = Var(alike(start)[0].to("i64"))
    for _ in repeat(lambda: counter.value < stop):
        index = counter.value
        yield index
        counter.value = index + step


def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """A `while` loop. `condition()` is traced once, at its head."""
    builder = trace.builder
    head, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    builder.cbranch(condition().node, body, end)
    builder.position_at_end(body)
    yield
    builder.branch(head)
    builder.position_at_end(end)


def when(condition: Value, likely: bool | None = None) -> contextlib.AbstractContextManager[None]:
    return trace.builder.if_then(condition.node, likely)


def branch(condition: Value | bool, likely: bool | None = None) -> Iterator[bool]:
    """Traces the body for each side, as `for taken in branch(x > 0)`; for one only, if the condition is a constant."""
    if isinstance(condition, bool):
        yield condition
        return
    with trace.builder.if_else(condition.node, likely) as (then, otherwise):
        with then:
            yield True
        with otherwise:
            yield False
