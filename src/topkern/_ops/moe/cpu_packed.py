"""Four-bit weights on a CPU: the decoder, the scales, and the inner loop for a few tokens.

A byte shuffle looks each nibble up as a small integer. A 32-bit lane sums the products of 8 or 16 neighbouring columns,
which share a scale, and is scaled once. Rounded tokens meet the weights as two planes of bytes.
"""

from typing import NamedTuple

from topkern._ops.moe.cpu_inputs import STRIP, Inputs
from topkern._ops.moe.cpu_weights import Matrix, Workspace
from topkern._ops.moe.problem import BLOCK
from topkern._vector import Pointer, Value, Var, absolute, const, fma, loop, repeat, unit, where, zeros
from topkern._vector.byte_sums import ByteSums
from topkern._vector.control import settle
from topkern._vector.maths import intrinsic, look_up, sum_groups

_E2M1 = 0, 1, 2, 3, 4, 6, 8, 12
SCALES_AHEAD = 2  # rows
LIFT = 12  # makes every decoded weight an unsigned byte


class Nibbles(NamedTuple):
    """Each method decodes a vector of 32-bit words, which hold 8 columns each."""

    integers: tuple[int, ...]  # by nibble
    step: float  # what the integer 1 stands for

    def as_bytes(self, words: Value, lift: int = 0) -> list[Value]:
        """The even columns, and the odd ones."""
        table = [x + lift for x in self.integers]
        return [look_up(table, x.view("i8") & 15).view("i32") for x in (words, words.shift_in_zeros(4))]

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
    for offset in loop(0, count * later.strides[0], 64):
        (later.pointer + offset).prefetch(1)
    for g, scale in scales.pieces(count):
        (target + g).store(scale)
        top = tops.view("i32") + g  # for `maximum`, LLVM would make a masked store, which is slow
        top.store(intrinsic("smax", absolute(scale).view("i32"), top.load(scale.lanes)))


def _words() -> list[list[int]]:
    """Which of a block's 16 words the lanes of each register take. With two, a lane takes neighbours."""
    if unit().lanes == 16:
        return [list(range(16))]
    return [[word + odd for word in (0, 2, 8, 10, 4, 6, 12, 14)] for odd in (0, 1)]


def arrange(x: Inputs, i: Value, packed: Pointer, place: Value, tokens: int, in_integers: bool) -> None:
    """A row into `packed`, which is [blocks, tokens, 128] words, in the order in which `dot_products` reads it."""
    registers = _words()
    lanes = len(registers[0])
    for block in loop(x.blocks):
        target = packed + (block * tokens + place) * BLOCK
        if not in_integers:
            order = [8 * word + c for words in registers for c in range(8) for word in words]
            target.store(x.row(i, block).load(BLOCK).shuffle(order))
            continue
        whole, planes = x.row_of_pairs(i, block).view("i16").load(BLOCK), []
        places = (0, 4, 1, 5), (2, 6, 3, 7)  # of the even and the odd columns among the pairs
        order = [8 * word + c for words in registers for half in places for word in words for c in half]
        for plane in (whole + 128 >> 8, whole):
            planes += plane.to("i8").shuffle(order).view("i32").split(lanes)
        lifts = [const(LIFT, "i8", 4 * lanes).view("i32")] * (len(planes) // 2)
        for j, part in enumerate([*planes, -_byte_products(lifts, planes, 0)]):
            (target.view("i32") + j * lanes).store(part)


def _byte_products(weights: list[Value], planes: list[Value], start: Value | int) -> Value:
    """The planes are the high bytes for each vector of weights, and then the low ones."""
    high, low = ByteSums(weights[0].lanes), ByteSums(weights[0].lanes)
    for j, part in enumerate(weights):
        high.add(part, planes[j])
        low.add(part, planes[len(weights) + j])
    return high.totals(256) + start + low.totals()


def dot_products(
    w: Matrix, x: Inputs, sources: list[Value], first: Value, row: Value, gap: Value, streams: int, space: Workspace,
    in_integers: bool,
) -> list[list[Value]]:  # fmt: skip
    """For each stream's row and each token, a vector whose lanes add up to the product.

    A block's sums are scaled and added only after the next one's weights are decoded, which hides their latency.
    """
    registers, decode, tokens = _words(), decoder_of(w), len(sources)
    lanes = len(registers[0])
    for nth in loop(streams):
        read_scales(w, first, row + gap * nth, space.scales + w.scale_pitch * nth, space.tops)
    totals, done = [Var(const(0, "f32", lanes)) for _ in range(streams * tokens)], Var(0)
    waiting, factor = Var(const(0, "i32" if in_integers else "f32", lanes)), Var(const(0, "f32", lanes))

    def add_waiting(total: Var) -> None:
        total.value = fma(waiting.value.to("f32"), factor.value, total.value)
        settle(total)

    for _ in repeat(lambda: done.value < w.blocks):
        start, stride, blocks = w.window(first + row, streams, gap, done.value, space.spare)
        for i in loop(blocks):
            block = done.value + i
            for stream in range(streams):
                at = start + (stride * stream + i * w.width)
                (at + space.ahead).prefetch(1)
                stored = [at.view("i32").load(16).shuffle(words) for words in registers]
                if in_integers:
                    weights = [Var(part) for words in stored for part in decode.as_bytes(words, LIFT)]
                    settle(*weights)
                for t, source in enumerate(sources):
                    xs = space.staging + (block * tokens + t) * BLOCK
                    add_waiting(totals[stream * tokens + t - 1])
                    factor.value = _scales_by_lane(w, space.scales + w.scale_pitch * stream, block)
                    if in_integers:
                        factor.value *= x.step(source, block).load()
                        *planes, start_sum = [(xs.view("i32") + j).load(lanes) for j in range(0, 64 + lanes, lanes)]
                        waiting.value = _byte_products([part.value for part in weights], planes, start_sum)
                    else:
                        waiting.value = 0
                        for j, column in enumerate(part for words in stored for part in decode.floats(words)):
                            waiting.value = fma(column, (xs + j * lanes).load(lanes), waiting.value)
                    settle(waiting, factor)
        done.value += blocks
    add_waiting(totals[-1])
    sums = [sum_groups([total.value], lanes // unit().lanes)[0] for total in totals]
    return [sums[stream * tokens :][:tokens] for stream in range(streams)]


def _scales_by_lane(w: Matrix, row: Pointer, block: Value) -> Value:
    words, group = _words()[0], w.stored.block_columns
    count = BLOCK // group
    repeated = Var((row + block * count).load(count).shuffle(lane % count for lane in range(len(words))))
    settle(repeated)  # so that the next shuffle stays within each 16 bytes, where it is quicker
    return repeated.value.shuffle(lane // count * count + 8 * word // group for lane, word in enumerate(words))
