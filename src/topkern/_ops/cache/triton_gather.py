"""Gathering in Triton. A program reads and decodes a few rows. There are no barriers."""

import triton
import triton.language as tl

from topkern._core.launch import Launch, cdiv
from topkern._core.plan import Run
from topkern._fp8 import for_kernel
from topkern._lang.basics import load_scale, load_words
from topkern._lang.fp8 import decode_fp8
from topkern._ops.cache import addresses
from topkern._ops.cache.addresses import SIZES, Strides, Tactic, bind, code_columns, load_slots, locate
from topkern._ops.cache.api import CacheProblem, GatherArgs, IndexGatherArgs

why_not, tactics = addresses.why_not_cache, addresses.row_tactics


@triton.jit
def _load_codes(bytes_ptr, mask: tl.tensor, SPEC: tl.constexpr):
    codes = tl.load(bytes_ptr, mask, other=0)
    if SPEC.capability >= 89:
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        return decode_fp8(codes).to(tl.float32)


@triton.jit
def _copy_plain(token_ptr, out_ptr, scale, live: tl.tensor, wanted: tl.tensor, strides: Strides, SPEC: tl.constexpr):
    for first in range(0, SPEC.width, SPEC.columns):
        column = (first + tl.arange(0, SPEC.columns)).to(tl.int64)[None, :]
        at, mask = token_ptr[:, None] + column * strides.column, live[:, None] & (column < SPEC.width)
        if SPEC.quantised:
            x = tl.where(mask, _load_codes(at, mask, SPEC) * load_scale(scale), 0.0)
        else:
            x = tl.load(at, mask, other=0.0).to(tl.float32)
        tl.store(out_ptr[:, None] + column, x, wanted[:, None] & (column < SPEC.width))


@triton.jit
def _copy_packed(
    token_ptr, scales_ptr, out_ptr, live: tl.tensor, wanted: tl.tensor, strides: Strides, SPEC: tl.constexpr
):
    group = tl.arange(0, SPEC.groups)[None, :]
    has_scale = live[:, None] & (group < SPEC.packing.groups)
    if SPEC.packing.exponent_scales:  # an FP32 exponent field, except that 0 means 2 ** -127 and 255 NaN
        exponent = tl.load(scales_ptr[:, None] + group.to(tl.int64) * strides.column, has_scale, other=0).to(tl.int32)
        scale = (exponent << 23 | tl.where(exponent % 255 == 0, 1 << 22, 0)).to(tl.float32, bitcast=True)
    else:
        scale = load_words(scales_ptr[:, None], group, has_scale, strides.column, tl.float32, SPEC.whole_words)
    column, exists = code_columns(SPEC)
    codes = _load_codes(token_ptr[:, None, None] + column * strides.column, live[:, None, None] & exists, SPEC)
    tl.store(out_ptr[:, None, None] + column, codes * scale[:, :, None], wanted[:, None, None] & exists)

    if SPEC.packing.tail > 0:
        index = tl.arange(0, SPEC.tail)[None, :]
        tail_ptr, in_tail = token_ptr[:, None] + strides.tail_start, index < SPEC.packing.tail
        tail = load_words(tail_ptr, index, live[:, None] & in_tail, strides.column, tl.bfloat16, SPEC.whole_words)
        tl.store(out_ptr[:, None] + SPEC.packing.codes + index, tail.to(tl.float32), wanted[:, None] & in_tail)


@triton.jit
def _copy_codes(token_ptr, out_ptr, live: tl.tensor, wanted: tl.tensor, strides: Strides, SPEC: tl.constexpr):
    column, exists = code_columns(SPEC)
    codes = tl.load(token_ptr[:, None, None] + column * strides.column, live[:, None, None] & exists, other=0)
    tl.store(out_ptr.to(tl.pointer_type(tl.uint8))[:, None, None] + column, codes, wanted[:, None, None] & exists)


@triton.jit(do_not_specialize=SIZES)
def _cache_gather(
    cache_ptr, slots_ptr, scale, kv_ptr, row_scales_ptr, tokens: tl.tensor, capacity: tl.tensor,
    page_size: tl.tensor, slots_stride: tl.tensor, strides: Strides, SPEC: tl.constexpr,
):  # fmt: skip
    """With `row_scales_ptr`, rows are copied as they are stored."""
    row = tl.program_id(0) * SPEC.rows + tl.arange(0, SPEC.rows)
    slot = load_slots(slots_ptr, row, tokens, capacity, slots_stride)
    out_ptr = kv_ptr + row.to(tl.int64) * SPEC.width
    token_ptr, scales_ptr = locate(cache_ptr, slot, page_size, strides, SPEC)
    if SPEC.packing is None:
        _copy_plain(token_ptr, out_ptr, scale, slot >= 0, row < tokens, strides, SPEC)
        if row_scales_ptr is not None:
            tl.store(row_scales_ptr + row, tl.where(slot >= 0, 1.0, 0.0), row < tokens)
    elif row_scales_ptr is None:
        _copy_packed(token_ptr, scales_ptr, out_ptr, slot >= 0, row < tokens, strides, SPEC)
    else:
        _copy_codes(token_ptr, out_ptr, slot >= 0, row < tokens, strides, SPEC)
        row_scales = load_words(scales_ptr, 0, slot >= 0, strides.column, tl.float32, SPEC.whole_words)
        tl.store(row_scales_ptr + row, row_scales, row < tokens)


def prepare(problem: CacheProblem, tactic: Tactic, example: GatherArgs | IndexGatherArgs) -> Run:
    cache, slots, *_ = example.operands()
    fixed = bind(problem, tactic, cache, slots)
    launch = Launch(_cache_gather, (cdiv(problem.tokens, tactic.rows),), tokens=problem.tokens, **fixed)

    def run(args: GatherArgs | IndexGatherArgs) -> None:
        cache, slots, scale, rows, row_scales = args.operands()
        launch(for_kernel(cache, problem.device), slots, scale, for_kernel(rows, problem.device), row_scales)

    return run
