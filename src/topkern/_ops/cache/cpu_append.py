"""Appending on a CPU. Each thread walks all the tokens and writes the slots that it owns, so the last writer wins."""

import torch

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.cache.api import AppendArgs, CacheProblem, IndexAppendArgs
from topkern._ops.cache.cpu_fields import fields_of
from topkern._ops.cache.formats.layout import FP16_MAX, FP16_MAX_AS_CODE, FP16_MAX_AS_TAIL, Format
from topkern._vector import CpuFunction, Float, Indices, Launch, Rows, Value, const, thread, to_storage, unit, vectors
from topkern._vector.control import loop, when
from topkern._vector.maths import absolute, clamp, where
from topkern._vector.scales import block_scale, finite_or_nan, largest_magnitude

_OWNED_RUN = 16  # slots


@CpuFunction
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
                    x = x if scale is None else where(x == 0.0, x, finite_or_nan(x) / scale)
                    cache.at(slot // page_size, slot % page_size).write(start, x, count)


def _kept_in_fp16(x: Value, limit: float) -> Value:
    return where(absolute(x) <= FP16_MAX, clamp(x, -limit, limit), x)


def _pack(row: Rows, cache: Rows, packing: Format, slot: Value) -> None:
    codes, scales, tail = fields_of(cache, packing, slot)
    for group in loop(packing.groups):
        first = group * packing.group
        scale, factor = block_scale(largest_magnitude(row, first, packing.group), const(1, "i1"))
        if packing.exponent_scales:
            scales[group] = scale.view("i32") >> 23
        else:
            scales.write_stored(group * 4, scale.view("i8"))
        for start, count in vectors(packing.group):
            x = _kept_in_fp16(finite_or_nan(row.read(first + start, count)), FP16_MAX_AS_CODE)
            codes.write(first + start, x * factor, count)
    for c in loop(0, packing.tail, unit().lanes):
        x = _kept_in_fp16(row.read(c + packing.codes), FP16_MAX_AS_TAIL)
        tail.write_stored(c * 2, to_storage(x, torch.bfloat16).view("i8"))


def prepare(problem: CacheProblem, tactic: NoTactic, example: AppendArgs | IndexAppendArgs) -> Run:
    work = 4 * problem.tokens * problem.width
    launch = Launch(append, problem.device, example.operands(), work=work, packing=problem.packing)
    return lambda args: launch(*args.operands())
