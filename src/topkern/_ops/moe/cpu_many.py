"""The CPU's product for many tokens, which arithmetic bounds.

    for each block of 128 columns
        for each panel of two registers' worth of rows
            transpose and decode the panel into the L1 cache
            for each few tokens: a register tile, with rows along the lanes and the tokens' values broadcast

So any number of tokens fills the tiles, and a token's sums have one order whatever its company. The first tile of a
panel prefetches a later panel. 16-bit integers hold four-bit weights exactly, and e4m3 from 1/4 up; a panel with a NaN,
or with more than a few smaller codes in a row, stays in FP32.
"""

import operator
from typing import NamedTuple

from topkern._core.checks import FP8
from topkern._ops.moe.cpu_inputs import E4M3_STEPS, STRIP, InputRows, RowOf
from topkern._ops.moe.cpu_nibbles import decoder_of
from topkern._ops.moe.cpu_scales import read_scales
from topkern._ops.moe.cpu_weights import Decoder, Matrix, Workspace, dealt_pieces, has_nan, watch_for_nan, word_columns
from topkern._ops.moe.problem import BLOCK
from topkern._vector.control import Var, loop, repeat, stack, when
from topkern._vector.floats import E4M3_STEP, from_e4m3
from topkern._vector.maths import (
    absolute,
    any_lane,
    fma,
    fold,
    interleaved,
    intrinsic,
    joined,
    look_up,
    maximum,
    minimum,
    multiply_high,
    where,
    with_sign_of,
    zeros,
)
from topkern._vector.scratch import LINE
from topkern._vector.tiles import add_products, empty_sums
from topkern._vector.values import Index, Pointer, Value, const, unit

MOST_TOKENS = 256
PANELS_AHEAD = 2
LEAST_EXACT = 0x28  # the code of 1 / 4
MOST_INEXACT = 4  # among a row's even or odd columns in a block
LEAST_TOP = 64.0  # the weights' own rounding, met by an outlier, is as loud as the tokens' is beside such codes


def panel_vectors() -> int:
    return 4 if unit().lanes == 4 else 2


def panel_rows() -> int:
    return panel_vectors() * unit().lanes


def _pieces() -> int:
    """Of 16 bytes, read from a row at once. Rows often share a set of the cache, and evict a line that is half read."""
    return unit().lanes // 4 if unit().registers == 32 else 1


class _Tokens(NamedTuple):
    """What the tiles need of each token, at one block of columns."""

    values: Pointer  # addresses
    integers: Pointer
    steps: Pointer
    totals: Pointer  # offsets


class _Panel(NamedTuple):
    """One block of some rows, with the tokens that are about to meet it."""

    w: Matrix
    tokens: _Tokens
    block: Value
    scales: Pointer  # f32 [groups, rows], or one for a block of e4m3
    decoded: Pointer  # [column, row] as f32, or [column / 2, row] as pairs of i16
    totals: Pointer  # of its first row
    later: Pointer  # the weights to prefetch


def multiply_many(
    w: Matrix, x: InputRows, source: RowOf, order: Pointer, tokens: Value, first: Value,
    height: Value, space: Workspace, in_integers: Value,
) -> None:  # fmt: skip
    """As `multiply_few`, for the up to `MOST_TOKENS` in `order`."""
    rows, scales = panel_rows(), stack("f32", BLOCK // w.stored.block_columns * panel_rows())
    panels = (height + (rows - 1)) // rows
    listed = _Tokens(*(stack(kind, MOST_TOKENS) for kind in ("i64", "i64", "f32", "i32")))
    for t in loop(tokens):
        listed.totals[t] = (order[t] * BLOCK).to("i32")
        for r in loop(0, panels * rows, unit().lanes):
            (space.totals + (order[t] * BLOCK + r)).store(zeros())
    if w.stored.nibble:
        for r in loop(panels * rows):
            read_scales(w, first, r, space.scales + r * w.scale_pitch, space.tops)
    for block in loop(w.blocks):
        for t in loop(tokens):
            i = source(order[t])
            listed.values[t], listed.integers[t] = x.row(i, block).address, x.row_of_integers(i, block).address
            with when(in_integers):
                listed.steps[t] = x.step(i, block).load()
            following = where(in_integers, listed.integers[t] + 2 * BLOCK, listed.values[t] + 4 * BLOCK)
            for offset in loop(0, where(in_integers, 2 * BLOCK, 4 * BLOCK), LINE):
                Pointer.at(following + offset, "i8").prefetch()
        if not w.stored.nibble:
            scales.store(w.scale(first, block))
        for p in loop(panels):
            start, stride, _ = w.window(first + p * rows, rows, 1, block, space.spare)
            later = w.place(first + (p + PANELS_AHEAD) % panels * rows, block + (p + PANELS_AHEAD) // panels)
            panel = _Panel(w, listed, block, scales, space.staging, space.totals + p * rows, later)
            if w.stored.nibble:
                _transpose_scales(panel, space.scales + p * rows * w.scale_pitch)
            in_floats = Var(const(1, "i1"))
            if w.stored.is_scaled and unit().is_x86:
                top = space.tops + (p * rows // STRIP * w.scale_pitch + block)
                with when(in_integers), when(_decode(panel, start, stride, top)):
                    _tiles(panel, tokens, in_integers=True)
                    in_floats.value = 0
            with when(in_floats.value):
                _decode(panel, start, stride, None)
                _tiles(panel, tokens, in_integers=False)


def _decode(panel: _Panel, start: Pointer, stride: Value, top: Pointer | None) -> Value:
    """To integers if there is a `top` to raise. Returns whether they hold the weights well enough."""
    if panel.w.stored.nibble:
        _decode_nibbles(panel, start, stride, in_integers=top is not None)
    elif top is None:
        _decode_floats(panel, start, stride)
    else:
        return _decode_integers(panel, start, stride, top)
    return const(1, "i1")


def _transpose_scales(panel: _Panel, by_row: Pointer) -> None:
    w, lanes, rows = panel.w, unit().lanes, panel_rows()
    groups = BLOCK // w.stored.block_columns
    for v in loop(0, rows, lanes):
        for g in range(0, groups, 4):
            starts = [by_row + ((v + r) * w.scale_pitch + panel.block * groups + g) for r in range(lanes)]
            for i, column in enumerate(word_columns(starts), g):
                (panel.scales + (i * rows + v)).store(column)


def _decode_nibbles(panel: _Panel, start: Pointer, stride: Value, in_integers: bool) -> None:
    lanes, rows, decode = unit().lanes, panel_rows(), decoder_of(panel.w)
    for v in loop(0, rows, lanes):
        for c in loop(0, BLOCK // 8, 4 * _pieces()):
            starts = [(start + stride * (v + r)).view("i32") + c for r in range(lanes)]
            for i, words in enumerate(word_columns(starts, _pieces())):
                columns = decode.pairs(words) if in_integers else decode.floats(words)
                for j, column in enumerate(columns):
                    (panel.decoded + (((c + i) * len(columns) + j) * rows + v)).store(column.view("f32"))


def _decode_floats(panel: _Panel, start: Pointer, stride: Value) -> None:
    dtype, lanes, rows = panel.w.dtype, unit().lanes, panel_rows()
    decode, in_word = Decoder(dtype), 4 // dtype.itemsize
    order = decode.order if dtype != FP8 else list(range(decode.width))
    by_column = [order.index(row * in_word + j) for j in range(in_word) for row in range(lanes)]
    for v in loop(0, rows, lanes):
        for c in loop(0, BLOCK, 4 * _pieces() * in_word):
            starts = [(start + (stride * (v + r) + c)).view("i32") for r in range(lanes)]
            for i, words in enumerate(word_columns(starts, _pieces())):
                stored = words.view(start.kind)
                if dtype == FP8:
                    columns = from_e4m3(stored.shuffle(by_column))
                else:
                    columns = joined(decode(stored)).shuffle(by_column)
                for j, column in enumerate(columns.split(lanes)):
                    (panel.decoded + ((c + i * in_word + j) * rows + v)).store(column)


def _decode_integers(panel: _Panel, start: Pointer, stride: Value, top: Pointer) -> Value:
    """In each 16 bytes, a register holds two columns of four rows, and then their next two."""
    lanes, rows = unit().lanes, panel_rows()
    is_harmless, squares = Var(const(1, "i1")), Var(zeros())
    halves = [[i // 8 * 16 + i % 8 + half for i in range(2 * lanes)] for half in (0, 8)]
    for v in loop(0, rows, lanes):
        largest, inexact = Var(const(0, "i8", 4 * lanes)), Var(const(0, "i8", 4 * lanes))
        for c in loop(0, BLOCK, 16 * _pieces()):
            starts, target = [(start + (stride * (v + r) + c)).view("i32") for r in range(lanes)], c // 2 * rows + v
            for i, codes in enumerate(x for vectors in dealt_pieces(starts, _pieces()) for x in _by_pairs(vectors)):
                watch_for_nan(largest, codes)
                inexact.value += (codes + codes + 126 < 2 * LEAST_EXACT - 130).to("i8")  # zero wraps to the top
                for j, integers in enumerate(_integers(codes)):
                    (panel.decoded.view("i32") + (target + (2 * i + j) * rows)).store(integers.view("i32"))
        counts = operator.add(*map(inexact.value.shuffle, halves))
        is_harmless.value &= ~(has_nan(largest) | any_lane(counts > MOST_INEXACT))
        for size in from_e4m3(maximum(*map(largest.value.shift_in_zeros(1).shuffle, halves))).split(lanes):
            squares.value = fma(size, size, squares.value)
    with when(is_harmless.value):
        size = maximum(intrinsic("sqrt", fold(squares.value) * (0.5 / rows)) * E4M3_STEP, LEAST_TOP)
        top.store(maximum(size * absolute(panel.scales.load()), top.load()))
    return is_harmless.value


def _by_pairs(rows: list[Value]) -> list[Value]:
    """Four rows' bytes in that order."""
    first, second = (interleaved(a.view("i16"), b.view("i16")) for a, b in (rows[:2], rows[2:]))
    return [x.view("i8") for a, b in zip(first, second, strict=True) for x in interleaved(a.view("i32"), b.view("i32"))]


def _integers(codes: Value) -> list[Value]:
    """32 times each e4m3, rounded: its signed mantissa in a high byte, times a power of two in 16 bits."""
    exponents = codes.shift_in_zeros(3) & 15
    powers = [0, *(2**e for e in range(15))]
    low, high = (look_up([power >> shift & 255 for power in powers], exponents) for shift in (0, 8))
    mantissas = look_up([8 * (8 + m % 8) for m in range(16)], codes & 15)
    signed = with_sign_of(mantissas, codes)
    factors = zip(interleaved(const(0, "i8", codes.lanes), signed), interleaved(low, high), strict=True)
    return [multiply_high(a.view("i16"), b.view("i16")) for a, b in factors]


def _tiles(panel: _Panel, end: Value, in_integers: bool) -> None:
    """The last two tiles are made even, since a small one leaves the arithmetic units waiting."""
    most = unit().registers * 3 // 4 // panel_vectors() - in_integers  # those need a register for each product
    at = Var(0)
    for _ in repeat(lambda: at.value < end):
        left = end - at.value
        size = where(left <= most, left, minimum((left + 1) // 2, most))
        for tokens in range(1, most + 1):
            with when(size == tokens):
                _tile(panel, at.value, tokens, in_integers)
        at.value += size


def _tile(panel: _Panel, first: Value, tokens: int, in_integers: bool) -> None:
    w, listed, lanes, rows = panel.w, _Tokens._make(x + first for x in panel.tokens), unit().lanes, panel_rows()
    addresses = listed.integers if in_integers else listed.values
    starts = [Pointer.at(addresses[t], "i32" if in_integers else "f32") for t in range(tokens)]
    groups, decoded = BLOCK // w.stored.block_columns, panel.decoded.view(starts[0].kind)
    steps = w.stored.block_columns // (1 + in_integers)
    later, stride = Var(panel.later.address), where(first == 0, w.row_stride, 0) * w.dtype.itemsize
    if w.stored.nibble:
        factor = decoder_of(w).step / (256 if in_integers else 1)
    else:
        factor = 1 / E4M3_STEPS if in_integers else E4M3_STEP if w.dtype == FP8 else 1.0

    def prefetch_a_row(_: Index) -> None:
        for offset in range(0, w.width * w.dtype.itemsize, LINE):
            (Pointer.at(later.value, "i8") + offset).prefetch_stream()
        later.value += stride

    def add_group(group: Value) -> None:
        sums, left = empty_sums(tokens, panel_vectors(), decoded.kind), [start + group * steps for start in starts]
        add_products(
            sums, steps, lambda t, step: left[t] + step,
            lambda v, step: decoded + ((group * steps + step) * rows + v * lanes),
            unroll=groups * steps // rows, each_turn=prefetch_a_row,
        )  # fmt: skip
        if groups > 1:
            scales = [(panel.scales + (group * rows + v)).load(lanes) * factor for v in range(0, rows, lanes)]
        else:
            scales = [panel.scales.load().splat(lanes) * factor] * panel_vectors()
        for t, by_vector in enumerate(sums):
            totals, step = panel.totals + listed.totals[t], listed.steps[t] if in_integers else 1.0
            for v, (part, scale) in enumerate(zip(by_vector, scales, strict=True)):
                (totals + v * lanes).store(fma(part.value.to("f32"), scale * step, (totals + v * lanes).load(lanes)))

    for group in loop(groups):
        add_group(group)
