"""Gathering on a CPU. Threads share the slots."""

import torch

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.cache.api import CacheProblem, GatherArgs, IndexGatherArgs
from topkern._ops.cache.cpu_fields import fields_of
from topkern._ops.cache.formats.layout import Format
from topkern._vector import Array, CpuFunction, Float, Indices, Launch, Rows, Value, from_storage, share, unit, vectors
from topkern._vector.control import branch, loop
from topkern._vector.floats import from_e8m0
from topkern._vector.maths import zeros


@CpuFunction
def gather(
    cache: Rows, slots: Indices, scale: Float | None, rows: Rows, row_scales: Array | None, *, packing: Format | None
) -> None:
    """With `row_scales`, rows are copied as they are stored."""
    pages, page_size, _ = cache.shape
    for t in loop(*share(slots.shape[0])):
        slot, row = slots[t], rows.at(t)
        for exists in branch((slot >= 0) & (slot < pages * page_size)):
            if not exists or packing is None:
                for start, count in vectors(row.shape[0]):
                    x = cache.at(slot // page_size, slot % page_size).read(start, count) if exists else zeros()
                    row.write(start, x * scale if exists and scale is not None else x, count)
                if row_scales is not None:
                    row_scales[t] = float(exists)
            elif row_scales is None:
                _unpack(cache, packing, slot, row)
            else:
                codes, scales, _ = fields_of(cache, packing, slot)
                row_scales[t] = scales.read_stored(0, lanes=4).view("f32")
                for start, count in vectors(packing.codes):
                    row.write_stored(start, codes.read_stored(start, count), count)


def _unpack(cache: Rows, packing: Format, slot: Value, row: Rows) -> None:
    (codes, scales, tail), lanes = fields_of(cache, packing, slot), unit().lanes
    for group in loop(packing.groups):
        first = group * packing.group
        scale = (
            from_e8m0(scales[group]) if packing.exponent_scales else scales.read_stored(group * 4, lanes=4).view("f32")
        )
        for start, count in vectors(packing.group):
            row.write(first + start, codes.read(first + start, count) * scale, count)
    for c in loop(0, packing.tail, lanes):
        row.write(c + packing.codes, from_storage(tail.read_stored(c * 2, lanes=2 * lanes).view("i16"), torch.bfloat16))


def prepare(problem: CacheProblem, tactic: NoTactic, example: GatherArgs | IndexGatherArgs) -> Run:
    work = 4 * problem.tokens * problem.width
    launch = Launch(gather, problem.device, example.operands(), work=work, packing=problem.packing)
    return lambda args: launch(*args.operands())
