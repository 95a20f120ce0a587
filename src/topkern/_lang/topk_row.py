"""Exact top-k of one row in memory, by one program of eight warps.

A row is the tuple (pointer, column stride, start, end, n) with 0 <= start <= end <= n, and all n columns can be read.
`select_resident` and `select_sampled` write its best k columns to out[:k], ascending and padded with -1.

All threads load and all compute. The sampled way passes a bitmap and a list between threads through global scratch:
a barrier follows the writing of each.
"""

import triton
import triton.language as tl

from topkern._lang import topk_cut
from topkern._lang.basics import LOWEST, load_clamped
from topkern._lang.topk_bitmap import best_bits, bits_below, break_ties, detach, pack, pad, write_positions
from topkern._lang.topk_cut import INF, find_cut, join_ranges, tile_count, tile_cut, tile_range, tile_span

SAMPLES = tl.constexpr(2048)
RUN = tl.constexpr(8)  # neighbours sampled together: one 32-byte sector
LISTED_WORDS = tl.constexpr(1024)  # of the bitmap, in one step
COUNTED_WORDS = tl.constexpr(128)  # 32 columns each, in one step of a pass over the row


@triton.jit
def open_row(
    scores_ptr, starts_ptr, ends_ptr, i: tl.tensor, n: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor,
    starts_stride: tl.tensor, ends_stride: tl.tensor, ALIGN: tl.constexpr,
):  # fmt: skip
    """Row `i`, an int64. ALIGN divides `n` and `row_stride`; 4 allows wide loads."""
    n, row_stride = n // ALIGN * ALIGN, row_stride // ALIGN * ALIGN
    start = 0 if starts_ptr is None else load_clamped(starts_ptr + i * starts_stride, 0, n)
    end = n if ends_ptr is None else load_clamped(ends_ptr + i * ends_stride, start, n)
    return scores_ptr + i * row_stride, tl.cast(column_stride, tl.int64), start, end, n


@triton.jit
def _load_tile(row: tl.tuple, base: tl.tensor, WORDS: tl.constexpr):
    """Columns from `base` on, NaN outside the row's range. A mask on the range would break up the wide loads."""
    row_ptr, stride, start, end, n = row
    offset = tl.arange(0, WORDS)[:, None] * 32 + tl.arange(0, 32)[None, :]
    x = tl.load(row_ptr + base * stride + offset * stride, offset < n - base).to(tl.float32)
    if (base < start) | (base + WORDS * 32 > end):
        x = tl.where((offset >= start - base) & (offset < end - base), x, float("nan"))
    return x


@triton.jit
def select_resident(row: tl.tuple, k: tl.tensor, out_ptr, WORDS: tl.constexpr, ids: tl.tensor = None):
    """For n <= 32 * WORDS: the whole row stays in registers. Column 32 * i + j is written as ids[i] + j, if given."""
    _, _, start, end, _ = row
    words = best_bits(_load_tile(row, 0, WORDS), k, end - start, False)
    pad(out_ptr, write_positions(words, tl.arange(0, WORDS) * 32 if ids is None else ids, out_ptr, 0, k), k)


@triton.jit
def _row_count(row: tl.tuple, threshold: tl.tensor):
    _, _, start, end, _ = row
    count = 0
    for base in range(start // 32 * 32, end, COUNTED_WORDS * 32):
        count += tile_count(_load_tile(row, base, COUNTED_WORDS), threshold)
    return count


@triton.jit
def _row_span(row: tl.tuple, low: tl.tensor, high: tl.tensor):
    _, _, start, end, _ = row
    least, most = INF, -INF
    for base in range(start // 32 * 32, end, COUNTED_WORDS * 32):
        tile_least, tile_most = tile_span(_load_tile(row, base, COUNTED_WORDS), low, high)
        least, most = join_ranges(least, most, tile_least, tile_most)
    return least, most


@triton.jit
def _sample(row: tl.tuple, COUNT: tl.constexpr):
    """COUNT values, evenly spread over a row of 1024 columns or more, and the columns that each stands for."""
    row_ptr, stride, start, end, _ = row
    spacing = (end - start - 2 * RUN) / COUNT
    run = (start + (tl.arange(0, COUNT // RUN) * (RUN * spacing)).to(tl.int32)) // RUN + 1
    return tl.load(row_ptr + (run[:, None] * RUN + tl.arange(0, RUN)[None, :]) * stride).to(tl.float32), spacing


@triton.jit
def mark(row: tl.tuple, threshold: tl.tensor, bitmap_ptr, TILE: tl.constexpr):
    """One bit for each column that reaches the threshold. Bits outside the row's range are left undefined."""
    row_ptr, stride, start, end, n = row
    byte = tl.arange(0, TILE // 8)
    offset = byte[:, None] * 8 + tl.arange(0, 8)[None, :]
    for base in range(start // 32 * 32, end, TILE):
        x = tl.load(row_ptr + base * stride + offset * stride, offset < tl.minimum(n, tl.cdiv(end, 4) * 4) - base)
        marks = pack(x.to(tl.float32) >= threshold).to(tl.uint8)
        tl.store(bitmap_ptr.to(tl.pointer_type(tl.uint8)) + base // 8 + byte, marks)
    tl.debug_barrier()


@triton.jit
def _list(row: tl.tuple, bitmap_ptr, greater_ptr, tied: tl.tensor, quota: tl.tensor, out_ptr, limit: tl.tensor):
    """Write the marked columns to out[:limit] in order, and return how many there are.

    If `tied`, only the first `quota` of those that are not also marked at `greater_ptr` count.
    """
    _, _, start, end, _ = row
    found = 0
    for base in range(start // 32, tl.cdiv(end, 32), LISTED_WORDS):
        word = base + tl.arange(0, LISTED_WORDS)
        inside = bits_below(word * 32, end) ^ bits_below(word * 32, start)
        words = tl.load(bitmap_ptr + word, inside != 0) & inside
        if tied:
            words, quota = break_ties(words, tl.load(greater_ptr + word, inside != 0) & inside, quota)
        found = write_positions(detach(words), word * 32, out_ptr, found, limit)
    return found


@triton.jit
def _rank_candidates(
    columns: tl.tensor, x: tl.tensor, k: tl.tensor, low: tl.tensor, high: tl.tensor, listed: tl.tensor,
    population: tl.tensor, out_ptr,
):  # fmt: skip
    """Write the best k of `columns`, whose values are `x`, and return how many there are."""
    cut, at_least, above = find_cut(x, k, 0, low, high, listed, population, tile_count, tile_span)
    keep = x >= cut
    if at_least > k:
        keep &= (x > cut) | (tl.cumsum((x == cut).to(tl.int32), 0) <= k - above)
    ordinal = detach(tl.where(keep, tl.cumsum(keep.to(tl.int32), 0), 0))
    tl.store(out_ptr + ordinal - 1, columns, ordinal > 0)
    return tl.minimum(at_least, k)


@triton.jit
def _rank_row(
    row: tl.tuple, k: tl.tensor, low: tl.tensor, high: tl.tensor, estimate: tl.tensor, out_ptr, bitmap_ptr,
    bitmap_words: tl.tensor, TILE: tl.constexpr,
):  # fmt: skip
    """The slow way, which always works: every count is a pass over the row."""
    _, _, start, end, _ = row
    cut, at_least, above = find_cut(row, k, 0, low, high, estimate, end - start, _row_count, _row_span)
    for strict in range(1 + (at_least > k).to(tl.int32)):
        mark(row, topk_cut.from_key(topk_cut.to_key(cut) + strict), bitmap_ptr + strict * bitmap_words, TILE)
    return _list(row, bitmap_ptr, bitmap_ptr + bitmap_words, at_least > k, k - above, out_ptr, k)


@triton.jit
def guess_threshold(row: tl.tuple, k: tl.tensor, ROOM: tl.constexpr, COUNT: tl.constexpr):
    """A value that between k and ROOM columns probably reach, from COUNT samples."""
    _, _, start, end, _ = row
    threshold = LOWEST
    if end - start > ROOM:
        sample, spacing = _sample(row, COUNT)
        rank = ((0.65 * k + 0.35 * ROOM) / spacing).to(tl.int32) + 1
        threshold, _at_least, _above = tile_cut(sample, rank, rank // 8, COUNT, False)
    return threshold


@triton.jit
def select_sampled(
    row: tl.tuple, k: tl.tensor, out_ptr, scratch_ptr, bitmap_words: tl.tensor, ROOM: tl.constexpr, TILE: tl.constexpr,
    threshold: tl.tensor = None,
):  # fmt: skip
    """For any n. A sample suggests a threshold, one pass lists the columns that reach it, and those are ranked.

    The int32 scratch holds a list of ROOM columns, then two bitmaps of at least (n + TILE) / 32 words. ROOM is at
    least 1024 and 2 * k, or else 0 for a k too large to rank in registers. With a `threshold`, the first bitmap
    holds its marks already.
    """
    row_ptr, stride, start, end, _ = row
    population = end - start
    bitmap_ptr = (scratch_ptr + ROOM).to(tl.pointer_type(tl.uint32))
    if ROOM == 0:
        low, high = _row_span(row, LOWEST, -LOWEST)
        found = _rank_row(row, k, low, high, population, out_ptr, bitmap_ptr, bitmap_words, TILE)
    else:
        if threshold is None:
            threshold = guess_threshold(row, k, ROOM, SAMPLES)
            mark(row, threshold, bitmap_ptr, TILE)
        listed = _list(row, bitmap_ptr, None, False, k, scratch_ptr, ROOM)
        tl.debug_barrier()

        place = tl.arange(0, ROOM)
        columns = tl.load(scratch_ptr + place, place < tl.cdiv(listed, 4) * 4)
        x = tl.load(row_ptr + columns * stride, place < listed, other=float("nan")).to(tl.float32)
        low, high = tile_range(x)
        if (listed <= ROOM) & ((listed >= k) | (threshold == LOWEST)):
            found = _rank_candidates(columns, x, k, low, high, listed, population, out_ptr)
        else:  # the sample misled, or too many values tie
            low = tl.where(listed < k, low - (high - low), low)
            estimate = tl.minimum(tl.maximum(listed, 8 * k), population)
            found = _rank_row(row, k, low, high, estimate, out_ptr, bitmap_ptr, bitmap_words, TILE)
    pad(out_ptr, found, k)
