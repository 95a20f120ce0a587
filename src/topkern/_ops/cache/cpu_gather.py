"""Gathering on a CPU. Threads share the slots."""

import torch

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.cache.api import GatherArgs, GatherProblem
from topkern._ops.cache.cpu_fields import fields_of
from topkern._ops.cache.formats.layout import Format
from topkern._vector import (
    Float,
    Indices,
    Kernel,
    Launch,
    Rows,
    Value,
    branch,
    from_storage,
    loop,
    share,
    unit,
    vectors,
    zeros,
)  # fmt: skip
from topkern._vector.scales import from_e8m0


@Kernel
def gather(cache: Rows, slots: Indices, scale: Float | None, rows: Rows, *, packing: Format | None) -> None:
    pages, page_size, _ = cache.shape
    for t in loop(*share(slots.shape[0])):
        slot, row = slots[t], rows.at(t)
        for exists in branch((slot >= 0) & (slot < pages * page_size)):
            if exists and packing is not None:
                _unpack(cache, packing, slot, row)
            else:
                for start, count in vectors(row.shape[0]):
                    x = cache.at(slot // page_size, slot % page_size).read(start, count) if exists else zeros()
                    row.write(start, x * scale if exists and scale is not None else x, count)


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


def prepare(problem: GatherProblem, tactic: NoTactic, example: GatherArgs) -> Run:
    operands = example.kv_cache, example.slots, example.kv_scale, example.kv
    launch = Launch(gather, problem.device, operands, work=4 * problem.tokens * problem.width, packing=problem.packing)
    return lambda args: launch(args.kv_cache, args.slots, args.kv_scale, args.kv)
