"""The second product of the CPU's MLA kernel: a block's values, weighed and added to the sums of a tile of rows.

It is in FP32, or for many heads with BF16 results in 16-bit integers, which x86 multiplies faster. Those count in a
power of two for each column of a block's values, and for each row of its weights. So a value keeps 14 bits of its
column's largest, which holds a BF16 number exactly down to 1/64 of that. A weight keeps 15 bits of its row's largest,
or 17 of their sum. A block whose keys differ much in size, or are not finite, stays in FP32.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

from topkern._ops.mla.cpu_keys import RUN
from topkern._vector.control import Var, loop, stack
from topkern._vector.maths import Reducer, absolute, fma, fold, joined, maximum, minimum, where, zeros
from topkern._vector.tiles import add_products, empty_sums
from topkern._vector.values import Pointer, Value, const, unit

BUNCH = 6  # keys in a register tile of logits
QUAD = 4  # rows in a register tile of sums
COLUMN_UNIT = 32  # sums are padded to this
MOST_SPREAD = 8.0  # between the sizes of two keys in a block of integers
LEAST_SIZE = 2.0**-100  # of such a key, since a column's unit must be a normal number
MOST_VALUE, MOST_WEIGHT = 2.0**14, 32767.0
MOST_MASS = 130000.0  # of a row's weights in a block, so that its sums fit 32 bits
ROUNDER = 1.5 * 2**23  # added to a small f32, it leaves the nearest whole number in the low bits


def round_up(size: Value, multiple: int) -> Value:
    return (size + (multiple - 1)) // multiple * multiple


def by_row(x: Value, combine: Reducer) -> Value:
    """Folds a vector [key][row of a quad] over its keys."""
    while x.lanes > QUAD:
        x = combine(*x.split(x.lanes // 2))
    return x


def _power_of_two_below(x: Value) -> Value:
    return (x.view("i32") & 0x7F800000).view("f32")


def _paired(low: Value, high: Value, factor: Value) -> Value:
    """Multiply both values by the factor, round them, and pack them into the halves of an i32."""
    first, second = (fma(x, factor, ROUNDER).view("i32") for x in (low, high))
    halves = range(2 * low.lanes)
    return first.view("i16").shuffle((i + i % 2 * len(halves) for i in halves), (second << 16).view("i16")).view("i32")


class Ring(NamedTuple):
    """Decoded keys [key][pitch], in bunches: a block, and the first bunch of the next."""

    memory: Pointer
    block: Value
    pitch: int

    def after(self, place: Value) -> Value:
        return where(place == self.block * self.pitch, 0, place + BUNCH * self.pitch)


class KeyBlock(NamedTuple):
    """Some keys of the ring, with their weights. The last key fills its bunch, and weights of zero two bunches."""

    ring: Ring
    place: Value  # of the first
    count: Value  # type: ignore[assignment]
    weights: Pointer  # [quad][key][row of the quad]
    rows: Value
    d_v: Value

    def bunches(self) -> Iterator[tuple[Value, Pointer]]:
        place = Var(self.place)
        for key in loop(0, self.count, BUNCH):
            yield key, self.ring.memory + place.value
            place.value = self.ring.after(place.value)

    @property
    def columns(self) -> Value:
        return round_up(self.d_v, COLUMN_UNIT)

    def make_finite(self) -> None:
        """Zero the NaNs and infinities, which a weight of zero would not hide. Rows that see them have NaN logits."""
        for _, bunch in self.bunches():
            for i in loop(0, BUNCH * self.ring.pitch, RUN):
                x = (bunch + i).load(RUN)
                (bunch + i).store(where(absolute(x) < math.inf, x, 0.0))

    def add_floats(self, sums: Pointer, pitch: Value) -> None:
        """Add the weighted values in FP32. A narrower register tile takes the columns that the wide one leaves."""
        lanes, wide = unit().lanes, unit().registers * 3 // 4 // QUAD
        whole = self.columns // (6 * lanes) * (6 * lanes)
        for width, start, stop in ((wide, 0, whole), (2, whole, self.columns)):
            for column in loop(start, stop, width * lanes):
                for row in loop(0, self.rows, QUAD):
                    self._add_float_tile(_places(sums + column, row, pitch, width), row, column)

    def _add_float_tile(self, places: list[list[Pointer]], row: Value, column: Value) -> None:
        lanes, weights = unit().lanes, self.weights + row * self.ring.block
        totals = [[Var(place.load(lanes)) for place in of_row] for of_row in places]
        for key, bunch in self.bunches():
            add_products(
                totals, BUNCH, lambda r, i: weights + ((key + i) * QUAD + r),
                lambda v, i: bunch + column + (i * self.ring.pitch + v * lanes), unroll=BUNCH,
            )  # fmt: skip
        for place, total in zip(itertools.chain(*places), itertools.chain(*totals), strict=True):
            place.store(total.value)

    def suits_integers(self) -> Value:
        """Whether the keys are alike in their largest values, and in their sums: a sink may be large in few columns."""
        least, most = Var(const(math.inf, "f32", 2)), Var(const(0, "f32", 2))
        for _, bunch in self.bunches():
            sizes = [(Var(zeros()), Var(zeros())) for _ in range(BUNCH)]
            for column in loop(0, self.d_v, unit().lanes):
                for i, (top, total) in enumerate(sizes):
                    size = absolute((bunch + column + i * self.ring.pitch).load(unit().lanes))
                    top.value, total.value = maximum(size, top.value), total.value + size
            for top, total in sizes:
                both = fold(top.value, maximum).splat(1).join(fold(total.value).splat(1))
                both = where(both == both, both, math.inf)
                least.value, most.value = minimum(both, least.value), maximum(both, most.value)
        is_even = (most.value <= least.value * MOST_SPREAD) & (most.value < math.inf) & (least.value > LEAST_SIZE)
        return is_even.lane(0) & is_even.lane(1)

    def add_integers(self, sums: Pointer, pitch: Value, strip: Pointer) -> None:
        """Add the weighted values in integers. `strip` holds some of their columns as [pair of keys][column]."""
        lanes, pairs = unit().lanes, round_up(self.count, BUNCH) // 2
        width = min(unit().registers // 8, COLUMN_UNIT // lanes)
        column_units = stack("f32", width * lanes)
        for row in loop(0, self.rows, QUAD):
            self._round_weights(self.weights + row * self.ring.block)
        for column in loop(0, self.columns, width * lanes):
            column_units.store(self._round_values(column, width * lanes, strip))
            for row in loop(0, self.rows, QUAD):
                weights, totals = self.weights + row * self.ring.block, empty_sums(QUAD, width, "i32")
                places = _places(sums + column, row, pitch, width)
                for of_row in places:
                    of_row[0].prefetch(1)
                add_products(
                    totals, pairs, lambda r, pair: weights.view("i32") + (pair * QUAD + r),
                    lambda v, pair: strip + (pair * width + v) * lanes, unroll=BUNCH // 2,
                )  # fmt: skip
                for r, v in itertools.product(range(QUAD), range(width)):
                    total = totals[r][v].value.to("f32") * weights[(self.ring.block - 1) * QUAD + r]
                    places[r][v].store(fma(total, (column_units + v * lanes).load(lanes), places[r][v].load(lanes)))

    def _round_weights(self, weights: Pointer) -> None:
        """Round a quad's weights in place, to [pair of keys][row]. Each row's unit replaces the block's last key."""
        size, tiny = round_up(self.count, 2 * BUNCH) * QUAD, const(2.0**-100, "f32", RUN)
        top, mass = Var(tiny), Var(tiny)
        for i in loop(0, size, RUN):
            some = (weights + i).load(RUN)
            top.value, mass.value = maximum(some, top.value), mass.value + some
        most = minimum(MOST_WEIGHT / by_row(top.value, maximum), MOST_MASS / by_row(mass.value, operator.add))
        factor = _power_of_two_below(most)
        for i in loop(0, size, RUN):
            keys = (weights + i).load(RUN).split(QUAD)
            words = _paired(joined(keys[::2]), joined(keys[1::2]), joined([factor] * (len(keys) // 2)))
            (weights.view("i32") + i // 2).store(words)
        (weights + (self.ring.block - 1) * QUAD).store(1.0 / factor)

    def _round_values(self, column: Value, width: int, strip: Pointer) -> Value:
        """Round some columns of the values to 16-bit integers, and return each column's unit."""
        top = Var(const(2.0**-112, "f32", width))
        for _, bunch in self.bunches():
            sizes = [absolute((bunch + column + i * self.ring.pitch).load(width)) for i in range(BUNCH)]
            top.value = maximum(functools.reduce(maximum, sizes), top.value)
        column_unit = _power_of_two_below(top.value) * (2 / MOST_VALUE)
        factor = 1.0 / column_unit
        for key, bunch in self.bunches():
            for i in range(0, BUNCH, 2):
                low, high = ((bunch + column + j * self.ring.pitch).load(width) for j in (i, i + 1))
                (strip + (key + i) // 2 * width).store(_paired(low, high, factor))
        return column_unit


def _places(sums: Pointer, row: Value, pitch: Value, width: int) -> list[list[Pointer]]:
    return [[sums + (row + r) * pitch + v * unit().lanes for v in range(width)] for r in range(QUAD)]
