"""Gathering in PyTorch, a bounded number of rows at a time."""

import torch
from torch import Tensor

from topkern._core.checks import FP8
from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._core.signature import Scale
from topkern._fp8 import as_fp32, widen
from topkern._ops.cache.api import CacheProblem, GatherArgs, IndexGatherArgs
from topkern._ops.cache.formats.layout import Format
from topkern._ops.cache.formats.views import field_views, read_rows, typed


def _read(cache: Tensor, packing: Format | None, scale: Scale, page: Tensor, offset: Tensor) -> list[Tensor]:
    if packing is not None:
        return [read_rows(packing, cache, page, offset)]
    if scale is None:
        return [cache[page, offset]]
    codes = cache.view(torch.uint8)[page, offset].view(FP8)
    return [widen(codes) * as_fp32(scale, cache)]


def _read_as_stored(cache: Tensor, packing: Format | None, page: Tensor, offset: Tensor) -> list[Tensor]:
    """Keys and their scales [t, 1]. Codes stay bytes, since not every device can mask FP8."""
    if packing is None:
        return [cache[page, offset], cache.new_ones(len(page), 1, dtype=torch.float32)]
    codes, scales, _ = field_views(packing, cache)
    return [codes[page, offset], typed(scales[page, offset], torch.float32)]


def prepare(problem: CacheProblem, tactic: NoTactic, example: GatherArgs | IndexGatherArgs) -> Run:
    packing, step = problem.packing, problem.step_rows

    def run(args: GatherArgs | IndexGatherArgs) -> None:
        cache, slots, scale, rows, row_scales = args.operands()
        targets = [rows.view(torch.uint8) if rows.dtype == FP8 else rows]
        targets += [] if row_scales is None else [row_scales[:, None]]
        if problem.capacity == 0:
            for target in targets:
                target.zero_()
            return
        for first in range(0, problem.tokens, step):
            named = slots[first : first + step].long()
            inside = named.clamp(0, problem.capacity - 1)
            at = inside // problem.page_size, inside % problem.page_size
            parts = _read(cache, packing, scale, *at) if row_scales is None else _read_as_stored(cache, packing, *at)
            for target, part in zip(targets, parts, strict=True):
                target[first : first + step] = part.masked_fill_((named != inside)[:, None], 0)

    return run
