"""The arguments of the indexer's operations, and their checks.

A top-k reads `topk` and `scratch_bytes` and fills `indices`. The logits read the fields after those and fill `logits`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from topkern._core.checks import FLOATS, FP8, INDICES, Namer, Shapes, check_dtype, check_range
from topkern._fp8 import require_scale
from topkern._ops.audits import audit_block_table, audit_lengths
from topkern._ops.cache.formats import BYTES
from topkern._ops.cache.index_format import check_index_cache
from topkern._ops.dsa.problem import IndexerProblem, Operands, decode_operands, least_scratch, prefill_operands
from topkern._ops.topk.api import MOST_COLUMNS


class PrefillArgs(NamedTuple):
    q: Tensor
    k: Tensor
    k_scale: Tensor | None
    weights: Tensor
    starts: Tensor
    ends: Tensor
    topk: int = 0
    scratch_bytes: int = 0
    columns: int = 0
    shifted: bool = False
    clean: bool = False
    logits_dtype: torch.dtype = torch.float32
    indices: Tensor | None = None
    logits: Tensor | None = None

    def operands(self: Any) -> Operands:
        return prefill_operands(self, self.logits if self.indices is None else self.indices)


class DecodeArgs(NamedTuple):
    q: Tensor
    index_cache: Tensor
    weights: Tensor
    block_table: Tensor
    seq_lens: Tensor
    topk: int = 0
    scratch_bytes: int = 0
    columns: int = 0
    clean: bool = False
    logits_dtype: torch.dtype = torch.float32
    indices: Tensor | None = None
    logits: Tensor | None = None

    def operands(self: Any) -> Operands:
        return decode_operands(self, self.logits if self.indices is None else self.indices)


def _check_prefill(args: PrefillArgs, shapes: Shapes) -> dict[str, Any]:
    k = shapes.name("k")
    shapes.check("q", args.q, "t h d", (FP8, *FLOATS))
    check_dtype(k, args.k, (args.q.dtype,), "like q")
    shapes.check("k", args.k, "n d", (args.q.dtype,))
    require_scale(shapes.name("k_scale"), args.k_scale, k, args.k)
    if args.k_scale is not None:
        shapes.check("k_scale", args.k_scale, "n" if args.k_scale.dim() < 2 else "n 1", FLOATS)
    shapes.check("weights", args.weights, "t h", FLOATS)
    shapes.check("starts", args.starts, "t", INDICES)
    shapes.check("ends", args.ends, "t", INDICES)
    check_range(f"the length of {k}", shapes["n"], 0, MOST_COLUMNS)
    return {"requests": 1, "s_q": shapes["t"], "n": shapes["n"], "shifted": args.shifted}


def _check_decode(args: DecodeArgs, shapes: Shapes) -> dict[str, Any]:
    cache, name, causal = args.index_cache, shapes.name("index_cache"), args.seq_lens.dim() < 2
    shapes.check("q", args.q, "b s_q h d", (FP8, *FLOATS))
    check_dtype(name, cache, BYTES if args.q.dtype == FP8 else (args.q.dtype,), "to go with this q")
    check_index_cache(name, cache, shapes["d"], "q")
    shapes.check("weights", args.weights, "b s_q h", FLOATS)
    shapes.check("block_table", args.block_table, "b max_pages", INDICES)
    shapes.check("seq_lens", args.seq_lens, "b" if causal else "b s_q", INDICES)
    pages, page_size = cache.shape[0], cache.shape[1]
    check_range(f"the page size of {name}", page_size, 1)
    check_range(f"the number of slots in {name}", pages * page_size, 0)
    n = shapes["max_pages"] * page_size
    check_range("the number of tokens that a row of block_table covers", n, 0, MOST_COLUMNS)
    paging = {"paged": True, "pages": pages, "page_size": page_size, "pages_aligned": _pages_are_aligned(cache)}
    return {"requests": shapes["b"], "s_q": shapes["s_q"], "n": n, "causal": causal, **paging}


def _pages_are_aligned(cache: Tensor) -> bool:
    """False for a tensor that is being traced, which has no address; no kernel is chosen then."""
    if torch.compiler.is_compiling() or type(cache) not in (Tensor, torch.nn.Parameter):
        return False
    return cache.dtype in BYTES and cache.data_ptr() % 16 == 0 and cache.stride(0) % 16 == 0


def _check_inputs(args: PrefillArgs | DecodeArgs, shapes: Shapes) -> dict[str, Any]:
    """Returns the fields of an IndexerProblem that follow from the tensors."""
    fields = _check_prefill(args, shapes) if isinstance(args, PrefillArgs) else _check_decode(args, shapes)
    check_range("the head count of q", shapes["h"], 1)
    check_range("the last dimension of q", shapes["d"], 1)
    return {**fields, "heads": shapes["h"], "d": shapes["d"], "dtype": args.q.dtype}


def describe_topk(args: PrefillArgs | DecodeArgs, shapes: Shapes) -> IndexerProblem:
    fields = _check_inputs(args, shapes)
    check_range("topk", args.topk, 0, MOST_COLUMNS)
    least = least_scratch(min(args.topk, fields["n"]), fields["heads"], fields["d"])
    if args.scratch_bytes < least:
        raise ValueError(f"scratch_bytes must be at least {least} to serve one query, got {args.scratch_bytes}")
    return IndexerProblem(topk=args.topk, scratch_bytes=args.scratch_bytes, **fields)


def describe_logits(args: PrefillArgs | DecodeArgs, shapes: Shapes) -> IndexerProblem:
    fields = _check_inputs(args, shapes)
    check_range(shapes.name("columns"), args.columns, 0, MOST_COLUMNS)
    check_dtype("logits_dtype", args.logits_dtype, (torch.float32, torch.bfloat16))
    return IndexerProblem(columns=args.columns, clean=args.clean, logits_dtype=args.logits_dtype, **fields)


def audit_prefill(args: PrefillArgs, name: Namer) -> None:
    audit_lengths(name("starts"), args.starts, len(args.k))
    audit_lengths(name("ends"), args.ends, len(args.k))


def audit_decode(args: DecodeArgs, name: Namer) -> None:
    longest = args.seq_lens if args.seq_lens.dim() == 1 else args.seq_lens.amax(1)
    audit_block_table(args.block_table, longest, args.index_cache, name)
