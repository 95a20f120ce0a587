"""Dividing work among the threads of a call."""

from collections.abc import Iterator

from llvmlite import ir

from topkern._vector.control import Var, repeat
from topkern._vector.values import Index, Value, call, const, trace, type_of

PREFIX = "topkern_"  # of OpenMP's functions, since other users of llvmlite share its table of symbols


def thread() -> tuple[Value, Value]:
    """This thread's number, and how many there are."""
    me, count = (Value(call(PREFIX + name, type_of("i32"))) for name in ("omp_get_thread_num", "omp_get_num_threads"))
    return me.to("i64"), count.to("i64")


def barrier() -> None:
    """Every thread must come here."""
    call(PREFIX + "GOMP_barrier", ir.VoidType())


def share(count: Index) -> tuple[Value, Value]:
    """The start and the end of this thread's even part of range(count)."""
    me, threads = thread()
    return me * count // threads, (me + 1) * count // threads


def claim(count: Index) -> Iterator[Value]:
    """A loop over range(count) in which each free thread takes the next item. It ends with a barrier.

    Every thread must come here, with the same count.
    """
    item = Var(0)

    def draw() -> Value:
        ticket = Value(trace.builder.atomic_rmw("add", trace.tickets.node, const(1, "i64").node, "monotonic"))
        item.value = ticket - trace.drawn.value
        return item.value < count

    for _ in repeat(draw):
        yield item.value
    trace.drawn.value += thread()[1] + count  # each thread drew one too many
    barrier()
