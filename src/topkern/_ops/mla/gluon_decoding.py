"""MLA on Hopper for a 16-bit q over FP8 rows, packed or plain, in tiles of 64 query rows.

The roles are those of gluon_wide.py (read it first), and a fourth warpgroup, the decoder, takes over the gather. It
loads a block into its registers, waits for a free stage, and writes the block there scaled and in q's dtype. It also
asks L2 for the block after, whose latency its registers cannot hide.

    decoder --full--> scorer --scored--> two value roles --empty--> decoder

The decoder's registers are those in which gluon_wide.py keeps Q. So Q lies in shared memory, where the scorer copies it
itself, and the ring has two stages and no Q entries. An item's last block carries its normalisation. The scorer, not
the decoder, runs the proxy fence for a stage: a fence waits for its thread's loads in flight.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper as sm90

from topkern._core.plan import Run
from topkern._lang.hopper import advance, await_copies, barrier, copy_async, make_barriers, signal
from topkern._ops.mla import gluon_wide as wide
from topkern._ops.mla import hopper
from topkern._ops.mla.binding import Splitting, Tiling, bind, splittings
from topkern._ops.mla.call import SIZES, Constants, MlaCall
from topkern._ops.mla.packed import load_scales, load_tail, scale_value
from topkern._ops.mla.problem import MlaArgs, MlaProblem
from topkern._ops.mla.rows import exist, key_rows, load_entries, pointers, query_rows, scale_pointers
from topkern._ops.mla.schedule import Share, find_share, open_item

STAGES = gl.constexpr(2)
# With four warpgroups, ptxas allows no instruction more than 128 registers: so 128 columns at a time, not 256.
OUTPUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
# 4 lanes read 64 codes of a row. Their 16-byte stores then miss the banks of the 4 lanes on the next row.
CODES = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0]))
LINES = gl.constexpr(gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0]))
PREFETCH_IF = gl.constexpr("{ .reg .pred go; setp.ne.b32 go, $2, 0; @go prefetch.global.L2 [$1]; }")


class Tactic(NamedTuple):
    split: Splitting
    prefetch: bool = True


def why_not(problem: MlaProblem) -> str | None:
    if problem.q_dtype.itemsize != 2 or problem.kv_dtype.itemsize != 1:
        return "takes a 16-bit q over FP8 or packed rows"
    if (packing := problem.packing) and (packing.group % 64 or packing.tail not in (0, 64)):
        return "takes formats with a scale for each 64 codes or more, and a tail of 0 or 64"
    return hopper.why_not_sizes(problem)


def _tiling(problem: MlaProblem) -> Tiling:
    return wide.TILING._replace(least_share=2 if problem.rows <= 32 else 4)  # few rows make small partial results


def tactics(problem: MlaProblem) -> list[Tactic]:
    splits = splittings(problem, _tiling(problem))
    return [*map(Tactic, splits), *(Tactic(split, prefetch=False) for split in splits[:2])]


class Ring(NamedTuple):
    """Shared memory. `body` is indexed by 2 * stage + half, the others by stage."""

    body: gl.shared_memory_descriptor  # [64, 256]: columns 0..511
    tail: gl.shared_memory_descriptor  # [64, 64]: the last 64 columns, then P
    note: gl.shared_memory_descriptor  # [64]: the mask, then the softmax's rescale
    closing: gl.shared_memory_descriptor  # [64]: the normalisation, on an item's last block
    full: gl.shared_memory_descriptor
    scored: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def _score_role(call: MlaCall, share: Share, ring: Ring):
    DTYPE: gl.constexpr = call.io.q.dtype.element_ty
    HAS_TAIL: gl.constexpr = call.spec.d_qk == 576
    q_body = gl.allocate_shared_memory(DTYPE, [64, 512], wide.SWIZZLED)
    q_tail = gl.allocate_shared_memory(DTYPE, [64, 64], wide.SWIZZLED)
    scale, prescale = hopper.split_scale(call)
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    for item in range(share.start, share.stop, share.step):
        # The last softmax's barrier came after every warp's last read of the previous Q.
        queries = query_rows(call, item, gl.arange(0, 64, gl.SliceLayout(1, wide.COPY)))
        q_ptr, valid = pointers(queries)[:, None], exist(queries)[:, None]
        copy_async(q_body, q_ptr + gl.arange(0, 512, gl.SliceLayout(0, wide.COPY))[None, :], valid)
        if HAS_TAIL:
            copy_async(q_tail, q_ptr + gl.arange(512, 576, gl.SliceLayout(0, wide.COPY))[None, :], valid)
        sm90.async_copy.commit_group()
        _, _, begin, end = open_item(call, share, item)
        sm90.async_copy.wait_group(0)
        barrier()

        state = hopper.start_softmax(wide.SCORES)
        for left in range(end - begin, 0, -1):
            await_copies(ring.full.index(stage), phase)
            s = gl.zeros([64, 64], gl.float32, wide.SCORES)
            for half in gl.static_range(2):
                keys = ring.body.index(2 * stage + half).permute([1, 0])
                s = sm90.warpgroup_mma(q_body.slice(256 * half, 256, 1), keys, s, use_acc=half > 0, is_async=True)
            if HAS_TAIL:
                s = sm90.warpgroup_mma(q_tail, ring.tail.index(stage).permute([1, 0]), s, is_async=True)
            note, halves = ring.note.index(stage), (ring.body.index(2 * stage), ring.body.index(2 * stage + 1))
            state = wide.softmax_step(call, state, s, scale, prescale, note, ring.tail.index(stage), halves)
            sm90.fence_async_shared()
            if left > 1:
                signal(ring.scored.index(stage))
                stage, phase = advance(stage, phase, STAGES)
        ring.closing.index(stage).store(hopper.end_softmax(call, share, item, state, wide.SCORES))
        signal(ring.scored.index(stage))
        stage, phase = advance(stage, phase, STAGES)


@gluon.jit
def _value_role(call: MlaCall, share: Share, ring: Ring, HALF: gl.constexpr):
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    for item in range(share.start, share.stop, share.step):
        _, _, begin, end = open_item(call, share, item)
        acc = gl.zeros([64, 256], gl.float32, OUTPUT)
        for left in range(end - begin, 0, -1):
            sm90.mbarrier.wait(ring.scored.index(stage), phase)
            acc = wide.accumulate(
                acc, ring.note.index(stage), ring.tail.index(stage), ring.body.index(2 * stage + HALF)
            )
            if left > 1:
                signal(ring.empty.index(stage))
                stage, phase = advance(stage, phase, STAGES)

        barrier()  # every warp has read the values, whose place now stages the output
        staging = ring.body.index(2 * stage + HALF)
        result = wide.scale_result(call, share, item, acc, ring.closing.index(stage), staging, HALF)
        signal(ring.empty.index(stage))
        stage, phase = advance(stage, phase, STAGES)
        wide.store_result(call, share, item, result, HALF)


@gluon.jit
def _load_block(call: MlaCall, entries: gl.tensor, block: gl.tensor, length: gl.tensor):
    """A block's rows in parts of 64 columns as they are stored, their scales, and which rows exist."""
    SPEC: gl.constexpr = call.spec
    keys = key_rows(call, entries, block, gl.arange(0, 64, gl.SliceLayout(1, CODES)), length)
    rows_ptr, valid = pointers(keys)[:, None], exist(keys)
    column = gl.arange(0, 64, gl.SliceLayout(0, CODES))[None, :]
    parts, scales = (), ()
    if SPEC.packing is not None:
        for i in gl.static_range(SPEC.codes // SPEC.packing.group):
            scales += (load_scales(call, scale_pointers(call, entries), i, valid),)
    for j in gl.static_range(SPEC.codes // 64):
        parts += (gl.load(rows_ptr + (64 * j + column) * call.constants.kv_column_stride, valid[:, None], other=0.0),)
    if SPEC.codes < SPEC.d_qk:
        parts += (load_tail(call, rows_ptr, column, valid[:, None]),)
    return parts, scales, valid


@gluon.jit
def _prefetch_block(call: MlaCall, entries: gl.tensor, block: gl.tensor, length: gl.tensor):
    keys = key_rows(call, entries, block, gl.arange(0, 64, gl.SliceLayout(1, CODES)), length)
    rows_ptr = gl.convert_layout(pointers(keys), gl.SliceLayout(1, LINES), assert_trivial=True)[:, None]
    wanted = gl.convert_layout(exist(keys).to(gl.int32), gl.SliceLayout(1, LINES), assert_trivial=True)[:, None]
    byte = gl.minimum(gl.arange(0, 8, gl.SliceLayout(0, LINES)) * 128, call.spec.row_bytes - 1)[None, :]
    gl.inline_asm_elementwise(PREFETCH_IF, "=r,l,r", [rows_ptr + byte, wanted], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _store_block(call: MlaCall, ring: Ring, stage: gl.tensor, parts: gl.tuple, scales: gl.tuple):
    SPEC: gl.constexpr = call.spec
    for j in gl.static_range(SPEC.d_qk // 64):
        values = parts[j]
        if 64 * j < SPEC.codes:
            values = values.to(gl.float8e4nv, bitcast=True).to(gl.float16).to(gl.float32)
            if SPEC.packing is not None:
                values *= scale_value(scales[64 * j // SPEC.packing.group])[:, None]
        if j < 8:
            ring.body.index(2 * stage + j // 4).slice(64 * (j % 4), 64, 1).store(values.to(ring.body.dtype))
        else:
            ring.tail.index(stage).store(values.to(ring.tail.dtype))


@gluon.jit
def _decode_role(call: MlaCall, share: Share, ring: Ring, PREFETCH: gl.constexpr):
    iota = gl.arange(0, 64, gl.SliceLayout(1, CODES))
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    for item in range(share.start, share.stop, share.step):
        hopper.prefetch_indices(call, share, item)
        group, length, begin, end = open_item(call, share, item)
        limit = gl.minimum(length, end * 64)
        entries = load_entries(call, group, begin, iota, limit)
        following = load_entries(call, group, begin + 1, iota, limit)
        for block in range(begin, end):
            parts, scales, valid = _load_block(call, entries, block, limit)
            if PREFETCH:
                _prefetch_block(call, following, block + 1, limit)
            entries, following = following, load_entries(call, group, block + 2, iota, limit)
            sm90.mbarrier.wait(ring.empty.index(stage), phase ^ 1)  # on a new barrier, phase 1 passes at once
            ring.note.index(stage).store(hopper.make_mask(call, item, valid, block, length))
            _store_block(call, ring, stage, parts, scales)
            signal(ring.full.index(stage))
            stage, phase = advance(stage, phase, STAGES)


@gluon.jit
def _start_roles(call: MlaCall, PREFETCH: gl.constexpr):
    DTYPE: gl.constexpr = call.io.q.dtype.element_ty
    flat: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    share = find_share(call, gl.arange(0, 128, hopper.EACH_WARP))
    ring = Ring(
        gl.allocate_shared_memory(DTYPE, [2 * STAGES, 64, 256], wide.SWIZZLED),
        gl.allocate_shared_memory(DTYPE, [STAGES, 64, 64], wide.SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [STAGES, 64], flat),
        gl.allocate_shared_memory(gl.float32, [STAGES, 64], flat),
        make_barriers(STAGES, 1, 1),
        make_barriers(STAGES, 1, 1),
        make_barriers(STAGES, 2, 2),
    )
    gl.warp_specialize([
        (_score_role, (call, share, ring)),
        (_value_role, (call, share, ring, gl.constexpr(0))),
        (_value_role, (call, share, ring, gl.constexpr(1))),
        (_decode_role, (call, share, ring, PREFETCH)),
    ], [4, 4, 4], [160, 160, 120])  # fmt: skip


@gluon.jit(do_not_specialize=SIZES)
def _mla_decoding(
    io: gl.tuple, scratch_ptr, constants: Constants, groups: gl.tensor, capacity: gl.tensor, pages: gl.tensor,
    table_stride: gl.tensor, SPEC: gl.constexpr, PREFETCH: gl.constexpr,
):  # fmt: skip
    _start_roles(MlaCall(io, scratch_ptr, constants, groups, capacity, pages, table_stride, SPEC), PREFETCH)


def prepare(problem: MlaProblem, tactic: Tactic, example: MlaArgs) -> Run:
    # The scorer gets the registers that the others leave: 4 * 128 - 2 * 160 - 120 = 72.
    return bind(_mla_decoding, problem, example, _tiling(problem), tactic.split, PREFETCH=tactic.prefetch, maxnreg=128)
