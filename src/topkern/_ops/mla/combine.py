"""Joining the partial results of split groups.

A program owns some rows and columns of one group. It waits for the attention kernel to end, reads the part counts, and
leaves at once if the group was not split. There are no barriers.
"""

import triton
import triton.language as tl

from topkern._core.launch import Launch, cdiv, dependent, next_power_of_2
from topkern._lang.basics import wait_for_producer
from topkern._lang.softmax import LOG2_E, NEG_INF, merge_rows, sink_share
from topkern._ops.mla.call import Constants, MlaSpec
from topkern._ops.mla.problem import MlaProblem
from topkern._ops.mla.results import buffer_start, store_statistics


@triton.jit(do_not_specialize=["groups"])
def _mla_combine(
    io: tl.tuple, scratch_ptr, constants: Constants, groups: tl.tensor, SPEC: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(0)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    wait_for_producer(DEPENDENT)
    buffer, count = tl.load(scratch_ptr + 2 * group).to(tl.int32), tl.load(scratch_ptr + 2 * group + 1).to(tl.int32)
    if count > 1:
        start, live = buffer_start(scratch_ptr, groups, buffer, SPEC), (row < SPEC.rows)[:, None] & (column < SPEC.d_v)
        lses_ptr = start + SPEC.rows * SPEC.d_v + tl.minimum(row, SPEC.rows - 1)
        values_ptr = start + row[:, None] * SPEC.d_v + column
        values, lse = merge_rows(values_ptr, lses_ptr, count, SPEC.part_size, SPEC.part_size, live, PARTS)
        if io.sink is not None:
            values *= sink_share(lse, tl.load(io.sink + row % SPEC.heads))[:, None]
        out_ptr = io.out + group.to(tl.int64) * constants.out_group_stride
        tl.store(out_ptr + row.to(tl.int64)[:, None] * constants.out_row_stride + column, values, live)

        peak = tl.full([ROWS], NEG_INF, tl.float32)
        if io.max_logits is not None:
            for first in range(0, count, PARTS):
                part = first + tl.arange(0, PARTS).to(tl.int64)[:, None]
                peaks = tl.load(lses_ptr[None, :] + SPEC.rows + part * SPEC.part_size, part < count, other=NEG_INF)
                peak = tl.maximum(peak, tl.max(peaks, 0))
        if tl.program_id(2) == 0:
            store_statistics(io, group, row, row < SPEC.rows, lse * LOG2_E, peak, SPEC)


def combiner(problem: MlaProblem, spec: MlaSpec, constants: Constants, workers: int) -> Launch:
    """Few groups have many parts each, and need many small programs; many groups need few programs that leave early."""
    if problem.groups * 8 <= workers:
        parts, rows, columns = 64, 1, 128
    else:
        parts, rows, columns = (16, 1, 512) if problem.rows <= 32 else (2, 8, 512)
    columns = min(columns, next_power_of_2(problem.d_v))
    grid = problem.groups, cdiv(problem.rows, rows), cdiv(problem.d_v, columns)
    return Launch(
        _mla_combine, grid, constants=constants, groups=problem.groups, SPEC=spec, PARTS=parts, ROWS=rows,
        COLUMNS=columns, DEPENDENT=problem.device.dependent_launch, num_warps=4, **dependent(problem.device),
    )  # fmt: skip
