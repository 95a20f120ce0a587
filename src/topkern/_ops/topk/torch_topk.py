"""Top-k in PyTorch: `topk` finds the k-th value, and running counts settle ties and list the columns in order."""

import torch
from torch import Tensor

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.topk.api import TopkArgs, TopkProblem

CPU_STEP, DEVICE_STEP = 1 << 18, 1 << 22  # scores ranked at once, unless one row holds more


def best_columns(scores: Tensor, k: int) -> Tensor:
    """int32 [rows, min(k, n)]: each row's best columns, ascending and padded with -1. Needs k and n above 0."""
    rows, n = scores.shape
    k = min(k, n)
    scores = scores.float().nan_to_num(-torch.inf, torch.inf, -torch.inf)
    best = scores.topk(k, sorted=False).values
    cut = best.amin(1, keepdim=True).clamp_min(torch.finfo(torch.float32).min)
    tied = scores == cut
    tied &= tied.cumsum(1, dtype=torch.int32) <= k - (best > cut).sum(1, keepdim=True, dtype=torch.int32)
    taken = (tied | (scores > cut)).cumsum(1, dtype=torch.int32).contiguous()
    ordinals = torch.arange(1, k + 1, dtype=torch.int32, device=scores.device).repeat(rows, 1)
    columns = torch.searchsorted(taken, ordinals, out_int32=True)
    return columns.masked_fill_(columns == n, -1)


def prepare(problem: TopkProblem, tactic: NoTactic, example: TopkArgs) -> Run:
    n, k = problem.n, problem.k
    step = max((CPU_STEP if problem.device.arch == "cpu" else DEVICE_STEP) // max(n, 1), 1)

    def run(args: TopkArgs) -> None:
        args.indices[:, n:] = -1
        column = torch.arange(n, device=args.scores.device)
        for first in range(0, problem.rows if n else 0, step):
            rows = slice(first, first + step)
            scores = args.scores[rows]
            if args.starts is not None:
                scores = scores.masked_fill(column < args.starts[rows, None], -torch.inf)
            if args.ends is not None:
                scores = scores.masked_fill(column >= args.ends[rows, None], -torch.inf)
            args.indices[rows, :n] = best_columns(scores, k)

    return run
