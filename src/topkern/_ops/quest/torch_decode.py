"""A Quest decode step in PyTorch: each head's chosen pages are gathered, a few at a time, into an online softmax."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.quest.api import DecodeArgs, DecodeProblem, logit_scale, ranking_queries
from topkern._ops.quest.torch_attend import Tokens, attend
from topkern._ops.quest.torch_select import Request, choose, in_steps, requests, step_size


def prepare(problem: DecodeProblem, tactic: NoTactic, example: DecodeArgs) -> Run:
    def run(args: DecodeArgs) -> None:
        args.out.zero_()
        args.lse.fill_(-torch.inf)
        for i, request in requests(problem, args):
            ranking = request._replace(q=ranking_queries(request.q, logit_scale(args)))
            pieces = _pieces(problem, args, request, choose(problem, args.summaries, ranking))
            args.out[i], args.lse[i] = attend(request.q, pieces, logit_scale(args), problem.d_v, args.sink)

    return run


def _gather(cache: Tensor, pages: Tensor) -> Tensor:
    """FP32 [h_kv, tokens, d] from each head's own pages.

    `index_select` is several times quicker than indexing by two tensors, so a view makes (page, head) one index.
    """
    (pool, page_size, h_kv, d), (page_stride, token_stride, head_stride, channel_stride) = cache.shape, cache.stride()
    unit = math.gcd(page_stride, head_stride) or 1
    page_step, head_step = page_stride // unit, head_stride // unit
    count = (pool - 1) * page_step + (h_kv - 1) * head_step + 1
    blocks = cache.as_strided((count, page_size, d), (unit, token_stride, channel_stride))
    index = pages * page_step + torch.arange(h_kv, device=pages.device)[:, None] * head_step
    return blocks.index_select(0, index.flatten()).float().view(h_kv, -1, d)


def _pieces(problem: DecodeProblem, args: DecodeArgs, request: Request, chosen: Tensor) -> Iterator[Tokens]:
    step = step_size(problem, problem.page_size * problem.h_kv * max(problem.d, problem.d_v, problem.group))
    offset = torch.arange(problem.page_size, device=chosen.device)
    for positions in in_steps(problem, chosen.long(), min(step, problem.keep)):
        pages = request.table[positions].clamp_min(0)
        filled = (request.length - positions * problem.page_size) * (positions >= 0)
        unused = (offset >= filled[..., None]).flatten(1)
        yield Tokens(_gather(args.k_cache, pages), _gather(args.v_cache, pages), unused)
