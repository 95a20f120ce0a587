"""A matrix of weights as the CPU's products read it: in the checkpoint's own layout, 128 columns at a time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from topkern._core.checks import FP8
from topkern._ops.moe.formats import WeightFormat
from topkern._ops.moe.problem import BLOCK
from topkern._vector.arrays import Array, Floats
from topkern._vector.control import Var, loop, when
from topkern._vector.floats import E4M3_STEP, from_storage
from topkern._vector.maths import any_lane, intrinsic, joined, low_bytes_times, minimum, transposed, where
from topkern._vector.values import Index, Operand, Pointer, Value, alike, const, unit

SCALE_PADDING = 16  # lets a row of scales be written in whole vectors


class Workspace(NamedTuple):
    """What one thread multiplies an item in, and the tactic's settings."""

    totals: Pointer  # f32 [tokens, 128], or for a few tokens as `cpu_few.place_of` says: the result
    staging: Pointer  # a few tokens in the decoder's order, or a decoded panel
    spare: Pointer  # copies of weights that cannot be read where they lie
    scales: Pointer  # [rows, scale_pitch] of four-bit weights, or an item's block scales for a few tokens
    tops: Pointer  # f32 [strips, scale_pitch], for `InputRows.is_drowned`
    few: Value
    ahead: Value
    useful: tuple[Operand, Operand] = (-math.inf, math.inf)  # beyond these, a total's size changes no result


class Window(NamedTuple):
    start: Pointer
    stride: Value  # from row to row
    blocks: Value  # how many follow on without a break


class Matrix(NamedTuple):
    """[n, k], with strides in stored elements."""

    pointer: Pointer
    stored: WeightFormat
    n: Value
    k: Value
    row_stride: Value
    block_stride: Value  # from one block of columns to the next
    column_stride: Value
    scales: Floats  # None beside floats
    columns: int = BLOCK  # of a block

    @property
    def dtype(self) -> torch.dtype:
        return self.stored.dtype

    @property
    def width(self) -> int:
        """Elements in a block."""
        return self.columns // self.stored.packing

    @property
    def scale_count(self) -> Value:
        """Of a row of four-bit weights."""
        return self.k // self.stored.block_columns

    @property
    def groups(self) -> Value:
        """The same, were its last block whole."""
        return self.blocks * (self.columns // self.stored.block_columns)

    @property
    def scale_pitch(self) -> Value:
        return self.groups + SCALE_PADDING

    @property
    def blocks(self) -> Value:
        return (self.k + (self.columns - 1)) // self.columns

    def scale(self, row: Value, block: Value) -> Value:
        return self.scales.get(row // BLOCK, block, default=1.0)

    def place(self, row: Index, block: Index) -> Pointer:
        return self.pointer + (self.row_stride * row + self.block_stride * block)

    def window(self, row: Value, rows: int, gap: Index, block: Value, spare: Pointer) -> "Window":
        """From one block on, `rows` rows that lie `gap` apart.

        Where those pass an edge of the matrix, or their columns are scattered, it is a copy in `spare`, with zeros.
        """
        kind, width = self.pointer.kind, self.width
        start, stride = Var(self.place(row, block).address), Var(self.row_stride * gap)
        last, whole_blocks = row + gap * (rows - 1), self.k // self.columns
        if self.stored.nibble:  # any nibble is harmless beside the tokens' zeros, so a row may run on into the next
            whole_blocks = where((self.n - 1 - last) * self.row_stride >= width, self.blocks, whole_blocks)
        blocks = Var(where(self.block_stride == width, whole_blocks - block, 1))
        with when((self.column_stride != 1) | (block >= whole_blocks) | (last >= self.n), likely=False):
            for r in loop(rows):
                self.copy_block(row + r * gap, block, spare.view(kind) + r * width)
            start.value, stride.value, blocks.value = spare.address, width, 1
        return Window(Pointer.at(start.value, kind), stride.value, blocks.value)

    def copy_block(self, row: Value, block: Value, target: Pointer) -> None:
        """With zeros past the matrix's edges."""
        source, lanes = self.place(row, block), unit().lanes
        count = where(row < self.n, minimum(self.k - block * self.columns, self.columns) // self.stored.packing, 0)
        whole = where(self.column_stride == 1, count // lanes * lanes, 0)
        for c in loop(whole, self.width, lanes):
            (target + c).store(const(0, target.kind, lanes))
        for c in loop(0, whole, lanes):
            (target + c).store((source + c).load(lanes))
        for c in loop(whole, count):
            target[c] = source[c * self.column_stride]


def matrix_of(w: Array, stored: WeightFormat, n: Value, k: Value, scales: Floats) -> Matrix:
    """`w` is [n, k], or blocked: [k / 128, n, 128]."""
    *outer, row_stride, column_stride = alike(*w.strides)
    block_stride = outer[0] if outer else column_stride * (BLOCK // stored.packing)
    return Matrix(w.pointer, stored, n, k, row_stride, block_stride, column_stride, scales)


class Decoder(NamedTuple):
    """The quickest way from one register of stored weights to registers of FP32, in whatever order that leaves."""

    dtype: torch.dtype

    @property
    def width(self) -> int:
        """Weights in a register."""
        return 4 * unit().lanes // self.dtype.itemsize

    @property
    def by_shifts(self) -> bool:
        return self.dtype == torch.bfloat16 or (self.dtype == FP8 and unit().is_zen)

    @property
    def factor(self) -> float:
        """A weight over its decoded value. e4m3's fields are moved into FP32's or FP16's, whose biases are larger."""
        return 1.0 if self.dtype != FP8 else 2.0**120 if self.by_shifts else E4M3_STEP

    @property
    def order(self) -> list[int]:
        """Which weight each lane of the decoded registers holds."""
        step = 4 // self.dtype.itemsize if self.by_shifts else 2 if self.dtype == FP8 else 1
        return [i for first in range(step) for i in range(first, self.width, step)]

    def arranged(self, values: Pointer) -> list[Value]:
        """`width` floats in the same order."""
        lanes = unit().lanes
        if self.order[1] == 4:  # LLVM needs three times the instructions for this shuffle
            return word_columns([values + 4 * i for i in range(lanes)])
        return values.load(self.width).shuffle(self.order).split(lanes)

    def __call__(self, stored: Value) -> list[Value]:
        """e4m3's NaN comes out as 480, so see `watch_for_nan`."""
        words = stored.view("i32")
        if self.dtype == torch.bfloat16:
            return [(words << 16).view("f32"), (words & 0xFFFF0000).view("f32")]
        if self.dtype != FP8:
            return from_storage(stored, self.dtype).split(unit().lanes)
        pairs = stored.view("i16")
        if self.by_shifts:
            even, odd = low_bytes_times(pairs, 16).view("i32"), (pairs >> 4).view("i32")
            return [(x & 0x87F00000).view("f32") for x in (even << 16, odd << 16, even, odd)]
        halves = [(x & 0xBF80).view("f16") for x in (low_bytes_times(pairs, 128), pairs >> 1)]
        return [part.to("f32") for x in halves for part in x.split(unit().lanes)]


def dealt_pieces(rows: Sequence[Pointer], count: int) -> list[list[Value]]:
    """For each of the first 16-byte pieces of as many rows as there are lanes, four vectors: of rows r, r + 4, ...

    `count` is 1, or a whole register.
    """
    if count == 1:
        return [[joined([row.load(4) for row in rows[r::4]]) for r in range(4)]]
    evens = [i // 4 * 8 + i % 4 for i in range(4 * count)]
    by_row = [[row.load(4 * count) for row in rows[r::4]] for r in range(4)]
    for _ in range(count.bit_length() - 1):
        by_row = [
            [a.shuffle((i + odd for i in evens), b) for odd in (0, 4) for a, b in zip(xs[::2], xs[1::2], strict=True)]
            for xs in by_row
        ]
    return [list(vectors) for vectors in zip(*by_row, strict=True)]


def word_columns(rows: Sequence[Pointer], pieces: int = 1) -> list[Value]:
    """The first words of those rows, four to a piece, transposed."""
    return [column for vectors in dealt_pieces(rows, pieces) for column in transposed(vectors)]


def watch_for_nan(largest: Var, codes: Value) -> None:
    """Keep the largest magnitude of each byte's e4m3 codes, for `has_nan`. That is cheaper than decoding NaN."""
    largest.value = intrinsic("umax", largest.value, codes + codes)


def has_nan(largest: Var) -> Value:
    return any_lane(largest.value == 0xFE)
