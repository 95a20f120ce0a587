"""One description for every MLA operation.

A *group* is a set of query rows that read the same keys: the heads of one query where keys come from an index list,
or the heads of all of a request's queries where they come from a block table.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from topkern._core.checks import FP8
from topkern._core.launch import cdiv
from topkern._core.problem import Outputs, Problem
from topkern._core.signature import Scale
from topkern._ops.cache.formats import FORMATS, Format


@dataclass(frozen=True, kw_only=True)
class MlaProblem(Problem):
    queries: tuple[int, ...]  # the dimensions of q before its heads
    heads: int
    d_qk: int
    d_v: int
    q_dtype: torch.dtype
    kv_dtype: torch.dtype  # FP8 for a packed cache
    dense: bool  # keys come from a block table, not from an index list
    capacity: int  # the most keys that a group can have
    pages: int
    page_size: int
    causal: bool = False  # the queries of a group see different keys
    has_lengths: bool
    has_sink: bool
    max_logits: bool = False
    cache_format: str | None = None
    extra_capacity: int | None = None  # of the index list of a second cache

    @property
    def packing(self) -> Format | None:
        return None if self.cache_format is None else FORMATS[self.cache_format]

    def most_blocks(self, keys: int) -> int:
        """Blocks of `keys` in a group. The second cache's begin a new one."""
        return cdiv(self.capacity, keys) + cdiv(self.extra_capacity or 0, keys)

    @property
    def groups(self) -> int:
        return self.queries[0] if self.dense else math.prod(self.queries)

    @property
    def rows(self) -> int:
        """Query rows in a group."""
        return self.queries[1] * self.heads if self.dense else self.heads

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.q_dtype == FP8 else self.q_dtype

    def outputs(self) -> Outputs:
        heads = (*self.queries, self.heads)
        results = {"out": ((*heads, self.d_v), self.out_dtype), "lse": (heads, torch.float32)}
        if self.max_logits:
            results["max_logits"] = (heads, torch.float32)
        return results


class Operands(NamedTuple):
    """A call's tensors under the names that kernels use. `table` is the block table or the index list."""

    q: Tensor
    kv: Tensor
    table: Tensor
    lengths: Tensor | None
    sink: Tensor | None
    q_scale: Scale
    kv_scale: Scale
    out: Tensor
    lse: Tensor
    max_logits: Tensor | None
    extra_kv: Tensor | None
    extra_table: Tensor | None
    extra_lengths: Tensor | None


def operands_of(
    args: Any, kv: Tensor, table: Tensor, lengths: Tensor | None, max_logits: Tensor | None = None,
    extra_kv: Tensor | None = None, extra_table: Tensor | None = None, extra_lengths: Tensor | None = None,
) -> Operands:  # fmt: skip
    """The parameters are those that the operations name differently, or may lack."""
    return Operands(
        args.q, kv, table, lengths, args.sink, args.q_scale, args.kv_scale, args.out, args.lse, max_logits, extra_kv,
        extra_table, extra_lengths,
    )  # fmt: skip


class MlaArgs(Protocol):
    @property
    def softmax_scale(self) -> float: ...

    @property
    def base2(self) -> bool:
        """Give lse and max_logits in base 2. This and the next are the conventions of other libraries."""

    @property
    def empty_is_inf(self) -> bool:
        """Give a query with no key an lse of +inf."""

    def operands(self) -> Operands: ...
