"""The CPU's product for a few tokens, which memory bounds. Weights are decoded in registers, and never stored.

The rows of an item are read as a few long streams, since one core draws more from those than from a single one, and
each new stream starts slowly. The tokens are first put in the decoder's order of columns, which leaves plain dot
products for the inner loop, scaled once a block. Four-bit weights have their own, in cpu_packed.py.
"""

import functools
import itertools
import math
import operator
from typing import NamedTuple

from topkern._core.checks import FP8
from topkern._ops.moe.cpu_inputs import InputRows, RowOf
from topkern._ops.moe.cpu_weights import Decoder, Matrix, Workspace, has_nan, watch_for_nan
from topkern._ops.moe.problem import BLOCK
from topkern._vector.control import Cursor, Var, loop, repeat, settle, when
from topkern._vector.maths import clamp, fma, fold, maximum, sum_groups, zeros
from topkern._vector.scratch import LINE
from topkern._vector.tiles import Sums, empty_sums
from topkern._vector.values import Index, Pointer, Value, const, prefetches_twice, unit

MOST_TOKENS = 4
AHEAD = 10240  # bytes of prefetch by default, over all streams
AGAIN_AHEAD = 768  # bytes, for `prefetches_twice`


class _Tile(NamedTuple):
    """Enough sums are under way at once to hide the latency of a multiply-add."""

    streams: int
    chains: int  # sums for each stream and each token
    together: int  # streams that take turns register by register, where a core cannot look far enough ahead


def _tile(w: Matrix, tokens: int) -> _Tile:
    if w.dtype == FP8 and unit().registers == 16:  # arithmetic bounds it
        return _Tile(4 if tokens == 1 else 2, 2 if tokens < 3 else 1, 2 if tokens < 4 else 1)
    fitting = unit().registers // (4 if tokens < 3 else 8)
    return _Tile(min(4 if unit().is_zen else 8, unit().lanes, fitting), 2 if tokens == 1 else 1, 1)


def place_of(row: Value, token: Index, tokens: Index) -> Value:
    """In the totals of an item, which are [rows / 128, tokens, 128]."""
    return row + (row // BLOCK * (tokens - 1) + token) * BLOCK


def multiply_few(
    w: Matrix, x: InputRows, source: RowOf, tokens: int, first: Value, height: Value, space: Workspace
) -> None:
    """The total of (r, t) is w[first + r] . x[source(t)], for `height` rows."""
    lanes, streams = unit().lanes, _tile(w, tokens).streams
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
    decode, lanes, (streams, chains, together) = Decoder(w.dtype), unit().lanes, _tile(w, tokens)
    sums = empty_sums(streams, tokens)
    scales = [space.scales + (row + gap * stream) // BLOCK * w.blocks * tokens for stream in range(streams)]
    span = BLOCK // max(w.dtype.itemsize // 2, 1)  # FP32's whole block would be a long burst of prefetches
    asks_twice = prefetches_twice() and w.dtype != FP8  # decoding FP8 leaves no time for it

    def add_register(at: Pointer, xs: Pointer, c: int, parts: Sums) -> None:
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

    def add_span(rows: dict[int, Pointer], xs: Pointer, block: Value) -> None:
        parts = {s: [[Var(const(-0.0, "f32", lanes)) for _ in range(chains)] for _ in range(tokens)] for s in rows}
        for c, (stream, at) in itertools.product(range(0, span, decode.width), rows.items()):
            add_register(at, xs, c, parts[stream])
        for stream in rows:
            for t, (total, by_chain) in enumerate(zip(sums[stream], parts[stream], strict=True)):
                scale = scales[stream][block * tokens + t] if w.stored.is_scaled else 1.0
                total.value = fma(functools.reduce(operator.add, (x.value for x in by_chain)), scale, total.value)
            settle(*sums[stream], always=asks_twice)

    done = Var(0)
    for _ in repeat(lambda: done.value < w.blocks):
        start, stride, blocks = w.window(first + row, streams, gap, done.value, space.spare)
        arranged = Cursor(space.staging + done.value * (BLOCK * tokens))
        for c in loop(0, blocks * BLOCK, span):
            xs = arranged.take(span * tokens)
            for some in (range(stream, stream + together) for stream in range(0, streams, together)):
                add_span({stream: start + (stride * stream + c) for stream in some}, xs, done.value + c // BLOCK)
        done.value += blocks
    return [[total.value for total in totals] for totals in sums]


def _mark_nan(w: Matrix, tokens: int, first: Value, height: Value, totals: Pointer) -> None:
    for row in loop(height):
        for c in loop(w.k):
            with when((w.place(first + row, c // BLOCK)[c % BLOCK * w.column_stride] & 0x7F) == 0x7F):
                for t in range(tokens):
                    totals[place_of(row, t, tokens)] = math.nan
