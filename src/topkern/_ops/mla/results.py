"""Where an item's results go: to the caller's tensors, or to scratch if its group is split, to be joined later.

Scratch is FP32. It opens with a ledger, (first buffer, number of parts) for each group, and then holds the buffers.
"""

import triton
import triton.language as tl

from topkern._core.launch import Launch, cdiv, dependent, next_power_of_2
from topkern._lang.basics import wait_for_producer
from topkern._lang.softmax import LN_2, LOG2_E, NEG_INF, merge_rows, sink_share
from topkern._ops.mla.call import Constants, MlaCall, MlaSpec, group_of, is_real_row, value_scale
from topkern._ops.mla.problem import MlaProblem
from topkern._ops.mla.schedule import Share, part_of


def ledger_size(groups: int) -> int:
    return -(-groups // 16) * 32


@triton.jit
def buffer_start(scratch_ptr, groups: tl.tensor, buffer: tl.tensor, SPEC: tl.constexpr):
    return scratch_ptr + tl.cdiv(groups, 16) * 32 + tl.cast(buffer, tl.int64) * SPEC.part_size


@triton.jit
def store_statistics(
    io: tl.tuple, group: tl.tensor, row: tl.tensor, live: tl.tensor, lse: tl.tensor, peak: tl.tensor,
    SPEC: tl.constexpr,
):  # fmt: skip
    """Store a finished lse and largest logit, given in base 2, in the caller's convention."""
    UNIT: tl.constexpr = 1.0 if SPEC.base2 else LN_2
    at = group.to(tl.int64) * SPEC.rows + row
    if SPEC.empty_is_inf:
        lse = tl.where(lse == NEG_INF, -NEG_INF, lse)
    tl.store(io.lse + at, lse * UNIT, live)
    if io.max_logits is not None:
        tl.store(io.max_logits + at, peak * UNIT, live)


@triton.jit
def finish_softmax(
    call: MlaCall,
    share: Share,
    item: tl.tensor,
    row: tl.tensor,
    reference: tl.tensor,
    total: tl.tensor,
    peak: tl.tensor,
):
    """Store an item's statistics, and return for each row the factor that turns its accumulator into its result.

    `total` is the sum of 2 ** (logit - reference), and `peak` the largest logit, all in base 2.
    """
    SPEC: tl.constexpr = call.spec
    group, live, lse = group_of(call, item), is_real_row(call, row), reference + tl.log2(total)
    denominator = total
    if call.io.sink is not None:
        denominator += tl.exp2(tl.load(call.io.sink + row % SPEC.heads) * LOG2_E - reference)
    if SPEC.balanced:
        index, count, buffer = part_of(call, share, item)
        if index == 0:  # every tile of the group writes the same
            tl.store(call.scratch_ptr + 2 * group, buffer.to(tl.float32))
            tl.store(call.scratch_ptr + 2 * group + 1, count.to(tl.float32))
        if count > 1:  # the sink waits until the parts are joined
            statistics_ptr = buffer_start(call.scratch_ptr, call.groups, buffer, SPEC) + SPEC.rows * SPEC.d_v + row
            tl.store(statistics_ptr, lse * LN_2, live)
            if call.io.max_logits is not None:
                tl.store(statistics_ptr + SPEC.rows, peak, live)
            denominator = total
        else:
            store_statistics(call.io, group, row, live, lse, peak, SPEC)
    else:
        store_statistics(call.io, group, row, live, lse, peak, SPEC)
    return tl.where(total == 0, 0.0, value_scale(call) / denominator)


@triton.jit
def is_partial(call: MlaCall, share: Share, item: tl.tensor):
    """Whether an item's group is split between workers. Only a balanced schedule splits."""
    return part_of(call, share, item)[1] > 1


@triton.jit
def partial_rows(call: MlaCall, share: Share, item: tl.tensor, row: tl.tensor):
    """Pointers to the rows of an item's partial result."""
    return buffer_start(call.scratch_ptr, call.groups, part_of(call, share, item)[2], call.spec) + row * call.spec.d_v


@triton.jit
def out_rows(call: MlaCall, item: tl.tensor, row: tl.tensor):
    start = call.io.out + group_of(call, item).to(tl.int64) * call.constants.out_group_stride
    return start + row.to(tl.int64) * call.constants.out_row_stride


@triton.jit(do_not_specialize=["groups"])
def _mla_combine(
    io: tl.tuple, scratch_ptr, constants: Constants, groups: tl.tensor, SPEC: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """A program joins some rows and columns of one group, or leaves at once if it was not split. It has no barriers."""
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
