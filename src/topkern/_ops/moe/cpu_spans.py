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
from topkern._ops.moe.cpu_scales import scale_dtype
from topkern._ops.moe.cpu_weights import Matrix
from topkern._ops.moe.formats import E8M0
from topkern._ops.moe.problem import BLOCK
from topkern._vector import Pointer, Value, const, unit
from topkern._vector.byte_sums import ByteSums
from topkern._vector.control import Var, loop, settle, stack
from topkern._vector.floats import from_storage
from topkern._vector.maths import dot_pairs, fma, look_up, minimum, narrowed, where

LIFT = 12  # makes every decoded weight an unsigned byte


def in_spans(w: Matrix) -> Matrix:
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


def _is_inside(w: Matrix, span: Value) -> Value:
    """For each lane, whether the row has its group."""
    return const(_group_of_lanes(w), "i32") < (w.scale_count - span * unit().lanes).to("i32")


def _parts(x: InputRows, i: Value, block: Value, start: Value, in_integers: bool) -> list[Value]:
    """For each of 8 words of weights: its 8 columns, or the high and then the low bytes of its even and odd ones."""
    if not in_integers:
        return (x.row(i, block) + start).load(64).shuffle(8 * word + c for c in range(8) for word in range(8)).split(8)
    whole = (x.row_of_integers(i, block).view("i16") + start).load(64)
    order = [8 * word + c for places in ((0, 4, 1, 5), (2, 6, 3, 7)) for word in range(8) for c in places]
    return [part for plane in (whole + 128 >> 8, whole) for part in plane.to("i8").shuffle(order).view("f32").split(8)]


def arrange(w: Matrix, x: InputRows, i: Value, packed: Pointer, place: Value, tokens: int, in_integers: bool) -> None:
    """A row into `packed`, which is [spans, tokens, columns] words, in the order in which `SpanSums` reads it.

    Integers are followed by the start of each plane's sums, which undoes the weights' lift, by each lane's step, and
    by the byte shuffle that puts each lane's scale into its top byte; its indices with bit 7 give zeros.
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
            vectors.append(steps.load(lanes).shuffle(_group_of_lanes(w)).view("i32"))
            vectors.append(where(_is_inside(w, span), const(_group_of_lanes(w), "i32") << 24 | 0x808080, -1))
        for j, part in enumerate(vectors):
            (packed.view("i32") + ((span * tokens + place) * w.columns + j * lanes)).store(part)


def vector_of(x: Pointer, nth: int) -> Value:
    return (x + nth * unit().lanes).load(unit().lanes)


class SpanSums:
    """The products of one row's span with each token. `load` reads the tokens' values."""

    def __init__(
        self, w: Matrix, span: Pointer, xs: list[Pointer], load: Callable[[Pointer, int], Value], in_integers: bool
    ) -> None:
        self.w, self.xs, self.load, self.in_integers = w, xs, load, in_integers
        self.halves = _halves(len(xs), in_integers)
        self.dealt = _dealt(span, w, self.halves)
        if in_integers:
            self.planes = [[ByteSums(self._after(x, i).view("i32")) for i in range(2 * self.halves)] for x in xs]
        else:
            self.sums = [Var(const(-0.0, "f32", unit().lanes)) for _ in self.dealt]

    def _after(self, x: Pointer, nth: int) -> Value:
        """Of the vectors that follow a token's integers."""
        return vector_of(x, 4 * len(self.dealt) + nth)

    def add(self, nth: int) -> None:
        """One of the dealt vectors."""
        decode, words, count = decoder_of(self.w), self.dealt[nth], len(self.dealt)
        if not self.in_integers:
            (x,), total = self.xs, self.sums[nth]
            for c, column in enumerate(decode.floats(words)):
                total.value = fma(column, self.load(x, c * count + nth), total.value)
            settle(total)
            return
        for odd, weights in enumerate(decode.as_bytes(words, LIFT)):
            for x, of_token in zip(self.xs, self.planes, strict=True):
                for plane, part in enumerate(of_token[nth % self.halves :: self.halves]):
                    part.add(weights, self.load(x, (2 * plane + odd) * count + nth).view("i32"))
            settle(*itertools.chain(*self.planes))

    def by_group(self) -> list[Value]:
        """For each token, unscaled."""
        if not self.in_integers:
            return [functools.reduce(operator.add, (total.value for total in self.sums))]
        halves = self.halves
        wholes = [_totals(of_token[:halves], 256) + _totals(of_token[halves:], 1) for of_token in self.planes]
        return [whole.to("f32") * self._after(x, 2 * halves) for x, whole in zip(self.xs, wholes, strict=True)]

    def scales(self, row: Pointer, span: Value) -> Value:
        """Of the same groups, with zeros past the row's end."""
        lanes, dtype, order = unit().lanes, scale_dtype(self.w), _group_of_lanes(self.w)
        stored = row + span * lanes
        if dtype == torch.float32:
            return stored.load(lanes).shuffle(order)
        if self.in_integers and dtype == E8M0:
            # 255 comes out infinite, but its top is NaN, so the strip is taken again in FP32. For 0, see `least_top`.
            codes = look_up(stored.load(16), self._after(self.xs[0], 2 * self.halves + 1).view("i8"))
            return codes.view("i32").shift_in_zeros(1).view("f32")
        bits = from_storage(stored.load(lanes).shuffle(order), dtype).view("i32")
        return where(_is_inside(self.w, span), bits, 0).view("f32")


def _totals(halves: list[ByteSums], factor: int) -> Value:
    """A lane of a half has at most 16 columns, so its sum fits 16 bits."""
    if len(halves) == 1:
        return halves[0].totals(factor)
    return dot_pairs(narrowed(*(half.value for half in halves)), const(factor, "i16", 2 * unit().lanes))
