"""Gathering in PyTorch, a bounded number of rows at a time."""

import torch
from torch import Tensor

from topkern._core.checks import FP8
from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.cache.api import GatherArgs, GatherProblem
from topkern._ops.cache.formats.views import read_rows
from topkern._ops.fp8 import widen


def _read(args: GatherArgs, problem: GatherProblem, page: Tensor, offset: Tensor) -> Tensor:
    if problem.packing is not None:
        return read_rows(problem.packing, args.kv_cache, page, offset)
    if (scale := args.kv_scale) is None:
        return args.kv_cache[page, offset]
    codes = args.kv_cache.view(torch.uint8)[page, offset].view(FP8)
    return widen(codes) * (scale.float().reshape(1) if isinstance(scale, Tensor) else scale)


def prepare(problem: GatherProblem, tactic: NoTactic, example: GatherArgs) -> Run:
    if problem.capacity == 0:
        return lambda args: args.kv.zero_()
    step = problem.step_rows

    def run(args: GatherArgs) -> None:
        for first in range(0, problem.tokens, step):
            slots = args.slots[first : first + step].long()
            inside = slots.clamp(0, problem.capacity - 1)
            rows = _read(args, problem, inside // problem.page_size, inside % problem.page_size)
            args.kv[first : first + step] = rows.masked_fill_((slots != inside)[:, None], 0)

    return run
