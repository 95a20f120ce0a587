"""Activations as the CPU's products read them: FP32 rows padded with zeros, and the same rounded to 16-bit integers.

On x86, integer products are half again as quick as FP32's. Each 1 x 128 is scaled so that its sum with any weights
fits 32 bits. Rounding is dithered, so its errors add up like noise even where the values are alike. `is_drowned` then
tells whether that noise is too loud beside a result, as when an outlier meets only zeros.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from topkern._core.launch import cdiv
from topkern._ops.moe.formats import WeightFormat
from topkern._ops.moe.problem import BLOCK
from topkern._vector.arrays import Floats
from topkern._vector.control import Var, loop, when
from topkern._vector.maths import absolute, any_lane, clamp, fma, fold, intrinsic, maximum, minimum, where
from topkern._vector.scratch import Scratch
from topkern._vector.values import Index, Operand, Pointer, Value, const, unit

E4M3_STEPS = 32  # an e4m3 is rounded to a whole number of 1 / 32
MOST_STEPS = 32638  # so that an activation is also 256 times a signed byte, plus another
LARGEST_NIBBLE = 8
PADDING = 16  # words after each row, so that rows do not fall into the same sets of the cache
STRIP = 32  # rows whose results are judged together; a whole number of panels on every CPU
MOST_NOISE = 2e-3  # of a strip's results: about what rounding them to BF16 adds

RowOf = Callable[[Index], Value]  # from a token's place in an item to its row of the inputs


def input_scratch(shapes: Sequence[tuple[int, int]], rounded: bool) -> dict[str, Scratch]:
    """For inputs of these shapes, one at a time."""

    def words(in_block: int, padding: int) -> int:
        return max(rows * (cdiv(k, BLOCK) * in_block + padding) for rows, k in shapes)

    return {
        "values": Scratch("f32", words(BLOCK, PADDING)),
        "integers": Scratch("i32", rounded * words(BLOCK // 2, PADDING)),
        "steps": Scratch("f32", rounded * words(1, 0) + PADDING),
    }


class InputRows(NamedTuple):
    values: Pointer  # f32 [rows, k]
    integers: Pointer  # i32 [rows, k / 2]. For four-bit weights, columns j and j + 4 of each 8 share a word
    steps: Pointer  # f32 [rows, k / 128]: what the integer 1 stands for; not finite unless the values are
    k: Value
    rounded: Value  # whether the last two are filled
    weights: WeightFormat

    @property
    def blocks(self) -> Value:
        return (self.k + (BLOCK - 1)) // BLOCK

    def row(self, i: Index, block: Index = 0) -> Pointer:
        return self.values + ((self.blocks * BLOCK + PADDING) * i + block * BLOCK)

    def row_of_integers(self, i: Index, block: Index = 0) -> Pointer:
        return self.integers + ((self.blocks * (BLOCK // 2) + PADDING) * i + block * (BLOCK // 2))

    def step(self, i: Index, block: Index) -> Pointer:
        return self.steps + (self.blocks * i + block)

    def widen(self, i: Value, x: Floats, scales: Floats) -> None:
        x.copy_to(self.row(i), self.k)
        with when(scales.is_given):
            for c in loop(0, self.k, 32):
                (self.row(i) + c).store((self.row(i) + c).load(32) * scales.get(c // BLOCK))

    def finish(self, i: Value) -> None:
        """Once the k values of a row are written."""
        for c in loop(self.k, self.blocks * BLOCK):
            self.row(i)[c] = 0
        with when(self.rounded):
            for block in loop(self.blocks):
                self._round(i, block)

    def _round(self, i: Value, block: Value) -> None:
        lanes, largest_weight = max(unit().lanes, 8), 12 * 256 if self.weights.nibble else 448 * E4M3_STEPS
        sizes = [absolute((self.row(i, block) + c).load(lanes)) for c in range(0, BLOCK, lanes)]
        peak, total = (fold(functools.reduce(combine, sizes), combine) for combine in (maximum, operator.add))
        step = maximum(1e-30, maximum(peak * (1 / MOST_STEPS), total * (1 / (2**31 / largest_weight - 2 * BLOCK))))
        self.step(i, block).store(where(total == 0.0, 0.0, step))  # zeros make no noise
        with when(step < math.inf):
            for c in loop(0, BLOCK, lanes):
                column = (block * BLOCK + c).to("i32") + const(range(lanes), "i32")
                dither = (column * column * 0x9E3779B1).to("f32") * (0.99 / 2**32)
                whole = intrinsic("rint", fma((self.row(i, block) + c).load(lanes), 1.0 / step, dither))
                if self.weights.nibble:
                    whole = whole.shuffle(j // 8 * 8 + j % 8 // 2 + j % 2 * 4 for j in range(lanes))
                (self.row_of_integers(i, block).view("i16") + c).store(whole.to("i32").to("i16"))

    def is_drowned(self, i: Value, tops: Pointer, results: Pointer, rows: Value, useful: Sequence[Operand]) -> Value:
        """Whether a strip's results for row i must be taken again in FP32.

        For each run of columns with one scale, `tops` bounds the e4m3 weights that met the integers, or the scales of
        four-bit ones. Results count only up to the `useful` range, or huge ones that an activation flattens would hide
        the noise in the others.
        """
        group, lanes = self.weights.block_columns, max(unit().lanes, BLOCK // self.weights.block_columns)
        each, zero = BLOCK // group, const(0, "f32", lanes)
        noise, has_noise, signal = Var(zero), Var(zero), zero
        for block in loop(0, self.blocks, lanes // each):
            blocks = [j // each for j in range(lanes)]
            is_inside = const(blocks, "i32") < (self.blocks - block).to("i32")
            steps = where(is_inside, self.step(i, block).load(lanes // each).shuffle(blocks), 0.0)
            top = (tops + block * each).load(lanes)
            noise.value = fma(top * steps, top * steps, noise.value)
            has_noise.value += minimum(top, steps)  # their product may underflow
        for r in range(0, STRIP, lanes):
            y = where(const(range(r, r + lanes), "i32") < rows.to("i32"), (results + r).load(lanes), 0.0)
            y = fma(y, 0.0, clamp(y, *useful))  # infinity becomes NaN, which is not clear
            signal = fma(y, y, signal)
        # A dithered rounding has a variance of 1 / 6. Squares that overflow, or come near underflow, are not clear.
        largest = LARGEST_NIBBLE if self.weights.nibble else 1
        variance, power = fold(noise.value) * (largest**2 * group / 6), fold(signal)
        is_clear = (variance > 1e-30) & (power < math.inf) & (variance * rows.to("f32") < power * MOST_NOISE**2)
        return ~is_clear & any_lane(noise.value + has_noise.value != 0.0)
