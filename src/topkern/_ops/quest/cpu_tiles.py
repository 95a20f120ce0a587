"""Dot products of a few queries with a few rows of a cache. Device functions for CPU kernels.

Rows are read two vectors at a time. BF16 is cheapest to widen as its even and then its odd elements, so queries are
packed, and sums of rows are kept, in the order that `widen` gives.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from topkern._core.launch import cdiv
from topkern._vector.arrays import Array, Rows, vectors
from topkern._vector.control import Var
from topkern._vector.maths import Reducer, fma, zeros
from topkern._vector.scratch import LINE
from topkern._vector.values import Index, Pointer, Value, const, unit

MOST_HEADS, MOST_ROWS = 4, 8  # in a register tile


class Heads(NamedTuple):
    """The query heads of one KV head, in equal tiles. The last head fills the last tile up."""

    group: int
    d: int

    @property
    def tiles(self) -> int:
        return cdiv(self.group, MOST_HEADS)

    @property
    def tile(self) -> int:
        return cdiv(self.group, self.tiles)

    @property
    def padded(self) -> int:
        return self.tiles * self.tile

    @property
    def rows(self) -> int:
        """The rows of a tile, whose sums take half of the registers."""
        return min(1 << (unit().registers // 2 // self.tile).bit_length() - 1, MOST_ROWS)


def pitch(size: int) -> int:
    """Room for a widened row, on any vector unit."""
    return cdiv(size, 32) * 32


def pairs(size: Index) -> Iterator[tuple[Index, Index | None]]:
    return vectors(size, 2 * unit().lanes)


def widen(row: Array, start: Index, count: Index | None) -> list[Value]:
    lanes = unit().lanes
    if row.dtype != torch.bfloat16:
        return row.read(start, count, 2 * lanes).split(lanes)
    words = row.read_stored(start, count, 2 * lanes).view("i32")
    return [(words << 16).view("f32"), (words & 0xFFFF0000).view("f32")]


def in_widened_order(x: Value, dtype: torch.dtype) -> Value:
    return x.shuffle([*range(0, x.lanes, 2), *range(1, x.lanes, 2)]) if dtype == torch.bfloat16 else x


def in_stored_order(x: Value, dtype: torch.dtype) -> Value:
    return x.shuffle(i // 2 + i % 2 * x.lanes // 2 for i in range(x.lanes)) if dtype == torch.bfloat16 else x


def by_head(x: Array, d: Index) -> Array:
    """[..., h * d] as [..., h, d]."""
    step = x.strides[-1]
    return Rows(x.pointer, x.dtype, [*x.shape[:-1], x.shape[-1] // d, d], [*x.strides[:-1], step * d, step])  # type: ignore[list-item]


def row_at(address: Value, cache: Array) -> Array:
    return Rows(Pointer.at(address, cache.pointer.kind), cache.dtype, cache.shape[-1:], cache.strides[-1:])


def prefetch_row(row: Array, size: int, level: int = 2) -> None:
    if row.is_dense:
        nbytes = size * row.dtype.itemsize
        for offset in [*range(0, nbytes, LINE), *([nbytes - 1] if nbytes % LINE else [])]:
            (row.pointer.view("i8") + offset).prefetch(level)


class Dots:
    """The sums of a tile of heads by a tile of rows."""

    def __init__(self, heads: Heads) -> None:
        self.heads, self.sums = heads, [[Var(zeros()) for _ in range(heads.rows)] for _ in range(heads.tile)]

    def add(self, queries: Pointer, rows: Sequence[Array]) -> None:
        """`queries` is [heads.tile, pitch(d)]."""
        lanes, d = unit().lanes, self.heads.d
        for start, count in pairs(d):
            widened = [widen(row, start, count) for row in rows]
            for half in range(2):
                for h, sums in enumerate(self.sums):
                    q = (queries + (start + (h * pitch(d) + half * lanes))).load(lanes)
                    for total, x in zip(sums, widened, strict=True):
                        total.value = fma(q, x[half], total.value)

    def totals(self) -> list[Value]:
        """For each head, a lane for each row. Every place in the tile sums in the same order."""
        sums = fold_each([total.value for row in self.sums for total in row])
        return sums.split(self.heads.rows)[: self.heads.tile]


def fold_each(xs: list[Value], combine: Reducer = operator.add) -> Value:
    """Lane i is the `fold` of xs[i]. The first two rounds stay within 128 bits, where shuffles are cheapest."""
    lanes = xs[0].lanes
    xs = xs + [const(0, xs[0].kind, lanes)] * (max(1 << (len(xs) - 1).bit_length(), 4) - len(xs))
    for order in ((0, lanes, 1, lanes + 1), (0, 1, lanes, lanes + 1)):
        low, neighbours = [i + j for i in range(0, lanes, 4) for j in order], zip(xs[::2], xs[1::2], strict=True)
        xs = [combine(a.shuffle(low, b), a.shuffle((i + 2 for i in low), b)) for a, b in neighbours]
    while len(xs) > 1:
        xs = [a.join(b) for a, b in zip(xs[::2], xs[1::2], strict=True)]
    (fours,) = xs
    for _ in range((lanes // 4).bit_length() - 1):
        even = [i for i in range(fours.lanes) if i // 4 % 2 == 0]
        fours = combine(fours.shuffle(even), fours.shuffle(i + 4 for i in even))
    return fours
