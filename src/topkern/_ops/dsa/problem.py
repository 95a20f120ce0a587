"""One description for all of the indexer's operations. A prefill is one request whose keys are not paged."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from topkern._core.checks import FP8
from topkern._core.launch import cdiv
from topkern._core.problem import Outputs, Problem

TILE = 64  # keys scored in one step
LOGITS_PADDING = 1024  # returned rows of logits are a multiple of this many bytes apart


class Operands(NamedTuple):
    """The tensors of any indexer call. In a prefill, q, weights and the bounds lack the leading dimension b."""

    q: Tensor  # [b, s_q, h, d]
    keys: Tensor  # [n, d], or a cache [pages, page_size, ...]
    scales: Tensor | None  # [n]; a packed cache holds its own
    weights: Tensor  # [b, s_q, h]
    starts: Tensor | None  # [s_q]
    ends: Tensor  # [b, s_q], or [b] when causal
    table: Tensor | None  # [b, max_pages]
    out: Tensor  # contiguous, with a row for each query


def prefill_operands(args: Any, out: Tensor) -> Operands:
    scales = args.k_scale if args.k_scale is None or args.k_scale.dim() == 1 else args.k_scale[:, 0]
    return Operands(
        q=args.q, keys=args.k, scales=scales, weights=args.weights, starts=args.starts, ends=args.ends, table=None,
        out=out,
    )  # fmt: skip


def decode_operands(args: Any, out: Tensor) -> Operands:
    return Operands(
        q=args.q, keys=args.index_cache, scales=None, weights=args.weights, starts=None, ends=args.seq_lens,
        table=args.block_table, out=out,
    )  # fmt: skip


class IndexerArgs(Protocol):
    def operands(self) -> Operands: ...


@dataclass(frozen=True, kw_only=True)
class IndexerProblem(Problem):
    requests: int
    s_q: int
    heads: int
    d: int
    n: int  # the most keys that a request can have
    dtype: torch.dtype
    paged: bool = False
    pages: int = 0
    page_size: int = 0
    pages_aligned: bool = False  # the cache is packed, and each page starts on 16 bytes
    causal: bool = False  # a request has one length, and query j sees s_q - 1 - j keys fewer

    topk: int | None = None  # None: the result is the logits themselves, with the next four options
    columns: int = 0
    logits_dtype: torch.dtype = torch.float32
    clean: bool = False  # -inf outside a query's bounds
    shifted: bool = False  # column 0 is a query's first key
    scratch_bytes: int = 0

    @property
    def rows(self) -> int:
        return self.requests * self.s_q

    @property
    def packed(self) -> bool:
        return self.paged and self.dtype == FP8

    @property
    def has_keys(self) -> bool:
        return self.n > 0 and (self.pages > 0 or not self.paged)

    @property
    def row_width(self) -> int:
        """The padded width of a row of logits."""
        if self.topk is None:
            unit = LOGITS_PADDING // self.logits_dtype.itemsize
            return cdiv(self.columns, unit) * unit
        return cdiv(self.n, TILE) * TILE

    def outputs(self) -> Outputs:
        if self.topk is None:
            return {"logits": ((self.rows, self.row_width), self.logits_dtype)}
        queries = (self.requests, self.s_q) if self.paged else (self.s_q,)
        return {"indices": ((*queries, self.topk), torch.int32)}


def least_scratch(topk: int, heads: int, d: int) -> int:
    """Bytes with which the PyTorch kernel serves one query at a time, over any number of keys."""
    return 128 * topk + 1024 * (heads + 2 * d) + 32 * heads * d + 65536
