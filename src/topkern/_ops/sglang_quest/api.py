"""Two private operations: FP32 page bounds over a pool of token slots, and one score for all heads."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from topkern._core.checks import FLOATS, FP8, INDICES, Shapes, check_range
from topkern._core.operation import Operation
from topkern._core.problem import Outputs, Problem
from topkern._ops.quest.api import MOST_TOKENS


class BoundsArgs(NamedTuple):
    k_buffer: Tensor
    req_to_token: Tensor
    reqs: Tensor
    seq_lens: Tensor
    start_page: Tensor
    end_page: Tensor
    page_size: int
    page_k_min: Tensor
    page_k_max: Tensor
    page_valid: Tensor


class ScoresArgs(NamedTuple):
    queries: Tensor
    page_k_min: Tensor
    page_k_max: Tensor
    page_valid: Tensor
    phys_pages: Tensor
    scores: Tensor


@dataclass(frozen=True, kw_only=True)
class PoolProblem(Problem):
    b: int
    width: int  # the most pages of one request
    pool: int
    h_kv: int
    d: int


@dataclass(frozen=True, kw_only=True)
class BoundsProblem(PoolProblem):
    page_size: int
    slots: int  # rows of k_buffer
    requests: int  # rows of req_to_token
    capacity: int  # its columns


@dataclass(frozen=True, kw_only=True)
class ScoresProblem(PoolProblem):
    def outputs(self) -> Outputs:
        return {"scores": ((self.b, self.width), torch.float32)}


def _check_pool(args: BoundsArgs | ScoresArgs, shapes: Shapes) -> dict[str, Any]:
    """Returns the sizes of the pool."""
    shapes.check("page_k_min", args.page_k_min, "pages h_kv d", (torch.float32,))
    shapes.check("page_k_max", args.page_k_max, "pages h_kv d", (torch.float32,))
    shapes.check("page_valid", args.page_valid, "pages", (torch.bool,))
    for name in ("page_k_min", "page_k_max", "page_valid"):
        if not (x := getattr(args, name)).is_contiguous():
            raise ValueError(f"{name} must be contiguous, got strides {x.stride()}")
    check_range("the number of pages in page_k_min", shapes["pages"], 1)
    check_range("h_kv times d", shapes["h_kv"] * shapes["d"], 1)
    return {"pool": shapes["pages"], "h_kv": shapes["h_kv"], "d": shapes["d"]}


def _describe_bounds(args: BoundsArgs, shapes: Shapes) -> BoundsProblem:
    pool = _check_pool(args, shapes)
    shapes.check("k_buffer", args.k_buffer, "tokens h_kv d", (*FLOATS, FP8))
    shapes.check("req_to_token", args.req_to_token, "requests max_len", INDICES)
    for name in ("reqs", "seq_lens", "start_page", "end_page"):
        shapes.check(name, getattr(args, name), "b", INDICES)
    check_range("page_size", args.page_size, 1, MOST_TOKENS)
    check_range("the number of tokens in k_buffer", shapes["tokens"], 1)
    check_range("the number of rows of req_to_token", shapes["requests"], 1)
    check_range("the width of req_to_token", shapes["max_len"], 0, MOST_TOKENS)
    table: dict[str, Any] = {"requests": shapes["requests"], "capacity": shapes["max_len"], "page_size": args.page_size}
    width = -(-shapes["max_len"] // args.page_size)
    return BoundsProblem(**pool, **table, b=shapes["b"], width=width, slots=shapes["tokens"])


def _describe_scores(args: ScoresArgs, shapes: Shapes) -> ScoresProblem:
    pool = _check_pool(args, shapes)
    shapes.check("queries", args.queries, "b h_kv d", FLOATS)
    shapes.check("phys_pages", args.phys_pages, "b n", INDICES)
    check_range("the width of phys_pages", shapes["n"], 0, MOST_TOKENS)
    return ScoresProblem(**pool, b=shapes["b"], width=shapes["n"])


_BOUNDS = Operation(
    "_quest_pooled_bounds",
    BoundsArgs,
    _describe_bounds,
    updates=("page_k_min", "page_k_max", "page_valid"),
    kernels=("triton_pooled_bounds", "torch_pooled_bounds"),
)
_SCORES = Operation(
    "_quest_pooled_scores",
    ScoresArgs,
    _describe_scores,
    results=("scores",),
    kernels=("triton_pooled_scores", "torch_pooled_scores"),
)


def _quest_pooled_bounds(
    k_buffer: Tensor, req_to_token: Tensor, reqs: Tensor, seq_lens: Tensor, start_page: Tensor, end_page: Tensor,
    page_size: int, page_k_min: Tensor, page_k_max: Tensor, page_valid: Tensor,
) -> None:  # fmt: skip
    """Summarise pages `start_page <= p < end_page` of each request from its valid tokens, and mark them valid.

    `req_to_token` lists each token's slot in `k_buffer`. A page's first slot, divided by `page_size`, is its place in
    the pool. A request, a page or a slot out of range is skipped.
    """
    _BOUNDS.run(
        k_buffer, req_to_token, reqs, seq_lens, start_page, end_page, page_size, page_k_min, page_k_max, page_valid
    )


def _quest_pooled_scores(
    queries: Tensor, page_k_min: Tensor, page_k_max: Tensor, page_valid: Tensor, phys_pages: Tensor
) -> Tensor:
    """FP32 [b, n]: `max(q * min, q * max)` summed over heads and channels; -inf for a page with no summary."""
    return _SCORES.run(queries, page_k_min, page_k_max, page_valid, phys_pages).scores
