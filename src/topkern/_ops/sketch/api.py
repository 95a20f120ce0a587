"""`new_sketch`, `sketch_update` and `sketch_topk`."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from topkern._core.checks import FLOATS, FP8, Shapes, check_range, check_tensor
from topkern._core.operation import Operation
from topkern._core.problem import Outputs
from topkern._ops.quest import api as quest
from topkern._ops.quest.api import MOST_TOKENS, PagedProblem, UpdateProblem
from topkern._ops.sketch.layout import SketchLayout

CACHES = (*FLOATS, FP8)
FIRST_TOKENS, RECENT_TOKENS = 16, 32


class UpdateArgs(NamedTuple):
    k_cache: Tensor
    sketch: Tensor
    block_table: Tensor
    seq_lens: Tensor
    new_lens: int | Tensor | None


class SelectArgs(NamedTuple):
    q: Tensor
    sketch: Tensor
    block_table: Tensor
    seq_lens: Tensor
    page_size: int
    topk: int
    first_tokens: int
    recent_tokens: int
    indices: Tensor


@dataclass(frozen=True, kw_only=True)
class SelectProblem(PagedProblem):
    group: int  # query heads for each KV head
    topk: int
    first_tokens: int
    recent_tokens: int

    def outputs(self) -> Outputs:
        return {"indices": ((self.b, self.h_kv, self.topk), torch.int32)}


def check_keys(k_cache: Tensor, shapes: Shapes) -> SketchLayout:
    shapes.check("k_cache", k_cache, "pages page_size h_kv d", CACHES)
    for size in ("page_size", "h_kv", "d"):
        check_range(size, shapes[size], 1, MOST_TOKENS)
    return SketchLayout(shapes["page_size"], shapes["d"])


def check_sketch(args: Any, shapes: Shapes, dtype: torch.dtype) -> dict[str, Any]:
    """As `check_paging`, with the sketch."""
    shapes.check("sketch", args.sketch, "pages h_kv bytes", (torch.uint8,))
    paging = quest.check_paging(args, shapes, dtype)
    page_size, d = shapes["page_size"], shapes["d"]
    if shapes["bytes"] != (nbytes := SketchLayout(page_size, d).nbytes):
        raise ValueError(
            f"sketch must come from new_sketch, which gives {nbytes} bytes for pages of {page_size} tokens and heads "
            f"of size {d} as in {' and '.join(sorted({shapes.sources[size] for size in ('page_size', 'd')}))}; "
            f"got {shapes['bytes']}"
        )
    check_range("the number of pages in sketch times page_size", shapes["pages"] * page_size, 0)
    return paging


def check_topk(topk: int, first_tokens: int, recent_tokens: int) -> dict[str, Any]:
    rule = {"topk": topk, "first_tokens": first_tokens, "recent_tokens": recent_tokens}
    for name, count in rule.items():
        check_range(name, count, int(name == "topk"), MOST_TOKENS)
    if topk < first_tokens + recent_tokens:
        raise ValueError(f"topk must hold first_tokens + recent_tokens = {first_tokens + recent_tokens}, got {topk}")
    return rule


def _describe_update(args: UpdateArgs, shapes: Shapes) -> UpdateProblem:
    check_keys(args.k_cache, shapes)
    paging = check_sketch(args, shapes, args.k_cache.dtype)
    return UpdateProblem(**paging, new_tokens=quest.most_new_tokens(args.new_lens, shapes))


def _describe_topk(args: SelectArgs, shapes: Shapes) -> SelectProblem:
    shapes.check("q", args.q, "b h_q d", FLOATS)
    shapes.bind("page_size", args.page_size, "page_size")
    paging = check_sketch(args, shapes, args.q.dtype)
    rule = check_topk(args.topk, args.first_tokens, args.recent_tokens)
    return SelectProblem(**paging, **rule, group=quest.group_size(shapes["h_q"], shapes["h_kv"], "sketch"))


_paged = functools.partial(Operation, audit=functools.partial(quest.audit_paging, "sketch"))
_UPDATERS = "triton_sketch_update", "cpu_sketch_update", "torch_sketch_update"
_SELECTORS = "triton_sketch_topk", "cpu_sketch_topk", "torch_sketch_topk"
_UPDATE = _paged("sketch_update", UpdateArgs, _describe_update, updates=("sketch",), kernels=_UPDATERS)
_TOPK = _paged("sketch_topk", SelectArgs, _describe_topk, results=("indices",), kernels=_SELECTORS)


def new_sketch(k_cache: Tensor) -> Tensor:
    """Uninitialised room for the sketch of `k_cache`, which is [pages, page_size, h_kv, d].

    Returns:
        uint8 [pages, h_kv, bytes]. The bytes are private. Where a page of the cache moves, move its sketch with it.
    """
    check_tensor("k_cache", k_cache)
    layout = check_keys(k_cache, shapes := Shapes())
    return k_cache.new_empty(shapes["pages"], shapes["h_kv"], layout.nbytes, dtype=torch.uint8)


def sketch_update(
    k_cache: Tensor, sketch: Tensor, block_table: Tensor, seq_lens: Tensor, *, new_lens: int | Tensor | None = None
) -> None:
    """Recompute, from valid tokens alone, the sketch of each page that holds one of a request's new tokens.

    It keeps two levels for each channel, a quarter of the way in from the page's least and greatest finite key, and
    one bit for each element that says which is nearer.

    Args:
        k_cache: [pages, page_size, h_kv, d], in a float dtype or FP8.
        sketch: from `new_sketch`, written in place.
        block_table: [b, max_pages]. A page outside the cache is skipped.
        seq_lens: [b], counting the new tokens.
        new_lens: how many of each request's last tokens are new: an int, or [b]. None means all.
    """
    _UPDATE.run(k_cache, sketch, block_table, seq_lens, new_lens)


def sketch_topk(
    q: Tensor,
    sketch: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    page_size: int,
    topk: int,
    first_tokens: int = FIRST_TOKENS,
    recent_tokens: int = RECENT_TOKENS,
) -> Tensor:
    """Choose each KV head's tokens for one decode step.

    A token's score is the largest product of its estimated key with one of the group's queries. Ties go to the lower
    position, and a score of NaN is never chosen. A kernel may round a page's `q * (high level - low level)` to 8
    bits, which costs far less than the sketch's own error.

    Args:
        q: [b, h_q, d]. Negate it if the softmax's scale or the keys' descale is negative.
        sketch: kept current by `sketch_update`.
        block_table: [b, max_pages]. A page outside the cache is never chosen.
        seq_lens: [b].
        page_size: tokens in a page.
        topk: tokens to keep. A request that it covers keeps every token, and its sketch is not read.
        first_tokens, recent_tokens: tokens at the start and the end of a request that are always kept, within `topk`.

    Returns:
        int32 [b, h_kv, topk]: slots, `page * page_size + offset`, in the order of their positions, padded with -1.
    """
    return _TOPK.run(q, sketch, block_table, seq_lens, page_size, topk, first_tokens, recent_tokens).indices
