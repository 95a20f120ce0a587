"""16-bit MLA on Hopper, in tiles of 64 query rows.

Each processor runs one program, which loops over its items with three warpgroups:

* The scorer keeps Q in registers. For each block of 64 keys it computes S = Q K^T and the softmax weights P, and
  writes P to shared memory.
* Two value roles each hold half of the 64 x 512 accumulator and compute O += P V. As soon as a role has finished with
  its half of a stage, it gathers the next rows into that half itself.

Q in registers leaves room for a ring of three 64 x 576 stages. For each item the ring carries one entry for Q, which
has the shape of a block, and then the blocks, so loads run ahead across items. A Q entry also closes the item before
it; an empty one closes the last.

    value roles: gather --full--> scorer: S, P --done--> value roles: O += P V, gather again

Shared memory is full, so two parts of a stage are used twice. `tail` holds the last 64 columns, then P. `note` holds
the mask, then a factor for each row of the accumulator: the softmax's rescale, or on a Q entry the normalisation.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper as sm90

from topkern._core.plan import Run
from topkern._lang.hopper import advance, await_copies, barrier, copy_async, make_barriers, signal, stage_before
from topkern._lang.softmax import LIFT
from topkern._ops.mla import hopper
from topkern._ops.mla.binding import Splitting, Tiling, bind, splittings
from topkern._ops.mla.call import SIZES, Constants, MlaCall, first_row_of, group_of, is_real_row, length_of
from topkern._ops.mla.problem import MlaArgs, MlaProblem
from topkern._ops.mla.results import is_partial, out_rows, partial_rows
from topkern._ops.mla.rows import RowSet, exist, key_rows, load_entries, pointers, query_rows
from topkern._ops.mla.schedule import Share, block_range, find_share, open_item

TILING = Tiling(rows=64, keys=64, resident=1, least_share=4, persistent=True)

STAGES = gl.constexpr(3)
Q_ENTRY = gl.constexpr(-1)

SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
OUTPUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # 8 lanes fetch one 128-byte line
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))


class Tactic(NamedTuple):
    split: Splitting
    by_halves: bool = True  # begin on the first half of a stage as it lands, at the price of a second proxy fence


def why_not(problem: MlaProblem) -> str | None:
    if problem.q_dtype.itemsize != 2:
        return "takes a 16-bit q"
    return hopper.why_not_copying(problem)


def tactics(problem: MlaProblem) -> list[Tactic]:
    splits = splittings(problem, TILING)
    return [*map(Tactic, splits), *(Tactic(split, by_halves=False) for split in splits[:2])]


class Ring(NamedTuple):
    """Shared memory. Arrays of 2 * STAGES are indexed by 2 * stage + half."""

    body: gl.shared_memory_descriptor  # [2 * STAGES, 64, 256]: columns 0..511
    tail: gl.shared_memory_descriptor  # [STAGES, 64, 64]
    note: gl.shared_memory_descriptor  # [STAGES, 64]
    full: gl.shared_memory_descriptor  # barriers: this half has landed (half 1 brings the tail and the mask)
    done: gl.shared_memory_descriptor  # barriers: [2 * stage] P is ready, [2 * stage + 1] half 0 has read it


class Cursor(NamedTuple):
    """The ring entry that a value role gathers next."""

    item: gl.tensor
    block: gl.tensor
    length: gl.tensor
    entries: gl.tensor


@gluon.jit
def softmax_step(
    call: MlaCall, state: gl.tuple, pending: gl.tensor, scale: gl.tensor, prescale: gl.tensor,
    note: gl.shared_memory_descriptor, tail: gl.shared_memory_descriptor, halves: gl.tuple,
):  # fmt: skip
    """From scores in flight to P in `tail`, and from the mask in `note` to the rescale. Returns the new state.

    The caller fences before it signals.
    """
    plain = hopper.all_equal(note, 0) & (prescale == 1)
    s = sm90.warpgroup_mma_wait(0, deps=[pending])
    if not plain:
        s = hopper.apply_mask(call, s, note, prescale)
    state, shrink = hopper.follow_maximum(call, state, s, scale, 0, LIFT)
    state, p = hopper.weigh(state, s, scale, shrink)
    p = p.reshape([64, 4, 8, 2]).permute([0, 2, 1, 3]).reshape([64, 64])
    barrier()  # every warp has finished reading what the next two stores replace
    note.store(hopper.per_row(shrink, SCORES))
    tail.store(gl.convert_layout(p, SCORES, assert_trivial=True).to(tail.dtype))
    if call.spec.causal and not plain:
        hopper.make_finite(halves[0])
        hopper.make_finite(halves[1])
    return state


@gluon.jit
def accumulate(
    acc: gl.tensor, note: gl.shared_memory_descriptor, p: gl.shared_memory_descriptor,
    values: gl.shared_memory_descriptor,
):  # fmt: skip
    if not hopper.all_equal(note, hopper.ONE_BITS):
        acc *= note.load(gl.SliceLayout(1, acc.type.layout))[:, None]
    return sm90.warpgroup_mma_wait(0, deps=[sm90.warpgroup_mma(p, values, acc, is_async=True)])


@gluon.jit
def scale_result(
    call: MlaCall, share: Share, item: gl.tensor, acc: gl.tensor, factor: gl.shared_memory_descriptor,
    staging: gl.shared_memory_descriptor, HALF: gl.constexpr,
):  # fmt: skip
    """Normalise, store a partial result at once, and pass the tile through `staging` for 16-byte stores."""
    layout: gl.constexpr = acc.type.layout
    acc *= factor.load(gl.SliceLayout(1, layout))[:, None]
    if call.spec.balanced and is_partial(call, share, item):
        row = first_row_of(call, item) + gl.arange(0, 64, gl.SliceLayout(1, layout))
        columns = HALF * 256 + gl.arange(0, 256, gl.SliceLayout(0, layout))[None, :]
        gl.store(partial_rows(call, share, item, row)[:, None] + columns, acc, is_real_row(call, row)[:, None])
    staging.store(acc.to(staging.dtype))
    barrier()
    return staging.load(COPY)


@gluon.jit
def store_result(call: MlaCall, share: Share, item: gl.tensor, result: gl.tensor, HALF: gl.constexpr):
    if not (call.spec.balanced and is_partial(call, share, item)):
        row = first_row_of(call, item) + gl.arange(0, 64, gl.SliceLayout(1, COPY))
        target = out_rows(call, item, row)[:, None] + HALF * 256 + gl.arange(0, 256, gl.SliceLayout(0, COPY))[None, :]
        gl.store(target, result, is_real_row(call, row)[:, None], cache_modifier=".cs")


@gluon.jit
def _await_entry(ring: Ring, stage: gl.tensor, phase: gl.tensor):
    sm90.mbarrier.wait(ring.full.index(2 * stage), phase)
    sm90.mbarrier.wait(ring.full.index(2 * stage + 1), phase)


@gluon.jit
def _score_role(call: MlaCall, share: Share, ring: Ring, BY_HALVES: gl.constexpr):
    DTYPE: gl.constexpr = call.io.q.dtype.element_ty
    HAS_TAIL: gl.constexpr = call.spec.d_qk == 576
    operand: gl.constexpr = gl.DotOperandLayout(0, SCORES, 2)
    # Allocated here, these two may overlay the space through which the roles receive their arguments.
    q_rest = gl.allocate_shared_memory(DTYPE, [64, 16], gl.NVMMASharedLayout(32, 16))
    q_tail = gl.allocate_shared_memory(DTYPE, [64, 64], SWIZZLED)
    scale, prescale = hopper.split_scale(call)
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    _await_entry(ring, stage, phase)
    for item in range(share.start, share.stop, share.step):
        _, _, begin, end = open_item(call, share, item)
        # 184 registers hold at most 158 wgmma operands: 32 of S, and 496 = 256 + 128 + 64 + 32 + 16 columns of Q.
        # The other columns stay in shared memory.
        if HAS_TAIL:
            q_tail.store(ring.tail.index(stage).load(COPY))
        q_rest.store(ring.body.index(2 * stage + 1).slice(240, 16, 1).load(operand))
        q_low, q_high = ring.body.index(2 * stage).load(operand), ()
        for i in gl.static_range(4):
            q_high += (ring.body.index(2 * stage + 1).slice(256 - (256 >> i), 128 >> i, 1).load(operand),)
        sm90.fence_async_shared()
        signal(ring.done.index(2 * stage))
        stage, phase = advance(stage, phase, STAGES)

        state = hopper.start_softmax(SCORES)
        for step in range(end - begin):
            k_low, k_high, tail = ring.body.index(2 * stage), ring.body.index(2 * stage + 1), ring.tail.index(stage)
            s = gl.zeros([64, 64], gl.float32, SCORES)
            if not BY_HALVES:
                sm90.mbarrier.wait(ring.full.index(2 * stage + 1), phase)
            await_copies(ring.full.index(2 * stage), phase)
            s = sm90.warpgroup_mma(q_low, k_low.permute([1, 0]), s, use_acc=False, is_async=True)
            if BY_HALVES:
                await_copies(ring.full.index(2 * stage + 1), phase)
            for i in gl.static_range(4):
                keys = k_high.slice(256 - (256 >> i), 128 >> i, 1).permute([1, 0])
                s = sm90.warpgroup_mma(q_high[i], keys, s, is_async=True)
            # The last block's P, fenced above, was held back so that P V runs during the softmax below.
            signal(ring.done.index(2 * stage_before(stage, STAGES)), step > 0)
            s = sm90.warpgroup_mma(q_rest, k_high.slice(240, 16, 1).permute([1, 0]), s, is_async=True)
            if HAS_TAIL:
                s = sm90.warpgroup_mma(q_tail, tail.permute([1, 0]), s, is_async=True)
            state = softmax_step(call, state, s, scale, prescale, ring.note.index(stage), tail, (k_low, k_high))
            stage, phase = advance(stage, phase, STAGES)
        sm90.fence_async_shared()
        signal(ring.done.index(2 * stage_before(stage, STAGES)))

        factor = hopper.end_softmax(call, share, item, state, SCORES)
        _await_entry(ring, stage, phase)
        ring.note.index(stage).store(factor)
    signal(ring.done.index(2 * stage))


@gluon.jit
def _cursor_at(call: MlaCall, share: Share, item: gl.tensor, block: gl.tensor, length: gl.tensor):
    iota = gl.arange(0, 64, gl.SliceLayout(1, COPY))
    wanted = gl.where((item < share.stop) & (block != Q_ENTRY), length, -64)  # no table entry lies below this
    return Cursor(item, block, length, load_entries(call, group_of(call, item), block, iota, wanted))


@gluon.jit
def _rows_at(call: MlaCall, share: Share, cursor: Cursor):
    """The cursor's rows, of Q or of keys, chosen field by field: a branch would hold both in registers."""
    iota, is_q = gl.arange(0, 64, gl.SliceLayout(1, COPY)), cursor.block == Q_ENTRY
    q, keys = query_rows(call, cursor.item, iota), key_rows(call, cursor.entries, cursor.block, iota, cursor.length)
    return RowSet(
        gl.multiple_of(gl.where(is_q, q.start, keys.start), 16),
        gl.where(is_q, q.number, keys.number),
        gl.where(is_q, q.stride, keys.stride),
        gl.where(cursor.item < share.stop, gl.where(is_q, q.limit, keys.limit), 0),
    )


@gluon.jit
def _step(call: MlaCall, share: Share, cursor: Cursor):
    """Move to the next ring entry, and start loading its table entries."""
    item, length = cursor.item, cursor.length
    begin, end = block_range(call, share, item, length)
    wrap = cursor.block == end - 1
    block = gl.where(wrap, Q_ENTRY, gl.maximum(cursor.block + 1, begin))
    item = gl.where(wrap, item + share.step, item)
    if call.io.lengths is not None or call.io.extra_lengths is not None:
        if wrap:
            length = length_of(call, group_of(call, item))
    return _cursor_at(call, share, item, block, length)


@gluon.jit
def _refill(
    call: MlaCall, share: Share, ring: Ring, cursor: Cursor, stage: gl.tensor, phase: gl.tensor, HALF: gl.constexpr,
    USED: gl.constexpr = True,
):  # fmt: skip
    """Gather the cursor's entry into this role's half of a stage. Rows that do not exist become zeros."""
    rows = _rows_at(call, share, cursor)
    valid, row_ptr = exist(rows), pointers(rows)
    barrier()  # every warp has finished reading this half
    if HALF == 0 and USED:
        sm90.mbarrier.arrive(ring.done.index(2 * stage + 1))
    following = _step(call, share, cursor)  # the index load must not queue behind the gather
    columns = HALF * 256 + gl.arange(0, 256, gl.SliceLayout(0, COPY))[None, :]
    copy_async(ring.body.index(2 * stage + HALF), row_ptr[:, None] + columns, valid[:, None])
    if HALF == 1:
        if USED:
            sm90.mbarrier.wait(ring.done.index(2 * stage + 1), phase)
        if call.spec.d_qk == 576:
            tail_columns = 512 + gl.arange(0, 64, gl.SliceLayout(0, COPY))[None, :]
            copy_async(ring.tail.index(stage), row_ptr[:, None] + tail_columns, valid[:, None])
    sm90.async_copy.mbarrier_arrive(ring.full.index(2 * stage + HALF), increment_count=False)
    if HALF == 1:
        ring.note.index(stage).store(hopper.make_mask(call, cursor.item, valid, cursor.block, cursor.length))
        signal(ring.full.index(2 * stage + 1))
    return following


@gluon.jit
def _value_role(call: MlaCall, share: Share, ring: Ring, HALF: gl.constexpr):
    cursor = _cursor_at(call, share, share.start, gl.to_tensor(Q_ENTRY), length_of(call, group_of(call, share.start)))
    for first in range(STAGES):
        cursor = _refill(call, share, ring, cursor, first, 0, HALF, USED=False)
    sm90.mbarrier.wait(ring.done.index(0), 0)  # the first Q entry closes no item
    cursor = _refill(call, share, ring, cursor, 0, 0, HALF)
    stage, phase = gl.to_tensor(1), gl.to_tensor(0)

    for item in range(share.start, share.stop, share.step):
        if HALF == 0:
            hopper.prefetch_indices(call, share, item)
        _, _, begin, end = open_item(call, share, item)
        acc = gl.zeros([64, 256], gl.float32, OUTPUT)
        for _block in range(end - begin):
            sm90.mbarrier.wait(ring.done.index(2 * stage), phase)
            acc = accumulate(acc, ring.note.index(stage), ring.tail.index(stage), ring.body.index(2 * stage + HALF))
            cursor = _refill(call, share, ring, cursor, stage, phase, HALF)
            stage, phase = advance(stage, phase, STAGES)

        sm90.mbarrier.wait(ring.done.index(2 * stage), phase)  # the scorer has taken the next Q, so its stage is free
        result = scale_result(call, share, item, acc, ring.note.index(stage), ring.body.index(2 * stage + HALF), HALF)
        cursor = _refill(call, share, ring, cursor, stage, phase, HALF)
        stage, phase = advance(stage, phase, STAGES)
        store_result(call, share, item, result, HALF)
    sm90.async_copy.commit_group()
    sm90.async_copy.wait_group(0)  # the ring ran ahead with empty entries


@gluon.jit
def _start_roles(call: MlaCall, BY_HALVES: gl.constexpr):
    DTYPE: gl.constexpr = call.io.q.dtype.element_ty
    share = find_share(call, gl.arange(0, 128, hopper.EACH_WARP))
    ring = Ring(
        gl.allocate_shared_memory(DTYPE, [2 * STAGES, 64, 256], SWIZZLED),
        gl.allocate_shared_memory(DTYPE, [STAGES, 64, 64], SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [STAGES, 64], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        make_barriers(2 * STAGES, 128, 129),  # one arrival for each copying thread, and one for the mask
        make_barriers(2 * STAGES, 1, 1),
    )
    gl.warp_specialize([
        (_score_role, (call, share, ring, BY_HALVES)),
        (_value_role, (call, share, ring, gl.constexpr(0))),
        (_value_role, (call, share, ring, gl.constexpr(1))),
    ], [4, 4], [160, 160])  # fmt: skip


@gluon.jit(do_not_specialize=SIZES)
def _mla_wide(
    io: gl.tuple, scratch_ptr, constants: Constants, groups: gl.tensor, capacity: gl.tensor, pages: gl.tensor,
    table_stride: gl.tensor, SPEC: gl.constexpr, BY_HALVES: gl.constexpr,
):  # fmt: skip
    _start_roles(MlaCall(io, scratch_ptr, constants, groups, capacity, pages, table_stride, SPEC), BY_HALVES)


def prepare(problem: MlaProblem, tactic: Tactic, example: MlaArgs) -> Run:
    # The scorer gets the registers that the value roles leave: 3 * 168 - 2 * 160 = 184.
    return bind(_mla_wide, problem, example, TILING, tactic.split, BY_HALVES=tactic.by_halves, maxnreg=168)
