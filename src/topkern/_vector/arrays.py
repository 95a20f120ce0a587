"""Tensors as a kernel sees them: any strides and any float dtype, read as FP32, and never a byte past a row's end."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch

from topkern._core.checks import FP8
from topkern._vector.control import Var, branch, loop, stack, when
from topkern._vector.floats import STORAGE, from_storage, to_storage
from topkern._vector.maths import minimum, padded, where
from topkern._vector.values import Index, Operand, Pointer, Value, alike, const, unit

Self = TypeVar("Self", bound="Array")


class Array:
    """`x[i, j]` reads or writes one element, as f32 or i64. `x.at(i)` is a view, and a row moves whole vectors."""

    def __init__(self, pointer: Pointer, dtype: torch.dtype, shape: Sequence[Value], strides: Sequence[Index]) -> None:
        self.pointer, self.dtype, self.shape, self.strides = pointer, dtype, shape, strides

    @property
    def is_dense(self) -> bool:
        """Whether the last dimension is known, while tracing, to be contiguous."""
        return isinstance(self.strides[-1], int) and self.strides[-1] == 1

    def at(self: Self, *index: Index) -> Self:
        pointer = self.pointer
        for i, stride in zip(index, self.strides[: len(index)], strict=True):
            pointer += stride * i
        return type(self)(pointer, self.dtype, self.shape[len(index) :], self.strides[len(index) :])

    @property
    def rows(self) -> Value:
        """All dimensions but the last, as one."""
        return math.prod(self.shape[:-1], start=const(1, "i64"))

    def index_of_row(self, row: Value) -> tuple[Value, ...]:
        index: list[Value] = []
        for size in reversed(self.shape[1:-1]):
            row, index = row // size, [row % size, *index]
        return (row, *index)[: len(self.shape) - 1]

    def row(self: Self, row: Value) -> Self:
        return self.at(*self.index_of_row(row))

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Value:
        return from_storage(self._element(index).load(), self.dtype)

    def __setitem__(self, index: Index | tuple[Index, ...], x: Operand) -> None:
        value = x if isinstance(x, Value) else const(x, "f32" if self.dtype.is_floating_point else "i64")
        self._element(index).store(to_storage(value, self.dtype))

    def read(self, start: Index, count: Index | None = None, lanes: int = 0) -> Value:
        """A vector of a row as f32. Lanes from `count` on are zeros, and their memory is not touched."""
        return from_storage(self.read_stored(start, count, lanes), self.dtype)

    def read_stored(self, start: Index, count: Index | None = None, lanes: int = 0) -> Value:
        """As `read`, with the bits as they are stored."""
        lanes, kind = lanes or unit().lanes, STORAGE[self.dtype]
        count = lanes if count is None else count
        if self.is_dense and isinstance(count, int) and count > 0:
            return padded(self._element(start).load(min(count, lanes)), lanes)
        result = Var(const(0, kind, lanes))
        for is_whole in branch(self.is_dense and count >= lanes):
            if is_whole:
                result.value = self._element(start).load(lanes)
            else:
                (buffer := stack(kind, lanes)).store(result.value)
                for i in loop(minimum(count, lanes)):
                    buffer[i] = self._element(start + i).load()
                result.value = buffer.load(lanes)
        return result.value

    def write(self, start: Index, x: Value, count: Index | None = None) -> None:
        """The first `count` lanes of an f32 vector, or all, into a row."""
        self.write_stored(start, to_storage(x, self.dtype), count)

    def write_stored(self, start: Index, x: Value, count: Index | None = None) -> None:
        count = x.lanes if count is None else count
        for is_whole in branch(self.is_dense and count >= x.lanes):
            if is_whole:
                self._element(start).store(x)
            else:
                (buffer := stack(x.kind, x.lanes)).store(x)
                for i in loop(minimum(count, x.lanes)):
                    self._element(start + i).store(buffer[i])

    def _element(self, index: Index | tuple[Index, ...]) -> Pointer:
        element = self.at(*index) if isinstance(index, tuple) else self.at(index)
        if element.shape:
            raise IndexError(f"an element of this array has {len(self.shape)} indices")
        return element.pointer


class Rows(Array):
    """An array whose vectors are single loads if its last dimension is contiguous, and are gathered if not."""


class Indices:
    """A tensor of int32 or int64, to be read."""

    def __init__(self, raw: Array, itemsize: Value) -> None:
        self.raw, self.itemsize, self.shape = raw, itemsize, raw.shape  # `raw` has bytes, and strides in bytes

    def at(self, *index: Index) -> "Indices":
        return Indices(self.raw.at(*index), self.itemsize)

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Value:
        element, result = self.raw._element(index), Var(0)
        for is_wide in branch(self.itemsize == 8):
            result.value = element.view("i64" if is_wide else "i32").load().to("i64")
        return result.value


class Floats:
    """A tensor of up to `RANK` dimensions in any float dtype, or None. One code serves all, so it moves whole rows."""

    RANK = 3
    DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64, FP8, torch.float8_e8m0fnu

    def __init__(self, raw: Array, code: Value) -> None:
        self.raw, self.code = raw, code  # `raw` is as in `Indices`; `code` is a place in DTYPES, or -1

    @property
    def is_given(self) -> Value:
        return self.code >= 0

    def at(self, *index: Index) -> "Floats":
        return Floats(self.raw.at(*index), self.code)

    def after(self, start: Index) -> "Floats":
        """A row from this element on."""
        return Floats(Array(self.raw.at(start).pointer, self.raw.dtype, self.raw.shape, self.raw.strides), self.code)

    def get(self, *index: Index, default: Operand = 0.0) -> Value:
        """An element as f32; `default` if the tensor is None."""
        result = Var(default)
        for dtype in self._dtypes():
            result.value = from_storage(self.raw.at(*index).pointer.view(STORAGE[dtype]).load(), dtype)
        return result.value

    def copy_to(self, target: Pointer, count: Index) -> None:
        """The start of a row, as f32."""
        for i, values in self.pieces(count):
            (target + i).store(values)

    def pieces(self, count: Index) -> Iterator[tuple[Value, Value]]:
        """A loop over the start of a row: a place, and the f32 vector or scalar there. Some may come twice."""
        for dtype in self._dtypes():
            for i, place, lanes in self._pieces(dtype, count):
                yield i, from_storage(place.load(lanes), dtype)

    def copy_from(self, source: Pointer, count: Index) -> None:
        """f32 values into the start of a row, which must be FP32, BF16 or FP16."""
        for dtype in self._dtypes(3):
            for i, place, lanes in self._pieces(dtype, count):
                place.store(to_storage((source + i).load(lanes), dtype))

    def _dtypes(self, count: int = len(DTYPES)) -> Iterator[torch.dtype]:
        for code, dtype in enumerate(self.DTYPES[:count]):
            with when(self.code == code):
                yield dtype

    def _pieces(self, dtype: torch.dtype, count: Index) -> Iterator[tuple[Value, Pointer, int]]:
        """Vectors if the row is contiguous and fills one, the last overlapping its neighbour; else single elements."""
        kind, lanes = STORAGE[dtype], unit().lanes
        whole = where((alike(self.raw.strides[0])[0] == dtype.itemsize) & (alike(count)[0] >= lanes), count, 0)
        for start in loop(0, whole, lanes):
            i = minimum(start, whole - lanes)
            yield i, self.raw.pointer.view(kind) + i, lanes
        for i in loop(whole, count):
            yield i, self.raw.at(i).pointer.view(kind), 0


def either_floats(condition: Value, a: Floats, b: Floats) -> Floats:
    return Floats(either(condition, a.raw, b.raw), where(condition, a.code, b.code))


def either(condition: Value, a: Array, b: Array) -> Array:
    """`where`, for two arrays of one dtype and rank."""
    shape, strides = (
        [where(condition, *pair) for pair in zip(*sizes, strict=True)]
        for sizes in ((a.shape, b.shape), (a.strides, b.strides))
    )
    start = Pointer.at(where(condition, a.pointer.address, b.pointer.address), a.pointer.kind)
    return Array(start, a.dtype, shape, strides)


def vectors(size: Index, lanes: int = 0) -> Iterator[tuple[Index, Index | None]]:
    """(start, count) over a row: a loop over whole vectors, whose count is None, and then the tail."""
    lanes = lanes or unit().lanes
    whole = size // lanes * lanes
    for start in loop(0, whole, lanes):
        yield start, None
    if isinstance(size, Value):
        with when(size > whole):
            yield whole, size - whole
    elif size % lanes:
        yield whole, size % lanes
