"""The second half of an exact top-k: marking the chosen positions in uint32 words, and listing them in order."""

import triton
import triton.language as tl

from topkern._lang.topk_cut import float_bits, tile_cut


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
