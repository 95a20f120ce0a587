"""Attention of one KV head's queries over a list of tokens. Device functions for CPU kernels.

The list is cut into splits, by its length alone. A thread takes a split in chunks: it multiplies the keys, makes a step
of an online softmax, and adds up the values. While it reads the keys it prefetches the values, and while it reads the
values, the next chunk's keys. `merge` then joins the splits in order.

Caches are [pages, page_size, h_kv, d] in any float dtype, FP8 included.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from topkern._core.launch import cdiv
from topkern._ops.quest import cpu_tiles as tiles
from topkern._ops.quest.cpu_tiles import MOST_ROWS, Dots, Heads, pitch, prefetch_row, row_at
from topkern._vector.arrays import Array, vectors
from topkern._vector.control import Var, branch, loop
from topkern._vector.maths import exp, fma, fold, log, maximum, minimum, where, zeros
from topkern._vector.scratch import Scratch
from topkern._vector.values import Index, Operand, Pointer, Value, const, unit

Runs = Iterator[tuple[Value, Value, Value]]
"""A loop over runs of neighbouring tokens: a page, the offset of the first token, and that past the last."""
Tokens = Callable[[Value, Value], Runs]
"""The runs of a list's entries from `start` to `stop`. Invalid entries are left out."""

ITEMS = 64  # that one long request is cut into, so that many threads can share it
MOST_CHUNK = 128
LONG_CHUNK = 64  # its own prefetches run far enough ahead; the best with AVX-512
LEAST_SPLIT = 128  # entries; a multiple of every chunk
LOWEST = torch.finfo(torch.float32).min
_TOUCHED = 512  # entries whose memory pages are asked for at once, so that their TLB misses overlap
_LISTED = MOST_CHUNK + 16  # room for a chunk's addresses or logits, and one more vector


class AttentionSpec(NamedTuple):
    """The attention's compile-time constants."""

    heads: Heads
    d_v: int

    @property
    def head_state(self) -> int:
        """Floats that a split leaves for a head: its weighted values, its greatest logit and its sum of weights."""
        return pitch(self.d_v) + 16

    @property
    def state(self) -> int:
        return self.heads.padded * self.head_state

    @property
    def workspace(self) -> Scratch:
        queries, logits = self.heads.padded * pitch(self.heads.d), self.heads.tile * _LISTED
        return Scratch("f32", queries + logits + 2 * 4 * _LISTED, each_thread=True)


def split_size(entries: Value, most_splits: Index) -> Value:
    return maximum((entries + (most_splits * LEAST_SPLIT - 1)) // (most_splits * LEAST_SPLIT), 1) * LEAST_SPLIT


class _Chunk(NamedTuple):
    keys: Pointer  # the rows' addresses
    values: Pointer
    size: Value


class Attention:
    """`chunk` is a power of two from 16 to `MOST_CHUNK`."""

    def __init__(self, k_cache: Array, v_cache: Array, spec: AttentionSpec, workspace: Pointer, chunk: Value) -> None:
        self.k_cache, self.v_cache, self.spec, self.heads, self.chunk = k_cache, v_cache, spec, spec.heads, chunk
        self.queries = workspace
        self.weights = self.queries + self.heads.padded * pitch(self.heads.d)  # [heads.tile, _LISTED]
        self.lists = (self.weights + self.heads.tile * _LISTED).view("i64")

    def split(
        self, q: Array, scale: Value, head: Value, tokens: Tokens, start: Value, stop: Value, state: Pointer
    ) -> None:
        """Fill `state` for one KV head. `q` is [h_q, d], and `scale` includes any descale of the keys."""
        self._begin(q, scale, head, state)
        touched = where(self.chunk < LONG_CHUNK, _TOUCHED, 0)
        for page, offset, _ in tokens(start, minimum(start + touched, stop)):
            for cache in (self.k_cache, self.v_cache):
                cache.at(page, offset, head).pointer.prefetch()
        turn, count = Var(0), Var(0)
        for first in loop(start, stop + self.chunk, self.chunk):
            now = self._chunk(turn.value, count.value)
            soon = self._list(1 - turn.value, head, tokens(first, minimum(first + self.chunk, stop)))
            for has_tokens in branch(now.size > 0):
                if has_tokens:
                    self._attend(now, soon, state)
                else:
                    for t in loop(soon.size):
                        prefetch_row(row_at(soon.keys[t], self.k_cache), self.heads.d)
            turn.value, count.value = 1 - turn.value, soon.size

    def merge(
        self, states: Pointer, splits: Value, g: Value, out: Array, sink: Value | None, descale: Operand = 1.0
    ) -> Value:
        """Write the output of the group's head `g` from neighbouring states, which it spoils. Returns the LSE."""
        d_v, top, total = self.spec.d_v, Var(LOWEST), Var(0.0)

        def each_split() -> Iterator[tuple[Pointer, Pointer]]:
            for s in loop(splits):
                sums = states + (s * self.spec.state + g * self.spec.head_state)
                yield sums, sums + pitch(d_v)

        for _, statistics in each_split():
            top.value = maximum(statistics[0], top.value)
        for _, statistics in each_split():
            statistics[0] = exp(statistics[0] - top.value)
            total.value = fma(statistics[0], statistics[1], total.value)
        lse = top.value + log(total.value)
        mass = total.value if sink is None else total.value + exp(sink - top.value)
        factor = where(total.value == 0.0, 0.0, descale / mass)
        for start, count in tiles.pairs(d_v):
            y = Var(const(0, "f32", 2 * unit().lanes))
            for sums, statistics in each_split():
                y.value = fma((sums + start).load(y.lanes), statistics[0], y.value)
            out.write(start, tiles.in_stored_order(y.value * factor, self.v_cache.dtype), count)
        return lse

    def _begin(self, q: Array, scale: Value, head: Value, state: Pointer) -> None:
        group, d = self.heads
        for g in loop(self.heads.padded):
            query, sums = q.at(head * group + minimum(g, group - 1)), state + g * self.spec.head_state
            for start, count in tiles.pairs(d):
                x = query.read(start, count, 2 * unit().lanes) * scale
                (self.queries + (g * pitch(d) + start)).store(tiles.in_widened_order(x, self.k_cache.dtype))
            for start in loop(0, self.spec.head_state, unit().lanes):
                (sums + start).store(zeros())
            sums[pitch(self.spec.d_v)] = LOWEST

    def _chunk(self, turn: Value, count: Value) -> _Chunk:
        keys = self.lists + turn * (2 * _LISTED)
        return _Chunk(keys, keys + _LISTED, count)

    def _list(self, turn: Value, head: Value, tokens: Runs) -> _Chunk:
        """List the addresses of a chunk's keys and values. The last key is repeated to fill a tile."""
        count, last = Var(0), Var(0)
        keys, values, _ = self._chunk(turn, count.value)
        for page, start, stop in tokens:
            key, value = (Var(cache.at(page, start, head).pointer.address) for cache in (self.k_cache, self.v_cache))
            for _ in loop(start, stop):
                keys[count.value] = last.value = key.value
                values[count.value] = value.value
                count.value += 1
                for address, cache in ((key, self.k_cache), (value, self.v_cache)):
                    address.value += cache.strides[1] * cache.dtype.itemsize
        (keys + count.value).store(last.value.splat(MOST_ROWS))
        return _Chunk(keys, values, count.value)

    def _attend(self, now: _Chunk, soon: _Chunk, state: Pointer) -> None:
        tile = self.heads.tile
        for first in loop(0, self.heads.padded, tile):
            states = [state + (first + h) * self.spec.head_state for h in range(tile)]
            self._multiply_keys(now, self.queries + first * pitch(self.heads.d))
            self._add_values(now, soon, states, self._soften(now.size, states))

    def _multiply_keys(self, now: _Chunk, queries: Pointer) -> None:
        rows = range(self.heads.rows)
        for t in loop(0, now.size, len(rows)):
            for r in rows:
                prefetch_row(row_at(now.values[t + r], self.v_cache), self.spec.d_v)
                prefetch_row(row_at(now.keys[t + len(rows) + r], self.k_cache), self.heads.d, level=1)
            dots = Dots(self.heads)
            dots.add(queries, [row_at(now.keys[t + r], self.k_cache) for r in rows])
            for h, logits in enumerate(dots.totals()):
                (self.weights + (t + h * _LISTED)).store(logits)

    def _soften(self, count: Value, states: list[Pointer]) -> list[Value]:
        """Turn the chunk's logits into weights. Returns the factors by which the earlier sums shrink."""
        lanes, statistics = unit().lanes, [state + pitch(self.spec.d_v) for state in states]
        rows = [self.weights + h * _LISTED for h in range(len(states))]
        peaks = [Var(each[0].splat(lanes)) for each in statistics]
        for row in rows:
            (row + count).store(const(-math.inf, "f32", lanes))
        for t in loop(0, count, lanes):
            for row, peak in zip(rows, peaks, strict=True):
                peak.value = maximum((row + t).load(lanes), peak.value)
        tops, masses = [fold(peak.value, maximum) for peak in peaks], [Var(zeros()) for _ in states]
        for t in loop(0, count, lanes):
            for row, top, mass in zip(rows, tops, masses, strict=True):
                (row + t).store(weights := exp((row + t).load(lanes) - top))
                mass.value += weights
        shrinks = [exp(each[0] - top) for each, top in zip(statistics, tops, strict=True)]
        for each, top, mass, shrink in zip(statistics, tops, masses, shrinks, strict=True):
            each[0], each[1] = top, fma(each[1], shrink, fold(mass.value))
        return shrinks

    def _add_values(self, now: _Chunk, soon: _Chunk, states: list[Pointer], shrinks: list[Value]) -> None:
        """Add the weighted values in several passes over the chunk, each for as many channels as the registers hold."""
        lanes, d_v = unit().lanes, self.spec.d_v
        width = 2 * lanes * max(unit().registers // 4 // len(states), 1)
        unroll, fetched = min(1 << cdiv(d_v, width).bit_length() - 1, 8), Var(0)
        whole = now.size // unroll * unroll
        for start, count in vectors(d_v, width):
            size = count if isinstance(count, int) else width
            places = [
                [state + (start + c) for c in range(0, cdiv(size, 2 * lanes) * 2 * lanes, lanes)] for state in states
            ]
            sums = [[Var(at.load(lanes) * shrink) for at in row] for row, shrink in zip(places, shrinks, strict=True)]
            for t in loop(0, whole, unroll):
                prefetch_row(row_at(soon.keys[minimum(fetched.value, soon.size)], self.k_cache), self.heads.d)
                fetched.value += 1
                for u in range(unroll):
                    self._add_value(now, t + u, start, size, sums)
            for t in loop(whole, now.size):
                self._add_value(now, t, start, size, sums)
            for row, totals in zip(places, sums, strict=True):
                for at, total in zip(row, totals, strict=True):
                    at.store(total.value)

    def _add_value(self, now: _Chunk, t: Value, start: Index, size: int, sums: list[list[Var]]) -> None:
        row, pair = row_at(now.values[t], self.v_cache), 2 * unit().lanes
        xs = [x for c in range(0, size, pair) for x in tiles.widen(row, start + c, min(size - c, pair))]
        for h, totals in enumerate(sums):
            weight = self.weights[t + h * _LISTED]
            for total, x in zip(totals, xs, strict=True):
                total.value = fma(x, weight, total.value)
