"""MLA in Triton, for every GPU.

A program holds one tile of queries and streams blocks of rows past it: logits, a running softmax, then the product
with the values. Triton's pipeliner overlaps the next block's gather and places the barriers. A row is taken as two
pieces, the value and the rest, each padded to a power of two, so the value is loaded once and used twice. The
pieces of a packed row are its codes and its tail.

Under a causal mask, the last few keys, which not all rows see, get a short loop of their own. It comes first,
reads the queries for itself and has nothing hoisted out of it, so that it takes no registers from the main one.

FP8 values are decoded to 16 bits for the second product, which keeps small probabilities and long sums. So are queries
and keys for the first, except where warpgroup instructions take FP8 as it is.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from topkern._core.checks import FP8, dtype_name
from topkern._core.launch import next_power_of_2
from topkern._core.plan import Run
from topkern._lang.fp8 import as_operand, decode_fp8, pin
from topkern._lang.softmax import FLOOR, LIFT, NEG_INF
from topkern._ops.mla.binding import Splitting, Tiling, bind, in_order, splittings
from topkern._ops.mla.call import SIZES, Constants, MlaCall, first_row_of, is_real_row, logit_scale
from topkern._ops.mla.packed import load_scales, load_tail, scale_value
from topkern._ops.mla.problem import MlaArgs, MlaProblem
from topkern._ops.mla.results import finish_softmax, is_partial, out_rows, partial_rows
from topkern._ops.mla.rows import RowSet, exist, key_rows, load_entries, pointers, query_rows, scale_pointers
from topkern._ops.mla.schedule import Share, find_share, first_draft, first_row_to_see, open_item

DRAFT_KEYS = tl.constexpr(16)  # in a step of that loop; more would spill


class Tactic(NamedTuple):
    rows: int
    keys: int
    warps: int
    buffers: int  # blocks on their way while one is used
    split: Splitting


@dataclass(frozen=True)
class DotSpec:
    """How the two products are compiled."""

    cut: int  # the column at which a row's second piece starts
    first: int  # the pieces' padded widths
    rest: int
    fp8_logits: bool  # Q K^T takes FP8 as it is
    native_fp8: bool
    ptx: bool


def _uses_warpgroups(problem: MlaProblem, rows: int) -> bool:
    """Whether products read shared memory asynchronously, so that the block in use needs a buffer too."""
    return problem.device.capability in (90, 100) and rows >= 64


def _dot_spec(problem: MlaProblem, rows: int) -> DotSpec:
    cut = problem.packing.codes if problem.packing else problem.d_v
    first, rest = (max(next_power_of_2(width), 32) if width else 0 for width in (cut, problem.d_qk - cut))
    fp8_logits = problem.q_dtype == FP8 and not problem.packing and _uses_warpgroups(problem, rows)
    return DotSpec(cut, first, rest, fp8_logits, problem.device.reads_fp8, problem.device.takes_ptx and not fp8_logits)


def _shared_bytes(problem: MlaProblem, rows: int, keys: int, warps: int, buffers: int) -> int:
    """An estimate of shared memory: the queries, the stored rows, a decoded block, and the weights."""
    dot, operand, stored = _dot_spec(problem, rows), max(problem.q_dtype.itemsize, 2), problem.kv_dtype.itemsize
    width, asynchronous = dot.first + dot.rest, _uses_warpgroups(problem, rows)
    ring = (buffers + asynchronous) * keys * width * stored
    decoded = keys * width * operand * (stored < operand)
    return rows * width * (1 if dot.fp8_logits else operand) + ring + decoded + rows * keys * 2 + 1024


def _sizes(problem: MlaProblem) -> list[tuple[int, int, int, int]]:
    """(rows, keys, warps, buffers) that should fit. They are ordered by what the compiler's output suggests."""
    if problem.q_dtype == torch.float32:
        sizes = [(16, 16, 4, 1)]
    elif problem.device.is_amd:
        sizes = [(16, 32, 4, 1), (16, 16, 4, 1)]
    else:
        wide = [(64, 32, 8, 2), (64, 32, 8, 1)]
        if _uses_warpgroups(problem, 64):
            wide.insert(2 if problem.kv_dtype == FP8 else 0, (64, 64, 8, 1))
        elif problem.kv_dtype == FP8:  # decoding leaves no registers for 64 rows
            wide = []
        narrow = [(16, 64, 4, 1), (16, 32, 4, 2), (16, 32, 4, 1), (16, 16, 4, 1)]
        if problem.kv_dtype == FP8 or problem.device.capability not in (90, 100):
            narrow.append(narrow.pop(0))
        sizes = [*wide, (32, 32, 8, 2), (32, 32, 8, 1), *narrow]
    return [
        size
        for size in sizes
        if size[0] <= max(next_power_of_2(problem.rows), 16)
        and size[0] * _dot_spec(problem, size[0]).first <= 4096 * size[2]  # the accumulator's registers
        and _shared_bytes(problem, *size) <= problem.device.shared_bytes
    ]


def _tiling(problem: MlaProblem, rows: int, keys: int, warps: int, buffers: int) -> Tiling:
    resident = min(problem.device.shared_bytes // _shared_bytes(problem, rows, keys, warps, buffers), 8 // warps)
    return Tiling(rows, keys, max(resident, 1), least_share=max(4 * rows // keys, 2), warps=warps)


def why_not(problem: MlaProblem) -> str | None:
    if problem.packing and problem.packing.group != next_power_of_2(problem.packing.group):
        return f"takes formats whose scales each cover a power of two of codes, not {problem.packing.group}"
    if not _sizes(problem):
        return f"rows of {problem.d_qk} in {dtype_name(problem.kv_dtype)} do not fit this GPU"
    return None


def tactics(problem: MlaProblem) -> list[Tactic]:
    ways = [
        [Tactic(*size, split) for split in splittings(problem, _tiling(problem, *size))] for size in _sizes(problem)
    ]
    return in_order(ways)


@triton.jit
def _load_piece(rows: RowSet, step: tl.tensor, START: tl.constexpr, END: tl.constexpr, WIDTH: tl.constexpr):
    """Columns [START, END) of some rows, padded with zeros to WIDTH."""
    if WIDTH == 0:
        return 0
    else:
        column = START + tl.arange(0, WIDTH)[None, :]
        mask = exist(rows)[:, None] if START + WIDTH == END else exist(rows)[:, None] & (column < END)
        return tl.load(pointers(rows)[:, None] + column.to(tl.int64) * step, mask, other=0.0)


@triton.jit
def _unpack(call: MlaCall, entries: tl.tensor, keys: RowSet, codes: tl.tensor, DOT: tl.constexpr, DTYPE: tl.constexpr):
    """Both pieces of packed rows, in DTYPE."""
    KEYS: tl.constexpr = call.spec.block_keys
    GROUP: tl.constexpr = call.spec.packing.group
    FIRST: tl.constexpr = DOT.first
    index, live = tl.arange(0, FIRST // GROUP)[None, :], exist(keys)[:, None]
    scales = load_scales(call, scale_pointers(call, entries)[:, None], index, live & (index < DOT.cut // GROUP))
    if DOT.native_fp8:
        half = decode_fp8(codes.to(tl.float8e4nv, bitcast=True))
    else:
        half = decode_fp8(codes, DOT.ptx)
    values = tl.reshape(half, [KEYS, FIRST // GROUP, GROUP]).to(tl.float32) * scale_value(scales)[:, :, None]
    values = pin(tl.reshape(values, [KEYS, FIRST]).to(DTYPE), DOT.ptx)
    if DOT.rest == 0:
        return values, 0
    else:
        column = tl.arange(0, DOT.rest)[None, :]
        mask = live if DOT.rest == call.spec.packing.tail else live & (column < call.spec.packing.tail)
        return values, load_tail(call, pointers(keys)[:, None], column, mask).to(DTYPE)


@triton.jit
def _load_block(
    call: MlaCall, group: tl.tensor, block: tl.tensor, iota: tl.tensor, length: tl.tensor, DOT: tl.constexpr,
    DTYPE: tl.constexpr,
):  # fmt: skip
    """A block's two pieces, unpacked or as they are stored, and which of its rows exist."""
    SPEC: tl.constexpr = call.spec
    step = call.constants.kv_column_stride
    entries = load_entries(call, group, block, iota, length)
    keys = key_rows(call, entries, block, iota, length)
    first = _load_piece(keys, step, 0, DOT.cut, DOT.first)
    if SPEC.packing is None:
        return first, _load_piece(keys, step, DOT.cut, SPEC.d_qk, DOT.rest), exist(keys)
    else:
        values, rest = _unpack(call, entries, keys, first, DOT, DTYPE)
        return values, rest, exist(keys)


@triton.jit
def _steps(call: MlaCall, length: tl.tensor, begin: tl.tensor, end: tl.tensor, DRAFTS: tl.constexpr):
    """The position at which a loop's keys end, and the range of its steps within the blocks [begin, end)."""
    KEYS: tl.constexpr = call.spec.block_keys
    if not call.spec.causal:
        return length, begin, end
    elif DRAFTS:
        first = tl.maximum(first_draft(call, length), begin * KEYS)
        return length, first // DRAFT_KEYS, tl.cdiv(tl.minimum(length, end * KEYS), DRAFT_KEYS)
    else:
        limit = first_draft(call, length) // DRAFT_KEYS * DRAFT_KEYS
        return limit, begin, tl.minimum(tl.cdiv(limit, KEYS), end)


@triton.jit
def _keys_of_step(call: MlaCall, step: tl.tensor, DRAFTS: tl.constexpr):
    """The block of a loop's step, and the places of the step's keys within it."""
    KEYS: tl.constexpr = call.spec.block_keys
    if DRAFTS:
        first = tl.cast(step, tl.int32) * DRAFT_KEYS
        return first // KEYS, first % KEYS + tl.arange(0, DRAFT_KEYS)
    else:
        return step, tl.arange(0, KEYS)


@triton.jit
def _finite(values: tl.tensor):
    """Zero the NaNs and infinities, which a weight of zero would not hide. Rows that see them have NaN logits."""
    return tl.where(tl.abs(values) < -NEG_INF, values, tl.zeros_like(values))


@triton.jit
def _store_piece(
    call: MlaCall, share: Share, item: tl.tensor, row: tl.tensor, acc: tl.tensor, START: tl.constexpr, END: tl.constexpr
):
    column = START + tl.arange(0, acc.shape[1])[None, :]
    mask = is_real_row(call, row)[:, None] & (column < END) & (column < call.spec.d_v)
    if call.spec.balanced and is_partial(call, share, item):
        tl.store(partial_rows(call, share, item, row)[:, None] + column, acc, mask)
    else:
        tl.store(out_rows(call, item, row)[:, None] + column, acc, mask)


@triton.jit
def _attend_item(call: MlaCall, share: Share, item: tl.tensor, DOT: tl.constexpr):
    SPEC: tl.constexpr = call.spec
    ROWS: tl.constexpr = SPEC.tile_rows
    FIRST: tl.constexpr = DOT.first
    REST: tl.constexpr = DOT.rest
    Q_DTYPE: tl.constexpr = call.io.q.dtype.element_ty
    HALF: tl.constexpr = tl.float16 if SPEC.packing is None else tl.bfloat16  # scaled values need BF16's range
    DTYPE: tl.constexpr = HALF if Q_DTYPE.primitive_bitwidth == 8 else Q_DTYPE
    LOGIT_DTYPE: tl.constexpr = Q_DTYPE if DOT.fp8_logits else DTYPE
    SHIFT: tl.constexpr = LIFT if tl.float16 == DTYPE else 0.0
    PRECISION: tl.constexpr = "ieee" if tl.float32 == DTYPE else None
    group, length, begin, end = open_item(call, share, item)
    row, scale = first_row_of(call, item) + tl.arange(0, ROWS), logit_scale(call)
    queries = query_rows(call, item, tl.arange(0, ROWS))

    reference, peak = tl.full([ROWS], FLOOR, tl.float32), tl.full([ROWS], NEG_INF, tl.float32)
    total, acc = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, FIRST], tl.float32)
    if DOT.cut < SPEC.d_v:
        rest_acc = tl.zeros([ROWS, REST], tl.float32)
    for drafts in tl.static_range(1 if SPEC.causal else 0, -1, -1):
        q_value = as_operand(_load_piece(queries, 1, 0, DOT.cut, FIRST), LOGIT_DTYPE, DOT.ptx)
        if DOT.rest > 0:
            q_rest = as_operand(_load_piece(queries, 1, DOT.cut, SPEC.d_qk, REST), LOGIT_DTYPE, DOT.ptx)
        limit, first_step, end_step = _steps(call, length, begin, end, drafts)
        for step in tl.range(first_step, end_step, num_stages=1 if drafts else None, disable_licm=drafts == 1):
            block, iota = _keys_of_step(call, step, drafts)
            stored, rest, seen = _load_block(call, group, block, iota, limit, DOT, DTYPE)
            values = as_operand(stored, DTYPE, DOT.ptx)
            logits = tl.dot(q_value, tl.trans(stored if DOT.fp8_logits else values), input_precision=PRECISION)
            if DOT.rest > 0:
                rest = as_operand(rest, LOGIT_DTYPE, DOT.ptx)
                logits = tl.dot(q_rest, tl.trans(rest), logits, input_precision=PRECISION)
            visible = seen[None, :]
            if drafts:
                visible &= row[:, None] >= first_row_to_see(call, block * SPEC.block_keys + iota, length)[None, :]
                values = _finite(values)
                if DOT.cut < SPEC.d_v:
                    rest = _finite(rest)
            logits = tl.where(visible, logits * scale, NEG_INF)
            peak = tl.maximum(peak, tl.max(logits, 1))
            new_reference = tl.maximum(peak - SHIFT, FLOOR)
            shrink, weights = tl.exp2(reference - new_reference), tl.exp2(logits - new_reference[:, None])
            total = total * shrink + tl.sum(weights, 1)
            acc = tl.dot(weights.to(DTYPE), values, acc * shrink[:, None], input_precision=PRECISION)
            if DOT.cut < SPEC.d_v:
                rest_acc = tl.dot(weights.to(DTYPE), rest, rest_acc * shrink[:, None], input_precision=PRECISION)
            reference = new_reference

    factor = finish_softmax(call, share, item, row, reference, total, peak)[:, None]
    _store_piece(call, share, item, row, acc * factor, 0, DOT.cut)
    if DOT.cut < SPEC.d_v:
        _store_piece(call, share, item, row, rest_acc * factor, DOT.cut, SPEC.d_qk)


@triton.jit
def _attend_share(call: MlaCall, DOT: tl.constexpr):
    share = find_share(call, tl.arange(0, 128))
    if call.spec.balanced:
        for item in range(share.start, share.stop, call.spec.tiles):
            _attend_item(call, share, item, DOT)
    else:
        _attend_item(call, share, share.start, DOT)


@triton.jit(do_not_specialize=SIZES)
def _mla_attend(
    io: tl.tuple, scratch_ptr, constants: Constants, groups: tl.tensor, capacity: tl.tensor, pages: tl.tensor,
    table_stride: tl.tensor, SPEC: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    _attend_share(MlaCall(io, scratch_ptr, constants, groups, capacity, pages, table_stride, SPEC), DOT)


def prepare(problem: MlaProblem, tactic: Tactic, example: MlaArgs) -> Run:
    # Triton gives half of its stages to a table that is read as a vector, and none to one that is read as a scalar.
    scalar_table = problem.dense and problem.page_size % tactic.keys == 0
    stages = tactic.buffers + 1 if scalar_table or tactic.buffers == 1 else 2 * tactic.buffers + 1
    # Unless it is told the limit, ptxas answers a small spill by falling back to 32 registers.
    options = {"maxnreg": 255} if problem.device.capability else {}
    tiling = _tiling(problem, tactic.rows, tactic.keys, tactic.warps, tactic.buffers)
    dot = _dot_spec(problem, tactic.rows)
    return bind(_mla_attend, problem, example, tiling, tactic.split, DOT=dot, num_stages=stages, **options)
