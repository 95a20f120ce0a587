"""How a Triton kernel finds a slot's fields in a cache, plain or packed."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from topkern._core import memory
from topkern._core.checks import FP8, INT32_MAX
from topkern._core.launch import next_power_of_2, previous_power_of_2
from topkern._ops.cache.api import CacheProblem
from topkern._ops.cache.formats.layout import Format

MOST_GROUP = 16384  # values under one scale, which a program holds at once
TILE_VALUES = 4096
SIZES = ["tokens", "capacity", "page_size", "slots_stride"]  # no kernel specialises on them


class Strides(NamedTuple):
    """Distances within a cache, in its elements."""

    page: int
    token: int  # between the values, or the codes and tails, of two tokens
    column: int
    scale_start: int = 0  # within a page
    scale_token: int = 0
    tail_start: int = 0


@dataclass(frozen=True)
class CacheSpec:
    """A cache kernel's compile-time constants. Tiles are padded to powers of two."""

    rows: int  # of a program
    width: int
    packing: Format | None
    whole_words: bool  # scales and tails are aligned
    quantised: bool
    capability: int

    @property
    def columns(self) -> int:
        """The columns of a tile: one step of a plain row, or one scale group of a packed row."""
        return next_power_of_2(self.packing.group if self.packing else min(self.width, 1024))

    @property
    def groups(self) -> int:
        return next_power_of_2(self.packing.groups) if self.packing else 1

    @property
    def tail(self) -> int:
        return next_power_of_2(self.packing.tail) if self.packing else 0


class Tactic(NamedTuple):
    rows: int
    warps: int


def why_not_cache(problem: CacheProblem) -> str | None:
    if max(problem.capacity, problem.tokens) > INT32_MAX // 2:
        return f"takes at most {INT32_MAX // 2} slots and rows"
    if problem.packing and problem.packing.group > MOST_GROUP:
        return f"takes at most {MOST_GROUP} values under one scale, not {problem.packing.group}"
    return None


def row_tactics(problem: CacheProblem) -> list[Tactic]:
    padded = next_power_of_2(problem.packing.codes if problem.packing else min(problem.width, 1024))
    rows = min(previous_power_of_2(TILE_VALUES // padded), 8)
    return list(dict.fromkeys([Tactic(rows, 4), Tactic(max(rows // 4, 1), 4), Tactic(2 * rows, 8)]))


def bind(problem: CacheProblem, tactic: Tactic, cache: Tensor, slots: Tensor) -> dict[str, Any]:
    """The trailing arguments that the writer and the reader share, less `tokens`."""
    (page, token, _), column, packing = memory.strides(cache), cache.stride(2), problem.packing
    strides, whole_words = Strides(page, token, column), False
    if packing is not None:
        codes, scales, tail = packing.places(cache.shape[1], token)
        strides = Strides(page, codes.stride, column, scales.start * column, scales.stride, tail.start * column)
        whole_words = column == 1 and all(x % 4 == 0 for x in (cache.data_ptr(), *strides._replace(column=0)))
    quantised = problem.cache_dtype == FP8
    spec = CacheSpec(tactic.rows, problem.width, packing, whole_words, quantised, problem.device.capability)
    return {
        "capacity": problem.capacity, "page_size": max(problem.page_size, 1), "slots_stride": slots.stride(0),
        "strides": strides, "SPEC": spec, "num_warps": tactic.warps,
    }  # fmt: skip


@triton.jit
def load_slots(slots_ptr, row: tl.tensor, tokens: tl.tensor, capacity: tl.tensor, slots_stride: tl.tensor):
    """The rows' slots as int32, with -1 for a slot out of range and for a row from `tokens` on."""
    slot = tl.load(slots_ptr + row.to(tl.int64) * slots_stride, row < tokens, other=-1)
    return tl.where((slot >= 0) & (slot < capacity), slot, -1).to(tl.int32)


@triton.jit
def locate(cache_ptr, slot: tl.tensor, page_size: tl.tensor, strides: Strides, SPEC: tl.constexpr):
    """Pointers to each slot's first value or code, and to its first scale. Those into an 8-bit cache are to bytes."""
    if SPEC.quantised or SPEC.packing is not None:
        cache_ptr = cache_ptr.to(tl.pointer_type(tl.uint8))
    page_ptr, offset = cache_ptr + (slot // page_size).to(tl.int64) * strides.page, (slot % page_size).to(tl.int64)
    return page_ptr + offset * strides.token, page_ptr + strides.scale_start + offset * strides.scale_token


@triton.jit
def code_columns(SPEC: tl.constexpr):
    """[1, groups, columns]: the place of each code in its row, and whether it exists."""
    group, within = tl.arange(0, SPEC.groups)[None, :, None], tl.arange(0, SPEC.columns)[None, None, :]
    column = (group * SPEC.packing.group + within).to(tl.int64)
    return column, (group < SPEC.packing.groups) & (within < SPEC.packing.group)
