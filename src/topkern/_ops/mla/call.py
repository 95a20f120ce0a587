"""What every Triton and Gluon MLA kernel receives, and its scales, lengths and tiles.

These functions hold no layout of their own, so both dialects call them. Whatever is in `MlaSpec` is decided when a
kernel is compiled: an option that is off leaves no instruction behind.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from topkern._lang.basics import load_clamped, load_scale
from topkern._ops.cache.formats import Format

SIZES = ["groups", "capacity", "pages", "table_stride"]  # change from call to call, so no kernel specialises on them


@dataclass(frozen=True)
class CacheLayout:
    """How a cache is laid out, in its elements. A list's slots are rows if `page_size` is 1."""

    page_size: int
    page_stride: int
    row_stride: int
    scale_start: int = 0  # within a page of a packed cache
    scale_stride: int = 0
    groups_per_length: int = 1


@dataclass(frozen=True)
class MlaSpec:
    rows: int  # of a group
    heads: int
    d_qk: int
    d_v: int
    dense: bool
    causal: bool
    main: CacheLayout
    tile_rows: int  # a tile is the rows of a group that one program takes
    block_keys: int  # a block is the keys of one step
    least_share: int  # 0: tiles are never split. Otherwise see schedule.py
    base2: bool
    empty_is_inf: bool
    extra: CacheLayout | None = None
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


class MlaCall(NamedTuple):
    """A kernel's arguments. Pass it straight to a function: Triton would make a tensor of `spec` in an assignment."""

    io: tl.tuple  # Operands
    scratch_ptr: tl.tensor
    constants: Constants
    groups: tl.tensor
    capacity: tl.tensor
    pages: tl.tensor  # or slots, for an index list
    table_stride: tl.tensor
    spec: tl.constexpr


@triton.jit
def value_scale(call: MlaCall):
    if call.io.kv_scale is None:
        return tl.cast(1.0, tl.float32)
    else:
        return load_scale(call.io.kv_scale)


@triton.jit
def logit_scale(call: MlaCall):
    """From a product of stored values to a logit in base 2."""
    scale = call.constants.logit_scale * value_scale(call)
    if call.io.q_scale is not None:
        scale *= load_scale(call.io.q_scale)
    return scale


@triton.jit
def listed_keys(call: MlaCall, lengths_ptr, group: tl.tensor, capacity: tl.tensor, GROUPS_EACH: tl.constexpr):
    if lengths_ptr is None:
        return tl.cast(capacity, tl.int32)
    else:
        return load_clamped(lengths_ptr + tl.minimum(group, call.groups - 1) // GROUPS_EACH, 0, capacity)


@triton.jit
def in_whole_blocks(call: MlaCall, length: tl.tensor):
    return (length + call.spec.block_keys - 1) & -call.spec.block_keys


@triton.jit
def length_of(call: MlaCall, group: tl.tensor):
    """How many key positions a group has. Those of a second cache follow the first's last block.

    A causal mask counts back from it, so it includes the drafts that lie past the table. A kernel that runs ahead may
    ask for a group past the last.
    """
    DRAFTS: tl.constexpr = call.spec.rows // call.spec.heads - 1 if call.spec.causal else 0
    length = listed_keys(call, call.io.lengths, group, call.capacity + DRAFTS, call.spec.main.groups_per_length)
    if call.spec.extra is not None:
        EACH: tl.constexpr = call.spec.extra.groups_per_length
        extra = listed_keys(call, call.io.extra_lengths, group, call.constants.extra_capacity, EACH)
        length = in_whole_blocks(call, length) + extra
    return length


@triton.jit
def group_of(call: MlaCall, item: tl.tensor):
    """The group of an item. An item is one tile of one group, and they are numbered group by group."""
    return (tl.cast(item, tl.uint32) // call.spec.tiles).to(tl.int32)


@triton.jit
def first_row_of(call: MlaCall, item: tl.tensor):
    return (tl.cast(item, tl.uint32) % call.spec.tiles).to(tl.int32) * call.spec.tile_rows


@triton.jit
def is_real_row(call: MlaCall, row: tl.tensor):
    """False for the padding of a group's last tile."""
    if call.spec.rows % call.spec.tile_rows == 0:
        return row.to(tl.uint32) >= 0  # always, and known to the compiler
    else:
        return row < call.spec.rows
