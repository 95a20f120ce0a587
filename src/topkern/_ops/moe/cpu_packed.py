"""The CPU's product for four-bit weights and a few tokens.

    for each tile of a few rows
        for each span of columns
            for each row: prefetch, decode, multiply by every token, scale

Memory bounds it with AVX-512, and arithmetic with AVX2. On AMD's cores with AVX-512 a tile's rows are neighbours, so
an item is one stream. Others draw more from a stream for each row.
"""

import functools
from typing import NamedTuple

import torch

from topkern._core.launch import cdiv
from topkern._ops.moe import cpu_spans
from topkern._ops.moe.cpu_few import place_of
from topkern._ops.moe.cpu_inputs import STRIP, InputRows, RowOf
from topkern._ops.moe.cpu_nibbles import decoder_of
from topkern._ops.moe.cpu_scales import SCALES_AHEAD, TopCodes, read_scales, scale_dtype
from topkern._ops.moe.cpu_spans import SpanSums, in_spans
from topkern._ops.moe.cpu_weights import Matrix, Workspace
from topkern._vector.control import Cursor, Var, loop, settle, when
from topkern._vector.maths import fma, maximum, minimum, sum_groups, where
from topkern._vector.scratch import LINE
from topkern._vector.tiles import Sums, empty_sums
from topkern._vector.values import Index, Pointer, Value, alike, prefetches_twice, unit

MOST_TILE_ROWS = 4
AHEAD = 2560  # bytes of prefetch in each stream; as a constant it takes no registers
TWICE_AHEAD = 1024, 6144  # past a tile of neighbours; the nearer fills the holes that the farther leaves
FIRST_BYTES = 3072  # about as many as the queue of misses takes at once
PAGE_TABLE_LINE = 32768  # bytes whose pages one cache line of a page table maps


class _Tile(NamedTuple):
    first: Value  # the item's first row
    row: Value  # within the item
    gap: Index
    height: int
    has_neighbours: bool  # then the gap is 1
    is_copied: Value

    def nth(self, nth: Index) -> Value:
        """As a row of the matrix."""
        return self.first + self.row + nth * self.gap


class _Rows(NamedTuple):
    """Of a tile's weights, or of its scales."""

    start: Pointer
    stride: Value

    def nth(self, nth: int) -> Pointer:
        return self.start + self.stride * nth


def multiply_packed(
    w: Matrix, x: InputRows, source: RowOf, tokens: int, first: Value, height: Value,
    space: Workspace, in_integers: bool,
) -> None:  # fmt: skip
    """As `cpu_few.multiply_few`, for whole strips. `in_integers` takes rounded tokens, and otherwise one in FP32."""
    rows, in_place = min(MOST_TILE_ROWS, unit().registers // 8), _rows_in_place(w)
    has_neighbours = prefetches_twice()
    gap = 1 if has_neighbours else (height + (rows - 1)) // rows
    if has_neighbours:
        _start_stream(w, first, height)
    for t in loop(tokens):
        cpu_spans.arrange(w, x, source(t), space.staging, t, tokens, in_integers)
    has_codes = in_integers and scale_dtype(w) != torch.float32  # `read_scales` raises the others' tops
    tops = TopCodes(w, space.scales + w.scale_pitch * rows, height // STRIP)  # past the copy of a tile's scales
    if has_codes:
        tops.clear()
    for row in loop(0, height, rows) if has_neighbours else loop(gap):
        tile = _Tile(first, row, gap, rows, has_neighbours, is_copied=first + row + gap * (rows - 1) >= in_place)
        scales = _scales(w, tile, space)
        if has_codes:
            by_strip = [range(rows)] if has_neighbours else [[nth] for nth in range(rows)]
            tops.include([((row + gap * nths[0]) // STRIP, [*map(scales.nth, nths)]) for nths in by_strip])
        for token, by_row in enumerate(zip(*_dot_products(w, tile, scales, tokens, space, in_integers), strict=True)):
            y = sum_groups([total.value for total in by_row], unit().lanes)[0] * decoder_of(w).step
            for nth, part in enumerate([y] if has_neighbours else y.split(1)):
                (space.totals + place_of(row + gap * nth, token, tokens)).store(part)
    if has_codes:
        tops.widen_into(space.tops)


def _start_stream(w: Matrix, first: Value, height: Value) -> None:
    """Ask for what the tiles' own prefetches come too late for, and have the item's page tables walked all at once."""
    for c in loop(0, FIRST_BYTES, LINE):
        (w.place(first, 0) + c).prefetch(1)
    for c in loop(0, FIRST_BYTES // 4, LINE):
        (w.scales.at(first).raw.pointer + c).prefetch(1)
    for row in loop(0, height, maximum(PAGE_TABLE_LINE // maximum(w.row_stride, 1), 1)):
        w.place(first + row, 0).prefetch()


def _rows_in_place(w: Matrix) -> Value:
    """How many rows can be read where they lie to the end of their last span. Any nibble is harmless beside a zero."""

    def readable(overrun: int, *strides: Index) -> Value:
        row_stride, step = alike(*strides)
        return where((step == 1) & (row_stride > 0), w.n - 1 - overrun // maximum(row_stride, 1), 0)

    rows = readable(in_spans(w).width, w.row_stride, w.column_stride)
    if scale_dtype(w) == torch.float32:
        return rows
    return minimum(rows, readable(4 * unit().lanes, *w.scales.raw.strides[:2]))


def _weights(spans: Matrix, tile: _Tile, spare: Pointer) -> _Rows:
    start, stride = Var(spans.place(tile.nth(0), 0).address), Var(spans.row_stride * tile.gap)
    with when(tile.is_copied, likely=False):
        start.value, stride.value = spare.address, spans.blocks * spans.width
        for nth in loop(tile.height):
            for span in loop(spans.blocks):
                spans.copy_block(tile.nth(nth), span, spare.view("i8") + (nth * stride.value + span * spans.width))
    return _Rows(Pointer.at(start.value, "i8"), stride.value)


def _scales(w: Matrix, tile: _Tile, space: Workspace) -> _Rows:
    """In `scale_dtype`."""
    if scale_dtype(w) == torch.float32:
        for nth in range(tile.height):
            read_scales(w, tile.first, tile.row + tile.gap * nth, space.scales + w.scale_pitch * nth, space.tops)
        return _Rows(space.scales, w.scale_pitch)
    stored, row_stride = w.scales.at(tile.nth(0)).raw, w.scales.raw.strides[0]
    start, stride = Var(stored.pointer.address), Var(row_stride * tile.gap)
    later = stored.pointer + row_stride * (3 * tile.height if tile.has_neighbours else SCALES_AHEAD)
    for g in loop(0, w.scale_count, LINE):
        for nth in range(tile.height):
            (later + (stride.value * nth + g)).prefetch(1)
    with when(tile.is_copied, likely=False):
        for r in loop(tile.height):
            for g in loop(w.scale_count):
                (copy := space.scales.view("i8") + (w.scale_pitch * r + g)).store(0)
                with when(tile.nth(r) < w.n):
                    copy.store(stored.at(g).pointer[stride.value * r])
        start.value, stride.value = space.scales.address, w.scale_pitch
    return _Rows(Pointer.at(start.value, "i8"), stride.value)


def _lines_ahead(weights: _Rows, tile: _Tile, span: Value, width: int) -> list[list[Pointer]]:
    """What to prefetch beside a span of each row."""
    if tile.has_neighbours:
        start = weights.start + (weights.stride * (tile.height - 1) + span * (width * tile.height))
        lines = [start + (c + ahead) for c in range(0, width * tile.height, LINE) for ahead in TWICE_AHEAD]
    else:  # memory is quicker when successive requests belong to different streams
        start = weights.start + (span * width + AHEAD)
        lines = [start + (weights.stride * nth + c) for c in range(0, width, LINE) for nth in range(tile.height)]
    each = cdiv(len(lines), tile.height)
    return [lines[nth * each : (nth + 1) * each] for nth in range(tile.height)]


def _dot_products(w: Matrix, tile: _Tile, scales: _Rows, tokens: int, space: Workspace, in_integers: bool) -> Sums:
    """For each row and each token, a vector whose lanes add up to the product."""
    spans, sums = in_spans(w), empty_sums(tile.height, tokens)
    weights, arranged = _weights(spans, tile, space.spare), Cursor(space.staging)
    is_held = in_integers and tokens == 1 and unit().registers == 32  # the rows share each load of the token
    # Scaling is one long chain. On narrow cores it fills the scheduler, unless it waits for most of the next row.
    is_staggered = in_integers and tokens == 1 and unit().registers == 16

    def scale(nth: int, span: Value, products: SpanSums) -> None:
        factors = products.scales(scales.nth(nth), span)
        for total, part in zip(sums[nth], products.by_group(), strict=True):
            total.value = fma(part, factors, total.value)
        settle(*sums[nth], always=True)

    for span in loop(spans.blocks):
        first = arranged.take(tokens * spans.columns)
        xs, by_row = [first + t * spans.columns for t in range(tokens)], list[SpanSums]()
        load = functools.cache(cpu_spans.vector_of) if is_held else cpu_spans.vector_of
        for nth, lines in enumerate(_lines_ahead(weights, tile, span, spans.width)):
            for line in lines:
                line.prefetch(1)
            by_row.append(products := SpanSums(w, weights.nth(nth) + span * spans.width, xs, load, in_integers))
            for vector in range(len(products.dealt)):
                if is_staggered and nth and vector == len(products.dealt) - 1:
                    scale(nth - 1, span, by_row[-2])
                products.add(vector)
            if not is_staggered or nth == tile.height - 1:
                scale(nth, span, products)
    return sums
