"""The producer and the consumers of the Hopper grouped product; gluon_grouped.py has the schedule.

P is a `Product` and S a `Schedule`. A tile's two panels are gate and up in a gated product, and else two neighbours.
"""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper as sm90
from triton.language.extra.cuda import gdc_wait

from topkern._lang.hopper import advance, barrier, copy_async, signal, tma_load, tma_store
from topkern._lang.softmax import LOG2_E
from topkern._ops.moe.tiles import LEAST_TOP, as_index, decode_scale, shape_inputs

MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
PER_ROW = gl.constexpr(gl.SliceLayout(1, MMA.value))
PER_COLUMN = gl.constexpr(gl.SliceLayout(0, MMA.value))
COPY = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
LINE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@dataclass(frozen=True)
class Schedule:
    stages: int
    steps: int  # of 128 columns
    tiles: int  # for each block of rows
    run: int  # neighbouring tiles that are claimed at once
    two_stages: bool  # fill two stages back to back: DRAM prefers 256 bytes of a row to 128
    overlap: bool
    fenced: bool
    registers: int  # of a consumer
    expert_rows: int  # from one expert to the next, in rows of the weights' descriptor
    step_rows: int  # from one step to the next if the weights are blocked, else 0
    scales: int  # of the weights, for a step: 4 if a panel straddles two blocks, else 2
    act_scale_stride: int


@gluon.jit
def _post(cell: gl.shared_memory_descriptor, value: gl.tensor):
    cell.store(gl.full([1], value, gl.int32, LINE))


@gluon.jit
def _read(cell: gl.shared_memory_descriptor):
    return gl.sum(cell.load(LINE), 0)


@gluon.jit
def _scale_rows(tile: gl.tensor, P: gl.constexpr, S: gl.constexpr):
    """The rows of scales in which the two panels start, then those after them."""
    ROWS: gl.constexpr = P.weights.block_rows  # a panel has as many
    entry = gl.arange(0, S.scales, LINE)
    if P.gated:
        row = tile + gl.where(entry % 2 == 0, P.gate_row // ROWS, P.up_row // ROWS) + entry // 2
    else:
        row = 2 * tile + entry
    if P.n % (ROWS if P.gated else 2 * ROWS) != 0:
        row = gl.minimum(row, ((2 * P.n if P.gated else P.n) - 1) // ROWS)
    return as_index(row, P)


@gluon.jit
def produce(
    ring: gl.tuple, w_desc, a_ptr, a_scale_ptr, w_scale_ptr, token_ptr, blocks_ptr, header_ptr,
    a_scale_strides: gl.tuple, P: gl.constexpr, S: gl.constexpr, POST_EXPERT: gl.constexpr,
):  # fmt: skip
    """Returns the block of its last tile, or -1."""
    a_ring, w_ring, a_scales, w_scales, notes, full, empty = ring
    SECOND: gl.constexpr = P.up_row - P.gate_row if P.gated else 128
    COPIES_SCALES: gl.constexpr = w_scale_ptr.dtype.element_ty == gl.float32
    stage, phase = gl.to_tensor(0), gl.to_tensor(1)
    item, items = gl.program_id(0) * S.run, gl.load(header_ptr) * S.tiles
    previous = gl.to_tensor(-1)
    while item < items:
        entry, tile = blocks_ptr + item // S.tiles * 4, item % S.tiles
        expert, start, count = gl.load(entry), gl.load(entry + 1), gl.load(entry + 2)
        if S.overlap and not P.gated:  # noqa: SIM102
            if item % S.run == 0:  # noqa: SIM102
                if gl.atomic_add(entry + 3, 0, sem="acquire") < S.steps:  # a step here was a tile there
                    gdc_wait()
        w_row = expert * S.expert_rows + (P.gate_row + tile * 128 if P.gated else tile * 256)
        lane, line = gl.arange(0, 128, gl.SliceLayout(1, COPY)), gl.arange(0, 128, LINE)
        if P.gated:
            rows = gl.load(token_ptr + start + lane, lane < count, other=0)
            scale_rows = gl.load(token_ptr + start + line, line < count, other=0)
        else:
            rows, scale_rows = start + lane, start + line
        column = gl.arange(0, 128, gl.SliceLayout(0, COPY))[None, :]
        a = (as_index(rows, P) * P.a_stride)[:, None] + column
        a_scale = as_index(scale_rows, P) * a_scale_strides[0]
        w_scale = as_index(expert, P) * P.scale_expert_stride + _scale_rows(tile, P, S) * P.scale_row_stride
        for step in range(S.steps):
            if not COPIES_SCALES:  # loaded early, so that the wait hides it
                stored = gl.load(w_scale_ptr + as_index(step, P) * P.scale_column_stride + w_scale)
            sm90.mbarrier.wait(empty.index(stage), phase)
            if S.two_stages and step % 2 == 0:
                ahead, ahead_phase = advance(stage, phase, S.stages)
                sm90.mbarrier.wait(empty.index(ahead), ahead_phase)
            if step == 0:
                _post(notes.index(4 * stage), count)
                _post(notes.index(4 * stage + 1), start)
                _post(notes.index(4 * stage + 2), tile)
                if POST_EXPERT:
                    _post(notes.index(4 * stage + 3), expert)
            if not COPIES_SCALES:
                w_scales.index(stage).store(decode_scale(stored, P))
            barrier()
            ready = full.index(stage)
            sm90.mbarrier.expect(ready, 2 * 128 * 128)
            first_row, first_column = w_row + step * S.step_rows, step * (0 if S.step_rows else 128)
            tma_load(w_desc, [first_row, first_column], ready, w_ring.index(2 * stage))
            tma_load(w_desc, [first_row + SECOND, first_column], ready, w_ring.index(2 * stage + 1))
            wanted = (lane < count)[:, None]
            if P.k % 128 != 0:
                wanted &= step * 128 + column < P.k
            copy_async(a_ring.index(stage), a_ptr + step * 128 + a, wanted)
            block = as_index(step, P)
            copy_async(a_scales.index(stage), a_scale_ptr + block * a_scale_strides[1] + a_scale, line < count)
            if COPIES_SCALES:
                copy_async(w_scales.index(stage), w_scale_ptr + block * P.scale_column_stride + w_scale)
            sm90.async_copy.mbarrier_arrive(ready, increment_count=False)
            if S.overlap and P.gated:  # noqa: SIM102
                # Both consumers have freed a stage of this tile, so they have stored the one before.
                if (step == S.stages) & (previous >= 0):
                    gl.atomic_add(blocks_ptr + previous * 4 + 3, 1, sem="release")
            stage, phase = advance(stage, phase, S.stages)
        previous = item // S.tiles
        item += 1
        if item % S.run == 0:
            item = S.run * (gl.num_programs(0) + gl.atomic_add(header_ptr + (1 if P.gated else 2), 1, sem="relaxed"))
    sm90.mbarrier.wait(empty.index(stage), phase)
    _post(notes.index(4 * stage), 0)  # a tile of no rows ends the consumers
    signal(full.index(stage))
    sm90.async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
    sm90.async_copy.commit_group()
    sm90.async_copy.wait_group(0)
    return (previous,)


@gluon.jit
def _in_order(x: gl.tensor, P: gl.constexpr):
    """Undo the shuffle of the weights' rows, which are the columns here. Only the layout changes."""
    if P.shuffled:
        return x.reshape([64, 8, 2, 8]).permute([0, 1, 3, 2]).reshape([64, 128])
    else:
        return x


@gluon.jit
def _sigmoid(x: gl.tensor):
    """Shorter than `exp` and a division. `tanh.approx` is shorter still, but its error outweighs a shut gate."""
    return gl.inline_asm_elementwise(
        "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;",
        "=r,r", [x * -LOG2_E], gl.float32, True, 1,
    )  # fmt: skip


@gluon.jit
def _store_activation(
    inputs: gl.tuple, act_ptr, act_scale_ptr, start: gl.tensor, count: gl.tensor, tile: gl.tensor, P: gl.constexpr,
    S: gl.constexpr,
):  # fmt: skip
    gate, logit, up = inputs
    act = gate * _sigmoid(logit) * up
    if P.n % 128 != 0:  # the panels ran on into other rows
        act = gl.where((tile * 128 + gl.arange(0, 128, PER_COLUMN) < P.n)[None, :], act, 0.0)
    top = gl.maximum(gl.max(gl.abs(act), 1), LEAST_TOP)
    line = gl.arange(0, 64, PER_ROW)
    gl.store(act_scale_ptr + (start + line) * S.act_scale_stride + tile, top * (1.0 / 448.0), line < count)
    codes = gl.convert_layout(_in_order((act * (448.0 / top)[:, None]).to(gl.float8e4nv), P), COPY)
    # Offsets that did not depend on `start` would be computed once, and spilled.
    row = start + gl.arange(0, 64, gl.SliceLayout(1, COPY))[:, None]
    column = gl.arange(0, 128, gl.SliceLayout(0, COPY))[None, :]
    gl.store(act_ptr + tile * 128 + (row.to(gl.int64) * (S.tiles * 128) + column), codes, row < start + count)


@gluon.jit
def _store_rows(
    values: gl.tensor, y_desc, staging: gl.shared_memory_descriptor, start: gl.tensor, count: gl.tensor,
    channel: gl.tensor, P: gl.constexpr,
):  # fmt: skip
    """A TMA store of the first `count` rows: the box hangs over the descriptor's edge, which drops the rest."""
    values = _in_order(values.to(gl.bfloat16), P)
    sm90.tma.store_wait(0)
    barrier()
    staging.reshape([64, 128]).store(values)
    sm90.fence_async_shared()
    barrier()
    tma_store(y_desc, [start + count, 64 - count, channel], staging)


@gluon.jit
def _panel_scale(a_scale: gl.tensor, w_scales: gl.shared_memory_descriptor, PANEL: gl.constexpr, P: gl.constexpr):
    ROWS: gl.constexpr = P.weights.block_rows
    INTO_BLOCK: gl.constexpr = (P.up_row if PANEL else P.gate_row) % ROWS if P.gated else 0
    scale = (a_scale * w_scales.slice(PANEL, 1).load(PER_ROW))[:, None]
    if INTO_BLOCK == 0:
        return scale
    else:
        following = (a_scale * w_scales.slice(2 + PANEL, 1).load(PER_ROW))[:, None]
        return gl.where((gl.arange(0, 128, PER_COLUMN) < ROWS - INTO_BLOCK)[None, :], scale, following)


@gluon.jit
def _rows(a: gl.shared_memory_descriptor, S: gl.constexpr):
    """cp.async wrote them, so wgmma could read them in place only after a proxy fence. Registers need none."""
    if S.fenced:
        return a.load(gl.DotOperandLayout(0, MMA, 4))
    else:
        return a


@gluon.jit
def _two_panels(
    ring: gl.tuple, stage: gl.tensor, phase: gl.tensor, HALF: gl.constexpr, P: gl.constexpr, S: gl.constexpr
):
    """64 rows times both panels. While this warpgroup scales and adds, the other one uses the tensor cores."""
    a_ring, w_ring, a_scales, w_scales, _notes, full, empty = ring
    zero = gl.zeros([64, 128], gl.float32, MMA)
    first, second = zero, zero
    for _ in range(S.steps):
        sm90.mbarrier.wait(full.index(stage), phase)
        a = _rows(a_ring.index(stage).slice(64 * HALF, 64), S)
        part = sm90.warpgroup_mma(a, w_ring.index(2 * stage).permute([1, 0]), zero, use_acc=False, is_async=True)
        a_scale = a_scales.index(stage).slice(64 * HALF, 64).load(PER_ROW)
        first_scale = _panel_scale(a_scale, w_scales.index(stage), 0, P)
        first += sm90.warpgroup_mma_wait(0, deps=[part]) * first_scale
        part = sm90.warpgroup_mma(a, w_ring.index(2 * stage + 1).permute([1, 0]), zero, use_acc=False, is_async=True)
        a_scale = a_scales.index(stage).slice(64 * HALF, 64).load(PER_ROW)  # again, as no register is left to hold it
        second_scale = _panel_scale(a_scale, w_scales.index(stage), 1, P)
        done = sm90.warpgroup_mma_wait(0, deps=[part])
        signal(empty.index(stage))
        second += done * second_scale
        stage, phase = advance(stage, phase, S.stages)
    return first, second, stage, phase


@gluon.jit
def _one_panel(
    ring: gl.tuple, stage: gl.tensor, phase: gl.tensor, PANEL: gl.constexpr, P: gl.constexpr, S: gl.constexpr
):
    """The first 64 rows times one panel: how two warpgroups share a short tile. It rounds as `_two_panels` does."""
    a_ring, w_ring, a_scales, w_scales, _notes, full, empty = ring
    zero = gl.zeros([64, 128], gl.float32, MMA)
    total = zero
    for _ in range(S.steps):
        sm90.mbarrier.wait(full.index(stage), phase)
        w = w_ring.index(2 * stage + PANEL).permute([1, 0])
        part = sm90.warpgroup_mma(_rows(a_ring.index(stage).slice(0, 64), S), w, zero, use_acc=False, is_async=True)
        scale = _panel_scale(a_scales.index(stage).slice(0, 64).load(PER_ROW), w_scales.index(stage), PANEL, P)
        done = sm90.warpgroup_mma_wait(0, deps=[part])
        signal(empty.index(stage))
        total += done * scale
        stage, phase = advance(stage, phase, S.stages)
    return total, stage, phase


@gluon.jit
def consume(
    ring: gl.tuple, out, out_scale_ptr, alpha, beta, limit, HALF: gl.constexpr, P: gl.constexpr,
    S: gl.constexpr, POST_EXPERT: gl.constexpr,
):  # fmt: skip
    """`out` points to the activations of a gated product, and is else the descriptor of y."""
    notes, full, empty = ring[4], ring[5], ring[6]
    if not P.gated:
        staging = gl.allocate_shared_memory(gl.bfloat16, [1, 64, 128], out.layout)
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    sm90.mbarrier.wait(full.index(stage), phase)
    count = _read(notes.index(0))
    while count > 0:
        start, tile = _read(notes.index(4 * stage + 1)), _read(notes.index(4 * stage + 2))
        expert = _read(notes.index(4 * stage + 3)) if POST_EXPERT else 0
        if not P.gated and count <= 64:
            total, stage, phase = _one_panel(ring, stage, phase, HALF, P, S)
            _store_rows(total, out, staging, start, count, tile * 256 + HALF * 128, P)
        elif count > 64 * HALF:
            first, second, stage, phase = _two_panels(ring, stage, phase, HALF, P, S)
            row, rows = start + 64 * HALF, gl.minimum(count - 64 * HALF, 64)
            if P.gated:
                inputs = shape_inputs(first, second, expert, alpha, beta, limit, P)
                _store_activation(inputs, out, out_scale_ptr, row, rows, tile, P, S)
            else:
                _store_rows(first, out, staging, row, rows, tile * 256, P)
                _store_rows(second, out, staging, row, rows, tile * 256 + 128, P)
        else:
            for _ in range(S.steps):
                sm90.mbarrier.wait(full.index(stage), phase)
                signal(empty.index(stage))
                stage, phase = advance(stage, phase, S.stages)
        sm90.mbarrier.wait(full.index(stage), phase)
        count = _read(notes.index(4 * stage))
    if not P.gated:
        sm90.tma.store_wait(0)
