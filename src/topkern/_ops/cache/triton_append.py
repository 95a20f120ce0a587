"""Appending in Triton.

A program owns a few rows. It reads the slots of all later rows of its launch and drops each row whose slot is named
again, so no two programs write the same bytes; then it quantises and stores the rest. There are no barriers.
"""

import triton
import triton.language as tl

from topkern._core import memory
from topkern._core.launch import Launch, cdiv
from topkern._core.plan import Run, skip
from topkern._fp8 import for_kernel
from topkern._lang.basics import load_scale, store_words
from topkern._lang.fp8 import block_scale, encode_fp8, finite_or_nan, magnitude
from topkern._ops.cache import addresses
from topkern._ops.cache.addresses import SIZES, Strides, Tactic, bind, code_columns, load_slots, locate
from topkern._ops.cache.api import AppendArgs, CacheProblem, IndexAppendArgs
from topkern._ops.cache.formats import layout

LAUNCH_ROWS = 8192  # the search for repeated slots grows with the square of this; a later launch overwrites an earlier
SEARCHED = tl.constexpr(512)  # slots in one step
FP16_MAX = tl.constexpr(layout.FP16_MAX)
FP16_MAX_AS_CODE, FP16_MAX_AS_TAIL = tl.constexpr(layout.FP16_MAX_AS_CODE), tl.constexpr(layout.FP16_MAX_AS_TAIL)

why_not, tactics = addresses.why_not_cache, addresses.row_tactics


@triton.jit
def _codes(x: tl.tensor, SPEC: tl.constexpr):
    if SPEC.capability >= 89:
        return encode_fp8(x, tl.float8e4nv, SPEC.capability >= 90).to(tl.uint8, bitcast=True)
    else:
        return encode_fp8(x, tl.uint8)


@triton.jit
def _store_plain(
    row_ptr, token_ptr, scale, live: tl.tensor, column_stride: tl.tensor, strides: Strides, SPEC: tl.constexpr
):
    for first in range(0, SPEC.width, SPEC.columns):
        column = (first + tl.arange(0, SPEC.columns)).to(tl.int64)[None, :]
        mask = live[:, None] & (column < SPEC.width)
        x = tl.load(row_ptr[:, None] + column * column_stride, mask).to(tl.float32)
        if SPEC.quantised:
            scaled = tl.where(x == 0, x, tl.div_rn(finite_or_nan(x), load_scale(scale)))
            tl.store(token_ptr[:, None] + column * strides.column, _codes(scaled, SPEC), mask)
        else:
            tl.store(token_ptr[:, None] + column * strides.column, x, mask)


@triton.jit
def _kept_in_fp16(x: tl.tensor, LIMIT: tl.constexpr):
    return tl.where(tl.abs(x) <= FP16_MAX, tl.minimum(tl.maximum(x, -LIMIT), LIMIT), x)


@triton.jit
def _store_packed(
    row_ptr, token_ptr, scales_ptr, live: tl.tensor, column_stride: tl.tensor, strides: Strides, SPEC: tl.constexpr
):
    column, exists = code_columns(SPEC)
    mask = live[:, None, None] & exists
    x = tl.load(row_ptr[:, None, None] + column * column_stride, mask, other=0.0)
    x = _kept_in_fp16(finite_or_nan(x), FP16_MAX_AS_CODE)
    scale, factor = block_scale(tl.max(magnitude(x), 2), POW2=True)
    tl.store(token_ptr[:, None, None] + column * strides.column, _codes(x * factor[:, :, None], SPEC), mask)

    group = tl.arange(0, SPEC.groups)[None, :]
    has_scale = live[:, None] & (group < SPEC.packing.groups)
    if SPEC.packing.exponent_scales:
        exponent = (scale.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
        tl.store(scales_ptr[:, None] + group.to(tl.int64) * strides.column, exponent, has_scale)
    else:
        store_words(scales_ptr[:, None], group, scale, has_scale, strides.column, SPEC.whole_words)

    if SPEC.packing.tail > 0:
        index = tl.arange(0, SPEC.tail)[None, :]
        has_tail = live[:, None] & (index < SPEC.packing.tail)
        tail = tl.load(row_ptr[:, None] + (SPEC.packing.codes + index).to(tl.int64) * column_stride, has_tail)
        tail = _kept_in_fp16(tail.to(tl.float32), FP16_MAX_AS_TAIL).to(tl.bfloat16)
        store_words(token_ptr[:, None] + strides.tail_start, index, tail, has_tail, strides.column, SPEC.whole_words)


@triton.jit(do_not_specialize=["first_row", *SIZES])
def _cache_append(
    rows_ptr, cache_ptr, slots_ptr, scale, first_row: tl.tensor, tokens: tl.tensor, capacity: tl.tensor,
    page_size: tl.tensor, slots_stride: tl.tensor, row_strides: tl.tuple, strides: Strides, SPEC: tl.constexpr,
):  # fmt: skip
    first = first_row + tl.program_id(0) * SPEC.rows
    row = first + tl.arange(0, SPEC.rows)
    slot = load_slots(slots_ptr, row, tokens, capacity, slots_stride)
    last = tl.full([SPEC.rows, SEARCHED], 0, tl.int32)
    for base in range(first, tokens, SEARCHED):
        other = base + tl.arange(0, SEARCHED)
        repeats = slot[:, None] == load_slots(slots_ptr, other, tokens, capacity, slots_stride)[None, :]
        last = tl.where(repeats, other[None, :], last)
    live = (slot >= 0) & (tl.max(last, 1) == row)

    row_ptr = rows_ptr + row.to(tl.int64) * row_strides[0]
    token_ptr, scales_ptr = locate(cache_ptr, slot, page_size, strides, SPEC)
    if SPEC.packing is None:
        _store_plain(row_ptr, token_ptr, scale, live, row_strides[1], strides, SPEC)
    else:
        _store_packed(row_ptr, token_ptr, scales_ptr, live, row_strides[1], strides, SPEC)


def prepare(problem: CacheProblem, tactic: Tactic, example: AppendArgs | IndexAppendArgs) -> Run:
    rows, cache, slots, _ = example.operands()
    fixed = bind(problem, tactic, cache, slots) | {"row_strides": memory.strides(rows)}
    launches = []
    for first in range(0, problem.tokens, LAUNCH_ROWS):
        end = min(first + LAUNCH_ROWS, problem.tokens)
        launches.append(Launch(_cache_append, (cdiv(end - first, tactic.rows),), first_row=first, tokens=end, **fixed))

    def run(args: AppendArgs | IndexAppendArgs) -> None:
        rows, cache, slots, scale = args.operands()
        for launch in launches:
            launch(rows, for_kernel(cache, problem.device), slots, scale)

    return run if problem.capacity else skip
