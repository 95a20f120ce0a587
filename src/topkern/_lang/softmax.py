"""The steps of a softmax that is computed in pieces."""

import triton
import triton.language as tl

from topkern._lang.basics import LOWEST

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
NEG_INF = tl.constexpr(float("-inf"))
FLOOR = tl.constexpr(-1e38)  # a finite first maximum keeps inf - inf out of blocks with no valid key
# Added to a logit in base 2, to lift small weights out of the subnormals of FP16 and e4m3. It is the FP32 number before
# 8: beside a logit of 1e8, whose last place is 16, a sum with 8 could round to 16, and 2 ** 16 overflows both formats.
LIFT = tl.constexpr(8 - 2**-21)


@triton.jit
def sink_share(lse: tl.tensor, sink: tl.tensor):
    """What is left for the keys beside a sink: sigmoid(lse - sink), and 0 where there is no key."""
    return tl.where(lse == NEG_INF, 0.0, 1 / (1 + tl.exp(sink - lse)))


@triton.jit
def merge_rows(
    values_ptr, lses_ptr, count: tl.tensor, values_stride: tl.tensor, lses_stride: tl.tensor, live: tl.tensor,
    PARTS: tl.constexpr,
):  # fmt: skip
    """Join `count` normalised results, PARTS at a time and in a fixed order. Returns (values, lse).

    `values_ptr` [rows, columns] and `lses_ptr` [rows] point into the first part, and `live` masks the values.
    A part whose lse is -inf may hold anything.
    """
    top, total = tl.full(lses_ptr.shape, LOWEST, tl.float32), tl.zeros(lses_ptr.shape, tl.float32)
    acc = tl.zeros(values_ptr.shape, tl.float32)
    for first in range(0, count, PARTS):
        part = first + tl.arange(0, PARTS).to(tl.int64)[:, None]
        lse = tl.load(lses_ptr[None, :] + part * lses_stride, part < count, other=NEG_INF).to(tl.float32)
        at = values_ptr[None, :, :] + part[:, :, None] * values_stride
        values = tl.load(at, (part < count)[:, :, None] & live[None, :, :], other=0.0).to(tl.float32)
        new_top = tl.maximum(top, tl.max(lse, 0))
        shrink, weight = tl.exp(top - new_top), tl.exp(lse - new_top[None, :])
        total = total * shrink + tl.sum(weight, 0)
        values = tl.where((lse == NEG_INF)[:, :, None], 0.0, values) * weight[:, :, None]
        acc = acc * shrink[:, None] + tl.sum(values, 0)
        top = new_top
    return acc * tl.where(total == 0, 0.0, 1 / total)[:, None], top + tl.log(total)


@triton.jit
def merge_parts(
    values_ptr, lses_ptr, count: tl.tensor, values_stride: tl.tensor, lses_stride: tl.tensor, live: tl.tensor,
    PARTS: tl.constexpr,
):  # fmt: skip
    """`merge_rows` for a single row: `values_ptr` and `live` are [columns], and `lses_ptr` is one pointer."""
    row_ptr = lses_ptr + tl.zeros([1], tl.int32)
    values, lse = merge_rows(values_ptr[None, :], row_ptr, count, values_stride, lses_stride, live[None, :], PARTS)
    return tl.reshape(values, values_ptr.shape), tl.sum(lse)
