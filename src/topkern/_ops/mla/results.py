"""Where an item's results go: to the caller's tensors, or to scratch if its group is split.

Scratch is FP32. It opens with a ledger, (first buffer, number of parts) for each group, and then holds the buffers.
"""

import triton
import triton.language as tl

from topkern._lang.softmax import LN_2, LOG2_E, NEG_INF
from topkern._ops.mla.call import MlaCall, group_of, is_real_row, value_scale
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
