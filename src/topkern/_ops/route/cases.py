"""Cases for `moe_route`."""

import functools
from typing import Any

import torch
from torch import Tensor

from topkern._ops.route import reference
from topkern._ops.route.api import RAW, ROUTE, RouteArgs, moe_route
from topkern._testing.case import Case, Inputs, Sampler, require_equal, within, worst_row_error
from topkern._testing.made_up import Tuning
from topkern._testing.outline import Outline

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DEEPSEEK_V3: dict[str, Any] = {"top_k": 8, "scoring": "sigmoid", "n_groups": 8, "topk_groups": 4, "scale": 2.5}
NEAR_TIE = 1e-6  # FP32 may order ranks that are this close either way


def _arguments(inputs: Inputs) -> RouteArgs:
    return RouteArgs(**{"rank_scores": inputs.get("bias") is not None, **inputs})


@functools.wraps(moe_route, assigned=("__name__",))
def _with_private_options(**inputs: Any) -> tuple[Tensor, Tensor]:
    done = ROUTE.run(*_arguments(inputs))
    return done.topk_weights, done.topk_ids


def _has_near_tie(ranks: Tensor, count: int) -> Tensor:
    """Whether, in each row, one of the `count` best is close to another rank without being equal to it."""
    ordered = ranks.sort(descending=True).values
    gaps, upper = -ordered.diff(), ordered[:, :-1]
    return ((upper >= ordered[:, count - 1, None]) & (gaps > 0) & (gaps < NEAR_TIE * (1 + upper.abs()))).any(1)


def verify(inputs: Inputs, result: Any) -> float:
    args, (weights, ids) = _arguments(inputs), result
    (tokens, experts), top_k = args.logits.shape, args.top_k
    chosen = ids[:, :top_k]
    groups, ranks = reference.ranks_of(
        args.logits, args.scoring, args.bias, args.n_groups, args.topk_groups, args.rank_scores
    )
    want = reference.best(ranks, top_k)
    if args.rank_scores or args.bias is not None:  # else nothing is rounded before the choice
        is_valid = (chosen.sort().values.diff() > 0).all(1) & ((chosen >= 0) & (chosen < experts)).all(1)
        is_open = _has_near_tie(ranks, top_k) | _has_near_tie(groups, args.topk_groups)
        want = torch.where((is_valid & is_open)[:, None], chosen, want)
    shared = torch.arange(experts, experts + args.shared_experts, device=ids.device).expand(tokens, -1)
    require_equal("topk_ids", ids, torch.cat([want, shared], 1))
    require_equal("the shared experts' weights", weights[:, top_k:], torch.ones_like(shared))
    if args.replay is not None:
        require_equal("replay", args.replay, chosen)
    exact = reference.weights_of(args.logits, chosen, args.scoring, args.renormalize, args.scale)
    limit = 4e-3 if args.bf16_weights else 3e-6
    return within("the worst row of topk_weights", worst_row_error(weights[:, :top_k], exact), limit)


def case(
    name: str, tokens: int, experts: int, dtype: torch.dtype = FP32, biased: bool = False, transposed: bool = False,
    replayed: bool = False, **options: Any,
) -> Case:  # fmt: skip
    """`rank_scores` among the options leads past the public function, to the operation."""

    def inputs(sample: Sampler) -> Inputs:
        logits = sample.normal(tokens, experts, dtype=dtype, std=2)
        made = {"logits": logits.T.contiguous().T if transposed else logits, **options}
        made |= {"bias": sample.normal(experts, std=0.3)} if biased else {}
        return made | ({"replay": sample.tensor(-1, torch.int16).repeat(tokens, options["top_k"])} if replayed else {})

    nbytes = tokens * (experts * dtype.itemsize + 8 * options["top_k"])
    return Case(name, _with_private_options if "rank_scores" in options else moe_route, inputs, verify, nbytes=nbytes)


def checks() -> list[Case]:
    for_shims: dict[str, Any] = {"rank_scores": False, "shared_experts": 2, "bf16_weights": True, "renormalize": False}
    return [
        case("route-deepseek-v3", 5, 256, biased=True, **DEEPSEEK_V3),
        case("route-softmax", 35, 128, BF16, top_k=8),
        case("route-softplus", 3, 384, FP16, biased=True, top_k=6, scoring="sqrt_softplus", scale=1.5),
        case("route-odd-groups", 4, 60, transposed=True, top_k=5, n_groups=6, topk_groups=3, renormalize=False),
        case("route-many-experts", 2, 1100, BF16, top_k=16, scoring="sigmoid"),
        case("route-for-shims", 7, 40, biased=True, replayed=True, top_k=3, scoring=RAW, **for_shims),
    ]


def benchmarks(full: bool) -> list[Case]:
    return [case("RT1-fp32", 8192 if full else 256, 256, biased=True, **DEEPSEEK_V3)]


def compiled() -> list[Case]:
    return benchmarks(full=True)


def _made_up(outline: Outline, ragged: bool) -> Case:
    """Every token costs the same, so nothing is ragged."""
    options = dict(outline.arguments)
    logits, bias, replay = (options.pop(name) for name in ("logits", "bias", "replay"))
    tokens, experts = logits.shape
    return case(
        "route-tuned", tokens, experts, logits.dtype, biased=bias is not None, replayed=replay is not None, **options
    )


TUNING = {"moe_route": Tuning(_made_up, ("tokens",), {"logits": "batch", "replay": "batch"})}
