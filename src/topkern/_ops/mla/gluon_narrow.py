"""MLA on Hopper for up to 32 query rows, 16-bit or FP8.

wgmma needs 64 rows but takes as few as 8 columns, so everything is transposed and little is padded: S^T = K Q^T is
[64 keys, rows] and O^T = V^T P^T is [512, rows].

There are no roles and no mbarriers. A program is one warpgroup that loads, waits and computes in turn, and up to three
share a processor and overlap each other. A stage is cut into PARTS ranges of columns, each a cp.async group that is
awaited and refilled by itself. A barrier follows each wait, so that every warp sees all copies. One precedes each
refill, so that all warps have read the part.

Where wgmma reads what cp.async wrote, a proxy fence must come between. In FP8, V^T goes through registers as in
gluon_wide_fp8.py, and so does K, which leaves P's fence as a block's only one. Each block's product starts from zero
and is added in FP32, because FP8 wgmma keeps only about 14 bits of a long sum.
"""

from dataclasses import dataclass
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper as sm90

from topkern._core.checks import FP8
from topkern._core.launch import next_power_of_2
from topkern._core.plan import Run
from topkern._lang.fp8_transpose import load_fp8_pairs, split_fp8_pairs
from topkern._lang.hopper import barrier, copy_async
from topkern._lang.softmax import FLOOR, LIFT, NEG_INF
from topkern._ops.mla import hopper
from topkern._ops.mla.binding import Splitting, Tiling, bind, in_order, splittings
from topkern._ops.mla.call import SIZES, Constants, MlaCall, is_real_row, logit_scale
from topkern._ops.mla.problem import MlaArgs, MlaProblem
from topkern._ops.mla.results import finish_softmax, is_partial, out_rows, partial_rows
from topkern._ops.mla.rows import RowSet, exist, key_rows, load_entries, pointers, query_rows
from topkern._ops.mla.schedule import Share, find_share, first_draft, first_row_to_see, open_item

STORE = gl.constexpr(gl.BlockedLayout([8, 1], [16, 2], [1, 4], [0, 1]))


@dataclass(frozen=True)
class RingSpec:
    stages: int
    parts: int
    fenced: bool


class Tactic(NamedTuple):
    stages: int
    parts: int
    split: Splitting
    fenced: bool = True  # else wgmma reads the copies with no proxy fence, which the PTX manual does not allow


def why_not(problem: MlaProblem) -> str | None:
    if problem.rows > hopper.NARROW_ROWS:
        return f"takes at most {hopper.NARROW_ROWS} query rows for a set of keys, not {problem.rows}"
    return hopper.why_not_copying(problem)


def _tiling(problem: MlaProblem, stages: int) -> Tiling:
    rows = max(next_power_of_2(problem.rows), 8)
    shared = (64 * stages + rows) * 576 * problem.kv_dtype.itemsize + 4096
    by_registers = 3 if problem.kv_dtype == FP8 and rows <= 16 else 2
    return Tiling(rows, 64, min(problem.device.shared_bytes // shared, by_registers), least_share=2)


def tactics(problem: MlaProblem) -> list[Tactic]:
    # Listed rows mostly come from L2, where more programs hide more than a deeper ring; a paged cache comes from DRAM.
    # Few groups cannot use more programs, and split ones spill with one 16-bit stage.
    is_small = problem.kv_dtype != FP8 and problem.groups <= problem.device.processors
    stages, other = (2, 1) if problem.dense or is_small else (1, 2)
    parts = 4 if problem.kv_dtype == FP8 else 1
    shapes = [(stages, parts), (other, parts), (stages, 2), *([(3, parts)] if problem.kv_dtype == FP8 else [])]
    ways = [[Tactic(*shape, split) for split in splittings(problem, _tiling(problem, shape[0]))] for shape in shapes]
    return [*in_order(ways), ways[0][0]._replace(fenced=False)]


@gluon.jit
def _copy_columns(target: gl.shared_memory_descriptor, rows: RowSet, START: gl.constexpr):
    """Start copying some columns of `rows`. Those that do not exist become zeros."""
    columns = START + gl.arange(0, target.shape[1], gl.SliceLayout(0, rows.number.type.layout.parent))
    copy_async(target, pointers(rows)[:, None] + columns[None, :], exist(rows)[:, None])


@gluon.jit
def _as_keys(part: gl.shared_memory_descriptor, IN_REGISTERS: gl.constexpr, mma: gl.constexpr):
    if IN_REGISTERS:
        return part.load(gl.DotOperandLayout(0, mma, 4))
    else:
        return part


@gluon.jit
def _stream(call: MlaCall, share: Share, item: gl.tensor, RING: gl.constexpr, mma: gl.constexpr):
    """An item's accumulator in PARTS, and its softmax's reference, sums for each key, and largest logit."""
    STAGES: gl.constexpr = RING.stages
    PARTS: gl.constexpr = RING.parts
    ROWS: gl.constexpr = call.spec.tile_rows
    WIDTH: gl.constexpr = 512 // PARTS
    HAS_TAIL: gl.constexpr = call.spec.d_qk == 576
    DTYPE: gl.constexpr = call.io.kv.dtype.element_ty
    BITS: gl.constexpr = DTYPE.primitive_bitwidth
    IN_REGISTERS: gl.constexpr = RING.fenced and BITS == 8
    SHIFT: gl.constexpr = 0.0 if gl.bfloat16 == DTYPE else LIFT
    copy: gl.constexpr = gl.SliceLayout(1, gl.BlockedLayout([1, 128 // BITS], [4, 8], [4, 1], [1, 0]))
    per_key: gl.constexpr = gl.SliceLayout(1, mma)
    per_row: gl.constexpr = gl.SliceLayout(0, mma)
    wide: gl.constexpr = gl.NVMMASharedLayout(128, BITS)
    narrow: gl.constexpr = gl.NVMMASharedLayout(8 * BITS, BITS)
    body = gl.allocate_shared_memory(DTYPE, [STAGES * PARTS, 64, WIDTH], wide)
    q_body = gl.allocate_shared_memory(DTYPE, [ROWS, 512], wide)
    weights = gl.allocate_shared_memory(DTYPE, [ROWS, 64], narrow)
    if HAS_TAIL:
        tail = gl.allocate_shared_memory(DTYPE, [STAGES, 64, 64], narrow)
        q_tail = gl.allocate_shared_memory(DTYPE, [ROWS, 64], narrow)

    group, length, begin, end = open_item(call, share, item)
    limit, scale = gl.minimum(length, end * 64), logit_scale(call)
    iota, key = gl.arange(0, 64, copy), gl.arange(0, 64, per_key)  # the block's keys as they are copied, and scored
    entries, queries = load_entries(call, group, begin, iota, limit), query_rows(call, item, gl.arange(0, ROWS, copy))
    _copy_columns(q_body, queries, 0)
    if HAS_TAIL:
        _copy_columns(q_tail, queries, 512)
    for first in gl.static_range(STAGES):
        following = load_entries(call, group, begin + first + 1, iota, limit)
        rows = key_rows(call, entries, begin + first, iota, limit)
        if HAS_TAIL:
            _copy_columns(tail.index(first), rows, 512)
        for j in gl.static_range(PARTS):
            _copy_columns(body.index(first * PARTS + j), rows, j * WIDTH)
            sm90.async_copy.commit_group()
        entries = following

    reference, peak = gl.full([ROWS], FLOOR, gl.float32, per_row), gl.full([ROWS], NEG_INF, gl.float32, per_row)
    sums = gl.zeros([64, ROWS], gl.float32, mma)  # summed over keys only once, after the loop
    acc = ()
    for _ in gl.static_range(PARTS):
        acc += (gl.zeros([WIDTH, ROWS], gl.float32, mma),)
    keys = load_entries(call, group, begin, key, limit)
    if IN_REGISTERS:  # for Q
        sm90.async_copy.wait_group(STAGES * PARTS - 1)
        sm90.fence_async_shared()
    for block in range(begin, end):
        stage = (block - begin) % STAGES
        s = gl.zeros([64, ROWS], gl.float32, mma)
        for j in gl.static_range(PARTS):
            sm90.async_copy.wait_group(STAGES * PARTS - 1 - j)
            if RING.fenced and not IN_REGISTERS:
                sm90.fence_async_shared()
            barrier()
            if IN_REGISTERS and j > 0:  # frees the registers of the part before
                s = sm90.warpgroup_mma_wait(0, deps=[s])
            k_part = _as_keys(body.index(stage * PARTS + j), IN_REGISTERS, mma)
            q_part = q_body.slice(j * WIDTH, WIDTH, 1).permute([1, 0])
            s = sm90.warpgroup_mma(k_part, q_part, s, use_acc=j > 0, is_async=True)
        if HAS_TAIL:
            s = sm90.warpgroup_mma(
                _as_keys(tail.index(stage), IN_REGISTERS, mma), q_tail.permute([1, 0]), s, is_async=True
            )
        seen = exist(key_rows(call, keys, block, key, limit))[:, None]
        if call.spec.causal:
            first_row = first_row_to_see(call, block * 64 + key, length)
            seen &= gl.arange(0, ROWS, per_row)[None, :] >= first_row[:, None]
        keys = load_entries(call, group, block + 1, key, limit)
        following = load_entries(call, group, block + STAGES + 1, iota, limit)
        s = gl.where(seen, sm90.warpgroup_mma_wait(0, deps=[s]) * scale, NEG_INF)
        largest = gl.max(s, 0)
        if call.io.max_logits is not None:
            peak = gl.maximum(peak, largest)
        new_reference = gl.maximum(reference, largest - SHIFT)
        shrink, p = gl.exp2(reference - new_reference)[None, :], gl.exp2(s - new_reference[None, :])
        reference, sums = new_reference, sums * shrink + p
        if BITS == 8:  # into the key order of V^T
            p = p.reshape([4, 2, 4, 2, ROWS]).permute([0, 2, 1, 3, 4]).reshape([64, ROWS])
        weights.permute([1, 0]).store(p.to(DTYPE))
        if call.spec.causal and block >= first_draft(call, length) // 64:
            barrier()
            for j in gl.static_range(PARTS):
                hopper.make_finite(body.index(stage * PARTS + j))
        sm90.fence_async_shared()
        barrier()

        rows = key_rows(call, entries, block + STAGES, iota, limit)
        if HAS_TAIL:
            _copy_columns(tail.index(stage), rows, 512)
        updated = ()
        for j in gl.static_range(PARTS):
            part = body.index(stage * PARTS + j)
            if BITS == 8:  # the part has left shared memory before the product starts
                values = split_fp8_pairs(load_fp8_pairs(part, 0, WIDTH), mma)
                fresh = gl.zeros([WIDTH, ROWS], gl.float32, mma)
                pending = sm90.warpgroup_mma(values, weights.permute([1, 0]), fresh, use_acc=False, is_async=True)
            else:
                pending = sm90.warpgroup_mma(
                    part.permute([1, 0]), weights.permute([1, 0]), acc[j] * shrink, is_async=True
                )
                pending = sm90.warpgroup_mma_wait(0, deps=[pending])
            barrier()
            _copy_columns(part, rows, j * WIDTH)
            sm90.async_copy.commit_group()
            if BITS == 8:
                pending = acc[j] * shrink + sm90.warpgroup_mma_wait(0, deps=[pending])
            updated += (pending,)
        acc, entries = updated, following
    sm90.async_copy.wait_group(0)
    barrier()
    return acc, reference, sums, peak


@gluon.jit
def _store(rows_ptr, live: gl.tensor, acc: gl.tuple, factor: gl.tensor, PERMUTED: gl.constexpr):
    WIDTH: gl.constexpr = acc[0].shape[0]
    ROWS: gl.constexpr = acc[0].shape[1]
    target = rows_ptr[None, :] + gl.arange(0, WIDTH, gl.SliceLayout(1, STORE))[:, None]
    for j in gl.static_range(512 // WIDTH):
        result = (acc[j] * factor[None, :]).to(rows_ptr.dtype.element_ty)
        if PERMUTED:  # back from the column order of V^T
            result = result.reshape([WIDTH // 16, 2, 8, ROWS]).permute([0, 2, 1, 3]).reshape([WIDTH, ROWS])
        gl.store(target + j * WIDTH, gl.convert_layout(result, STORE), live[None, :])


@gluon.jit
def _attend_item(call: MlaCall, share: Share, item: gl.tensor, RING: gl.constexpr):
    ROWS: gl.constexpr = call.spec.tile_rows
    BITS: gl.constexpr = call.io.kv.dtype.element_ty.primitive_bitwidth
    mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 256 // BITS])
    acc, reference, sums, peak = _stream(call, share, item, RING, mma)
    row = gl.arange(0, ROWS, gl.SliceLayout(0, mma))
    factor = finish_softmax(call, share, item, row, reference, gl.sum(sums, 0), peak)
    out_row = gl.arange(0, ROWS, gl.SliceLayout(0, STORE))
    if call.spec.balanced and is_partial(call, share, item):
        _store(partial_rows(call, share, item, out_row), is_real_row(call, out_row), acc, factor, BITS == 8)
    else:
        _store(out_rows(call, item, out_row), is_real_row(call, out_row), acc, factor, BITS == 8)


@gluon.jit
def _attend_share(call: MlaCall, RING: gl.constexpr):
    share = find_share(call, gl.arange(0, 128, hopper.EACH_WARP))
    if call.spec.balanced:
        for item in range(share.start, share.stop):
            _attend_item(call, share, item, RING)
            barrier()  # the stores above were staged where the next item's rows will land
    else:
        _attend_item(call, share, share.start, RING)


@gluon.jit(do_not_specialize=SIZES)
def _mla_narrow(
    io: gl.tuple, scratch_ptr, constants: Constants, groups: gl.tensor, capacity: gl.tensor, pages: gl.tensor,
    table_stride: gl.tensor, SPEC: gl.constexpr, RING: gl.constexpr,
):  # fmt: skip
    _attend_share(MlaCall(io, scratch_ptr, constants, groups, capacity, pages, table_stride, SPEC), RING)


def prepare(problem: MlaProblem, tactic: Tactic, example: MlaArgs) -> Run:
    tiling = _tiling(problem, tactic.stages)
    return bind(
        _mla_narrow, problem, example, tiling, tactic.split, RING=RingSpec(tactic.stages, tactic.parts, tactic.fenced),
        maxnreg=168 if tiling.resident == 3 else 255,
    )  # fmt: skip
