"""Routing in PyTorch, a chunk of tokens at a time, so that scratch stays within 64 bytes for each logit of a chunk."""

from typing import NamedTuple

import torch
from torch import Tensor

from topkern._core.plan import Run
from topkern._ops.route.api import RouteArgs, RouteProblem

_NAN, _DROPPED = -(2**31) + 1, -(2**31)  # both below -inf


class Tactic(NamedTuple):
    logits: int  # in a chunk


def tactics(problem: RouteProblem) -> list[Tactic]:
    return [Tactic(1 << 20)]


def _ordered(x: Tensor) -> Tensor:
    """Integers in the order of FP32 values, with NaN last."""
    bits = x.view(torch.int32)
    return torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits).masked_fill_(x.isnan(), _NAN)


def _best(keys: Tensor, count: int) -> Tensor:
    width = keys.shape[1]
    return (keys.long() * width - torch.arange(width, device=keys.device)).topk(count).indices


def _scores(logits: Tensor, scoring: str) -> Tensor:
    # In FP64 the last bit of exp, which differs between PyTorch's vector and scalar loops, does not reach FP32.
    z = logits.to(torch.float64 if logits.is_cpu else torch.float32, memory_format=torch.contiguous_format)
    if scoring == "softmax":
        z = z.softmax(-1)
    elif scoring == "sigmoid":
        z = z.sigmoid()
    elif scoring == "sqrt_softplus":
        z = torch.nn.functional.softplus(z).sqrt()
    return z.float()


def _choose(ranks: Tensor, problem: RouteProblem) -> Tensor:
    keys = _ordered(ranks)
    if problem.n_groups > 1:
        groups = ranks.masked_fill(ranks.isnan(), -torch.inf).unflatten(1, (problem.n_groups, -1))
        totals = groups.topk(min(2 if problem.rank_scores else 1, groups.shape[2])).values.sum(-1)
        dropped = torch.ones_like(totals, dtype=torch.bool)
        dropped.scatter_(1, _best(_ordered(totals), problem.topk_groups), False)
        keys = keys.unflatten(1, (problem.n_groups, -1)).masked_fill(dropped[..., None], _DROPPED).flatten(1)
    return _best(keys, problem.top_k)


def prepare(problem: RouteProblem, tactic: Tactic, example: RouteArgs) -> Run:
    step, top_k, experts = max(tactic.logits // problem.experts, 1), problem.top_k, problem.experts

    def run(args: RouteArgs) -> None:
        for start in range(0, problem.tokens, step):
            rows = slice(start, start + step)
            scores = _scores(args.logits[rows], problem.scoring)
            ranks = scores if problem.rank_scores else args.logits[rows].float()
            ids = _choose(ranks if args.bias is None else ranks + args.bias, problem)
            weights = scores.gather(1, ids)
            if problem.renormalize:
                # A reduction's order may depend on the number of rows.
                weights /= sum(weights.unbind(1), weights.new_full((), 0)).add(1e-20)[:, None]
            args.topk_weights[rows, :top_k], args.topk_ids[rows, :top_k] = weights * args.scale, ids
            if args.replay is not None:
                args.replay[rows] = ids
        if problem.shared_experts:
            args.topk_weights[:, top_k:].fill_(1)
            args.topk_ids[:, top_k:] = torch.arange(experts, experts + problem.shared_experts, device=ids.device)

    return run
