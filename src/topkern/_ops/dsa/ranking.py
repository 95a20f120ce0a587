"""Ranking the scores of a pass, and turning positions into slots.

A program owns one row; `_lang/topk.py` has its steps and barriers. Where it cannot turn positions into slots as
it writes them, it reads them back after one more barrier.
"""

import triton
import triton.language as tl

from topkern._lang.basics import wait_for_producer
from topkern._lang.topk import select_resident, select_sampled
from topkern._ops.dsa.problem import TILE as ROW_UNIT
from topkern._ops.dsa.tiles import Strides, key_range, load_entry, page_of

_ROW_UNIT = tl.constexpr(ROW_UNIT)
MAPPED = tl.constexpr(2048)  # positions in one step


@triton.jit
def _slots_of(
    position: tl.tensor, wanted: tl.tensor, table_ptr, pages: tl.tensor, page_size: tl.tensor, strides: Strides
):
    page = page_of(load_entry(table_ptr, position // page_size, wanted, strides), pages)
    return page * page_size + position % page_size


@triton.jit(do_not_specialize=["first_row", "s_q", "n", "k", "pages", "page_size", "table_stride"])
def rank(
    scores_ptr, starts_ptr, ends_ptr, table_ptr, out_ptr, scratch_ptr, first_row: tl.tensor, s_q: tl.tensor,
    n: tl.tensor, k: tl.tensor, pages: tl.tensor, page_size: tl.tensor, table_stride: tl.tensor,
    bitmap_words: tl.tensor, strides: Strides, WORDS: tl.constexpr, ROOM: tl.constexpr, TILE: tl.constexpr,
    WORDS_IN_PAGES: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """WORDS_IN_PAGES says that the row stays in registers and that a page holds a multiple of 32 tokens."""
    program = tl.program_id(0)
    i = first_row + program
    out_ptr += i.to(tl.int64) * k
    if table_ptr is not None:
        table_ptr += (i // s_q).to(tl.int64) * table_stride
    wait_for_producer(DEPENDENT)
    start, end = key_range(starts_ptr, ends_ptr, i // s_q, i % s_q, s_q, n, strides)
    width = tl.cdiv(n, _ROW_UNIT) * _ROW_UNIT
    row = scores_ptr + program.to(tl.int64) * width, tl.full([], 1, tl.int64), start, end, width
    if WORDS_IN_PAGES:
        first = tl.arange(0, WORDS) * 32
        select_resident(row, k, out_ptr, WORDS, _slots_of(first, first < end, table_ptr, pages, page_size, strides))
    else:
        if scratch_ptr is None:
            select_resident(row, k, out_ptr, WORDS)
        else:
            scratch_ptr += program.to(tl.int64) * (ROOM + 2 * bitmap_words)
            select_sampled(row, k, out_ptr, scratch_ptr, bitmap_words, ROOM, TILE)
        if table_ptr is not None:
            tl.debug_barrier()
            for base in range(0, tl.minimum(k, end), MAPPED):
                at = base + tl.arange(0, MAPPED)
                position = tl.load(out_ptr + at, at < k, other=-1)
                chosen = position >= 0
                tl.store(out_ptr + at, _slots_of(position, chosen, table_ptr, pages, page_size, strides), chosen)
