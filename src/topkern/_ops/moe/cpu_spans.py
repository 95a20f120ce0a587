"""The arithmetic of four-bit weights and a few tokens on a CPU.

A *span* has as many groups of columns, each with one scale, as a register has lanes. Its words are dealt out so that
each group's sum ends in one lane, and is scaled once. Rounded tokens meet the weights as two planes of bytes.
"""

import functools
import itertools
import operator
from collections.abc import Callable

import torch

from topkern._ops.moe.cpu_inputs import InputRows
from topkern._ops.moe.cpu_nibbles import decoder_of
from topkern._ops.moe.cpu_weights import Matrix
from topkern._ops.moe.formats import E8M0
from topkern._ops.moe.problem import BLOCK
from topkern._vector import Pointer, Value, const, unit
from topkern._vector.byte_sums import ByteSums
from topkern._vector.control import Var, loop, settle, stack
from topkern._vector.floats import from_storage
from topkern._vector.maths import dot_pairs, fma, minimum, narrowed, where

LIFT = 12  # makes every decoded weight an unsigned byte


def in_spans(w: Matrix) -> Matrix:
    columns = unit().lanes * w.stored.block_columns
    return w._replace(columns=columns, block_stride=w.column_stride * (columns // 2))


def _halves(tokens: int, in_integers: bool) -> int:
    """One token is quickest with the last round of dealing left out: each half of a span then has sums of its own."""
    return 2 if in_integers and tokens == 1 and unit().lanes == 16 and unit().has("avx512vnni") else 1


def _dealt(span: Pointer, w: Matrix, halves: int) -> list[Value]:
    """A span's words, in vectors whose lanes belong to the groups of `group_of_lanes`, or to the halves in turn."""
    lanes, count = unit().lanes, w.stored.block_columns // 8
    vectors = [(span.view("f32") + i * lanes).load(lanes) for i in range(count)]
    evens = [i // 4 * 4 + i % 2 * 2 + i % 4 // 2 * lanes for i in range(lanes)]  # within 16 bytes, where it is cheap
    for _ in range(count // 2 + 1 - halves):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [a.shuffle((i + odd for i in evens), b) for odd in (0, 1) for a, b in pairs]
    return [x.view("i32") for x in vectors]


def group_of_lanes(w: Matrix) -> list[int]:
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
    """A row into `packed`, which is [spans, tokens, columns] words, in the order in which `span_sums` reads it.

    Integers are followed by the start of each plane's sums, which undoes the weights' lift, and by each lane's step.
    """
    w, lanes, parts = in_spans(w), unit().lanes, 4 if in_integers else 8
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
            vectors.append(steps.load(lanes).shuffle(group_of_lanes(w)).view("i32"))
        for j, part in enumerate(vectors):
            (packed.view("i32") + ((span * tokens + place) * w.columns + j * lanes)).store(part)


def vector_of(x: Pointer, nth: int) -> Value:
    return (x + nth * unit().lanes).load(unit().lanes)


def span_sums(
    w: Matrix, span: Pointer, xs: list[Pointer], load: Callable[[Pointer, int], Value], in_integers: bool
) -> list[Value]:
    """For each token, the unscaled product of each group. `load` reads the tokens' values."""
    decode, lanes, halves = decoder_of(w), unit().lanes, _halves(len(xs), in_integers)
    dealt = _dealt(span, w, halves)

    def arranged(x: Pointer, part: int, nth: int) -> Value:
        return (load if part < 4 else vector_of)(x, part * len(dealt) + nth)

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


def scale_dtype(w: Matrix) -> torch.dtype:
    """Scales of one byte are read where they lie. Others, whose dtype is not compiled in, are widened first."""
    return dtype if (dtype := w.stored.scale_dtypes[-1]).itemsize == 1 else torch.float32


def scales_of_span(w: Matrix, row: Pointer, span: Value, in_integers: bool) -> Value:
    """In the order of `span_sums`, with zeros past the row's end."""
    lanes, dtype, order = unit().lanes, scale_dtype(w), group_of_lanes(w)
    stored = (row + span * lanes).load(lanes).shuffle(order)
    if dtype == torch.float32:
        return stored
    # This makes 255 infinite and 0 zero. Either way the product is taken again in FP32 if it matters: see `least_top`.
    is_shifted = in_integers and dtype == E8M0
    bits = stored.to("i32", unsigned=True) << 23 if is_shifted else from_storage(stored, dtype).view("i32")
    return where(const(order, "i32") < (w.k // w.stored.block_columns - span * lanes).to("i32"), bits, 0).view("f32")
