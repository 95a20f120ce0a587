"""Four-bit weights on a CPU: the decoder, the scales, and the inner loop for a few tokens.

A byte shuffle looks each nibble up as a small integer. A 32-bit lane holds 8 neighbouring columns, which share a scale,
so their products are summed first and scaled once.
"""

import functools
import operator
from typing import NamedTuple

from topkern._ops.moe.cpu_inputs import STRIP, Inputs
from topkern._ops.moe.cpu_weights import Matrix, Workspace, word_columns
from topkern._ops.moe.problem import BLOCK
from topkern._vector import Pointer, Value, Var, absolute, fma, loop, maximum, repeat, unit, where, zeros
from topkern._vector.control import settle
from topkern._vector.maths import dot_pairs, look_up

_E2M1 = 0, 1, 2, 3, 4, 6, 8, 12


class Nibbles(NamedTuple):
    integers: tuple[int, ...]  # by nibble
    step: float  # what the integer 1 stands for

    def factor(self, in_integers: bool) -> float:
        """A weight over its scale and its decoded value."""
        return self.step / 256 if in_integers else self.step

    def __call__(self, words: Value, in_integers: bool) -> list[Value]:
        """Each word's 8 columns as floats, or as 4 pairs of i16: columns j and j + 4."""
        even, odd = (look_up(self.integers, x.view("i8") & 15) for x in (words, words.shift_in_zeros(4)))
        if in_integers:
            return [x.view("i16") << 8 for x in (even, odd)] + [x.view("i16") & 0xFF00 for x in (even, odd)]
        return [(x.view("i32") << shift >> 24).to("f32") for shift in (24, 16, 8, 0) for x in (even, odd)]


NIBBLES = {"e2m1": Nibbles((*_E2M1, *(-x for x in _E2M1)), 0.5), "int4": Nibbles(tuple(range(-8, 8)), 1.0)}


def decoder_of(w: Matrix) -> Nibbles:
    return NIBBLES[str(w.stored.nibble)]


def read_scales(w: Matrix, first: Value, row: Value, target: Pointer, tops: Pointer) -> None:
    """The scales of an item's row as FP32, then zeros. Its strip's `tops` rise to the largest weights they allow."""
    lanes, decode = unit().lanes, decoder_of(w)
    count = where(first + row < w.n, w.k // w.stored.block_columns, 0)
    for g in loop(count // lanes * lanes, w.groups, lanes):
        (target + g).store(zeros())
    w.scales.at(first + row).copy_to(target, count)
    largest, tops = max(map(abs, decode.integers)) * decode.step, tops + row // STRIP * w.scale_pitch
    for g in loop(0, count, lanes):
        (tops + g).store(maximum(absolute((target + g).load(lanes)) * largest, (tops + g).load(lanes)))


def arrange(x: Inputs, i: Value, packed: Pointer, place: Value, tokens: int, in_integers: bool) -> None:
    """A row into `packed`, which is [k / (8 * lanes), tokens, 4 pairs or 8 floats, lanes]."""
    lanes, words = unit().lanes, 4 if in_integers else 8
    row = x.row_of_pairs(i).view("f32") if in_integers else x.row(i)
    for c in loop(0, x.blocks * (BLOCK // 8 * words), words * lanes):
        for first in range(0, words, 4):
            for j, part in enumerate(word_columns([row + (c + words * lane + first) for lane in range(lanes)]), first):
                (packed + (c * tokens + (place * words + j) * lanes)).store(part)


def dot_products(
    w: Matrix, x: Inputs, sources: list[Value], first: Value, row: Value, gap: Value, streams: int, space: Workspace,
    in_integers: bool,
) -> list[list[Value]]:  # fmt: skip
    """For each stream's row and each token, a vector whose lanes add up to the product."""
    lanes, group, decode, words = unit().lanes, w.stored.block_columns, decoder_of(w), 4 if in_integers else 8
    scales = [space.scales + w.scale_pitch * stream for stream in range(streams)]
    for nth in loop(streams):
        read_scales(w, first, row + gap * nth, space.scales + w.scale_pitch * nth, space.tops)
    sums, done = [[Var(zeros()) for _ in sources] for _ in range(streams)], Var(0)
    for _ in repeat(lambda: done.value < w.blocks):
        start, stride, blocks = w.window(first + row, streams, gap, done.value, space.spare)
        for i in loop(blocks):
            block = done.value + i
            for stream, totals in enumerate(sums):
                at = start + (stride * stream + i * w.width)
                (at + space.ahead).prefetch(1)
                for c in range(0, BLOCK, 8 * lanes):
                    weights = decode((at + c // 2).view("i32").load(lanes), in_integers)
                    scale = (scales[stream] + (block * (BLOCK // group) + c // group)).load(8 * lanes // group)
                    scale = scale.shuffle(8 * lane // group for lane in range(lanes))
                    xs = space.staging + (block * (BLOCK // 8) + c // 8) * (words * len(sources))
                    for t, (source, total) in enumerate(zip(sources, totals, strict=True)):
                        parts = [(xs + (t * words + j) * lanes).load(lanes) for j in range(words)]
                        factor = scale * x.step(source, block).load() if in_integers else scale
                        total.value = fma(_lane_sums(weights, parts), factor, total.value)
                    settle(*totals)
        done.value += blocks
    return [[total.value for total in totals] for totals in sums]


def _lane_sums(weights: list[Value], xs: list[Value]) -> Value:
    pairs = zip(weights, xs, strict=True)
    if weights[0].is_float:
        return functools.reduce(lambda total, pair: fma(pair[0], pair[1], total), pairs, zeros())
    return functools.reduce(operator.add, [dot_pairs(w, x.view("i16")) for w, x in pairs]).to("f32")
