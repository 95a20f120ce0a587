"""How the CPU's MLA kernel finds a group's keys, asks for them ahead of time, and decodes them."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from topkern._core.checks import FP8, INT32_MAX
from topkern._core.launch import cdiv
from topkern._ops.cache.formats.layout import Format
from topkern._vector.arrays import Array, Indices, vectors
from topkern._vector.control import Var, loop, stack, when
from topkern._vector.floats import E4M3_STEP, STORAGE, Halves, from_e4m3, from_storage
from topkern._vector.maths import absolute, clamp, maximum, minimum, where
from topkern._vector.scratch import LINE
from topkern._vector.values import Index, Pointer, Value, alike, const

RUN = 16  # columns that are decoded at once
LEAST_SCALE = 2.0**-109  # below it, a decoded e4m3 may be subnormal, which products in BF16 take for zero


class Storage(NamedTuple):
    """How a key is stored, which is fixed at compile time."""

    dtype: torch.dtype
    width: int
    packing: Format | None
    is_dense: bool  # a row is contiguous
    in_pairs: bool  # it is decoded to BF16, which is scored in pairs, and not to FP32

    def decoded(self, memory: Pointer) -> Pointer:
        return Halves(memory.node, "i16") if self.in_pairs else memory

    @property
    def pitch(self) -> int:
        """The distance between decoded keys: an odd number of lines, so that a column spreads over the cache's sets."""
        return (cdiv(self.width, 32) | 1) * 32 if self.in_pairs else cdiv(self.width, 32) * 32 + 16

    @property
    def step(self) -> float:
        """The factor by which a decoded key is smaller than its real value."""
        return E4M3_STEP if self.dtype == FP8 else 1.0

    @property
    def nbytes(self) -> int:
        """The bytes to prefetch from a key's address."""
        if self.packing is None:
            return self.width * self.dtype.itemsize
        return self.packing.token_bytes - self.packing.scale_bytes * self.packing.split_by_page


class Key(NamedTuple):
    """An entry of a `KeyList`."""

    address: Value
    scales: Value  # their address, where the format keeps them apart
    stride: Value  # between a row's elements, which the two caches need not share
    position: Value


KEY_WORDS = len(Key._fields)


class KeyList:
    """Keys that are known to lie inside a cache."""

    def __init__(self, memory: Pointer) -> None:
        self.memory, self.count = memory, Var(0)

    def append(self, key: Key) -> None:
        for i, field in enumerate(key):
            self.memory[self.count.value * KEY_WORDS + i] = field
        self.count.value += 1

    def __getitem__(self, index: Value) -> Key:
        """An index past the end gives the last key."""
        entry = self.memory + minimum(index, self.count.value - 1) * KEY_WORDS
        return Key._make(entry[i] for i in range(KEY_WORDS))

    def fits_bf16(self, storage: Storage) -> Value | bool:
        """Whether BF16 holds these keys of 8 or 16 bits exactly: unless a scale is tiny, or is no power of two."""
        if (packing := storage.packing) is None:
            return True
        groups = packing.codes // packing.group
        misfits = Var(const(0, "i32", groups))
        for i in loop(self.count.value):
            scales = _scales_of(self[i], _token_of(self[i], storage), packing).load(groups)
            size = absolute(scales)
            misfits.value |= where(size < LEAST_SCALE, size.view("i32"), size.view("i32") & 0x7FFFFF)
        return functools.reduce(operator.or_, map(misfits.value.lane, range(groups))) == 0


class KeySource(NamedTuple):
    """A cache, with one group's row of the block table or list of slots."""

    cache: Array
    table: Indices
    length: Value  # in keys, and within the table
    drafts: Value  # positions past the table, from which a causal mask counts back too
    is_paged: bool

    @staticmethod
    def of(
        cache: Array, table: Indices, lengths: Indices | None, group: tuple[Value, ...], is_paged: bool
    ) -> "KeySource":
        capacity = table.shape[-1] * (cache.shape[1] if is_paged else 1)
        given = capacity if lengths is None else clamp(lengths[group[: len(lengths.shape)]], 0, INT32_MAX)
        return KeySource(cache, table.at(*group), minimum(given, capacity), maximum(given - capacity, 0), is_paged)

    def locate(self, start: Value, stop: Value, storage: Storage, found: KeyList) -> None:
        """Appends the keys at these positions, but for those that name no place in the cache."""
        for position in loop(clamp(start, 0, self.length), minimum(stop, self.length)):
            if self.is_paged:
                page, offset = self.table[position // self.page_size], position % self.page_size
            else:
                slot = self.table[position]
                page, offset = where(slot < 0, -1, slot // self.page_size), slot % self.page_size
            with when((page >= 0) & (page < self.cache.shape[0]), likely=True):
                row, scales = self._places(page, offset, storage.packing)
                # A miss in the TLB stalls the core. Here, many of them overlap.
                row.prefetch_stream()
                (row.view("i8") + (storage.nbytes - 1)).prefetch_stream()
                found.append(Key(row.address, scales.address, alike(self.cache.strides[-1])[0], position))

    def _places(self, page: Value, offset: Value, packing: Format | None) -> tuple[Pointer, Pointer]:
        """The addresses of a token and, where they lie apart, of its scales."""
        start = self.cache.at(page).pointer
        if packing is None or not packing.split_by_page:
            row = self.cache.at(page, offset).pointer if len(self.cache.shape) == 3 else start
            return row, row
        codes, scales, _ = packing.places(1, 0)  # the scales start after the data of all the page's tokens
        return start + offset * codes.stride, start + (self.page_size * scales.start + offset * scales.stride)

    @property
    def page_size(self) -> Index:
        return self.cache.shape[1] if len(self.cache.shape) == 3 else 1


def prefetch(key: Key, storage: Storage) -> None:
    for offset in loop(0, storage.nbytes + LINE, LINE):
        Pointer.at(key.address + minimum(offset, storage.nbytes - 1), "i8").prefetch_stream()


class Decoding(NamedTuple):
    """A key to decode, where to put it, and a later key to prefetch meanwhile."""

    key: Key
    target: Pointer
    later: Key


def decode(jobs: Sequence[Decoding], storage: Storage) -> Iterator[Index]:
    """A loop over runs of columns, which writes the keys over `storage.step`, padded with zeros to a whole run.

    Its body is the place for arithmetic. Decoding and waiting for memory need other units of the core, and hide in it.
    """
    for job in jobs:
        Pointer.at(job.later.address + (storage.nbytes - 1), "i8").prefetch_stream()
    if storage.packing is not None:
        yield from _decode_packed(jobs, storage, storage.packing)
        return
    rows = [_row_of(job.key, storage) for job in jobs]
    for start, count in vectors(storage.width, RUN):
        for job, row in zip(jobs, rows, strict=True):
            Pointer.at(job.later.address + start * storage.dtype.itemsize, "i8").prefetch_stream()
            stored = row.read_stored(start, count, RUN)
            values = from_e4m3(stored) if storage.dtype == FP8 else from_storage(stored, storage.dtype)
            (job.target + start).store(values)
        yield start


def _row_of(key: Key, storage: Storage) -> Array:
    pointer = Pointer.at(key.address, STORAGE[storage.dtype])
    return Array(pointer, storage.dtype, [const(storage.width, "i64")], [1 if storage.is_dense else key.stride])


def _decode_packed(jobs: Sequence[Decoding], storage: Storage, packing: Format) -> Iterator[Index]:
    tokens = [_token_of(job.key, storage) for job in jobs]
    scales = [_scales_of(job.key, token, packing) for job, token in zip(jobs, tokens, strict=True)]
    for job in jobs if packing.split_by_page else ():
        Pointer.at(job.later.scales, "i8").prefetch_stream()
    for start in loop(0, packing.codes, RUN):
        for job, token, scale in zip(jobs, tokens, scales, strict=True):
            Pointer.at(job.later.address + start, "i8").prefetch_stream()
            (job.target + start).store(from_e4m3((token + start).load(RUN)) * scale[start // packing.group])
        yield start
    for start in loop(packing.codes, packing.width, RUN):
        offset = 2 * start + (packing.places(1, 0).tail.start - 2 * packing.codes)
        for job, token in zip(jobs, tokens, strict=True):
            Pointer.at(job.later.address + offset, "i8").prefetch_stream()
            tail = from_storage((token + offset).view("i16").load(RUN), torch.bfloat16)
            (job.target + start).store(tail * (1 / storage.step))
        yield start


def _token_of(key: Key, storage: Storage) -> Pointer:
    """A packed key's bytes, contiguous."""
    token = Pointer.at(key.address, "i8")
    if storage.is_dense:
        return token
    copy = stack("i8", storage.nbytes)
    for i in loop(storage.nbytes):
        copy[i] = token[i * key.stride]
    return copy


def _scales_of(key: Key, token: Pointer, packing: Format) -> Pointer:
    """A packed key's scales, in FP32."""
    stored = token + packing.places(1, 0).scales.start
    if packing.split_by_page:
        stored = Pointer.at(key.scales, "i8")
    if not packing.exponent_scales:
        return stored.view("f32")
    exponents, scales = stored.load(packing.scale_bytes).to("i32", unsigned=True), stack("f32", packing.scale_bytes)
    scales.store(where(exponents == 255, math.nan, where(exponents == 0, 2.0**-127, (exponents << 23).view("f32"))))
    return scales
