"""`_rotary` in PyTorch. Scratch is a few copies of q."""

import torch
from torch import Tensor

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.rotary.api import RotaryArgs, RotaryProblem


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    r = cos.shape[2]
    crossed = torch.cat([-x[..., r // 2 : r], x[..., : r // 2]], 3)
    return torch.cat([x[..., :r] * cos[:, :, None] + crossed * sin[:, :, None], x[..., r:]], 3)


def prepare(problem: RotaryProblem, tactic: NoTactic, example: RotaryArgs) -> Run:
    def run(args: RotaryArgs) -> None:
        args.rotated_q.copy_(rotate(args.q, args.cos, args.sin))
        args.rotated_k.copy_(rotate(args.k, args.cos, args.sin))

    return run
