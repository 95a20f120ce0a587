"""The scales of four-bit weights on a CPU, and their *tops*: a strip's largest, for `InputRows.is_drowned`."""

import functools
from typing import NamedTuple

import torch

from topkern._ops.moe.cpu_inputs import STRIP
from topkern._ops.moe.cpu_weights import Matrix
from topkern._ops.moe.formats import E8M0
from topkern._vector import Pointer, Value, const, from_storage, unit
from topkern._vector.control import loop
from topkern._vector.maths import absolute, intrinsic, maximum, where, zeros
from topkern._vector.scratch import LINE

SCALES_AHEAD = 4  # rows


def scale_dtype(w: Matrix) -> torch.dtype:
    """Scales of one byte can be read where they lie. Others, whose dtype is not compiled in, are widened first."""
    return dtype if (dtype := w.stored.scale_dtypes[-1]).itemsize == 1 else torch.float32


def read_scales(w: Matrix, first: Value, row: Value, target: Pointer, tops: Pointer) -> None:
    """The scales of an item's row as FP32, then zeros. They raise its strip's `tops`."""
    lanes, tops = unit().lanes, tops + row // STRIP * w.scale_pitch
    count, scales = where(first + row < w.n, w.scale_count, 0), w.scales.at(first + row)
    for g in loop(count // lanes * lanes, w.groups, lanes):
        (target + g).store(zeros())
    later = w.scales.at(first + row + SCALES_AHEAD).raw
    for offset in loop(0, count * later.strides[0], maximum(later.strides[0], LINE)):
        (later.pointer + offset).prefetch(1)
    for g, scale in scales.pieces(count):
        (target + g).store(scale)
        _raise_tops(tops + g, scale)


def least_top(w: Matrix) -> float:
    """Beside integers, the e8m0 scale 2 ** -127 may be read as zero. The noise of this top covers what that loses."""
    return 2.0**-95 if w.stored.nibble and E8M0 in w.stored.scale_dtypes else 0.0


def _raise_tops(tops: Pointer, scales: Value) -> None:
    """As integers: for `maximum`, LLVM would make a masked store, which is slow."""
    tops.view("i32").store(intrinsic("smax", absolute(scales).view("i32"), tops.view("i32").load(scales.lanes)))


class TopCodes(NamedTuple):
    """Tops of one-byte scales, kept as bytes until an item ends, since a register then holds four times as many."""

    w: Matrix
    memory: Pointer  # `scale_pitch` words for each strip, whose bytes are its codes
    strips: Value

    def _of(self, strip: Value) -> Pointer:
        return (self.memory + strip * self.w.scale_pitch).view("i8")

    def clear(self) -> None:
        for i in loop(0, self.strips * self.w.scale_pitch, unit().lanes):
            (self.memory + i).store(zeros())

    def include(self, rows_by_strip: list[tuple[Value, list[Pointer]]]) -> None:
        """Each row is read in whole registers."""
        width = 4 * unit().lanes
        for g in loop(0, self.w.scale_count, width):
            for strip, rows in rows_by_strip:
                top, codes = self._of(strip) + g, [(row + g).load(width) for row in rows]
                sizes = codes if scale_dtype(self.w) == E8M0 else [code & 0x7F for code in codes]
                top.store(functools.reduce(functools.partial(intrinsic, "umax"), sizes, top.load(width)))

    def widen_into(self, tops: Pointer) -> None:
        w, lanes = self.w, unit().lanes
        for strip in loop(self.strips):
            for g in loop(0, w.scale_count, lanes):
                sizes = from_storage((self._of(strip) + g).load(lanes), scale_dtype(w))
                is_inside = const(range(lanes), "i32") < (w.scale_count - g).to("i32")
                _raise_tops(tops + (strip * w.scale_pitch + g), where(is_inside, sizes, 0.0))
