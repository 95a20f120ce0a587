"""`quest_update`, `quest_select` and `quest_decode`."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from topkern._core.checks import FLOATS, INDICES, Namer, Shapes, check_dtype, check_range
from topkern._core.operation import Operation
from topkern._core.problem import Outputs, Problem
from topkern._ops.audits import audit_block_table, audit_values

MOST_TOKENS = 2**30  # in one row of a block table; leaves int32 room to round a length up
INT64_MAX = 2**63 - 1


class UpdateArgs(NamedTuple):
    k_cache: Tensor
    summaries: Tensor
    block_table: Tensor
    seq_lens: Tensor
    new_lens: int | Tensor | None


class SelectArgs(NamedTuple):
    q: Tensor
    summaries: Tensor
    block_table: Tensor
    seq_lens: Tensor
    page_size: int
    budget: int
    first_pages: int
    recent_pages: int
    spread: float
    positions: Tensor


class DecodeArgs(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    summaries: Tensor
    block_table: Tensor
    seq_lens: Tensor
    budget: int
    first_pages: int
    recent_pages: int
    spread: float
    softmax_scale: float | None
    sink: Tensor | None
    out: Tensor
    lse: Tensor


@dataclass(frozen=True, kw_only=True)
class PagedProblem(Problem):
    b: int
    width: int  # of the block table
    pool: int  # pages in the cache
    page_size: int
    h_kv: int
    d: int
    dtype: torch.dtype

    @property
    def capacity(self) -> int:
        """The longest request that the table can hold."""
        return self.width * self.page_size


@dataclass(frozen=True, kw_only=True)
class UpdateProblem(PagedProblem):
    new_tokens: int  # a request has at most this many

    @property
    def touched(self) -> int:
        """The most pages that hold one request's new tokens."""
        if self.new_tokens == 0 or self.pool == 0:
            return 0
        return min((self.new_tokens + self.page_size - 2) // self.page_size + 1, self.width)


@dataclass(frozen=True, kw_only=True)
class SelectProblem(PagedProblem):
    group: int  # query heads for each KV head
    keep: int  # pages in the budget
    first_pages: int
    recent_pages: int
    spread: float

    def outputs(self) -> Outputs:
        return {"positions": ((self.b, self.h_kv, self.keep), torch.int32)}


@dataclass(frozen=True, kw_only=True)
class DecodeProblem(SelectProblem):
    d_v: int

    def outputs(self) -> Outputs:
        heads = self.b, self.h_kv * self.group
        return {"out": ((*heads, self.d_v), self.dtype), "lse": (heads, torch.float32)}


def logit_scale(args: Any) -> float:
    return args.k_cache.shape[-1] ** -0.5 if args.softmax_scale is None else args.softmax_scale


def ranking_queries(q: Tensor, softmax_scale: float | None) -> Tensor:
    """Under a negative scale the least products have the largest weights, so keys are ranked by -q."""
    return -q if softmax_scale is not None and softmax_scale < 0 else q


def check_paging(args: Any, shapes: Shapes, dtype: torch.dtype) -> dict[str, Any]:
    """Check the table and the lengths against the sizes in `shapes`, and return the fields of a PagedProblem."""
    shapes.check("block_table", args.block_table, "b max_pages", INDICES)
    shapes.check("seq_lens", args.seq_lens, "b", INDICES)
    for size in ("page_size", "h_kv", "d"):
        check_range(size, shapes[size], 1, MOST_TOKENS)
    check_range(f"the number of pages in {shapes.sources['pages']}", shapes["pages"], 0)
    check_range("block_table's width times page_size", shapes["max_pages"] * shapes["page_size"], 0, MOST_TOKENS)
    sizes = {size: shapes[size] for size in ("b", "page_size", "h_kv", "d")}
    return {**sizes, "width": shapes["max_pages"], "pool": shapes["pages"], "dtype": dtype}


def group_size(h_q: int, h_kv: int, source: str) -> int:
    if h_q == 0 or h_q % h_kv != 0:
        raise ValueError(f"q must have a positive multiple of the {h_kv} heads of {source}, got {h_q}")
    return h_q // h_kv


def audit_paging(summaries: str, args: Any, name: Namer) -> None:
    page_size = args.k_cache.shape[1] if hasattr(args, "k_cache") else args.page_size
    audit_block_table(args.block_table, args.seq_lens, getattr(args, summaries), name, page_size)
    if isinstance(getattr(args, "new_lens", None), Tensor):
        audit_values("new_lens", args.new_lens, lambda x: x < 0, "at least 0")


def _selection(args: SelectArgs | DecodeArgs, shapes: Shapes) -> dict[str, Any]:
    """Check the queries and the budget, and return the fields of a SelectProblem."""
    q = args.q
    shapes.check("summaries", args.summaries, "pages 2 h_kv d", (q.dtype,))
    paging = check_paging(args, shapes, q.dtype)
    shapes.check("q", q, "b h_q*d" if q.dim() == 2 else "b h_q d", FLOATS)
    h_kv, d, page_size = shapes["h_kv"], shapes["d"], shapes["page_size"]
    if q.dim() == 2 and q.shape[1] % d != 0:
        raise ValueError(f"q must have shape [b, h_q * d] with d = {d} as in summaries, got {list(q.shape)}")
    group = group_size(q.shape[1] // d if q.dim() == 2 else q.shape[1], h_kv, "summaries")
    check_range("budget", args.budget, 1, INT64_MAX)
    check_range("first_pages", args.first_pages, 0, MOST_TOKENS)
    check_range("recent_pages", args.recent_pages, 0, MOST_TOKENS)
    if args.spread < 0:
        raise ValueError(f"spread must be at least 0, got {args.spread}")
    keep = (args.budget - 1) // page_size + 1
    if keep < args.first_pages + args.recent_pages:
        raise ValueError(
            f"budget must hold first_pages + recent_pages = {args.first_pages + args.recent_pages} pages of "
            f"{page_size} tokens, got {args.budget} tokens"
        )
    rule = {"first_pages": args.first_pages, "recent_pages": args.recent_pages, "spread": args.spread}
    return {**paging, **rule, "group": group, "keep": min(keep, MOST_TOKENS)}


def most_new_tokens(new_lens: int | Tensor | None, shapes: Shapes) -> int:
    if isinstance(new_lens, Tensor):
        shapes.check("new_lens", new_lens, "b", INDICES)
    elif new_lens is not None:
        check_range("new_lens", new_lens, 0, INT64_MAX)
        return min(new_lens, MOST_TOKENS)
    return MOST_TOKENS


def _describe_update(args: UpdateArgs, shapes: Shapes) -> UpdateProblem:
    shapes.check("k_cache", args.k_cache, "pages page_size h_kv d", FLOATS)
    shapes.check("summaries", args.summaries, "pages 2 h_kv d", (args.k_cache.dtype,))
    paging = check_paging(args, shapes, args.k_cache.dtype)
    return UpdateProblem(**paging, new_tokens=most_new_tokens(args.new_lens, shapes))


def _describe_select(args: SelectArgs, shapes: Shapes) -> SelectProblem:
    check_dtype("q", args.q, FLOATS)
    shapes.bind("page_size", args.page_size, "page_size")
    selection = _selection(args, shapes)
    check_range("budget", args.budget, 1, MOST_TOKENS)  # it sets the result's size
    return SelectProblem(**selection)


def _describe_decode(args: DecodeArgs, shapes: Shapes) -> DecodeProblem:
    check_dtype("q", args.q, FLOATS)
    check_dtype("k_cache", args.k_cache, (args.q.dtype,), "like q")
    shapes.check("k_cache", args.k_cache, "pages page_size h_kv d", FLOATS)
    check_dtype("v_cache", args.v_cache, (args.q.dtype,), "like q")
    shapes.check("v_cache", args.v_cache, "pages page_size h_kv d_v", FLOATS)
    check_range("the last dimension of v_cache", shapes["d_v"], 1)
    selection = _selection(args, shapes)
    shapes.bind("h_q", shapes["h_kv"] * selection["group"], "q")
    shapes.check("sink", args.sink, "h_q", (torch.float32,))
    return DecodeProblem(**selection, d_v=shapes["d_v"])


_paged = functools.partial(Operation, audit=functools.partial(audit_paging, "summaries"))
_UPDATERS = "triton_update", "cpu_update", "torch_update"
_SELECTORS = "triton_select", "cpu_select", "torch_select"
_UPDATE = _paged("quest_update", UpdateArgs, _describe_update, updates=("summaries",), kernels=_UPDATERS)
_SELECT = _paged("quest_select", SelectArgs, _describe_select, results=("positions",), kernels=_SELECTORS)
_DECODE = _paged(
    "quest_decode",
    DecodeArgs,
    _describe_decode,
    buffers=("out",),
    results=("lse",),
    varying=("softmax_scale",),
    kernels=("triton_decode", "cpu_decode", "torch_decode"),
)


def quest_update(
    k_cache: Tensor, summaries: Tensor, block_table: Tensor, seq_lens: Tensor, *, new_lens: int | Tensor | None = None
) -> None:
    """Recompute, from valid tokens alone, the summary of each page that holds one of a request's new tokens.

    Args:
        k_cache: [pages, page_size, h_kv, d].
        summaries: [pages, 2, h_kv, d] in the dtype of `k_cache`, written in place: each channel's minimum, then its
            maximum.
        block_table: [b, max_pages]. A page outside the cache is skipped.
        seq_lens: [b], counting the new tokens.
        new_lens: how many of each request's last tokens are new: an int, or [b]. None means all.
    """
    _UPDATE.run(k_cache, summaries, block_table, seq_lens, new_lens)


def quest_select(
    q: Tensor,
    summaries: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    page_size: int,
    budget: int,
    first_pages: int = 1,
    recent_pages: int = 2,
    spread: float = 0.5,
) -> Tensor:
    """Choose each KV head's pages for one decode step.

    A page's score is the maximum over the group's query heads of
    `q . (max + min) / 2 + spread * |q| . (max - min) / 2`. Ties go to the lower position.

    Args:
        q: [b, h_q, d] or [b, h_q * d].
        summaries: [pages, 2, h_kv, d] in the dtype of `q`, kept current by `quest_update`.
        block_table: [b, max_pages]. A page outside the cache is never chosen.
        seq_lens: [b].
        page_size: tokens in a page.
        budget: tokens to keep, rounded up to whole pages. It includes the first and recent pages.
        first_pages, recent_pages: pages at the start and the end of a request that are always kept.
        spread: 1 makes the score an upper bound on `q . k` over the page's keys.

    Returns:
        int32 [b, h_kv, ceil(budget / page_size)]: positions in the block table, ascending, padded with -1.
    """
    return _SELECT.run(
        q, summaries, block_table, seq_lens, page_size, budget, first_pages, recent_pages, spread
    ).positions


def quest_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    summaries: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    budget: int,
    first_pages: int = 1,
    recent_pages: int = 2,
    spread: float = 0.5,
    softmax_scale: float | None = None,
    sink: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Exact attention over the pages that `quest_select` returns. A budget that covers a request makes it dense.

    Args:
        q, summaries, block_table, seq_lens, budget, first_pages, recent_pages, spread: as in `quest_select`.
        k_cache: [pages, page_size, h_kv, d] in the dtype of `q`.
        v_cache: [pages, page_size, h_kv, d_v] in the dtype of `q`.
        softmax_scale: `d ** -0.5` by default. If it is negative, the pages are those for `-q`.
        sink: FP32 [h_q], one more logit for each head, whose value is zero.
        out: [b, h_q, d_v], written in place.

    Returns:
        out [b, h_q, d_v] and FP32 lse [b, h_q], a natural log that leaves the sink out.
    """
    done = _DECODE.run(
        q, k_cache, v_cache, summaries, block_table, seq_lens, budget, first_pages, recent_pages, spread,
        softmax_scale, sink, out,
    )  # fmt: skip
    return done.out, done.lse
