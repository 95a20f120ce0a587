"""Merging in PyTorch, one part at a time, so that scratch does not grow with their number."""

import torch

from topkern._core.checks import FP32_MAX
from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.merge.api import MergeArgs, MergeProblem


def prepare(problem: MergeProblem, tactic: NoTactic, example: MergeArgs) -> Run:
    return _run


def _run(args: MergeArgs) -> None:
    # In FP64 the last bit of exp, which differs between PyTorch's vector and scalar loops, does not reach FP32.
    lses = args.lses.to(torch.float64 if args.lses.is_cpu else torch.float32)
    top = lses.amax(0).clamp_min(-FP32_MAX) if len(lses) else lses.new_zeros(args.lse.shape)
    total, acc = torch.zeros_like(top), torch.zeros_like(args.out, dtype=torch.float32)
    for values, lse in zip(args.outs, lses, strict=True):
        weight = (lse - top).exp()
        total += weight
        acc += torch.where((lse == -torch.inf)[..., None], 0, values * weight.float()[..., None])
    args.out.copy_(acc * torch.where(total == 0, 0, 1 / total).float()[..., None])
    args.lse.copy_(top + total.log())
