"""A query's scores for a panel of keys, with heads along the lanes: exact in FP32, or bounded through integers.

On x86, 16-bit integers multiply faster than floats. A head's q is scaled by a power of two G and rounded to Q, and a
panel's keys by F to K, so that Q.K fits 32 bits. Then, with |kF| <= MOST_WORD,

    |qG . kF - Q . K|  <=  |qG|_1 / 2 + MOST_WORD |qG - Q|_1,

and the ReLU keeps that distance. Each of n roundings in FP32, on either route, adds at most 2 ** -24 of
MOST_WORD |qG|_1. Summed over the heads, this bounds the exact sum. Its product with a key's scale rounds
monotonically, so the products of the two ends bound the exact score.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from topkern._core.checks import FP8
from topkern._core.launch import cdiv
from topkern._core.processor import VectorUnit
from topkern._ops.dsa.cpu_keys import MOST_WORD, PANEL, RUN, Keys, Words, depth_of, halves_of
from topkern._vector.arrays import Array, vectors
from topkern._vector.control import Var, loop, settle, stack
from topkern._vector.maths import absolute, dot_pairs, fma, fold, maximum, minimum, sum_groups, where, zeros
from topkern._vector.tiles import Sums, add_products, empty_sums
from topkern._vector.values import Index, Pointer, Value, const, unit

BUNCH = 6  # keys in a register tile
CROSSED_BUNCH, CROSSED_VECTORS = 2, 4  # the register tile of Winograd's product
ROUNDER = 1.5 * 2**23  # added to a small f32, it leaves the nearest whole number in the low bits
MOST_BOUNDED = 4096  # heads, and columns; beyond, the roundings are too many for the bound
MOST_MASS = 131072.0  # of |qG|_1; rounded, and times MOST_WORD, it is below 2 ** 31
MOST_WEIGHT = 1e24  # of |weights| and |weights| / G, summed; beyond, one route may overflow
UNDERFLOW = 1e-28  # more than either route can lose among subnormal numbers


class ScoreSpec(NamedTuple):
    """The scoring's compile-time constants."""

    d: int
    across: int  # heads that lie side by side, as a register tile reads them
    head_unit: int  # heads are padded to a multiple of this
    is_bounded: bool  # FP8 keys are scored in integers first
    is_crossed: bool  # by Winograd's inner product

    @staticmethod
    def of(heads: int, d: int, vectors: VectorUnit, is_bounded: bool, is_crossed: bool) -> "ScoreSpec":
        if is_crossed:
            return ScoreSpec(d, vectors.registers // 8 * vectors.lanes, CROSSED_VECTORS * vectors.lanes, True, True)
        across = min(vectors.registers // 8, cdiv(heads, vectors.lanes)) * vectors.lanes
        return ScoreSpec(d, across, across, is_bounded, False)

    def query_size(self, heads: int) -> int:
        """The size of a packed query, in words of 32 bits."""
        head_size = depth_of(self.d) + 1 + (depth_of(self.d) // 2 + 2) * self.is_bounded
        return 16 + cdiv(heads, self.head_unit) * self.head_unit * head_size


class RegisterTile(NamedTuple):
    """A register tile, and how to compute the one at a key and a head."""

    keys: int
    heads: int
    products: Callable[[Value, Value], Sums]


class Query:
    """A query as the register tiles read it: [heads of a tile][step][head], in FP32 and in pairs of integers."""

    def __init__(self, memory: Pointer, spec: ScoreSpec, heads: Value) -> None:
        self.spec, self.heads, self.depth = spec, heads, depth_of(spec.d)
        self.padded_heads = (heads + (spec.head_unit - 1)) // spec.head_unit * spec.head_unit
        self.error = memory  # of a sum through integers, in the keys' unit
        self.weights = memory + 16
        self.floats = self.weights + self.padded_heads
        self.gains = self.floats + self.padded_heads * self.depth  # weights / G
        self.crossed = (self.gains + self.padded_heads).view("i32")  # minus the product of a head's two halves
        self.words = self.crossed + self.padded_heads

    def pack(self, q: Array, weights: Array) -> None:
        """Copy a query into register-tile order. Copies of the last head, with no weight, pad its tile."""
        error, weight_sum = Var(0.0), Var(0.0)
        for head in loop(self.padded_heads):
            real = minimum(head, self.heads - 1)
            self.weights[head] = weight = where(head == real, weights[real], 0.0)
            mass, peak = Var(const(0, "f32", RUN)), Var(const(0, "f32", RUN))
            for start, count in vectors(self.spec.d, RUN):
                self._spread(self.floats, self.depth, head, start, x := q.at(real).read(start, count, RUN))
                mass.value, peak.value = mass.value + absolute(x), maximum(absolute(x), peak.value)
            if self.spec.is_bounded:
                size = maximum(2.0**-9, fold(mass.value))
                most = minimum(MOST_MASS / size, MOST_WORD / maximum(fold(peak.value, maximum), 2.0**-9))
                factor = (most.view("i32") & 0x7F800000).view("f32")
                self.gains[head] = weight / factor
                error.value += absolute(weight / factor) * self._pack_words(q.at(real), head, factor, size)
                weight_sum.value += absolute(weight) + absolute(weight / factor)
        self.error[0] = where(weight_sum.value < MOST_WEIGHT, error.value * 1.01, math.inf)

    def _pack_words(self, q: Array, head: Value, factor: Value, mass: Value) -> Value:
        """Round one head to integers, and return the bound on its error."""
        lost, crossed, steps = Var(const(0, "f32", RUN)), Var(const(0, "i32", RUN // 4)), self.depth // 2
        for start, count in vectors(self.spec.d, RUN):
            scaled = q.read(start, count, RUN) * factor
            rounded = scaled + ROUNDER
            halves = halves_of(rounded.view("i32").to("i16"))
            for side, half in enumerate(halves):
                self._spread(self.words, steps, head, side * steps // 2 + start // 4, half.view("i32"))
            crossed.value += dot_pairs(*halves)
            lost.value += absolute(scaled - (rounded - ROUNDER))
        self.crossed[head] = -fold(crossed.value)
        roundings = (2 * self.padded_heads // unit().lanes + (self.depth + 32)).to("f32")
        return mass * factor * (0.5 + roundings * (MOST_WORD * 2.0**-24)) + fold(lost.value) * MOST_WORD

    def _spread(self, packed: Pointer, steps: int, head: Value, start: Index, x: Value) -> None:
        across, buffer = self.spec.across, stack(x.kind, x.lanes)
        buffer.store(x)
        target = packed + ((head // across * steps + start) * across + head % across)
        for i in range(x.lanes):
            target[i * across] = buffer[i]

    def score(self, keys: Keys, first: Index, panel: Pointer, scores: Pointer) -> None:
        """Score the panel that `keys.decode(first, panel)` wrote. A score's bits do not depend on its place."""
        tile = RegisterTile(BUNCH, self.spec.across, partial(self._products, panel, self.floats))
        for i, sums in self._sums(keys, first, tile, self.weights):
            is_missing = (keys.addresses + (i + first)).load(sums.lanes) == 0
            (scores + i).store(where(is_missing, -math.inf, sums * (keys.factors + (i + first)).load(sums.lanes)))

    def bound(self, keys: Keys, first: Index, words: Words, lows: Pointer, highs: Pointer) -> None:
        """Lower and upper bounds on `score`, from `keys.round(first, ...)`. Both are infinite if in doubt."""
        tile = RegisterTile(BUNCH, self.spec.across, partial(self._products, words.pairs, self.words))
        if self.spec.is_crossed:
            tile = RegisterTile(CROSSED_BUNCH, self.spec.head_unit, partial(self._crossed_products, words))
        error = fma(self.error[0], words.unit, UNDERFLOW)
        for i, sums in self._sums(keys, first, tile, self.gains):
            factors = (keys.factors + (i + first)).load(sums.lanes)
            a, b = (sums * words.unit - error) * factors, (sums * words.unit + error) * factors
            is_known = absolute(a) + absolute(b) < math.inf
            is_missing = (keys.addresses + (i + first)).load(sums.lanes) == 0
            (lows + i).store(where(is_known & ~is_missing, minimum(a, b), -math.inf))
            (highs + i).store(where(is_missing, -math.inf, where(is_known, maximum(a, b), math.inf)))

    def _sums(self, keys: Keys, first: Index, tile: RegisterTile, weights: Pointer) -> Iterator[tuple[Value, Value]]:
        """A loop over the panel, with a vector of keys' weighed sums of ReLUs."""
        lanes, count = unit().lanes, minimum(keys.count.value - first, PANEL)
        by_lane = stack("f32", PANEL * lanes)
        for key in loop(0, count, tile.keys):
            places = [by_lane + key * lanes + i * lanes for i in range(tile.keys)]
            for i, place in enumerate(places):
                place.store(zeros())
                keys.prefetch(key + (first + PANEL + i))
            for head in loop(0, self.heads, tile.heads):
                for place, products in zip(places, tile.products(key, head), strict=True):
                    place.store(self._add_heads(place.load(lanes), products, head, weights, keys.dtype != FP8))
        for key in loop(0, count, lanes):
            yield key, sum_groups([(by_lane + (key + i) * lanes).load(lanes) for i in range(lanes)], lanes)[0]

    def _add_heads(self, total: Value, products: list[Var], first: Value, weights: Pointer, has_inf: bool) -> Value:
        for v, product in enumerate(products):
            head, positive = first + v * total.lanes, maximum(0.0, product.value.to("f32"))
            if has_inf:  # which a padding head's weight of zero would turn into NaN
                positive = where(const(range(total.lanes), "i32") < (self.heads - head).to("i32"), positive, 0.0)
            total = fma(positive, (weights + head).load(total.lanes), total)
        return total

    def _products(self, panel: Pointer, packed: Pointer, key: Value, head: Value) -> Sums:
        lanes, across = unit().lanes, self.spec.across
        steps, unroll = (self.depth, 2) if packed.kind == "f32" else (self.depth // 2, 1)
        sums = empty_sums(BUNCH, across // lanes, packed.kind)
        add_products(
            sums, steps, lambda i, step: panel + key * steps + (step + i * steps),
            lambda v, step: packed + head * steps + (step * across + v * lanes), unroll=unroll,
        )  # fmt: skip
        return sums

    def _crossed_products(self, words: Words, key: Value, head: Value) -> Sums:
        """Winograd's a x + b y = (a + y)(b + x) - a b - x y, which is exact in integers that wrap.

        It takes as many instructions, but half as many multiply, and more of the core's units can add.
        """
        lanes, across, half, unroll = unit().lanes, self.spec.across, self.depth // 4, 4
        heads = range(0, self.spec.head_unit, lanes)
        sums = [
            [Var((self.crossed + head + h).load(lanes) - words.crossed[key + i]) for h in heads]
            for i in range(CROSSED_BUNCH)
        ]
        for first in loop(0, half, unroll):
            rows, columns = words.pairs + (key * 2 * half + first), self.words + (head * 2 * half + first * across)
            for step in range(unroll):
                halves = [rows[step + j * half].splat(lanes).view("i16") for j in range(2 * CROSSED_BUNCH)]
                for v, h in enumerate(heads):
                    at = columns + ((h // across * 2 * half + step) * across + h % across)
                    x = at.load(lanes).view("i16")
                    for a, b, of_key in zip(halves[::2], halves[1::2], sums, strict=True):
                        y = (at + half * across).load(lanes).view("i16")  # anew for each key, to spare a register
                        of_key[v].value += dot_pairs(a + y, b + x)
                        settle(of_key[v])
        return sums
