"""Appending on a CPU. Each thread walks all the tokens and writes the slots that it owns, so the last writer wins."""

import torch

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.cache.api import AppendArgs, CacheProblem, IndexAppendArgs
from topkern._ops.cache.cpu_fields import fields_of
from topkern._ops.cache.formats.layout import Format
from topkern._vector import (
    Float,
    Indices,
    Kernel,
    Launch,
    Rows,
    Value,
    const,
    loop,
    thread,
    to_storage,
    unit,
    vectors,
    when,
    where,
)  # fmt: skip
from topkern._vector.scales import block_scale, largest_magnitude

_OWNED_RUN = 16  # slots


@Kernel
def append(rows: Rows, cache: Rows, slots: Indices, scale: Float | None, *, packing: Format | None) -> None:
    (pages, page_size, _), (me, threads) = cache.shape, thread()
    for t in loop(slots.shape[0]):
        slot, row = slots[t], rows.at(t)
        with when((slot >= 0) & (slot < pages * page_size) & (slot // _OWNED_RUN % threads == me)):
            if packing is not None:
                _pack(row, cache, packing, slot)
            else:
                for start, count in vectors(row.shape[0]):
                    x = row.read(start, count)
                    x = x if scale is None else where(x == 0.0, x, x / scale)
                    cache.at(slot // page_size, slot % page_size).write(start, x, count)


def _pack(row: Rows, cache: Rows, packing: Format, slot: Value) -> None:
    codes, scales, tail = fields_of(cache, packing, slot)
    for group in loop(packing.groups):
        first = group * packing.group
        scale, factor = block_scale(largest_magnitude(row, first, packing.group, finite=True), const(1, "i1"))
        if packing.exponent_scales:
            scales[group] = scale.view("i32") >> 23
        else:
            scales.write_stored(group * 4, scale.view("i8"))
        for start, count in vectors(packing.group):
            codes.write(first + start, row.read(first + start, count) * factor, count)
    for c in loop(0, packing.tail, unit().lanes):
        tail.write_stored(c * 2, to_storage(row.read(c + packing.codes), torch.bfloat16).view("i8"))


def prepare(problem: CacheProblem, tactic: NoTactic, example: AppendArgs | IndexAppendArgs) -> Run:
    work = 4 * problem.tokens * problem.width
    launch = Launch(append, problem.device, example.operands(), work=work, packing=problem.packing)
    return lambda args: launch(*args.operands())
