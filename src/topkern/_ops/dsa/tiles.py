"""What the Triton and Gluon kernels that score keys share. These functions hold no layout, so both dialects call them.

A program takes a block of one, two or four queries of a request, and a share of its tiles of keys. Keys are the rows
of each product. Its columns are one part of the heads of all the block's queries, in an order that leaves the sum
over a query's heads within a thread, or at worst a warp.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from topkern._core.launch import cdiv, next_power_of_2
from topkern._lang.basics import load_clamped

# These change from call to call, so no kernel specialises on them.
SIZES = [
    "first_block", "first_row", "end_row", "s_q", "n", "row_width", "columns", "chunk", "pages", "page_size",
    "table_stride",
]  # fmt: skip
NO_KEY = tl.constexpr(1 << 30)


@dataclass(frozen=True)
class IndexerSpec:
    """A scoring kernel's compile-time constants."""

    heads: int
    d: int
    queries: int  # of a block
    part_heads: int  # of each query in one product
    keys: int  # of a tile
    page_size: int  # 0 if it is an argument
    whole_words: bool  # a packed cache's scales are aligned

    @property
    def parts(self) -> int:
        return cdiv(self.heads, self.part_heads)

    @property
    def columns(self) -> int:
        return self.queries * self.part_heads

    @property
    def padded_d(self) -> int:
        return max(next_power_of_2(self.d), 32)


class Strides(NamedTuple):
    """Strides in elements, and two flags that are 0 or 1. Kernels specialise on them.

    It is flat, since Triton 3.6 loses the constants of a tuple within a tuple.
    """

    q_request: int
    q_query: int
    q_head: int
    q_column: int
    weights_request: int
    weights_query: int
    weights_head: int
    keys_page: int
    keys_token: int
    keys_column: int
    ends_request: int
    ends_query: int
    starts: int
    scales: int
    table: int  # between a request's pages
    causal: int
    shifted: int


@triton.jit
def key_range(starts_ptr, ends_ptr, request: tl.tensor, j: tl.tensor, s_q: tl.tensor, n: tl.tensor, strides: Strides):
    """The keys of a request's query j, with 0 <= start <= end <= n."""
    length_ptr = ends_ptr + request.to(tl.int64) * strides.ends_request + j.to(tl.int64) * strides.ends_query
    unseen = (s_q - 1 - j) * strides.causal
    end = load_clamped(length_ptr, unseen, n + unseen) - unseen
    if starts_ptr is None:
        return end * 0, end
    else:
        return load_clamped(starts_ptr + j.to(tl.int64) * strides.starts, 0, end), end


@triton.jit
def find_block(first_block: tl.tensor, s_q: tl.tensor, SPEC: tl.constexpr):
    """This program's request, and its first query there."""
    block, blocks = first_block + tl.program_id(0), (s_q + SPEC.queries - 1) // SPEC.queries
    return block // blocks, block % blocks * SPEC.queries


@triton.jit
def open_rows(
    starts_ptr, ends_ptr, out_ptr, request: tl.tensor, j: tl.tensor, first_row: tl.tensor, end_row: tl.tensor,
    s_q: tl.tensor, n: tl.tensor, row_width: tl.tensor, columns: tl.tensor, strides: Strides,
):  # fmt: skip
    """For each query j, the keys [start, end) whose scores are stored, and where that of key 0 would go.

    `out` holds the rows [first_row, end_row). Any other query gets no keys.
    """
    row = request * s_q + j
    start, end = key_range(starts_ptr, ends_ptr, request, tl.minimum(j, s_q - 1), s_q, n, strides)
    origin = start * strides.shifted
    end = origin + tl.minimum(end - origin, columns)
    end = tl.where((j < s_q) & (row >= first_row) & (row < end_row) & (start < end), end, 0)
    return start, end, out_ptr + (row - first_row).to(tl.int64) * row_width - origin


@triton.jit
def share_of_tiles(start: tl.tensor, end: tl.tensor, chunk: tl.tensor, SPEC: tl.constexpr):
    """This program's run [first, last) of the tiles that its block sees: `chunk` of them, or more if they must."""
    low = tl.min(tl.where(end > 0, start, NO_KEY), 0) // SPEC.keys
    high = (tl.max(end, 0) + SPEC.keys - 1) // SPEC.keys
    share = tl.maximum(chunk, (high - low + tl.num_programs(1) - 1) // tl.num_programs(1))
    first = low + tl.program_id(1) * share
    return first, tl.minimum(first + share, high)


@triton.jit
def _owners(
    column: tl.tensor, first: tl.tensor, part: tl.tensor, s_q: tl.tensor, RUN: tl.constexpr, SPEC: tl.constexpr
):
    """The query and the head of each column. RUN neighbours belong to one query."""
    j = tl.minimum(first + column // RUN % SPEC.queries, s_q - 1)
    head = part * SPEC.part_heads + column // (RUN * SPEC.queries) * RUN + column % RUN
    return j.to(tl.int64), head.to(tl.int64)


@triton.jit
def load_q(
    q_ptr, request: tl.tensor, first: tl.tensor, part: tl.tensor, column: tl.tensor, channel: tl.tensor,
    s_q: tl.tensor, strides: Strides, RUN: tl.constexpr, SPEC: tl.constexpr,
):  # fmt: skip
    """[columns, channels], with zeros for padding."""
    j, head = _owners(column, first, part, s_q, RUN, SPEC)
    row_ptr = q_ptr + request.to(tl.int64) * strides.q_request + j * strides.q_query + head * strides.q_head
    at = row_ptr[:, None] + channel.to(tl.int64)[None, :] * strides.q_column
    if SPEC.heads % SPEC.part_heads == 0 and SPEC.d == SPEC.padded_d:
        return tl.load(at)
    else:
        return tl.load(at, (head < SPEC.heads)[:, None] & (channel < SPEC.d)[None, :], other=0.0)


@triton.jit
def load_weights(
    weights_ptr, request: tl.tensor, first: tl.tensor, part: tl.tensor, column: tl.tensor, s_q: tl.tensor,
    strides: Strides, RUN: tl.constexpr, SPEC: tl.constexpr,
):  # fmt: skip
    j, head = _owners(column, first, part, s_q, RUN, SPEC)
    request_ptr = weights_ptr + request.to(tl.int64) * strides.weights_request
    at = request_ptr + j * strides.weights_query + head * strides.weights_head
    if SPEC.heads % SPEC.part_heads == 0:
        return tl.load(at).to(tl.float32)
    else:
        return tl.load(at, head < SPEC.heads, other=0.0).to(tl.float32)


@triton.jit
def sum_heads(products: tl.tensor, weights: tl.tensor, RUN: tl.constexpr, SPEC: tl.constexpr):
    """[keys, queries]. A NaN survives the ReLU, so that its key is never chosen."""
    terms = tl.maximum(products, 0.0, propagate_nan=tl.PropagateNan.ALL) * weights[None, :]
    terms = terms.reshape([SPEC.keys, SPEC.columns // (4 * RUN), 4 // SPEC.queries, SPEC.queries, RUN])
    return tl.sum(tl.sum(tl.sum(terms, 1), 3), 1)


@triton.jit
def load_entry(table_ptr, index: tl.tensor, wanted: tl.tensor, strides: Strides):
    return tl.load(table_ptr + tl.cast(index, tl.int64) * strides.table, wanted, other=-1)


@triton.jit
def page_of(entry: tl.tensor, pages: tl.tensor):
    """A table's entry as int32, or -1 if it is out of range."""
    return tl.where((entry >= 0) & (entry < pages), entry, -1).to(tl.int32)
