"""What every Triton and Gluon MLA kernel receives, and how it finds its queries and keys.

These functions hold no layout of their own, so both dialects call them. Whatever is in `Form` is decided when a kernel
is compiled: an option that is off leaves no instruction behind.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from topkern._lang.basics import load_clamped, load_scale
from topkern._ops.cache.formats import Format

SIZES = ["groups", "capacity", "pages", "table_stride"]  # change from call to call, so no kernel specialises on them


@dataclass(frozen=True)
class Source:
    """How a cache is laid out, in its elements. A list's slots are rows if `page_size` is 1."""

    page_size: int
    page_stride: int
    row_stride: int
    scale_start: int = 0  # within a page of a packed cache
    scale_stride: int = 0
    groups_per_length: int = 1


@dataclass(frozen=True)
class Form:
    rows: int  # of a group
    heads: int
    d_qk: int
    d_v: int
    dense: bool
    causal: bool
    main: Source
    tile_rows: int  # a tile is the rows of a group that one program takes
    block_keys: int  # a block is the keys of one step
    least_share: int  # 0: tiles are never split. Otherwise see schedule.py
    base2: bool
    empty_is_inf: bool
    extra: Source | None = None
    packing: Format | None = None
    alignment: int = 16  # of the caches' rows, in bytes
    early: bool = False  # see `Splitting`

    @property
    def codes(self) -> int:
        """The columns before a packed row's tail."""
        return self.packing.codes if self.packing else self.d_qk

    @property
    def tail_start(self) -> int:
        return self.packing.places(1, 0).tail.start if self.packing else self.d_qk

    @property
    def row_bytes(self) -> int:
        """From the first code of an 8-bit row to the end of its tail."""
        return self.tail_start + 2 * (self.d_qk - self.codes)

    @property
    def tiles(self) -> int:
        return -(-self.rows // self.tile_rows)

    @property
    def balanced(self) -> bool:
        return self.least_share > 0

    @property
    def whole_pages(self) -> bool:
        return self.dense and self.main.page_size % self.block_keys == 0

    @property
    def part_size(self) -> int:
        """Floats in one partial result: values, then lse and largest logit, padded so that the next is aligned."""
        return -(-self.rows * (self.d_v + 2) // 32) * 32


class Constants(NamedTuple):
    logit_scale: float  # softmax_scale in base 2
    q_group_stride: int
    q_row_stride: int
    out_group_stride: int
    out_row_stride: int
    kv_column_stride: int
    extra_capacity: int | None
    extra_slots: int | None
    extra_table_stride: int | None


class Call(NamedTuple):
    """Pass it straight to a function: an assignment would try to make a tensor of `form`."""

    io: tl.tuple  # Operands
    scratch_ptr: tl.tensor
    constants: Constants
    groups: tl.tensor
    capacity: tl.tensor
    pages: tl.tensor  # or slots, for an index list
    table_stride: tl.tensor
    form: tl.constexpr


class Rows(NamedTuple):
    """Rows in memory: row i lies at start + number[i] * stride, and exists if 0 <= number[i] < limit."""

    start: tl.tensor
    number: tl.tensor
    stride: tl.tensor
    limit: tl.tensor


@triton.jit
def value_scale(call: Call):
    if call.io.kv_scale is None:
        return tl.cast(1.0, tl.float32)
    else:
        return load_scale(call.io.kv_scale)


@triton.jit
def logit_scale(call: Call):
    """From a product of stored values to a logit in base 2."""
    scale = call.constants.logit_scale * value_scale(call)
    if call.io.q_scale is not None:
        scale *= load_scale(call.io.q_scale)
    return scale


@triton.jit
def _listed(call: Call, lengths_ptr, group: tl.tensor, capacity: tl.tensor, GROUPS_EACH: tl.constexpr):
    if lengths_ptr is None:
        return tl.cast(capacity, tl.int32)
    else:
        return load_clamped(lengths_ptr + tl.minimum(group, call.groups - 1) // GROUPS_EACH, 0, capacity)


@triton.jit
def _in_whole_blocks(call: Call, length: tl.tensor):
    return (length + call.form.block_keys - 1) & -call.form.block_keys


@triton.jit
def length_of(call: Call, group: tl.tensor):
    """How many key positions a group has. Those of a second cache follow the first's last block.

    A causal mask counts back from it, so it includes the drafts that lie past the table. A kernel that runs ahead may
    ask for a group past the last.
    """
    DRAFTS: tl.constexpr = call.form.rows // call.form.heads - 1 if call.form.causal else 0
    length = _listed(call, call.io.lengths, group, call.capacity + DRAFTS, call.form.main.groups_per_length)
    if call.form.extra is not None:
        EACH: tl.constexpr = call.form.extra.groups_per_length
        extra = _listed(call, call.io.extra_lengths, group, call.constants.extra_capacity, EACH)
        length = _in_whole_blocks(call, length) + extra
    return length


@triton.jit
def group_of(call: Call, item: tl.tensor):
    """Items number the tiles of all groups."""
    return (tl.cast(item, tl.uint32) // call.form.tiles).to(tl.int32)


@triton.jit
def first_row_of(call: Call, item: tl.tensor):
    return (tl.cast(item, tl.uint32) % call.form.tiles).to(tl.int32) * call.form.tile_rows


@triton.jit
def is_real_row(call: Call, row: tl.tensor):
    """False for the padding of a group's last tile."""
    if call.form.rows % call.form.tile_rows == 0:
        return row.to(tl.uint32) >= 0  # always, and known to the compiler
    else:
        return row < call.form.rows


@triton.jit
def query_rows(call: Call, item: tl.tensor, lane: tl.tensor):
    """Where an item's queries lie. `lane` is an arange over the tile's rows."""
    first = first_row_of(call, item)
    offset = group_of(call, item).to(tl.int64) * call.constants.q_group_stride
    start = call.io.q + offset + first.to(tl.int64) * call.constants.q_row_stride
    return Rows(start, lane, call.constants.q_row_stride, call.form.rows - first)


@triton.jit
def _narrow(entry: tl.tensor):
    if entry.dtype == tl.int64:
        return tl.where(entry.to(tl.uint64) < 2**31, entry, -1).to(tl.int32)
    else:
        return entry


@triton.jit
def load_entries(call: Call, group: tl.tensor, block: tl.tensor, lane: tl.tensor, length: tl.tensor):
    """The table's entries for a block: pages or slots of the cache, and -1 at or past `length`.

    `lane` is an arange over the block's keys. Where a block lies within one page, the entry is a scalar. With a second
    cache, the result is a pair: the entries, and whether they are that cache's.
    """
    FORM: tl.constexpr = call.form
    row_ptr = call.io.table + group.to(tl.int64) * call.table_stride
    first = tl.cast(block * FORM.block_keys, tl.int32)
    if FORM.causal:
        length = tl.minimum(length, call.capacity)
    if FORM.whole_pages:
        column = first.to(tl.uint32) // FORM.main.page_size
        return _narrow(tl.load(row_ptr + column.to(tl.int32), first < length, other=-1))
    elif FORM.dense:
        column = (first + lane).to(tl.uint32) // FORM.main.page_size
        return _narrow(tl.load(row_ptr + column.to(tl.int32), lane < length - first, other=-1))
    elif FORM.extra is None:
        return _narrow(tl.load(row_ptr + first + lane, lane < length - first, other=-1))
    else:
        listed = _listed(call, call.io.lengths, group, call.capacity, FORM.main.groups_per_length)
        extra_first = first - _in_whole_blocks(call, listed)
        extra_ptr = call.io.extra_table + group.to(tl.int64) * call.constants.extra_table_stride + extra_first
        is_extra = extra_first >= 0
        left = tl.where(is_extra, length, tl.minimum(listed, length)) - first
        return _narrow(tl.load(tl.where(is_extra, extra_ptr, row_ptr + first) + lane, lane < left, other=-1)), is_extra


@triton.jit
def _slot_offsets(slot: tl.tensor, SOURCE: tl.constexpr, SCALES: tl.constexpr):
    page, within = slot.to(tl.uint32) // SOURCE.page_size, slot.to(tl.uint32) % SOURCE.page_size
    STRIDE: tl.constexpr = SOURCE.scale_stride if SCALES else SOURCE.row_stride
    return page.to(tl.int64) * SOURCE.page_stride + within.to(tl.int64) * STRIDE + SOURCE.scale_start * SCALES


@triton.jit
def _slot_rows(call: Call, entry: tl.tensor, SCALES: tl.constexpr):
    MAIN: tl.constexpr = call.form.main
    EXTRA: tl.constexpr = call.form.extra
    ALIGNMENT: tl.constexpr = 1 if SCALES else call.form.alignment  # Triton 3.9 forgets it in a choice of offsets
    if EXTRA is None:
        return Rows(call.io.kv + _slot_offsets(entry, MAIN, SCALES), entry, 0, call.pages)
    else:
        slot, is_extra = entry
        in_main, in_extra = _slot_offsets(slot, MAIN, SCALES), _slot_offsets(slot, EXTRA, SCALES)
        start = tl.where(is_extra, call.io.extra_kv, call.io.kv) + tl.where(is_extra, in_extra, in_main)
        return Rows(
            tl.multiple_of(start, ALIGNMENT), slot, 0, tl.where(is_extra, call.constants.extra_slots, call.pages)
        )


@triton.jit
def key_rows(call: Call, entry: tl.tensor, block: tl.tensor, lane: tl.tensor, length: tl.tensor):
    """Where a block's keys lie, from its entries."""
    FORM: tl.constexpr = call.form
    MAIN: tl.constexpr = FORM.main
    first = tl.cast(block * FORM.block_keys, tl.int32)
    if FORM.whole_pages:
        within = (first.to(tl.uint32) % MAIN.page_size).to(tl.int64) * MAIN.row_stride
        start = call.io.kv + entry.to(tl.int64) * MAIN.page_stride + within
        count = tl.where(entry.to(tl.uint32) < call.pages.to(tl.uint32), length - first, 0)
        return Rows(start, lane, MAIN.row_stride, count)
    elif FORM.dense:
        within = ((first + lane).to(tl.uint32) % MAIN.page_size).to(tl.int64) * MAIN.row_stride
        return Rows(call.io.kv + within, entry, MAIN.page_stride, call.pages)
    elif FORM.extra is None and MAIN.page_size == 1:
        return Rows(call.io.kv, entry, MAIN.page_stride, call.pages)
    else:
        return _slot_rows(call, entry, False)


@triton.jit
def scale_pointers(call: Call, entry: tl.tensor):
    """Where the scales of a block's packed rows start."""
    return _slot_rows(call, entry, True).start


@triton.jit
def exist(rows: Rows):
    return rows.number.to(tl.uint32) < rows.limit.to(tl.uint32)


@triton.jit
def pointers(rows: Rows):
    return rows.start + rows.number.to(tl.int64) * rows.stride


@triton.jit
def first_row_to_see(call: Call, position: tl.tensor, length: tl.tensor):
    """Rows run query by query, so under a causal mask a key is seen by all rows from this one on."""
    return tl.maximum(position - length + call.form.rows // call.form.heads, 0) * call.form.heads


@triton.jit
def first_draft(call: Call, length: tl.tensor):
    """Under a causal mask, the position of the first key that not all rows see."""
    return tl.maximum(length - (call.form.rows // call.form.heads - 1), 0)
