"""Choosing pages in PyTorch, one request at a time and a few megabytes of its summaries at a time.

On a CPU the lengths are read, and work ends with the request. Elsewhere it spans the table, so that nothing syncs.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from topkern._core.dispatch import NoTactic
from topkern._core.launch import cdiv
from topkern._core.plan import Run
from topkern._core.problem import Problem
from topkern._ops.quest.api import PagedProblem, SelectArgs, SelectProblem
from topkern._ops.topk.torch_topk import best_columns

CPU_STEP, DEVICE_STEP = 1 << 19, 1 << 22  # elements gathered at once, unless one page holds more


class Request(NamedTuple):
    q: Tensor  # FP32 [h_kv, group, d]
    table: Tensor  # int64 [positions], -1 where there is no page to read
    length: int | Tensor


def prepare(problem: SelectProblem, tactic: NoTactic, example: SelectArgs) -> Run:
    def run(args: SelectArgs) -> None:
        args.positions.fill_(-1)
        for i, request in requests(problem, args):
            positions = choose(problem, args.summaries, request)
            args.positions[i, :, : positions.shape[1]] = positions

    return run


def step_size(problem: Problem, page_elements: int) -> int:
    """Pages to gather at once."""
    return max((CPU_STEP if problem.device.arch == "cpu" else DEVICE_STEP) // page_elements, 1)


def in_steps(problem: PagedProblem, entries: Tensor, step: int) -> Iterator[Tensor]:
    """Pieces of the last dimension. Where its size follows the table's width, padding keeps that out of the bits."""
    for piece in entries.split(step, -1):
        if problem.batch_invariant and problem.device.arch != "cpu":
            piece = torch.nn.functional.pad(piece, (0, step - piece.shape[-1]), value=-1)
        yield piece


def requests(problem: PagedProblem, args: Any) -> Iterator[tuple[int, Request]]:
    """The requests that may have a page, with their places in the batch. `args` has q, a table and lengths."""
    lengths, on_cpu = args.seq_lens.clamp(0, problem.capacity), problem.device.arch == "cpu"
    for i, length in enumerate(lengths.tolist() if on_cpu else lengths):
        table = args.block_table[i, : cdiv(length, problem.page_size) if on_cpu else None].long()
        if len(table) == 0 or problem.pool == 0:
            continue
        usable = (table >= 0) & (table < problem.pool)
        if not on_cpu:
            usable &= torch.arange(len(table), device=table.device) * problem.page_size < length
        q = args.q[i].to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        yield i, Request(q.view(problem.h_kv, -1, problem.d), torch.where(usable, table, -1), length)


def choose(problem: SelectProblem, summaries: Tensor, request: Request) -> Tensor:
    """int32 [h_kv, at most `keep`]: positions in the table, ascending, padded with -1."""
    table = request.table
    if len(table) <= problem.keep:
        return best_columns(torch.where(table >= 0, 0.0, -torch.inf)[None], problem.keep).expand(problem.h_kv, -1)
    position, pages = torch.arange(len(table), device=table.device), (request.length - 1) // problem.page_size + 1
    kept = (position < problem.first_pages) | (position >= pages - problem.recent_pages) | (pages <= problem.keep)
    scores = _scores(problem, summaries, request)
    return best_columns(scores.masked_fill_(kept, torch.inf).masked_fill_(table < 0, -torch.inf), problem.keep)


def _scores(problem: SelectProblem, summaries: Tensor, request: Request) -> Tensor:
    """FP32 [h_kv, positions]. The score is linear in a page's minima and maxima, so it is two products."""
    reach = problem.spread * request.q.abs()
    low_weights, high_weights = (request.q - reach) / 2, (request.q + reach) / 2
    # BLAS sums a ragged edge in another order, which would part equal pages. So steps are whole multiples of 16.
    step = cdiv(step_size(problem, problem.h_kv * max(2 * problem.d, problem.group)), 16) * 16
    table = torch.nn.functional.pad(request.table, (0, -len(request.table) % 16))
    scores = []
    for pages in in_steps(problem, table, step):
        low, high = summaries.index_select(0, pages.clamp_min(0)).float().contiguous().permute(1, 2, 3, 0)
        by_head = torch.bmm(low_weights, low).baddbmm_(high_weights, high)
        scores.append(by_head.nan_to_num_(-torch.inf, None, -torch.inf).amax(1))  # +inf becomes finite
    return torch.cat(scores, 1)[:, : len(request.table)]
