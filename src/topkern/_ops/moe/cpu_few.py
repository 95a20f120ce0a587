"""The CPU's product for a few tokens, which memory bounds. Weights are decoded in registers, and never stored.

The rows of an item are read as several long streams, since one core draws more from those than from a single one. The
tokens are first put in the decoder's order of columns, with the weights' block scales multiplied in. That leaves plain
dot products for the inner loop. Four-bit weights have theirs in cpu_packed.py.
"""

import functools
import math
import operator
from collections.abc import Callable

from topkern._core.checks import FP8
from topkern._ops.moe import cpu_packed
from topkern._ops.moe.cpu_inputs import Inputs
from topkern._ops.moe.cpu_weights import Decoder, Matrix, Workspace, has_nan, watch_for_nan
from topkern._ops.moe.problem import BLOCK
from topkern._vector import (
    Index,
    Pointer,
    Value,
    Var,
    clamp,
    const,
    fma,
    fold,
    loop,
    maximum,
    repeat,
    stack,
    sum_groups,
    unit,
    when,
    zeros,
)  # fmt: skip
from topkern._vector.control import settle

MOST_TOKENS = 4
LINE = 64  # bytes


def _tile(tokens: int) -> tuple[int, int]:
    """Streams, and sums for each of them and each token: enough in all to hide the latency of a multiply-add."""
    return ((4, 2), (4, 1), (2, 1), (2, 1))[tokens - 1] if unit().registers == 16 else (8 if tokens < 3 else 4, 1)


def multiply_few(
    w: Matrix, x: Inputs, source: Callable[[Index], Value], tokens: int, first: Value, height: Value, space: Workspace,
    in_integers: bool = False,
) -> None:  # fmt: skip
    """totals[t, r] = w[first + r] . x[source(t)], for an item's `height` rows. Integers are for four-bit weights."""
    lanes, (streams, _), totals = unit().lanes, _tile(tokens), space.totals
    if w.stored.nibble and unit().registers == 16:
        streams = 2  # arithmetic bounds these, and the decoder needs the registers
    factors, partial = stack("f32", tokens), stack("f32", tokens * BLOCK * lanes)
    for t in loop(tokens):
        if w.stored.nibble:
            cpu_packed.arrange(x, source(t), space.staging, t, tokens, in_integers)
            factors[t] = cpu_packed.decoder_of(w).step
        else:
            factors[t] = _pack(w, x.row(source(t)), first, space.staging + t * Decoder(w.dtype).width, tokens)
    gap = (height + (streams - 1)) // streams
    largest, sources = Var(const(0, "i8", 4 * lanes)), [source(t) for t in range(tokens)]
    for row in loop(gap):
        if w.stored.nibble:
            sums = cpu_packed.dot_products(w, x, sources, first, row, gap, streams, space, in_integers)
        else:
            sums = _dot_products(w, first + row, gap, tokens, space, largest)
        for stream, by_token in enumerate(sums):
            for token, total in enumerate(by_token):
                (partial + (row + gap * stream + token * BLOCK) * lanes).store(total)
    for t in loop(tokens):
        for r in loop(t * BLOCK, t * BLOCK + height, lanes):
            (y,) = sum_groups([(partial + (r + i) * lanes).load(lanes) for i in range(lanes)], lanes)
            (totals + r).store(y * factors[t])
    if w.dtype == FP8:
        with when(has_nan(largest), likely=False):
            _mark_nan(w, tokens, first, height, totals)


def _pack(w: Matrix, x: Pointer, first: Value, packed: Pointer, tokens: int) -> Value:
    """One token into `packed`, which is [k / width, tokens, width]. Returns the factor of its sums."""
    decode, lanes = Decoder(w.dtype), unit().lanes
    peak = Var(zeros("i32"))
    for block in loop(w.blocks):
        scale = w.scale(first, block)
        for c in loop(block * BLOCK, (block + 1) * BLOCK, decode.width):
            for i, part in enumerate(decode.arranged(x + c)):
                (packed + (c * tokens + i * lanes)).store(scaled := part * scale)
                peak.value = maximum(peak.value, scaled.view("i32") & 0x7FFFFFFF)
    if decode.factor < 2.0**64:
        return const(decode.factor, "f32")
    # Decoded weights are tiny, so the token is raised to about 2 ** 120, which may take two factors of FP32.
    half = clamp((247 - (fold(peak.value, maximum) >> 23)) >> 1, -3, 123)
    root = ((half + 127) << 23).view("f32")
    for c in loop(0, w.blocks * (BLOCK * tokens), decode.width * tokens):
        (packed + c).store((packed + c).load(decode.width) * root * root)
    return ((247 - half * 2) << 23).view("f32")


def _dot_products(w: Matrix, row: Value, gap: Value, tokens: int, space: Workspace, largest: Var) -> list[list[Value]]:
    """For each stream's row and each token, a vector whose lanes add up to the product."""
    decode, lanes, (streams, chains) = Decoder(w.dtype), unit().lanes, _tile(tokens)
    sums = [[[Var(zeros()) for _ in range(chains)] for _ in range(tokens)] for _ in range(streams)]
    per_line, block = LINE // w.dtype.itemsize, Var(0)
    for _ in repeat(lambda: block.value < w.blocks):
        start, stride, blocks = w.window(row, streams, gap, block.value, space.spare)
        first = space.staging + block.value * (BLOCK * tokens)
        for line in loop(0, blocks * BLOCK, per_line):
            starts = [start + (stride * stream + line) for stream in range(streams)]
            for at in starts:
                (at.view("i8") + space.ahead).prefetch(1)
            for c in range(0, per_line, decode.width):
                xs = first + (line + c) * tokens
                for at, by_token in zip(starts, sums, strict=True):
                    stored = (at + c).load(decode.width)
                    if w.dtype == FP8:
                        watch_for_nan(largest, stored)
                    for i, weights in enumerate(decode(stored)):
                        for t, totals in enumerate(by_token):
                            total = totals[i % chains]
                            total.value = fma(weights, (xs + (t * decode.width + i * lanes)).load(lanes), total.value)
                    settle(largest, *(total for totals in by_token for total in totals))
        block.value += blocks
    return [[functools.reduce(operator.add, (x.value for x in totals)) for totals in by_token] for by_token in sums]


def _mark_nan(w: Matrix, tokens: int, first: Value, height: Value, totals: Pointer) -> None:
    for row in loop(height):
        for c in loop(w.k):
            with when((w.place(first + row, c // BLOCK)[c % BLOCK * w.column_stride] & 0x7F) == 0x7F):
                for t in range(tokens):
                    totals[row + t * BLOCK] = math.nan
