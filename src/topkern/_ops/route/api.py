"""`moe_route`."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from topkern._core.checks import FLOATS, Shapes, check_range
from topkern._core.operation import Operation
from topkern._core.problem import Outputs, Problem

SCORINGS = ("softmax", "sigmoid", "sqrt_softplus")
RAW = "raw"  # for shims: the score is the logit itself


class RouteArgs(NamedTuple):
    """The fields up to `scale` are those of `moe_route`. The next four are private: they serve other libraries."""

    logits: Tensor
    top_k: int
    scoring: str = "softmax"
    bias: Tensor | None = None
    n_groups: int = 1
    topk_groups: int = 1
    renormalize: bool = True
    scale: float = 1.0
    # True ranks experts by score + bias, and groups by their two best. False ranks by logit + bias, and groups by their
    # best: with no bias that is the scores' order, less the false ties that rounding makes.
    rank_scores: bool = False
    shared_experts: int = 0  # more choices, for experts that follow the routed ones and weigh 1
    bf16_weights: bool = False
    replay: Tensor | None = None  # int16 [t, top_k]; also receives the chosen ids
    topk_weights: Tensor = None  # type: ignore[assignment]  # both are allocated before a kernel sees them
    topk_ids: Tensor = None  # type: ignore[assignment]


@dataclass(frozen=True, kw_only=True)
class RouteProblem(Problem):
    tokens: int
    experts: int
    top_k: int
    scoring: str
    n_groups: int  # 1 if no group is dropped
    topk_groups: int
    renormalize: bool
    rank_scores: bool
    shared_experts: int
    dtype: torch.dtype
    weights_dtype: torch.dtype

    def outputs(self) -> Outputs:
        shape = self.tokens, self.top_k + self.shared_experts
        return {"topk_weights": (shape, self.weights_dtype), "topk_ids": (shape, torch.int32)}


def _wrong_scoring(scoring: str) -> ValueError:
    return ValueError(f"scoring must be 'softmax', 'sigmoid' or 'sqrt_softplus', got {scoring!r}")


def _describe(args: RouteArgs, shapes: Shapes) -> RouteProblem:
    shapes.check("logits", args.logits, "t experts", FLOATS)
    shapes.check("bias", args.bias, "experts", FLOATS)
    experts = shapes["experts"]
    if args.scoring not in SCORINGS and args.scoring != RAW:
        raise _wrong_scoring(args.scoring)
    check_range("the number of experts in logits", experts, 1)
    check_range("n_groups", args.n_groups, 1)
    if experts % args.n_groups:
        raise ValueError(f"n_groups must divide the {experts} experts of logits, got {args.n_groups}")
    check_range("topk_groups", args.topk_groups, 1, args.n_groups)
    check_range("top_k", args.top_k, 1, experts)
    if args.top_k > (kept := experts // args.n_groups * args.topk_groups):
        raise ValueError(f"top_k must be at most the {kept} experts of the groups that are kept, got {args.top_k}")
    check_range("shared_experts", args.shared_experts, 0)
    if args.replay is not None:
        shapes.bind("top_k", args.top_k, "top_k")
        shapes.check("replay", args.replay, "t top_k", (torch.int16,))
        check_range("the number of experts, for int16 ids,", experts, 1, 2**15)
    n_groups, topk_groups = (args.n_groups, args.topk_groups) if args.topk_groups < args.n_groups else (1, 1)
    return RouteProblem(
        tokens=shapes["t"], experts=experts, top_k=args.top_k, scoring=args.scoring, n_groups=n_groups,
        topk_groups=topk_groups, renormalize=args.renormalize, rank_scores=args.rank_scores,
        shared_experts=args.shared_experts, dtype=args.logits.dtype,
        weights_dtype=torch.bfloat16 if args.bf16_weights else torch.float32,
    )  # fmt: skip


ROUTE = Operation(
    "moe_route",
    RouteArgs,
    _describe,
    results=("topk_weights", "topk_ids"),
    updates=("replay",),
    varying=("scale",),
    kernels=("triton_route", "cpu_route", "torch_route"),
)


def moe_route(
    logits: Tensor,
    *,
    top_k: int,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    n_groups: int = 1,
    topk_groups: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Choose and weigh each token's experts, in FP32.

    Args:
        logits: [t, experts]. NaN ranks last, and a token's ids are distinct whatever its logits hold.
        top_k: experts for each token.
        scoring: "softmax", "sigmoid" or "sqrt_softplus".
        bias: [experts], added to the scores for the choice, never for the weights.
        n_groups: consecutive, equal groups of experts. A group's rank is the sum of its two best biased scores;
            without a bias, its best score.
        topk_groups: the groups within which experts are chosen.
        renormalize: divide the weights by their sum + 1e-20.
        scale: multiplies the weights last.

    Returns:
        FP32 topk_weights and int32 topk_ids, both [t, top_k]: best expert first, ties to the lower id.
    """
    if isinstance(scoring, str) and scoring == RAW:
        raise _wrong_scoring(scoring)
    done = ROUTE.run(
        logits, top_k, scoring, bias, n_groups, topk_groups, renormalize, scale, rank_scores=bias is not None
    )
    return done.topk_weights, done.topk_ids
