"""The CPU's product for a few tokens, which memory bounds. Weights are decoded in registers, and never stored.

The rows of an item are read as a few long streams, since one core draws more from those than from a single one, and
each new stream starts slowly. The tokens are first put in the decoder's order of columns, which leaves plain dot
products for the inner loop, scaled once a block. Four-bit weights have their own, in cpu_packed.py.
"""

import functools
import itertools
import math
import operator

from topkern._core.checks import FP8
from topkern._ops.moe.cpu_inputs import InputRows, RowOf
from topkern._ops.moe.cpu_weights import Decoder, Matrix, Workspace, has_nan, watch_for_nan
from topkern._ops.moe.problem import BLOCK
from topkern._vector.control import Var, loop, repeat, settle, when
from topkern._vector.maths import clamp, fma, fold, maximum, sum_groups, zeros
from topkern._vector.scratch import LINE
from topkern._vector.tiles import empty_sums
from topkern._vector.values import Index, Pointer, Value, const, unit

MOST_TOKENS = 4
AHEAD = 10240  # bytes of prefetch by default, over all streams
AGAIN_AHEAD = 768  # bytes; AMD's cores drop a prefetch that finds their queue full, so a second fills the holes


def _tile(tokens: int) -> tuple[int, int]:
    """Streams, and sums for each of them and each token: enough in all to hide the latency of a multiply-add."""
    streams, registers = 4 if unit().is_zen else 8, 4 if tokens < 3 else 8  # for each stream
    return min(streams, unit().lanes, unit().registers // registers), 2 if tokens == 1 else 1


def place_of(row: Value, token: Index, tokens: Index) -> Value:
    """In the totals of an item, which are [rows / 128, tokens, 128]."""
    return row + (row // BLOCK * (tokens - 1) + token) * BLOCK


def multiply_few(
    w: Matrix, x: InputRows, source: RowOf, tokens: int, first: Value, height: Value, space: Workspace
) -> None:
    """The total of (r, t) is w[first + r] . x[source(t)], for `height` rows."""
    lanes, (streams, _) = unit().lanes, _tile(tokens)
    gap = (height + (streams - 1)) // streams
    for t in loop(tokens):
        factor = _arrange(w, x.row(source(t)), space.staging + t * Decoder(w.dtype).width, tokens)
        if w.stored.is_scaled:
            _stage_scales(w, first, height, factor, space.scales + t, tokens)
    largest = Var(const(0, "i8", 4 * lanes))
    for row in loop(gap):
        sums = _dot_products(w, first, row, gap, tokens, space, largest)
        for token, by_stream in enumerate(zip(*sums, strict=True)):
            (y,) = sum_groups(by_stream, lanes)
            for stream in range(streams):
                space.totals[place_of(row + gap * stream, token, tokens)] = y.lane(stream)
    if w.dtype == FP8:
        with when(has_nan(largest), likely=False):
            _mark_nan(w, tokens, first, height, space.totals)


def _arrange(w: Matrix, x: Pointer, packed: Pointer, tokens: int) -> Value:
    """One token into `packed`, which is [k / width, tokens, width]. Returns the factor of its sums."""
    decode, lanes = Decoder(w.dtype), unit().lanes
    peak = Var(zeros("i32"))
    for c in loop(0, w.blocks * BLOCK, decode.width):
        for i, part in enumerate(decode.arranged(x + c)):
            (packed + (c * tokens + i * lanes)).store(part)
            peak.value = maximum(peak.value, part.view("i32") & 0x7FFFFFFF)
    if not w.stored.is_scaled:
        return const(1.0, "f32")
    # The token's largest value is brought to about the decoder's factor, which may take two factors of FP32.
    exponent = 127 + int(math.log2(decode.factor))
    half = clamp((exponent - (fold(peak.value, maximum) >> 23)) >> 1, (exponent - 253) // 2, exponent // 2)
    root = ((half + 127) << 23).view("f32")
    for c in loop(0, w.blocks * (BLOCK * tokens), decode.width * tokens):
        (packed + c).store((packed + c).load(decode.width) * root * root)
    return ((exponent - half * 2) << 23).view("f32")


def _stage_scales(w: Matrix, first: Value, height: Value, factor: Value, scales: Pointer, tokens: int) -> None:
    """An item's block scales times one token's factor, into [rows / 128, blocks, tokens]."""
    for row in loop(0, height, BLOCK):
        for block in loop(w.blocks):
            scales[(row // BLOCK * w.blocks + block) * tokens] = w.scale(first + row, block) * factor


def _dot_products(
    w: Matrix, first: Value, row: Value, gap: Value, tokens: int, space: Workspace, largest: Var
) -> list[list[Value]]:
    """For each stream's row and each token, a vector whose lanes add up to the product."""
    decode, lanes, (streams, chains) = Decoder(w.dtype), unit().lanes, _tile(tokens)
    sums = empty_sums(streams, tokens)
    scales = [space.scales + (row + gap * stream) // BLOCK * w.blocks * tokens for stream in range(streams)]
    span = BLOCK // max(w.dtype.itemsize // 2, 1)  # FP32's whole block would be a long burst of prefetches
    asks_twice = unit().is_zen and w.dtype != FP8  # decoding FP8 leaves no time for it

    def span_of(at: Pointer, xs: Pointer) -> list[Value]:
        parts = [[Var(const(-0.0, "f32", lanes)) for _ in range(chains)] for _ in range(tokens)]
        for c in range(0, span, decode.width):
            if c * w.dtype.itemsize % LINE == 0:
                if asks_twice:
                    ((at + c).view("i8") + AGAIN_AHEAD).prefetch(1)
                ((at + c).view("i8") + space.ahead // streams).prefetch(1)
            stored = (at + c).load(decode.width)
            if w.dtype == FP8:
                watch_for_nan(largest, stored)
            for i, weights in enumerate(decode(stored), c // lanes):
                for t, by_chain in enumerate(parts):
                    x = (xs + (c * (tokens - 1) + t * decode.width + i * lanes)).load(lanes)
                    by_chain[i % chains].value = fma(weights, x, by_chain[i % chains].value)
            settle(largest, *itertools.chain(*parts))
        return [functools.reduce(operator.add, (part.value for part in by_chain)) for by_chain in parts]

    done = Var(0)
    for _ in repeat(lambda: done.value < w.blocks):
        start, stride, blocks = w.window(first + row, streams, gap, done.value, space.spare)
        for c in loop(0, blocks * BLOCK, span):
            column = (done.value * BLOCK + c) * tokens
            for stream, totals in enumerate(sums):
                for t, part in enumerate(span_of(start + (stride * stream + c), space.staging + column)):
                    scale = scales[stream][column // BLOCK + t] if w.stored.is_scaled else 1.0
                    totals[t].value = fma(part, scale, totals[t].value)
                if asks_twice:
                    settle(*totals, always=True)
        done.value += blocks
    return [[total.value for total in totals] for totals in sums]


def _mark_nan(w: Matrix, tokens: int, first: Value, height: Value, totals: Pointer) -> None:
    for row in loop(height):
        for c in loop(w.k):
            with when((w.place(first + row, c // BLOCK)[c % BLOCK * w.column_stride] & 0x7F) == 0x7F):
                for t in range(tokens):
                    totals[place_of(row, t, tokens)] = math.nan
