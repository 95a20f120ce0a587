"""`_quest_append` in PyTorch. Scratch is a few copies of the new tokens, and `torch_update`'s."""

import dataclasses

import torch
from torch import Tensor

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.quest import torch_update
from topkern._ops.quest.api import PagedProblem, UpdateArgs, UpdateProblem
from topkern._ops.quest.append_api import AppendArgs, AppendProblem


def why_not(problem: AppendProblem) -> str | None:
    return None


def tactics(problem: AppendProblem) -> list[NoTactic]:
    return [NoTactic()]


def prepare(problem: AppendProblem, tactic: NoTactic, example: AppendArgs) -> Run:
    def for_update(args: AppendArgs) -> UpdateArgs:
        return UpdateArgs(args.k_cache, args.summaries, args.block_table, args.seq_lens, 1)

    paging = {field.name: getattr(problem, field.name) for field in dataclasses.fields(PagedProblem)}
    summarise = torch_update.prepare(UpdateProblem(**paging, new_tokens=1), tactic, for_update(example))

    def run(args: AppendArgs) -> None:
        q, k = (_rotate(x.reshape(problem.b, -1, problem.d), args.cos, args.sin) for x in (args.q, args.k))
        args.rotated_q.copy_(q)
        if problem.width and problem.pool:
            _store(problem, args, k, args.v.reshape(problem.b, *args.v_cache.shape[2:]))
            summarise(for_update(args))

    return run


def _rotate(x: Tensor, cos: Tensor | None, sin: Tensor | None) -> Tensor:
    if cos is None or sin is None:
        return x
    half, r = cos.shape[2] // 2, cos.shape[2]
    return torch.cat([x[..., :r] * cos + torch.cat([-x[..., half:r], x[..., :half]], 2) * sin, x[..., r:]], 2)


def _store(problem: AppendProblem, args: AppendArgs, k: Tensor, v: Tensor) -> None:
    """Without a sync: a request to skip repeats a wanted one. If none is wanted, page 0 gets back what it holds."""
    places = args.seq_lens.long().clamp(0, problem.capacity) - 1 if args.places is None else args.places.long()
    inside = places.clamp(0, problem.capacity - 1)
    pages = args.block_table.gather(1, inside[:, None] // problem.page_size)[:, 0].long()
    wanted = (places == inside) & (pages >= 0) & (pages < problem.pool)
    source = torch.where(wanted, torch.arange(problem.b, device=k.device), wanted.int().argmax())
    at = (pages * wanted)[source], inside[source] % problem.page_size
    for cache, new in ((args.k_cache, k), (args.v_cache, v)):
        cache[at] = torch.where(wanted[source, None, None], new[source], cache[at])
