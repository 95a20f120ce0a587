"""The checks that the indexer's top-k and its logits share."""

from typing import Any

import torch
from torch import Tensor

from topkern._core.checks import FLOATS, FP8, INDICES, Shapes, check_dtype, check_range
from topkern._fp8 import require_scale
from topkern._ops.audits import audit_block_table, audit_lengths
from topkern._ops.cache.formats import BYTES
from topkern._ops.cache.index_format import check_index_cache
from topkern._ops.topk.api import MOST_COLUMNS

Fields = dict[str, Any]  # of an IndexerProblem


def _query_fields(shapes: Shapes, q: Tensor) -> Fields:
    check_range("the head count of q", shapes["h"], 1)
    check_range("the last dimension of q", shapes["d"], 1)
    return {"heads": shapes["h"], "d": shapes["d"], "dtype": q.dtype}


def check_prefill(args: Any) -> Fields:
    shapes = Shapes()
    shapes.check("q", args.q, "t h d", (FP8, *FLOATS))
    check_dtype("k", args.k, (args.q.dtype,), "like q")
    shapes.check("k", args.k, "n d", (args.q.dtype,))
    require_scale("k_scale", args.k_scale, "k", args.k)
    if args.k_scale is not None:
        shapes.check("k_scale", args.k_scale, "n" if args.k_scale.dim() < 2 else "n 1", FLOATS)
    shapes.check("weights", args.weights, "t h", FLOATS)
    shapes.check("starts", args.starts, "t", INDICES)
    shapes.check("ends", args.ends, "t", INDICES)
    check_range("the length of k", shapes["n"], 0, MOST_COLUMNS)
    return {"requests": 1, "s_q": shapes["t"], "n": shapes["n"], **_query_fields(shapes, args.q)}


def check_decode(args: Any) -> Fields:
    shapes, q, cache, causal = Shapes(), args.q, args.index_cache, args.seq_lens.dim() < 2
    shapes.check("q", q, "b s_q h d", (FP8, *FLOATS))
    check_dtype("index_cache", cache, BYTES if q.dtype == FP8 else (q.dtype,), "to go with this q")
    check_index_cache("index_cache", cache, shapes["d"], "q")
    shapes.check("weights", args.weights, "b s_q h", FLOATS)
    shapes.check("block_table", args.block_table, "b max_pages", INDICES)
    shapes.check("seq_lens", args.seq_lens, "b" if causal else "b s_q", INDICES)
    pages, page_size = cache.shape[0], cache.shape[1]
    check_range("the page size of index_cache", page_size, 1)
    check_range("the number of slots in index_cache", pages * page_size, 0)
    n = shapes["max_pages"] * page_size
    check_range("the number of tokens that a row of block_table covers", n, 0, MOST_COLUMNS)
    return {
        "requests": shapes["b"], "s_q": shapes["s_q"], "n": n, "paged": True, "pages": pages, "page_size": page_size,
        "pages_aligned": _pages_are_aligned(cache), "causal": causal, **_query_fields(shapes, q),
    }  # fmt: skip


def _pages_are_aligned(cache: Tensor) -> bool:
    """False for a tensor that is being traced, which has no address; no kernel is chosen then."""
    if torch.compiler.is_compiling() or type(cache) not in (Tensor, torch.nn.Parameter):
        return False
    return cache.dtype in BYTES and cache.data_ptr() % 16 == 0 and cache.stride(0) % 16 == 0


def audit_prefill(args: Any) -> None:
    audit_lengths("starts", args.starts, len(args.k))
    audit_lengths("ends", args.ends, len(args.k))


def audit_decode(args: Any) -> None:
    longest = args.seq_lens if args.seq_lens.dim() == 1 else args.seq_lens.amax(1)
    audit_block_table(args.block_table, longest, *args.index_cache.shape[:2])
