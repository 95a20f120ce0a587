"""Listed tokens in PyTorch: one query at a time gathers a few megabytes of them at a time into an online softmax."""

from collections.abc import Iterator

import torch
from torch import Tensor

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._fp8 import as_fp32
from topkern._ops.quest.api import logit_scale
from topkern._ops.quest.torch_attend import Tokens, attend, gather_rows
from topkern._ops.quest.torch_select import step_size
from topkern._ops.sketch.gqa_api import GqaArgs, GqaProblem


def prepare(problem: GqaProblem, tactic: NoTactic, example: GqaArgs) -> Run:
    def run(args: GqaArgs) -> None:
        k_scale, v_scale = as_fp32(args.k_scale, args.q), as_fp32(args.v_scale, args.q)
        for i, slots in enumerate(args.indices):
            q = args.q[i].to(torch.float32, memory_format=torch.contiguous_format, copy=True)
            pieces = _pieces(problem, args, slots) if problem.pool and problem.n else ()
            out, args.lse[i] = attend(
                q.unflatten(0, (problem.h_kv, -1)), pieces, logit_scale(args) * k_scale, problem.d_v, args.sink
            )
            args.out[i] = out * v_scale

    return run


def _pieces(problem: GqaProblem, args: GqaArgs, slots: Tensor) -> Iterator[Tokens]:
    step = step_size(problem, problem.h_kv * max(problem.d, problem.d_v, problem.group))
    heads = torch.arange(problem.h_kv, device=slots.device)[:, None]
    for piece in slots.long().expand(problem.h_kv, -1).split(step, 1):
        if problem.batch_invariant:  # the lists' width must stay out of the bits
            piece = torch.nn.functional.pad(piece, (0, step - piece.shape[1]), value=-1)
        unused = (piece < 0) | (piece >= problem.pool * problem.page_size)
        piece = piece.masked_fill(unused, 0)
        at = piece // problem.page_size, piece % problem.page_size, heads
        yield Tokens(gather_rows(args.k_cache, at), gather_rows(args.v_cache, at), unused)
