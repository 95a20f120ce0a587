"""Activations as the CPU's products read them: FP32 rows padded with zeros, and the same rounded to 16-bit integers.

On x86, integer products are half again as quick as FP32's. Each 1 x 128 is scaled so that its sum with any weights
fits 32 bits. One in which that leaves most values under 8 bits, as beside a large outlier, is marked for FP32.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from topkern._core.launch import cdiv
from topkern._ops.moe.problem import BLOCK
from topkern._vector import Index, Pointer, Scratch, Value, absolute, fold, loop, maximum, minimum, unit, when, where
from topkern._vector.maths import intrinsic

WEIGHT_STEPS = 32  # a weight is rounded to a whole number of 1 / 32, so 448 becomes 14336
MOST_SUM = 149_000  # of a block's magnitudes; below 2 ** 31 / 14336, with room for the rounding
LEAST_STEPS = 256
PADDING = 16  # words after each row, so that rows do not fall into the same sets of the cache


def enough_of(columns: Value) -> Value:
    """How many of a block's values must be large, for its rounding to count as harmless."""
    return (columns * 3 + 7) // 8


def input_scratch(shapes: Sequence[tuple[int, int]], rounded: bool) -> dict[str, Scratch]:
    """For inputs of these shapes, one at a time."""

    def words(in_block: int, padding: int) -> int:
        return max(rows * (cdiv(k, BLOCK) * in_block + padding) for rows, k in shapes)

    return {
        "values": Scratch("f32", words(BLOCK, PADDING)),
        "pairs": Scratch("i32", rounded * words(BLOCK // 2, PADDING)),
        "steps": Scratch("f32", rounded * words(1, 0)),
    }


class Inputs(NamedTuple):
    values: Pointer  # f32 [rows, k]
    pairs: Pointer  # i32 [rows, k / 2]
    steps: Pointer  # f32 [rows, k / 128]: what the integer 1 stands for, or 0 where only FP32 will do
    k: Value
    rounded: Value  # whether the last two are filled

    @property
    def blocks(self) -> Value:
        return (self.k + (BLOCK - 1)) // BLOCK

    def row(self, i: Index, block: Index = 0) -> Pointer:
        return self.values + ((self.blocks * BLOCK + PADDING) * i + block * BLOCK)

    def row_of_pairs(self, i: Index, block: Index) -> Pointer:
        return self.pairs + ((self.blocks * (BLOCK // 2) + PADDING) * i + block * (BLOCK // 2))

    def step(self, i: Index, block: Index) -> Pointer:
        return self.steps + (self.blocks * i + block)

    def finish(self, i: Value) -> None:
        """Once the k values of a row are written."""
        for c in loop(self.k, self.blocks * BLOCK):
            self.row(i)[c] = 0
        with when(self.rounded):
            for block in loop(self.blocks):
                self._round(i, block)

    def _round(self, i: Value, block: Value) -> None:
        lanes = unit().lanes
        values = [(self.row(i, block) + c).load(lanes) for c in range(0, BLOCK, lanes)]
        sizes = [absolute(x) for x in values]
        peak, total = (fold(functools.reduce(combine, sizes), combine) for combine in (maximum, operator.add))
        step = maximum(peak * (1 / 32767), total * (1 / MOST_SUM))  # NaN if any value is
        large = fold(functools.reduce(operator.add, [(x >= step * LEAST_STEPS).to("i32") for x in sizes]))
        is_harmless = (large >= enough_of(minimum(self.k - block * BLOCK, BLOCK))) & (step > 1e-20) & (step < 1e20)
        self.step(i, block).store(where(is_harmless, step, 0.0))
        with when(is_harmless):
            for j, x in enumerate(values):
                whole = intrinsic("rint", x * (1.0 / step)).to("i32").to("i16")
                (self.row_of_pairs(i, block).view("i16") + j * lanes).store(whole)
