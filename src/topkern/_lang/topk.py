"""Exact top-k of one row, by one program of eight warps.

Counting finds the *cut*, the value that parts the best k from the rest. The chosen positions are then marked in uint32
words, and listed in order. A *tile* is an FP32 tensor in registers, of 1024 values or more, with NaN wherever there is
no candidate. A *row* is the tuple (pointer, column stride, start, end, n) with 0 <= start <= end <= n, and all n
columns can be read.

`select_resident` and `select_sampled` write a row's best k columns to out[:k], ascending and padded with -1. All
threads load and all compute. The sampled way passes a bitmap and a list between threads through global scratch: a
barrier follows the writing of each.
"""

import triton
import triton.language as tl

from topkern._lang.basics import INF, LOWEST, load_clamped

PROBES = tl.constexpr(14)  # interpolations before the search falls back to bisection
SAMPLES = tl.constexpr(2048)
RUN = tl.constexpr(8)  # neighbours sampled together: one 32-byte sector
LISTED_WORDS = tl.constexpr(1024)  # of the bitmap, in one step
COUNTED_WORDS = tl.constexpr(128)  # 32 columns each, in one step of a pass over the row


@triton.jit
def float_bits(x: tl.tensor):
    return tl.cast(x, tl.int32, bitcast=True)


@triton.jit
def to_key(x: tl.tensor):
    """An int32 that sorts like the float. Both zeros give 0."""
    magnitude = float_bits(x) & 0x7FFFFFFF
    return tl.where(float_bits(x) < 0, -magnitude, magnitude)


@triton.jit
def from_key(key: tl.tensor):
    return (tl.abs(key) | (key >> 31 << 31)).to(tl.float32, bitcast=True)


@triton.jit
def _gap(count: tl.tensor, population: tl.tensor, up: tl.tensor, down: tl.tensor):
    """Roughly logit(count) - logit(target), which is nearly linear in the threshold. Float bits serve as a log."""
    count = tl.cast(count, tl.float32)
    reached, missed = count * up + 0.5 * up, (population + 0.5) * down - count * down
    return tl.sub(float_bits(reached), float_bits(missed), sanitize_overflow=False).to(tl.float32)


@triton.jit
def _interpolate(
    data, k: tl.tensor, slack: tl.tensor, low: tl.tensor, high: tl.tensor, estimate: tl.tensor, population: tl.tensor,
    count_fn: tl.constexpr,
):  # fmt: skip
    """Close in on the cut by false position. Returns bounds (floor, ceiling) and the counts at them."""
    target, population = k + 0.5 * slack, tl.maximum(population, k + slack).to(tl.float32)
    up, down = 1.5 / (target + 0.5), 1.5 / (population - target + 0.5)
    gap_low, gap_high = _gap(estimate, population, up, down), _gap(0, population, up, down)
    probe = low + (high - low) * (gap_low / (gap_low - gap_high))
    floor, ceiling, at_least, above = LOWEST, float("nan"), 0x7FFFFFFF, 0
    step, side = 0, 0
    while (at_least > k + slack) & (step < PROBES) & (low < probe) & (probe < high):
        count = count_fn(data, probe)
        gap, enough = _gap(count, population, up, down), count >= k
        # An end that stands still twice is damped (Anderson and Bjorck).
        new_side = tl.where(enough, 1, -1)
        progress = 1 - gap / tl.where(enough, gap_low, gap_high)
        damping = tl.maximum(progress, tl.where(side == -new_side, 1.0, 0.5))
        gap_low, gap_high = tl.where(enough, gap, gap_low * damping), tl.where(enough, gap_high * damping, gap)
        low, high = tl.where(enough, probe, low), tl.where(enough, high, probe)
        floor, ceiling = tl.where(enough, probe, floor), tl.where(enough, ceiling, probe)
        at_least, above = tl.where(enough, count, at_least), tl.where(enough, above, count)
        probe = low + (high - low) * (gap_low / (gap_low - gap_high))
        step, side = step + 1, new_side
    return floor, ceiling, at_least, above


@triton.jit
def find_cut(
    data, k: tl.tensor, slack: tl.tensor, low: tl.tensor, high: tl.tensor, estimate: tl.tensor, population: tl.tensor,
    count_fn: tl.constexpr, span_fn: tl.constexpr,
):  # fmt: skip
    """Returns (cut, at_least, above), where `at_least` values are >= cut.

    Either at_least <= k + slack, or values tie at the cut and `above` < k of them exceed it. `count_fn(data, t)` counts
    the values >= t, and `span_fn(data, a, b)` gives the least and greatest in [a, b]. `low` and `high` guess the
    values' range, `estimate` the count at `low`, and `population` their number. Guesses decide the speed alone: only
    counts move the bounds.
    """
    cut, ceiling, at_least, above = _interpolate(data, k, slack, low, high, estimate, population, count_fn)
    if at_least > k + slack:  # ties, outliers or too few values: shrink to the values present, halve, repeat
        low_key, high_key = to_key(cut), tl.where(ceiling == ceiling, to_key(ceiling) - 1, 0x7F800000)
        if cut == LOWEST:
            at_least = count_fn(data, cut)
        while (at_least > k + slack) & (low_key < high_key):
            least, most = span_fn(data, from_key(low_key), from_key(high_key))
            low_key, high_key = to_key(least), to_key(most)
            if low_key < high_key:
                middle = tl.minimum((low_key >> 1) + (high_key >> 1) + 1, high_key)
                count = count_fn(data, from_key(middle))
                if count >= k:
                    low_key, at_least = middle, count
                else:
                    high_key, above = middle - 1, count
        cut = from_key(low_key)
    return cut, at_least, above


@triton.jit
def tile_count(x: tl.tensor, threshold: tl.tensor):
    """Floats count at two instructions a value within a thread, and integers cross a warp in one."""
    # With eight warps and loads of four values, the middle axis is the thread, so the reshape moves nothing.
    hits = tl.reshape(tl.where(x >= threshold, 1.0, 0.0), [x.numel // 1024, 256, 4])
    by_thread = tl.sum(tl.sum(hits, 0), 1).to(tl.int32)
    by_warp = tl.sum(tl.reshape(by_thread, [8, 32]), 1)
    lane = tl.arange(0, 32)  # a gather makes one trip through shared memory, where tl.sum makes two
    return tl.sum(tl.where(lane < 8, tl.gather(by_warp, lane % 8, 0), 0))


@triton.jit
def join_ranges(low_a: tl.tensor, high_a: tl.tensor, low_b: tl.tensor, high_b: tl.tensor):
    return tl.minimum(low_a, low_b), tl.maximum(high_a, high_b)


@triton.jit
def tile_range(x: tl.tensor):
    """The least and greatest value. NaN is skipped."""
    return tl.reduce((x, x), None, join_ranges)


@triton.jit
def tile_span(x: tl.tensor, low: tl.tensor, high: tl.tensor):
    return tile_range(tl.where((x >= low) & (x <= high), x, float("nan")))


@triton.jit
def tile_cut(x: tl.tensor, k: tl.tensor, slack: tl.tensor, population: tl.tensor, HAS_INF: tl.constexpr):
    """`find_cut` for a tile. HAS_INF says that +inf is usual and -inf absent, which saves a pass."""
    if HAS_INF:
        low, high = tile_range(tl.where(x < INF, x, float("nan")))
    else:
        low, high = tile_range(x)
        if (low == -INF) | (high == INF):
            low, high = tile_span(x, LOWEST, -LOWEST)
    return find_cut(x, k, slack, low, high, population, population, tile_count, tile_span)


@triton.jit
def _popcount(word: tl.tensor):
    word = word - ((word >> 1) & 0x55555555)
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    word = (word + (word >> 4)) & 0x0F0F0F0F
    return (tl.mul(word, 0x01010101, sanitize_overflow=False) >> 24).to(tl.int32)


@triton.jit
def bits_below(first: tl.tensor, limit: tl.tensor):
    """For words that begin at positions `first`, the bits that lie below position `limit`."""
    return ((tl.full([1], 1, tl.int64) << tl.minimum(tl.maximum(limit - first, 0), 32)) - 1).to(tl.uint32)


@triton.jit
def pack(flags: tl.tensor):
    """[words, bits] flags as words."""
    bit = tl.full([1, 1], 1, tl.uint32) << tl.arange(0, flags.shape[1]).to(tl.uint32)[None, :]
    return tl.sum(tl.where(flags, bit, 0), 1)


@triton.jit
def detach(x: tl.tensor):
    """An identity gather: the layout changes here, once. Otherwise Triton converts before every scattered store."""
    return tl.gather(x, tl.arange(0, x.shape[0]), 0)


@triton.jit
def break_ties(words: tl.tensor, greater: tl.tensor, quota: tl.tensor):
    """Of the bits in `words` but not in `greater`, keep the first `quota`. Also returns the quota left."""
    equal = words ^ greater
    count = _popcount(equal)
    room = quota - (tl.cumsum(count, 0) - count)
    mask = tl.zeros_like(words)
    for i in tl.static_range(5):  # the widest run of low bits that holds no more than `room` ties
        wider = (mask << (16 >> i)) | ((1 << (16 >> i)) - 1)
        mask = tl.where(_popcount(equal & wider) <= room, wider, mask)
    return tl.where(count <= room, words, greater | (equal & mask)), quota - tl.sum(count)


@triton.jit
def best_bits(x: tl.tensor, k: tl.tensor, population: tl.tensor, HAS_INF: tl.constexpr):
    """A bitmap of the best k in a [words, bits] tile that holds about `population` values."""
    cut, at_least, above = tile_cut(x, k, 0, population, HAS_INF)
    words = detach(pack(x >= cut))
    if at_least > k:
        words, _ = break_ties(words, detach(pack(x > cut)), k - above)
    return words


@triton.jit
def write_positions(words: tl.tensor, first: tl.tensor, out_ptr, place: tl.tensor, limit: tl.tensor):
    """Append first[i] + b for each set bit b of words[i], from `place` on. Returns the next place.

    Only places in [0, limit) are written, so a negative `place` skips entries.
    """
    count = _popcount(words)
    at = place + tl.cumsum(count, 0) - count
    for _ in range(0, tl.max(count), 2):
        for _ in tl.static_range(2):
            rest = words & tl.sub(words, 1, sanitize_overflow=False)
            bit = (float_bits((words ^ rest).to(tl.float32)) >> 23) - 127
            tl.store(out_ptr + at, first + bit, (words != 0) & (at.to(tl.uint32) < tl.cast(limit, tl.uint32)))
            words, at = rest, at + 1
    return place + tl.sum(count)


@triton.jit
def pad(out_ptr, found: tl.tensor, limit: tl.tensor):
    """Fill out[found:limit] with -1."""
    for first in range(found, limit, 256):
        place = first + tl.arange(0, 256)
        tl.store(out_ptr + place, -1, place < limit)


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
    words = best_bits(_load_tile(row, 0, WORDS), k, end - start, HAS_INF=False)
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
def _list(
    row: tl.tuple,
    bitmap_ptr,
    out_ptr,
    limit: tl.tensor,
    greater_ptr=None,
    tied: tl.tensor = False,
    quota: tl.tensor = 0,
):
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
        mark(row, from_key(to_key(cut) + strict), bitmap_ptr + strict * bitmap_words, TILE)
    return _list(row, bitmap_ptr, out_ptr, k, bitmap_ptr + bitmap_words, at_least > k, k - above)


@triton.jit
def guess_threshold(row: tl.tuple, k: tl.tensor, ROOM: tl.constexpr, COUNT: tl.constexpr):
    """A value that between k and ROOM columns probably reach, from COUNT samples."""
    _, _, start, end, _ = row
    threshold = LOWEST
    if end - start > ROOM:
        sample, spacing = _sample(row, COUNT)
        rank = ((0.65 * k + 0.35 * ROOM) / spacing).to(tl.int32) + 1
        threshold, _at_least, _above = tile_cut(sample, rank, rank // 8, COUNT, HAS_INF=False)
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
        listed = _list(row, bitmap_ptr, scratch_ptr, ROOM)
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
