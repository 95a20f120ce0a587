"""How the CPU's indexer finds keys, and decodes them to FP32 or rounds them to 16-bit integers."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from topkern._core.checks import FP8
from topkern._core.launch import cdiv
from topkern._vector import fold, maximum, minimum, where, zeros
from topkern._vector.arrays import Array, Indices, vectors
from topkern._vector.control import Var, branch, loop, repeat, when
from topkern._vector.floats import STORAGE
from topkern._vector.maths import dot_pairs, interleaved, look_up, multiply_high, with_sign_of
from topkern._vector.scratch import LINE
from topkern._vector.values import Index, Pointer, Value, const, unit

RUN = 32  # columns that are decoded at once
PANEL = 48  # keys that are decoded at once
MOST_WORD = 15360.0  # the size of an integer; the sum of two fits 16 bits
NAN_CODE = 0x7F


def depth_of(d: int) -> int:
    """Columns of a decoded row."""
    return cdiv(d, RUN) * RUN


class Words(NamedTuple):
    """A panel of keys as 16-bit integers, in pairs. A run's first half lies in a row's first half."""

    pairs: Pointer  # [key][step]
    crossed: Pointer  # [key]: the product of its two halves
    unit: Value  # the power of two that they count in; NaN if a key holds one


def halves_of(run: Value) -> list[Value]:
    """A run of i16, in the order in which `_integers` leaves a key's."""
    return [run.shuffle(i // 8 * 16 + i % 8 + first for i in range(RUN // 2)) for first in (0, 8)]


def _integers(codes: Value, powers: list[Value]) -> list[Value]:
    """The halves of a run of e4m3: each significand times the power for its exponent, over 16, rounded."""
    size = minimum(codes & 0x7F, codes & 7 | 8)  # a subnormal number lacks the leading bit
    size = (size.view("i16") << 3).view("i8")
    exponents = (codes.view("i16") >> 3).view("i8") & 15
    significands = interleaved(const(0, "i8", RUN), with_sign_of(size, codes))
    factors = interleaved(*(look_up(table, exponents) for table in powers))
    return [multiply_high(a.view("i16"), b.view("i16")) for a, b in zip(significands, factors, strict=True)]


class Keys:
    """A list of keys, each an address and a scale. The address of a key whose page is out of range is 0."""

    def __init__(
        self, cache: Array, scales: Array | None, table: Indices | None, dtype: torch.dtype, d: int,
        addresses: Pointer, factors: Pointer,
    ) -> None:  # fmt: skip
        self.cache, self.scales, self.table, self.dtype, self.d = cache, scales, table, dtype, d
        self.addresses, self.factors, self.count = addresses, factors, Var(0)

    def clear(self) -> None:
        self.count.value = 0

    def append(self, request: Value, start: Value, stop: Value) -> None:
        """A request's keys at these positions."""
        if self.table is None:
            self._append_run(self.cache.pointer, self.cache.strides[0], self.scales, start, stop - start)
            return
        (pages, page_size, _), position = self.cache.shape, Var(start)
        for _ in repeat(lambda: position.value < stop):
            page, offset = self.table[request, position.value // page_size], position.value % page_size
            count = minimum(page_size - offset, stop - position.value)
            for exists in branch((page >= 0) & (page < pages)):
                first = self.cache.at(page).pointer
                if not exists:
                    self._append_run(Pointer.at(const(0, "i64"), first.kind), 0, None, offset, count)
                elif self.dtype == FP8:
                    scales = Array((first + page_size * self.d).view("f32"), torch.float32, [page_size], [1])
                    self._append_run(first, self.d, scales, offset, count)
                else:
                    self._append_run(first, self.cache.strides[1], None, offset, count)
            position.value += count

    def _append_run(self, base: Pointer, stride: Index, scales: Array | None, first: Value, count: Value) -> None:
        lanes = unit().lanes
        for i in loop(0, count, lanes):
            numbers, at = const(range(lanes), "i64") + (first + i), self.count.value + i
            (self.addresses + at).store(base.address + numbers * (stride * self.dtype.itemsize))
            (self.factors + at).store(zeros() + 1.0 if scales is None else scales.read(first + i, count - i))
        self.count.value += count

    def slot_of(self, request: Value, position: Value) -> Value:
        """The result's entry for a key: its slot in a paged cache, or its position."""
        if self.table is None:
            return position
        page_size = self.cache.shape[1]
        return self.table[request, position // page_size] * page_size + position % page_size

    def prefetch(self, i: Index) -> None:
        address = self.addresses[minimum(i, self.count.value - 1)]
        for offset in range(0, min(self.d * self.dtype.itemsize, 8 * LINE), LINE):
            Pointer.at(address + offset, "i8").prefetch()

    def decode(self, first: Index, panel: Pointer) -> None:
        """A panel of keys as FP32, [key][depth]."""
        for i, row in self._rows(first):
            for start, count in vectors(self.d, RUN):
                (panel + (i * depth_of(self.d) + start)).store(row.read(start, count, RUN))

    def round(self, first: Index, panel: Pointer) -> Words:
        """A panel of FP8 keys as integers, scaled so that its largest exponent becomes the largest there is."""
        top, steps = Var(const(8, "i8", RUN)), depth_of(self.d) // 2
        for _, row in self._rows(first):
            for start, count in self._runs():
                top.value = maximum(row.read_stored(start, count, RUN) & 0x7F, top.value)
        largest = fold(top.value, maximum).to("i32")
        shift = 15 - (largest >> 3)
        powers = (const([1, *(2**e for e in range(15))], "i16") << shift.to("i16")).view("i8")
        tables = [powers.shuffle(range(byte, 32, 2)) for byte in (0, 1)]
        unit = where(largest == NAN_CODE, torch.nan, ((127 - 5 - shift) << 23).view("f32"))
        words = Words(panel.view("i32"), panel.view("i32") + PANEL * steps, unit)
        for i, row in self._rows(first):
            crossed = Var(const(0, "i32", RUN // 4))
            for start, count in self._runs():
                halves = _integers(row.read_stored(start, count, RUN), tables)
                for side, half in enumerate(halves):
                    (words.pairs + (i * steps + (side * steps // 2 + start // 4))).store(half.view("i32"))
                crossed.value += dot_pairs(*halves)
            words.crossed[i] = fold(crossed.value)
        return words

    def _runs(self) -> Iterator[tuple[Index, Index | None]]:
        if self.d <= 4 * RUN:
            return ((start, min(self.d - start, RUN)) for start in range(0, self.d, RUN))
        return vectors(self.d, RUN)

    def _rows(self, first: Index) -> Iterator[tuple[Value, Array]]:
        """A loop over those of a panel's keys that exist."""
        for i in loop(minimum(self.count.value - first, PANEL)):
            with when((address := self.addresses[i + first]) != 0, likely=True):
                start = Pointer.at(address, STORAGE[self.dtype])
                yield i, Array(start, self.dtype, self.cache.shape[-1:], self.cache.strides[-1:])
