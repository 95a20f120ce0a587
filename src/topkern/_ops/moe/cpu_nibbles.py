"""Four-bit weights as the CPU's products decode them. A byte shuffle looks each nibble up as a small integer."""

from typing import NamedTuple

from topkern._ops.moe.cpu_inputs import STRIP
from topkern._ops.moe.cpu_weights import Matrix
from topkern._ops.moe.formats import E8M0
from topkern._vector import Pointer, Value, unit
from topkern._vector.control import loop
from topkern._vector.maths import absolute, intrinsic, look_up_nibbles, maximum, where, zeros
from topkern._vector.scratch import LINE

_E2M1 = 0, 1, 2, 3, 4, 6, 8, 12
SCALES_AHEAD = 4  # rows


class Nibbles(NamedTuple):
    """Each method decodes a vector of 32-bit words, which hold 8 columns each."""

    integers: tuple[int, ...]  # by nibble
    step: float  # what the integer 1 stands for

    def as_bytes(self, words: Value, lift: int = 0) -> list[Value]:
        """The even columns, and the odd ones."""
        table = [x + lift for x in self.integers]
        return [look_up_nibbles(table, x.view("i8")).view("i32") for x in (words, words.shift_in_zeros(4))]

    def pairs(self, words: Value) -> list[Value]:
        """Columns j and j + 4, times 256."""
        both = [x.view("i16") for x in self.as_bytes(words)]
        return [x << 8 for x in both] + [x & 0xFF00 for x in both]

    def floats(self, words: Value) -> list[Value]:
        both = self.as_bytes(words)
        return [(x << shift >> 24).to("f32") for shift in (24, 16, 8, 0) for x in both]


NIBBLES = {"e2m1": Nibbles((*_E2M1, *(-x for x in _E2M1)), 0.5), "int4": Nibbles(tuple(range(-8, 8)), 1.0)}


def decoder_of(w: Matrix) -> Nibbles:
    return NIBBLES[str(w.stored.nibble)]


def read_scales(w: Matrix, first: Value, row: Value, target: Pointer, tops: Pointer) -> None:
    """The scales of an item's row as FP32, then zeros. They raise its strip's `tops`."""
    lanes, tops = unit().lanes, tops + row // STRIP * w.scale_pitch
    count, scales = where(first + row < w.n, w.k // w.stored.block_columns, 0), w.scales.at(first + row)
    for g in loop(count // lanes * lanes, w.groups, lanes):
        (target + g).store(zeros())
    later = w.scales.at(first + row + SCALES_AHEAD).raw
    for offset in loop(0, count * later.strides[0], maximum(later.strides[0], LINE)):
        (later.pointer + offset).prefetch(1)
    for g, scale in scales.pieces(count):
        (target + g).store(scale)
        raise_tops(tops + g, absolute(scale))


def least_top(w: Matrix) -> float:
    """Beside integers, the e8m0 scale 2 ** -127 may be read as zero. The noise of this top covers what that loses."""
    return 2.0**-95 if w.stored.nibble and E8M0 in w.stored.scale_dtypes else 0.0


def raise_tops(tops: Pointer, sizes: Value) -> None:
    """As integers: for `maximum`, LLVM would make a masked store, which is slow."""
    tops.view("i32").store(intrinsic("smax", sizes.view("i32"), tops.view("i32").load(sizes.lanes)))
