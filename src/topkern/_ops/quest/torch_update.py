"""Page summaries in PyTorch: gather a few of the touched pages at a time, reduce them and scatter the results."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.quest.api import UpdateArgs, UpdateProblem
from topkern._ops.quest.torch_select import step_size

Summarise = Callable[[Tensor, Tensor, Tensor], Tensor]  # the cache, pages, and how many valid tokens each holds


def prepare(problem: UpdateProblem, tactic: NoTactic, example: UpdateArgs) -> Run:
    return updater(problem, "summaries", _summarise)


def updater(problem: UpdateProblem, target: str, summarise: Summarise) -> Run:
    """Rewrites the touched pages of the argument that `target` names."""
    on_cpu = problem.device.arch == "cpu"
    step = step_size(problem, problem.page_size * problem.h_kv * problem.d)

    def run(args: Any) -> None:
        if problem.b == 0 or problem.touched == 0:
            return
        pages, filled = _touched_pages(problem, args)
        if on_cpu:
            (wanted,) = filled.nonzero(as_tuple=True)
            pages, filled = pages[wanted], filled[wanted]
        for first in range(0, len(pages), step):
            some, tokens = pages[first : first + step], filled[first : first + step]
            if on_cpu:
                getattr(args, target)[some] = summarise(args.k_cache, some, tokens)
            else:
                fresh = summarise(args.k_cache, some * (tokens > 0), tokens.clamp_min(1))
                write_wanted(tokens > 0, (some,), (getattr(args, target), fresh))

    return run


def _touched_pages(problem: UpdateProblem, args: UpdateArgs) -> tuple[Tensor, Tensor]:
    """Each request's last pages, and how many valid tokens each holds: 0 for one that must be left alone."""
    length = args.seq_lens.long().clamp(0, problem.capacity)[:, None]
    new = args.new_lens.long().clamp_min(0)[:, None] if isinstance(args.new_lens, Tensor) else problem.new_tokens
    position = (length - 1) // problem.page_size - torch.arange(problem.touched, device=length.device)
    pages = args.block_table.gather(1, position.clamp_min(0)).long()
    start = position * problem.page_size
    filled = (length - start).clamp_max(problem.page_size)
    wanted = (position >= 0) & (start + filled > length - new) & (pages >= 0) & (pages < problem.pool)
    return pages.flatten(), (filled * wanted).flatten()


def _summarise(k_cache: Tensor, pages: Tensor, filled: Tensor) -> Tensor:
    # A page's last valid token stands in for its unused ones.
    token = torch.minimum(torch.arange(k_cache.shape[1], device=pages.device), filled[:, None] - 1)
    keys = k_cache[pages[:, None], token]
    return torch.stack([keys.amin(1), keys.amax(1)], 1)


def write_wanted(wanted: Tensor, at: tuple[Tensor, ...], *pairs: tuple[Tensor, Tensor]) -> None:
    """`target[at] = fresh` for each pair, in the `wanted` entries alone and without a sync.

    The other entries repeat a wanted one. If none is wanted, the target's first place gets back what it holds.
    """
    source = torch.where(wanted, torch.arange(len(wanted), device=wanted.device), wanted.int().argmax())
    at, wanted = tuple((index * wanted)[source] for index in at), wanted[source]
    for target, fresh in pairs:
        target[at] = torch.where(wanted.view(-1, *[1] * (fresh.dim() - 1)), fresh[source], target[at])
