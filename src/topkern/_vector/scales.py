"""The scale of a block of e4m3 values."""

from topkern._core.checks import FP32_MAX
from topkern._fp8 import FP8_MAX
from topkern._vector.arrays import Array, vectors
from topkern._vector.control import Var
from topkern._vector.maths import absolute, clamp, fma, fold, maximum, where, zeros
from topkern._vector.values import Index, Value


def finite_or_nan(x: Value) -> Value:
    """As `_fp8.finite_or_nan`."""
    return fma(x, 0.0, x)


def largest_magnitude(row: Array, first: Index, count: Index) -> Value:
    """Of the finite values."""
    largest = Var(zeros())
    for start, lanes in vectors(count):
        largest.value = maximum(absolute(finite_or_nan(row.read(first + start, lanes))), largest.value)
    return fold(largest.value, maximum)


def block_scale(largest: Value, pow2: Value) -> tuple[Value, Value]:
    """As `_fp8.block_scale`."""
    largest = clamp(largest, 1e-10, FP32_MAX)
    exponent = ((largest.view("i32") + 0x1FFFFF) >> 23) - 8
    scale, factor = ((x << 23).view("f32") for x in (exponent, 254 - exponent))
    return where(pow2, scale, largest * (1 / FP8_MAX)), where(pow2, factor, FP8_MAX / largest)
