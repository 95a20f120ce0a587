"""Four-bit weights on a CPU: the decoder, the scales, and the inner loop for a few tokens.

A *span* has as many groups of columns, each with one scale, as a register has lanes. Its words are dealt out so that
each group's sum ends in one lane, and is scaled once. A byte shuffle looks each nibble up as a small integer. Rounded
tokens meet the weights as two planes of bytes.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch

from topkern._core.launch import cdiv
from topkern._ops.moe.cpu_inputs import STRIP, InputRows
from topkern._ops.moe.cpu_weights import Matrix, Workspace
from topkern._ops.moe.formats import E8M0
from topkern._ops.moe.problem import BLOCK
from topkern._vector import Pointer, Value, const, unit
from topkern._vector.byte_sums import ByteSums
from topkern._vector.control import Var, loop, repeat, settle, stack, when
from topkern._vector.floats import from_storage, power_of_two
from topkern._vector.maths import (
    absolute,
    dot_pairs,
    fma,
    intrinsic,
    look_up_nibbles,
    maximum,
    minimum,
    narrowed,
    where,
    zeros,
)
from topkern._vector.scratch import LINE
from topkern._vector.tiles import empty_sums

_E2M1 = 0, 1, 2, 3, 4, 6, 8, 12
AHEAD = 10240  # bytes of prefetch, over all streams; as a constant it takes no registers
SCALES_AHEAD = 4  # rows
LIFT = 12  # makes every decoded weight an unsigned byte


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
        _raise_tops(tops + g, scale)


def _raise_tops(tops: Pointer, scales: Value) -> None:
    """As integers: for `maximum`, LLVM would make a masked store, which is slow."""
    tops.view("i32").store(intrinsic("smax", absolute(scales).view("i32"), tops.view("i32").load(scales.lanes)))


def _in_spans(w: Matrix) -> Matrix:
    columns = unit().lanes * w.stored.block_columns
    return w._replace(columns=columns, block_stride=w.column_stride * (columns // 2))


def _halves(tokens: int, in_integers: bool) -> int:
    """One token is quickest with the last round of dealing left out: each half of a span then has sums of its own."""
    return 2 if in_integers and tokens == 1 and unit().lanes == 16 and unit().has("avx512vnni") else 1


def _dealt(span: Pointer, w: Matrix, halves: int) -> list[Value]:
    """A span's words, in vectors whose lanes belong to the groups of `_group_of_lanes`, or to the halves in turn."""
    lanes, count = unit().lanes, w.stored.block_columns // 8
    vectors = [(span.view("f32") + i * lanes).load(lanes) for i in range(count)]
    evens = [i // 4 * 4 + i % 2 * 2 + i % 4 // 2 * lanes for i in range(lanes)]  # within 16 bytes, where it is cheap
    for _ in range(count // 2 + 1 - halves):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [a.shuffle((i + odd for i in evens), b) for odd in (0, 1) for a, b in pairs]
    return [x.view("i32") for x in vectors]


def _group_of_lanes(w: Matrix) -> list[int]:
    lanes, together = unit().lanes, 32 // w.stored.block_columns  # groups in 16 bytes
    return [(i % 4 // together * lanes // 4 + i // 4) * together + i % together for i in range(lanes)]


def _parts(x: InputRows, i: Value, block: Value, start: Value, in_integers: bool) -> list[Value]:
    """For each of 8 words of weights: its 8 columns, or the high and then the low bytes of its even and odd ones."""
    if not in_integers:
        return (x.row(i, block) + start).load(64).shuffle(8 * word + c for c in range(8) for word in range(8)).split(8)
    whole = (x.row_of_integers(i, block).view("i16") + start).load(64)
    order = [8 * word + c for places in ((0, 4, 1, 5), (2, 6, 3, 7)) for word in range(8) for c in places]
    return [part for plane in (whole + 128 >> 8, whole) for part in plane.to("i8").shuffle(order).view("f32").split(8)]


def arrange(w: Matrix, x: InputRows, i: Value, packed: Pointer, place: Value, tokens: int, in_integers: bool) -> None:
    """A row into `packed`, which is [spans, tokens, columns] words, in the order in which `_span_sums` reads it.

    Integers are followed by the start of each plane's sums, which undoes the weights' lift, and by each lane's step.
    """
    w, lanes, parts = _in_spans(w), unit().lanes, 4 if in_integers else 8
    words, steps, halves = stack("f32", w.columns), stack("f32", lanes), _halves(tokens, in_integers)
    for span in loop(w.blocks):
        for c in loop(0, w.columns, 64):
            column = span * w.columns + c
            block, is_inside = minimum(column // BLOCK, x.blocks - 1), column < w.k
            for j, part in enumerate(_parts(x, i, block, column % BLOCK, in_integers)):
                (words + (j * w.columns + c) // 8).store(where(is_inside, part, 0.0))
            if in_integers:
                step = where(is_inside, x.step(i, block).load(), 0.0)
                (steps + c // w.stored.block_columns).store(step.splat(64 // w.stored.block_columns))
        vectors = [part for j in range(parts) for part in _dealt(words + j * w.columns // 8, w, halves)]
        if in_integers:
            for plane in (vectors[: len(vectors) // 2], vectors[len(vectors) // 2 :]):
                lifted = [ByteSums() for _ in range(halves)]
                for nth, part in enumerate(plane):
                    lifted[nth % halves].add(const(LIFT, "i8", 4 * lanes).view("i32"), part)
                vectors += [(-total.value).view("i32") for total in lifted]
            vectors.append(steps.load(lanes).shuffle(_group_of_lanes(w)).view("i32"))
        for j, part in enumerate(vectors):
            (packed.view("i32") + ((span * tokens + place) * w.columns + j * lanes)).store(part)


def _vector_of(x: Pointer, nth: int) -> Value:
    return (x + nth * unit().lanes).load(unit().lanes)


def _span_sums(
    w: Matrix, span: Pointer, xs: list[Pointer], load: Callable[[Pointer, int], Value], in_integers: bool
) -> list[Value]:
    """For each token, the unscaled product of each group. `load` reads the tokens' values."""
    decode, lanes, halves = decoder_of(w), unit().lanes, _halves(len(xs), in_integers)
    dealt = _dealt(span, w, halves)

    def arranged(x: Pointer, part: int, nth: int) -> Value:
        return (load if part < 4 else _vector_of)(x, part * len(dealt) + nth)

    if not in_integers:
        (x,), sums = xs, [Var(const(-0.0, "f32", lanes)) for _ in dealt]
        for nth, (words, total) in enumerate(zip(dealt, sums, strict=True)):
            for c, column in enumerate(decode.floats(words)):
                total.value = fma(column, arranged(x, c, nth), total.value)
            settle(total)
        return [functools.reduce(operator.add, (total.value for total in sums))]
    planes = [[ByteSums(arranged(x, 4, i).view("i32")) for i in range(2 * halves)] for x in xs]
    for nth, words in enumerate(dealt):
        for odd, weights in enumerate(decode.as_bytes(words, LIFT)):
            for x, of_token in zip(xs, planes, strict=True):
                for plane, total in enumerate(of_token[nth % halves :: halves]):
                    total.add(weights, arranged(x, 2 * plane + odd, nth).view("i32"))
            settle(*itertools.chain(*planes))
    wholes = [_totals(of_token[:halves], 256) + _totals(of_token[halves:], 1) for of_token in planes]
    return [whole.to("f32") * arranged(x, 4, 2 * halves) for x, whole in zip(xs, wholes, strict=True)]


def _totals(halves: list[ByteSums], factor: int) -> Value:
    """A lane of a half has at most 16 columns, so its sum fits 16 bits."""
    if len(halves) == 1:
        return halves[0].totals(factor)
    return dot_pairs(narrowed(*(half.value for half in halves)), const(factor, "i16", 2 * unit().lanes))


def _scale_dtype(w: Matrix) -> torch.dtype:
    """Scales of one byte are read where they lie. Others, whose dtype is not compiled in, are widened first."""
    return dtype if (dtype := w.stored.scale_dtypes[-1]).itemsize == 1 else torch.float32


def _scale_rows(w: Matrix, first: Value, rows: list[Value], gap: Value, space: Workspace) -> tuple[Pointer, Value]:
    """The start and the stride of the streams' scales, in `_scale_dtype`, and readable to the end of the last span."""
    if _scale_dtype(w) == torch.float32:
        for nth, row in enumerate(rows):
            read_scales(w, first, row, space.scales + w.scale_pitch * nth, space.tops)
        return space.scales, w.scale_pitch
    stored, copy = w.scales.at(first + rows[0]).raw, space.scales.view("i8")
    row_stride, step, *_ = w.scales.raw.strides
    start, stride = Var(stored.pointer.address), Var(gap * row_stride)
    for g in loop(0, w.k // w.stored.block_columns, LINE):
        for nth in range(len(rows)):
            (stored.pointer + (stride.value * nth + row_stride * SCALES_AHEAD + g)).prefetch(1)
    with when(((w.n - 1 - (first + rows[-1])) * row_stride < unit().lanes) | (step != 1), likely=False):
        for stream in loop(len(rows)):
            for g in loop(w.k // w.stored.block_columns):
                copy[w.scale_pitch * stream + g] = 0
                with when(first + rows[0] + gap * stream < w.n):
                    copy[w.scale_pitch * stream + g] = stored.at(g).pointer[stride.value * stream]
        start.value, stride.value = copy.address, w.scale_pitch
    return Pointer.at(start.value, "i8"), stride.value


def _scales_of_span(w: Matrix, row: Pointer, group: Value, tops: Pointer, in_integers: bool) -> Value:
    lanes, dtype = unit().lanes, _scale_dtype(w)
    stored = (row + group).load(lanes)
    if dtype == torch.float32:
        return stored.shuffle(_group_of_lanes(w))
    # An infinite result of integers is taken again in FP32, so only that code must turn 255 into NaN.
    scales = power_of_two(stored) if in_integers and dtype == E8M0 else from_storage(stored, dtype)
    is_inside = const(range(lanes), "i32") < (w.k // w.stored.block_columns - group).to("i32")
    scales = where(is_inside, scales.view("i32"), 0).view("f32")
    if in_integers:
        _raise_tops(tops + group, scales)
    return scales.shuffle(_group_of_lanes(w))


def dot_products(
    w: Matrix, tokens: int, first: Value, row: Value, gap: Value, streams: int, space: Workspace, in_integers: bool
) -> list[list[Value]]:
    """For each stream's row and each token, a vector whose lanes add up to the product."""
    spans, done, ahead = _in_spans(w), Var(0), AHEAD // streams
    rows, sums = [row + gap * nth for nth in range(streams)], empty_sums(streams, tokens)
    scales, scale_stride = _scale_rows(w, first, rows, gap, space)
    is_held = in_integers and tokens == 1 and unit().registers == 32  # the streams share each load of the token
    for _ in repeat(lambda: done.value < spans.blocks):
        start, stride, count = spans.window(first + row, streams, gap, done.value, space.spare)
        for i in loop(count):
            span, group = start + i * spans.width, (done.value + i) * unit().lanes
            xs = [space.staging + ((done.value + i) * tokens + t) * spans.columns for t in range(tokens)]
            load = functools.cache(_vector_of) if is_held else _vector_of
            # Memory is quicker when neighbouring requests belong to different streams.
            lines = itertools.product(range(0, spans.width, LINE), range(streams))
            for nth, totals in enumerate(sums):
                for line, stream in itertools.islice(lines, cdiv(spans.width, LINE)):
                    (span + (stride * stream + ahead + line)).prefetch(1)
                tops = space.tops + rows[nth] // STRIP * w.scale_pitch
                parts = _span_sums(w, span + stride * nth, xs, load, in_integers)
                scale = _scales_of_span(w, scales + scale_stride * nth, group, tops, in_integers)
                for total, part in zip(totals, parts, strict=True):
                    total.value = fma(part, scale, total.value)
        done.value += count
    return [[total.value * decoder_of(w).step for total in totals] for totals in sums]
