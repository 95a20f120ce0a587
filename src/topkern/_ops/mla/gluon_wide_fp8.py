"""FP8 MLA on Hopper, in tiles of 64 query rows. The plan is that of gluon_wide.py (read it first), with three changes.

A block takes half as long as in 16 bits, so a fourth warpgroup does the gathering, into a ring of five stages:

    loader --full--> scorer --scored--> two value roles --empty--> loader

FP8 wgmma cannot read a transposed operand from shared memory, and V is stored key by key. So the value roles compute
O^T = V^T P^T: P, written [row, key], is the shared operand, and V^T goes through registers. That leaves keys and
columns permuted. The key order is the one in which the scorer's threads already hold P, and the column order is undone
by the addresses of the final store, so both are free.

FP8 wgmma cuts every term to 14 bits of its accumulator, so a long sum of values with one sign comes out too small (by
10% over 4096 keys) and at last stops growing. So each block's product starts from zero, and is added in FP32.
"""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper as sm90

from topkern._core.checks import FP8
from topkern._core.plan import Run
from topkern._lang.fp8_transpose import load_fp8_pairs, split_fp8_pairs
from topkern._lang.hopper import advance, await_copies, barrier, copy_async, make_barriers, signal, stage_before
from topkern._ops.mla import hopper
from topkern._ops.mla.binding import Splitting, Tiling, bind, splittings
from topkern._ops.mla.call import SIZES, Constants, MlaCall, first_row_of, is_real_row
from topkern._ops.mla.problem import MlaArgs, MlaProblem
from topkern._ops.mla.results import is_partial, out_rows, partial_rows
from topkern._ops.mla.rows import RowSet, exist, key_rows, load_entries, pointers, query_rows
from topkern._ops.mla.schedule import Share, find_share, open_item

TILING = Tiling(rows=64, keys=64, resident=1, least_share=6, persistent=True)

STAGES = gl.constexpr(5)
LIMIT = gl.constexpr(math.log2(448))  # where e4m3 ends

SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 32]))  # also each 64 x 64 part of O^T
OPERAND = gl.constexpr(gl.DotOperandLayout(0, SCORES.value, 4))
COPY = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))  # 8 lanes fetch one 128-byte line
ROW = gl.constexpr(gl.SliceLayout(1, COPY.value))
# [row, column] as a part of O^T holds it, with neighbouring columns first so that they share a store.
RESULT = gl.constexpr(gl.DistributedLinearLayout(
    [[0, 1], [1, 0], [8, 0], [16, 0], [32, 0]], [[2, 0], [4, 0], [0, 2], [0, 4], [0, 8]], [[0, 16], [0, 32]], [],
    [64, 64],
))  # fmt: skip


class Tactic(NamedTuple):
    split: Splitting
    # The largest weight is set to 448 / headroom, which e4m3 holds exactly. With more room the scorer raises
    # its reference less often, and the smallest weights vanish sooner.
    headroom: int = 2
    # The scorer gets the registers that the others leave: 4 * 128 - 2 * 184 - 24 = 120.
    value_registers: int = 184
    loader_registers: int = 24


def why_not(problem: MlaProblem) -> str | None:
    if problem.q_dtype != FP8:
        return "takes an FP8 q"
    return hopper.why_not_copying(problem)


def tactics(problem: MlaProblem) -> list[Tactic]:
    splits = splittings(problem, TILING)
    others = [(4, 184, 24), (8, 184, 24), (2, 176, 32)]
    return [*map(Tactic, splits), *(Tactic(split, *other) for split in splits[:2] for other in others)]


class Ring(NamedTuple):
    """Shared memory, one element for each stage."""

    body: gl.shared_memory_descriptor  # [64, 512]
    tail: gl.shared_memory_descriptor  # [64, 64]: the last 64 columns
    mask: gl.shared_memory_descriptor  # [64]: for each key
    weights: gl.shared_memory_descriptor  # [64, 64]: P, keys permuted
    factor: gl.shared_memory_descriptor  # [64]: for each row of the accumulator
    full: gl.shared_memory_descriptor
    scored: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def _score_role(call: MlaCall, share: Share, ring: Ring, PEAK: gl.constexpr):
    HAS_TAIL: gl.constexpr = call.spec.d_qk == 576
    # Of Q, 448 columns stay in registers. The others make room for the value roles' second accumulator.
    narrow: gl.constexpr = gl.NVMMASharedLayout(64, 8)
    q_rest = gl.allocate_shared_memory(gl.float8e4nv, [64, 64], narrow)
    q_tail = gl.allocate_shared_memory(gl.float8e4nv, [64, 64], narrow)
    scale, prescale = hopper.split_scale(call)
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    sm90.mbarrier.wait(ring.full.index(stage), phase)
    for item in range(share.start, share.stop, share.step):
        _, _, begin, end = open_item(call, share, item)
        q_rest.store(ring.body.index(stage).slice(448, 64, 1).load(OPERAND))
        if HAS_TAIL:
            q_tail.store(ring.tail.index(stage).load(OPERAND))
        q = ()
        for i in gl.static_range(3):
            q += (ring.body.index(stage).slice(512 - (512 >> i), 256 >> i, 1).load(OPERAND),)
        sm90.fence_async_shared()
        signal(ring.scored.index(stage))
        stage, phase = advance(stage, phase, STAGES)

        state = hopper.start_softmax(SCORES)
        await_copies(ring.full.index(stage), phase)
        for step in range(end - begin):
            keys = ring.body.index(stage)
            s = gl.zeros([64, 64], gl.float32, SCORES)
            s = sm90.warpgroup_mma(q[0], keys.slice(0, 256, 1).permute([1, 0]), s, use_acc=False, is_async=True)
            # The scorer sets the pace, so all its bookkeeping runs while its wgmmas do.
            following, phase = advance(stage, phase, STAGES)
            await_copies(ring.full.index(following), phase)  # its fence serves the last block's P too
            signal(ring.scored.index(stage_before(stage, STAGES)), step > 0)
            s = sm90.warpgroup_mma(q[1], keys.slice(256, 128, 1).permute([1, 0]), s, is_async=True)
            s = sm90.warpgroup_mma(q[2], keys.slice(384, 64, 1).permute([1, 0]), s, is_async=True)
            s = sm90.warpgroup_mma(q_rest, keys.slice(448, 64, 1).permute([1, 0]), s, is_async=True)
            if HAS_TAIL:
                s = sm90.warpgroup_mma(q_tail, ring.tail.index(stage).permute([1, 0]), s, is_async=True)
            plain = hopper.all_equal(ring.mask.index(stage), 0) & (prescale == 1)
            s = sm90.warpgroup_mma_wait(0, deps=[s])
            if not plain:
                s = hopper.apply_mask(call, s, ring.mask.index(stage), prescale)

            state, shrink = hopper.follow_maximum(call, state, s, scale, PEAK, LIMIT)
            ring.factor.index(stage).store(hopper.per_row(shrink, SCORES))
            state, p = hopper.weigh(state, s, scale, shrink)
            p = p.reshape([64, 4, 4, 4]).permute([0, 2, 1, 3]).reshape([64, 64])  # the key order of V^T
            ring.weights.index(stage).store(gl.convert_layout(p, OPERAND, assert_trivial=True).to(gl.float8e4nv))
            if call.spec.causal and not plain:
                barrier()
                hopper.make_finite(keys)
            stage = following
        sm90.fence_async_shared()
        signal(ring.scored.index(stage_before(stage, STAGES)))
        ring.factor.index(stage).store(hopper.end_softmax(call, share, item, state, SCORES))
    signal(ring.scored.index(stage))


@gluon.jit
def _store(rows_ptr, live: gl.tensor, acc: gl.tuple, factor: gl.tensor, HALF: gl.constexpr, HINT: gl.constexpr):
    """Scale the parts of O^T, and store them as [row, column] in the true column order."""
    target = rows_ptr[:, None] + HALF * 256 + gl.arange(0, 64, gl.SliceLayout(0, RESULT))[None, :]
    for j in gl.static_range(4):
        part = (acc[j] * factor[None, :]).reshape([4, 2, 8, 64]).permute([3, 0, 2, 1]).reshape([64, 64])
        part = gl.convert_layout(part, RESULT, assert_trivial=True).to(rows_ptr.dtype.element_ty)
        gl.store(target + 64 * j, part, live[:, None], cache_modifier=HINT)


@gluon.jit
def _value_role(call: MlaCall, share: Share, ring: Ring, HALF: gl.constexpr):
    per_row: gl.constexpr = gl.SliceLayout(0, SCORES)
    sm90.mbarrier.wait(ring.scored.index(0), 0)  # the first Q entry closes no item
    signal(ring.empty.index(0))
    stage, phase = gl.to_tensor(1), gl.to_tensor(0)
    for item in range(share.start, share.stop, share.step):
        _, _, begin, end = open_item(call, share, item)
        zero = gl.zeros([64, 64], gl.float32, SCORES)
        acc = (zero, zero, zero, zero)
        for _block in range(end - begin):
            sm90.mbarrier.wait(ring.scored.index(stage), phase)
            body, p = ring.body.index(stage), ring.weights.index(stage).permute([1, 0])
            # Registers allow one product in flight. The other role's and the scorer's fill the gaps.
            summed = ()
            for j in gl.static_range(4):
                values = split_fp8_pairs(load_fp8_pairs(body, 256 * HALF + 64 * j, 64), SCORES)
                product = sm90.warpgroup_mma(values, p, zero, use_acc=False, is_async=True)
                product = sm90.warpgroup_mma_wait(0, deps=[product])
                # Loaded anew for each part: held across a product, the factors would spill.
                summed += (acc[j] * ring.factor.index(stage).load(per_row)[None, :] + product,)
            acc = summed
            signal(ring.empty.index(stage))
            stage, phase = advance(stage, phase, STAGES)

        sm90.mbarrier.wait(ring.scored.index(stage), phase)
        factor = ring.factor.index(stage).load(per_row)
        signal(ring.empty.index(stage))
        stage, phase = advance(stage, phase, STAGES)
        row = first_row_of(call, item) + gl.arange(0, 64, gl.SliceLayout(1, RESULT))
        if call.spec.balanced and is_partial(call, share, item):
            _store(partial_rows(call, share, item, row), is_real_row(call, row), acc, factor, HALF, "")
        else:
            _store(out_rows(call, item, row), is_real_row(call, row), acc, factor, HALF, ".cs")


@gluon.jit
def _fill(call: MlaCall, ring: Ring, stage: gl.tensor, phase: gl.tensor, rows: RowSet, mask: gl.tensor):
    """Gather 64 rows into a stage once it is free. Rows that do not exist become zeros."""
    sm90.mbarrier.wait(ring.empty.index(stage), phase ^ 1)  # on a new barrier, phase 1 passes at once
    ring.mask.index(stage).store(mask)
    signal(ring.full.index(stage))
    rows_ptr, valid = pointers(rows)[:, None], exist(rows)[:, None]
    copy_async(ring.body.index(stage), rows_ptr + gl.arange(0, 512, gl.SliceLayout(0, COPY))[None, :], valid)
    if call.spec.d_qk == 576:
        copy_async(ring.tail.index(stage), rows_ptr + gl.arange(512, 576, gl.SliceLayout(0, COPY))[None, :], valid)
    sm90.async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)
    return advance(stage, phase, STAGES)


@gluon.jit
def _load_role(call: MlaCall, share: Share, ring: Ring):
    iota, no_mask = gl.arange(0, 64, ROW), gl.full([64], 0.0, gl.float32, ROW)
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    for item in range(share.start, share.stop, share.step):
        hopper.prefetch_indices(call, share, item)
        group, length, begin, end = open_item(call, share, item)
        entries = load_entries(call, group, begin, iota, length)
        stage, phase = _fill(call, ring, stage, phase, query_rows(call, item, iota), no_mask)
        for block in range(begin, end):
            following = load_entries(call, group, block + 1, iota, length)
            keys = key_rows(call, entries, block, iota, length)
            stage, phase = _fill(
                call, ring, stage, phase, keys, hopper.make_mask(call, item, exist(keys), block, length)
            )
            entries = following
    _fill(call, ring, stage, phase, RowSet(call.io.q, iota, 0, gl.to_tensor(0)), no_mask)  # closes the last item
    sm90.async_copy.commit_group()
    sm90.async_copy.wait_group(0)


@gluon.jit
def _start_roles(call: MlaCall, PEAK: gl.constexpr, VALUE: gl.constexpr, LOADER: gl.constexpr):
    narrow: gl.constexpr = gl.NVMMASharedLayout(64, 8)
    flat: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    share = find_share(call, gl.arange(0, 128, hopper.EACH_WARP))
    ring = Ring(
        gl.allocate_shared_memory(gl.float8e4nv, [STAGES, 64, 512], gl.NVMMASharedLayout(128, 8)),
        gl.allocate_shared_memory(gl.float8e4nv, [STAGES, 64, 64], narrow),
        gl.allocate_shared_memory(gl.float32, [STAGES, 64], flat),
        gl.allocate_shared_memory(gl.float8e4nv, [STAGES, 64, 64], narrow),
        gl.allocate_shared_memory(gl.float32, [STAGES, 64], flat),
        make_barriers(STAGES, 129, 129),  # one arrival for each copying thread, and one for the mask
        make_barriers(STAGES, 1, 1),
        make_barriers(STAGES, 2, 2),
    )
    gl.warp_specialize([
        (_score_role, (call, share, ring, PEAK)),
        (_value_role, (call, share, ring, gl.constexpr(0))),
        (_value_role, (call, share, ring, gl.constexpr(1))),
        (_load_role, (call, share, ring)),
    ], [4, 4, 4], [VALUE, VALUE, LOADER])  # fmt: skip


@gluon.jit(do_not_specialize=SIZES)
def _mla_wide_fp8(
    io: gl.tuple, scratch_ptr, constants: Constants, groups: gl.tensor, capacity: gl.tensor, pages: gl.tensor,
    table_stride: gl.tensor, SPEC: gl.constexpr, PEAK: gl.constexpr, VALUE: gl.constexpr, LOADER: gl.constexpr,
):  # fmt: skip
    _start_roles(MlaCall(io, scratch_ptr, constants, groups, capacity, pages, table_stride, SPEC), PEAK, VALUE, LOADER)


def prepare(problem: MlaProblem, tactic: Tactic, example: MlaArgs) -> Run:
    return bind(
        _mla_wide_fp8, problem, example, TILING, tactic.split, PEAK=math.log2(448 / tactic.headroom),
        VALUE=tactic.value_registers, LOADER=tactic.loader_registers, maxnreg=128,
    )  # fmt: skip
