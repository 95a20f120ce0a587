"""Exact selection in a row of scores, by one thread. Device functions for CPU kernels.

Counts close in on the k-th score from both sides. The first two are taken at scores that a sample suggests, and the
others halve the range of keys. Once few scores lie between the bounds, they are copied and the search goes on among
them. Only counts move the bounds, so a poor sample costs time and never exactness.

A row is an `Array` of any float dtype and needs no padding. There is no scratch beyond 4 KiB of stack.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from topkern._vector.arrays import Array, vectors
from topkern._vector.control import Var, loop, repeat, stack, when
from topkern._vector.maths import clamp, fold, intrinsic, minimum, where
from topkern._vector.values import Index, Pointer, Value, const

NEVER = -(2**31)  # the key of NaN and -inf
LOWEST, HIGHEST = -0x7F7FFFFF, 0x7F800000  # the keys of the least finite score, and of +inf
CANDIDATES, SAMPLE = 1024, 256
COUNTED, LISTED = 32, 64  # scores in one turn of a loop


class Cut(NamedTuple):
    """The best are the scores above `key`, and the first `ties` of those that equal it."""

    key: Value
    ties: Value


def key_of(score: Value) -> Value:
    """An i32 that orders as the f32 does. The two zeros tie."""
    word = score.view("i32")
    return where(score > -math.inf, where(word < 0, NEVER - word, word), NEVER)


def score_of(key: Value) -> Value:
    word = key.to("i32")
    return where(word < 0, NEVER - word, word).view("f32")


def scores_at(pointer: Pointer, count: Value) -> Array:
    """A row of f32 in scratch."""
    return Array(pointer, torch.float32, [count], [1])


def find_cut(row: Array, k: Index) -> Cut:
    """The k-th greatest key, for k above 0. It is `LOWEST` if fewer than k scores can be chosen."""
    n, buffer = row.shape[0], stack("f32", CANDIDATES)
    bounds = _Bounds(n, k)
    with when(n > k):
        with when(n > CANDIDATES):
            bounds.narrow(row, CANDIDATES, _guesses(row, k, buffer))
        with when(bounds.is_open):
            low, high, count = score_of(bounds.low.value), score_of(bounds.high.value - 1), Var(0)
            for place in places_where(row, lambda x: (x >= low) & (x <= high)):
                buffer[minimum(count.value, CANDIDATES - 1)] = row[place]  # safe even if another thread writes the row
                count.value += 1
            candidates = scores_at(buffer, minimum(count.value, CANDIDATES))
            bounds.narrow(candidates, outside=bounds.above.value)
    return Cut(bounds.low.value.to("i32"), k - bounds.above.value)


def list_best(row: Array, k: Index, write: Callable[[Value, Value], None]) -> Value:
    """Calls `write(i, place)` for the places of the k best scores, ascending, and returns how many there were.

    Ties go to the lower place. NaN and -inf are never chosen.
    """
    count = Var(0)
    with when(const(0, "i64") < k):
        cut = find_cut(row, k)
        least, ties = score_of(cut.key), Var(cut.ties)
        for place in places_where(row, lambda x: x >= least):
            is_tie = row[place] == least
            ties.value -= is_tie.to("i64")
            with when((~is_tie | (ties.value >= 0)) & (count.value < k), likely=True):
                write(count.value, place)
                count.value += 1
    return count.value


class _Bounds:
    """The k-th key is in [low, high). At most `reached` scores reach `low`, and `above`, fewer than k, reach `high`."""

    def __init__(self, n: Index, k: Index) -> None:
        self.k, self.low, self.high, self.reached, self.above = k, Var(LOWEST), Var(HIGHEST + 1), Var(n), Var(0)

    @property
    def is_open(self) -> Value:
        return self.high.value - self.low.value > 1

    def narrow(self, row: Array, until: int = 0, guesses: Sequence[Value] = (), outside: Index = 0) -> None:
        """Shrink the range to at most `until` scores. `outside` more reach `high`, but are not in this row."""
        turn = Var(0)
        for _ in repeat(lambda: self.is_open & (self.reached.value - self.above.value > until)):
            probe = (self.low.value + self.high.value) >> 1
            for i, guess in enumerate(guesses):
                probe = where(turn.value == i, clamp(guess, self.low.value + 1, self.high.value - 1), probe)
            count = _count_from(row, score_of(probe)) + outside
            is_low = count >= self.k
            for bound, tally, moves in ((self.low, self.reached, is_low), (self.high, self.above, ~is_low)):
                bound.value, tally.value = where(moves, probe, bound.value), where(moves, count, tally.value)
            turn.value += 1


def _guesses(row: Array, k: Index, buffer: Pointer) -> list[Value]:
    """Keys that probably lie just below and just above the k-th: two standard deviations away, in a sample."""
    n, keys = row.shape[0], stack("i64", 2)
    for i in loop(SAMPLE):
        buffer[i] = row[i * n // SAMPLE + i * 7 % 4]  # uneven steps, lest they fall in with a period of the scores
    rank = k * SAMPLE // n
    margin = intrinsic("sqrt", rank.to("f32") * 4.0).to("i64") + 2
    for side in loop(2):
        bounds = _Bounds(SAMPLE, clamp(rank + margin * (1 - 2 * side), 1, SAMPLE))
        bounds.narrow(scores_at(buffer, const(SAMPLE, "i64")), until=1)
        keys[side] = where(side == 0, bounds.low.value, bounds.high.value)
    return [keys[0], keys[1]]


def _count_from(row: Array, least: Value) -> Value:
    counts = Var(const(0, "i32", COUNTED))
    for start, count in vectors(row.shape[0], COUNTED):
        reach = row.read(start, count, COUNTED) >= least
        if isinstance(count, Value):
            reach &= const(range(COUNTED), "i32") < count.to("i32")
        counts.value += reach.to("i32")
    return fold(counts.value).to("i64")


def places_where(row: Array, test: Callable[[Value], Value]) -> Iterator[Value]:
    """A loop over the places of the scores that pass, ascending."""
    n = row.shape[0]
    for start in loop(0, n, LISTED):
        count = minimum(n - start, LISTED)
        inside = const(-1, "i64").shift_in_zeros(LISTED - count)
        left = Var(test(row.read(start, count, LISTED)).view("i64") & inside)
        for _ in repeat(lambda: left.value != 0):
            yield start + intrinsic("ctpop", (left.value - 1) & ~left.value)
            left.value &= left.value - 1
