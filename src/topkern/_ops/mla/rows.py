"""How a Triton or Gluon MLA kernel finds its queries and keys in memory. These functions hold no layout."""

from typing import NamedTuple

import triton
import triton.language as tl

from topkern._ops.mla.call import MlaCall, first_row_of, group_of, in_whole_blocks, listed_keys


class RowSet(NamedTuple):
    """Rows in memory: row i lies at start + number[i] * stride, and exists if 0 <= number[i] < limit."""

    start: tl.tensor
    number: tl.tensor
    stride: tl.tensor
    limit: tl.tensor


@triton.jit
def query_rows(call: MlaCall, item: tl.tensor, iota: tl.tensor):
    """Where an item's queries lie. `iota` is an arange over the tile's rows."""
    first = first_row_of(call, item)
    offset = group_of(call, item).to(tl.int64) * call.constants.q_group_stride
    start = call.io.q + offset + first.to(tl.int64) * call.constants.q_row_stride
    return RowSet(start, iota, call.constants.q_row_stride, call.spec.rows - first)


@triton.jit
def _narrow(entry: tl.tensor):
    if entry.dtype == tl.int64:
        return tl.where(entry.to(tl.uint64) < 2**31, entry, -1).to(tl.int32)
    else:
        return entry


@triton.jit
def load_entries(call: MlaCall, group: tl.tensor, block: tl.tensor, iota: tl.tensor, length: tl.tensor):
    """The table's entries for a block: pages or slots of the cache, and -1 at or past `length`.

    `iota` is an arange over the block's keys. Where a block lies within one page, the entry is a scalar. With a second
    cache, the result is a pair: the entries, and whether they are that cache's.
    """
    SPEC: tl.constexpr = call.spec
    row_ptr = call.io.table + group.to(tl.int64) * call.table_stride
    first = tl.cast(block * SPEC.block_keys, tl.int32)
    if SPEC.causal:
        length = tl.minimum(length, call.capacity)
    if SPEC.whole_pages:
        column = first.to(tl.uint32) // SPEC.main.page_size
        return _narrow(tl.load(row_ptr + column.to(tl.int32), first < length, other=-1))
    elif SPEC.dense:
        column = (first + iota).to(tl.uint32) // SPEC.main.page_size
        return _narrow(tl.load(row_ptr + column.to(tl.int32), iota < length - first, other=-1))
    elif SPEC.extra is None:
        return _narrow(tl.load(row_ptr + first + iota, iota < length - first, other=-1))
    else:
        listed = listed_keys(call, call.io.lengths, group, call.capacity, SPEC.main.groups_per_length)
        extra_first = first - in_whole_blocks(call, listed)
        extra_ptr = call.io.extra_table + group.to(tl.int64) * call.constants.extra_table_stride + extra_first
        is_extra = extra_first >= 0
        left = tl.where(is_extra, length, tl.minimum(listed, length)) - first
        return _narrow(tl.load(tl.where(is_extra, extra_ptr, row_ptr + first) + iota, iota < left, other=-1)), is_extra


@triton.jit
def _slot_offsets(slot: tl.tensor, LAYOUT: tl.constexpr, SCALES: tl.constexpr):
    page, within = slot.to(tl.uint32) // LAYOUT.page_size, slot.to(tl.uint32) % LAYOUT.page_size
    STRIDE: tl.constexpr = LAYOUT.scale_stride if SCALES else LAYOUT.row_stride
    return page.to(tl.int64) * LAYOUT.page_stride + within.to(tl.int64) * STRIDE + LAYOUT.scale_start * SCALES


@triton.jit
def _slot_rows(call: MlaCall, entry: tl.tensor, SCALES: tl.constexpr):
    MAIN: tl.constexpr = call.spec.main
    EXTRA: tl.constexpr = call.spec.extra
    ALIGNMENT: tl.constexpr = 1 if SCALES else call.spec.alignment  # Triton 3.9 forgets it in a choice of offsets
    if EXTRA is None:
        return RowSet(call.io.kv + _slot_offsets(entry, MAIN, SCALES), entry, 0, call.pages)
    else:
        slot, is_extra = entry
        in_main, in_extra = _slot_offsets(slot, MAIN, SCALES), _slot_offsets(slot, EXTRA, SCALES)
        start = tl.where(is_extra, call.io.extra_kv, call.io.kv) + tl.where(is_extra, in_extra, in_main)
        return RowSet(
            tl.multiple_of(start, ALIGNMENT), slot, 0, tl.where(is_extra, call.constants.extra_slots, call.pages)
        )


@triton.jit
def key_rows(call: MlaCall, entry: tl.tensor, block: tl.tensor, iota: tl.tensor, length: tl.tensor):
    """Where a block's keys lie, from its entries."""
    SPEC: tl.constexpr = call.spec
    MAIN: tl.constexpr = SPEC.main
    first = tl.cast(block * SPEC.block_keys, tl.int32)
    if SPEC.whole_pages:
        within = (first.to(tl.uint32) % MAIN.page_size).to(tl.int64) * MAIN.row_stride
        start = call.io.kv + entry.to(tl.int64) * MAIN.page_stride + within
        count = tl.where(entry.to(tl.uint32) < call.pages.to(tl.uint32), length - first, 0)
        return RowSet(start, iota, MAIN.row_stride, count)
    elif SPEC.dense:
        within = ((first + iota).to(tl.uint32) % MAIN.page_size).to(tl.int64) * MAIN.row_stride
        return RowSet(call.io.kv + within, entry, MAIN.page_stride, call.pages)
    elif SPEC.extra is None and MAIN.page_size == 1:
        return RowSet(call.io.kv, entry, MAIN.page_stride, call.pages)
    else:
        return _slot_rows(call, entry, SCALES=False)


@triton.jit
def scale_pointers(call: MlaCall, entry: tl.tensor):
    """Where the scales of a block's packed rows start."""
    return _slot_rows(call, entry, SCALES=True).start


@triton.jit
def exist(rows: RowSet):
    return rows.number.to(tl.uint32) < rows.limit.to(tl.uint32)


@triton.jit
def pointers(rows: RowSet):
    return rows.start + rows.number.to(tl.int64) * rows.stride
