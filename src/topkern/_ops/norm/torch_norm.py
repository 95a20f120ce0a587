"""`_rms_norm` in PyTorch, which takes two FP32 copies of x as scratch."""

import torch

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.norm.api import NormArgs, NormProblem


def prepare(problem: NormProblem, tactic: NoTactic, example: NormArgs) -> Run:
    def run(args: NormArgs) -> None:
        x = args.x.float()
        normed = x * (x.square().mean(-1, keepdim=True) + args.eps).rsqrt()
        torch.mul(normed.to(problem.dtype), args.weight, out=args.out)

    return run
