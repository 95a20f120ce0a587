"""Appending in PyTorch, without a sync.

An indexed write cannot skip an entry, and leaves repeated ones in no set order. So every entry is made to carry bytes
that belong in its slot: those of the last row that names the slot.
"""

from typing import Any

import torch
from torch import Tensor

from topkern._core.checks import FP8
from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run, skip
from topkern._fp8 import as_fp32, finite_or_nan, narrow
from topkern._ops.cache.api import AppendArgs, CacheProblem, IndexAppendArgs
from topkern._ops.cache.formats.views import field_views, pack_rows


def _writers(slots: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    """Rows and their slots. Skipped entries repeat the write to the highest slot; if all are skipped, slots are -1."""
    slots = slots.long()
    ordered, rows = torch.where((slots >= 0) & (slots < capacity), slots, -1).sort(stable=True)
    targets = torch.where(ordered < 0, ordered[-1:], ordered)
    return rows[torch.searchsorted(ordered, targets, right=True) - 1], targets


def _encode(rows: Tensor, scale: Any, problem: CacheProblem) -> list[Tensor]:
    if problem.packing is not None:
        return pack_rows(problem.packing, rows)
    if problem.cache_dtype != FP8:
        return [rows.to(problem.cache_dtype)]
    rows = finite_or_nan(rows)
    return [narrow(torch.where(rows == 0, rows, rows / as_fp32(scale, rows)), FP8).view(torch.uint8)]


def prepare(problem: CacheProblem, tactic: NoTactic, example: AppendArgs | IndexAppendArgs) -> Run:
    step = problem.step_rows

    def run(args: AppendArgs | IndexAppendArgs) -> None:
        rows, cache, slots, scale = args.operands()
        stored = cache.view(torch.uint8) if cache.dtype == FP8 else cache
        parts = [stored] if problem.packing is None else field_views(problem.packing, cache)
        for first in range(0, problem.tokens, step):
            writers, targets = _writers(slots[first : first + step], problem.capacity)
            idle, targets = targets[:1, None] < 0, targets.clamp_min(0)
            at = targets // problem.page_size, targets % problem.page_size
            for part, encoded in zip(parts, _encode(rows[first + writers], scale, problem), strict=True):
                part[at] = torch.where(idle, part[0, :1], encoded)

    return run if problem.capacity else skip
