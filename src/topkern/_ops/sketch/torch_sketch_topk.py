"""Choosing tokens in PyTorch, one request at a time and a few megabytes of its estimated keys at a time."""

import torch
from torch import Tensor

from topkern._core.dispatch import NoTactic
from topkern._core.launch import cdiv
from topkern._core.plan import Run
from topkern._ops.quest.torch_select import Request, in_steps, requests, step_size
from topkern._ops.sketch.api import SelectArgs, SelectProblem
from topkern._ops.sketch.layout import SketchLayout
from topkern._ops.topk.torch_topk import best_columns


def prepare(problem: SelectProblem, tactic: NoTactic, example: SelectArgs) -> Run:
    def run(args: SelectArgs) -> None:
        args.indices.fill_(-1)
        for i, request in requests(problem, args):
            positions = _choose(problem, args.sketch, request).long()
            slots = request.table[positions // problem.page_size] * problem.page_size + positions % problem.page_size
            args.indices[i, :, : slots.shape[1]] = slots.masked_fill_(positions < 0, -1)

    return run


def _choose(problem: SelectProblem, sketch: Tensor, request: Request) -> Tensor:
    """[h_kv, at most `topk`]: positions, ascending, padded with -1."""
    length = request.length
    position = torch.arange(len(request.table) * problem.page_size, device=sketch.device)
    missing = (position >= length) | (request.table[position // problem.page_size] < 0)
    if len(position) <= problem.topk:
        return best_columns(torch.where(missing, -torch.inf, 0.0)[None], problem.topk).expand(problem.h_kv, -1)
    kept = (position < problem.first_tokens) | (position >= length - problem.recent_tokens) | (length <= problem.topk)
    scores = _scores(problem, sketch, request)
    return best_columns(scores.masked_fill_(kept, torch.inf).masked_fill_(missing, -torch.inf), problem.topk)


def _scores(problem: SelectProblem, sketch: Tensor, request: Request) -> Tensor:
    """FP32 [h_kv, positions]."""
    layout = SketchLayout(problem.page_size, problem.d)
    # BLAS sums a ragged edge in another order, which would part equal tokens. So steps are whole multiples of 16.
    step = cdiv(step_size(problem, problem.h_kv * problem.page_size * max(layout.channels, problem.group)), 16) * 16
    table = torch.nn.functional.pad(request.table, (0, -len(request.table) % 16))
    scores = []
    for pages in in_steps(problem, table, step):
        keys = layout.decode(sketch[pages.clamp_min(0)].transpose(0, 1).contiguous()).float().flatten(1, 2)
        by_head = torch.bmm(request.q, keys.mT)
        scores.append(by_head.nan_to_num_(-torch.inf, None, -torch.inf).amax(1))  # +inf becomes finite
    return torch.cat(scores, 1)[:, : len(request.table) * problem.page_size]
