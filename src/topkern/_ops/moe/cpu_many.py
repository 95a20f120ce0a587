"""The CPU's product for many tokens, which arithmetic bounds.

    for each block of 128 columns
        for each panel of two registers' worth of rows
            transpose and decode the panel into the L1 cache
            for each few tokens: a register tile, with rows along the lanes and the tokens' values broadcast

So any number of tokens fills the tiles, and a token's sums have one order whatever its company. The first tile of a
panel prefetches a later panel. FP8 weights meet the tokens whose rounding is harmless as 16-bit integers, which hold
them exactly from 1/4 up; a panel with a NaN, or a row of mostly small codes, stays in FP32.
"""

from collections.abc import Callable
from typing import NamedTuple

from topkern._core.checks import FP8
from topkern._ops.moe.cpu_inputs import WEIGHT_STEPS, Inputs, enough_of
from topkern._ops.moe.cpu_weights import Decoder, Matrix, has_nan, watch_for_nan, word_columns
from topkern._ops.moe.problem import BLOCK
from topkern._vector import (
    Index,
    Pointer,
    Value,
    Var,
    branch,
    const,
    fma,
    from_e4m3,
    loop,
    minimum,
    repeat,
    stack,
    unit,
    when,
    where,
    zeros,
)  # fmt: skip
from topkern._vector.floats import E4M3_STEP
from topkern._vector.maths import any_lane, interleaved, joined, look_up, multiply_high, transposed, with_sign_of
from topkern._vector.tiles import add_products, empty_sums

MOST_TOKENS = 256
LINE = 64  # bytes
PANELS_AHEAD = 2
# Of e4m3's 16. A weight under 1/4 is rounded and may meet a token's outlier, so the others must be far larger.
LARGE_EXPONENT = 11


def panel_vectors() -> int:
    return 4 if unit().lanes == 4 else 2


def panel_rows() -> int:
    return panel_vectors() * unit().lanes


class _Panel(NamedTuple):
    """One block of some rows, with the tokens that are about to meet it."""

    w: Matrix
    x: Inputs
    source: Callable[[Index], Value]
    order: Pointer  # of the tokens: those whose rounding is harmless come first
    block: Value
    scale: Value
    decoded: Pointer  # [column, row] as f32, or [column / 2, row] as pairs of i16
    totals: Pointer  # of its first row
    later: Pointer  # the weights to prefetch


def multiply_many(
    w: Matrix, x: Inputs, source: Callable[[Index], Value], tokens: Value, first: Value, height: Value,
    totals: Pointer, decoded: Pointer, spare: Pointer,
) -> None:  # fmt: skip
    """As `multiply_few`, for up to `MOST_TOKENS`."""
    rows, order = panel_rows(), stack("i64", MOST_TOKENS)
    panels, rounds = (height + (rows - 1)) // rows, w.dtype == FP8 and unit().is_x86
    for i in loop(0, tokens * BLOCK, unit().lanes):
        (totals + i).store(zeros())
    for block in loop(w.blocks):
        harmless, scale = _order_tokens(x, source, tokens, block, order), w.scale(first, block)
        for p in loop(panels):
            start, stride, _ = w.window(first + p * rows, rows, 1, block, spare)
            later = w.place(first + (p + PANELS_AHEAD) % panels * rows, block + (p + PANELS_AHEAD) // panels)
            panel, done = _Panel(w, x, source, order, block, scale, decoded, totals + p * rows, later), Var(0)
            if rounds:
                with when(harmless > 0), when(_decode_integers(panel, start, stride)):
                    _tiles(panel, const(0, "i64"), harmless, in_integers=True)
                    done.value = harmless
            with when(done.value < tokens):
                _decode_floats(panel, start, stride)
                _tiles(panel, done.value, tokens, in_integers=False)


def _order_tokens(x: Inputs, source: Callable[[Index], Value], tokens: Value, block: Value, order: Pointer) -> Value:
    """Fills `order`, and returns how many come first. Also prefetches the tokens' next block."""
    front, back = Var(0), Var(tokens)
    for t in loop(tokens):
        step = Var(0.0)
        with when(x.rounded):
            step.value = x.step(source(t), block).load()
        for is_harmless in branch(step.value > 0.0):
            soon = (x.row_of_pairs if is_harmless else x.row)(source(t), block + 1)
            for offset in range(0, BLOCK * (2 if is_harmless else 4), LINE):
                (soon.view("i8") + offset).prefetch()
            if is_harmless:
                order[front.value] = t
                front.value += 1
            else:
                back.value -= 1
                order[back.value] = t
    return front.value


def _decode_floats(panel: _Panel, start: Pointer, stride: Value) -> None:
    dtype, lanes, rows = panel.w.dtype, unit().lanes, panel_rows()
    decode, in_word = Decoder(dtype), 4 // dtype.itemsize
    order = decode.order if dtype != FP8 else list(range(decode.width))
    by_column = [order.index(row * in_word + j) for j in range(in_word) for row in range(lanes)]
    for v in loop(0, rows, lanes):
        for c in loop(0, BLOCK, 4 * in_word):
            starts = [(start + (stride * (v + r) + c)).view("i32") for r in range(lanes)]
            for i, words in enumerate(word_columns(starts)):
                stored = words.view(start.kind)
                if dtype == FP8:
                    columns = from_e4m3(stored.shuffle(by_column))
                else:
                    columns = joined(decode(stored)).shuffle(by_column)
                for j, column in enumerate(columns.split(lanes)):
                    (panel.decoded + ((c + i * in_word + j) * rows + v)).store(column)


def _decode_integers(panel: _Panel, start: Pointer, stride: Value) -> Value:
    """Returns whether that was harmless. A register holds two columns of twice as many rows as it has lanes."""
    lanes, rows = unit().lanes, panel_rows()
    is_harmless = Var(const(1, "i1"))
    for v in range(0, rows, 2 * lanes):
        largest, large = Var(const(0, "i8", 4 * lanes)), Var(const(0, "i8", 4 * lanes))
        for c in loop(0, BLOCK, 16):
            pieces = [(start + (stride * (v + r) + c)).view("i16").load(8) for r in range(2 * lanes)]
            # Rows are dealt out so that widening, which works within 16 bytes, leaves them in order.
            dealt = [joined(pieces[i // 4 * lanes :][:lanes][i % 4 :: 4]) for i in range(8)]
            for i, pairs in enumerate(transposed(dealt)):
                codes = pairs.view("i8")
                watch_for_nan(largest, codes)
                large.value += (_exponents(codes) >= LARGE_EXPONENT).to("i8")
                for j, integers in enumerate(_integers(codes)):
                    (panel.decoded.view("i32") + ((c // 2 + i) * rows + v + j * lanes)).store(integers.view("i32"))
        needed = enough_of(minimum(panel.w.k - panel.block * BLOCK, BLOCK) // 2).to("i8")
        is_harmless.value &= ~(has_nan(largest) | any_lane(large.value < needed))
    return is_harmless.value


def _exponents(codes: Value) -> Value:
    return codes.shift_in_zeros(3) & 15


def _integers(codes: Value) -> list[Value]:
    """32 times each e4m3, rounded: its signed mantissa in a high byte, times a power of two in 16 bits."""
    exponents = _exponents(codes)
    powers = [0, *(2**e for e in range(15))]
    low, high = (look_up([power >> shift & 255 for power in powers], exponents) for shift in (0, 8))
    mantissas = look_up([8 * (8 + m % 8) for m in range(16)], codes & 15)
    signed = with_sign_of(mantissas, codes)
    factors = zip(interleaved(const(0, "i8", codes.lanes), signed), interleaved(low, high), strict=True)
    return [multiply_high(a.view("i16"), b.view("i16")) for a, b in factors]


def _tiles(panel: _Panel, begin: Value, end: Value, in_integers: bool) -> None:
    """The last two tiles are made even, since a small one leaves the arithmetic units waiting."""
    most = unit().registers * 3 // 4 // panel_vectors() - in_integers  # those need a register for each product
    at = Var(begin)
    for _ in repeat(lambda: at.value < end):
        left = end - at.value
        size = where(left <= most, left, minimum((left + 1) // 2, most))
        for tokens in range(1, most + 1):
            with when(size == tokens):
                _tile(panel, at.value, tokens, in_integers)
        at.value += size


def _tile(panel: _Panel, first: Value, tokens: int, in_integers: bool) -> None:
    w, x, lanes, rows = panel.w, panel.x, unit().lanes, panel_rows()
    places = [panel.order[first + i] for i in range(tokens)]
    sources = [panel.source(t) for t in places]
    starts = [(x.row_of_pairs if in_integers else x.row)(source, panel.block) for source in sources]
    steps, decoded = BLOCK // (1 + in_integers), panel.decoded.view(starts[0].kind)
    later, stride = Var(panel.later.address), where(first == 0, w.row_stride, 0) * w.dtype.itemsize

    def prefetch_a_row(_: Index) -> None:
        for offset in range(0, BLOCK * w.dtype.itemsize, LINE):
            (Pointer.at(later.value, "i8") + offset).prefetch()
        later.value += stride

    sums = empty_sums(tokens, panel_vectors(), decoded.kind)
    add_products(
        sums, steps, lambda t, step: starts[t] + step, lambda v, step: decoded + (step * rows + v * lanes),
        unroll=steps // rows, each_turn=prefetch_a_row,
    )  # fmt: skip
    for t, source, by_vector in zip(places, sources, sums, strict=True):
        if in_integers:
            factor = panel.scale * (x.step(source, panel.block).load() * (1 / WEIGHT_STEPS))
        else:
            factor = panel.scale * (E4M3_STEP if w.dtype == FP8 else 1.0)
        for v, part in enumerate(by_vector):
            total = panel.totals + (t * BLOCK + v * lanes)
            total.store(fma(part.value.to("f32"), factor, total.load(lanes)))
