"""Sketches in PyTorch, by the loop over touched pages that Quest's summaries have."""

import torch
from torch import Tensor

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.quest.api import UpdateProblem
from topkern._ops.quest.torch_attend import gather_rows
from topkern._ops.quest.torch_update import updater
from topkern._ops.sketch.api import UpdateArgs
from topkern._ops.sketch.layout import SketchLayout


def prepare(problem: UpdateProblem, tactic: NoTactic, example: UpdateArgs) -> Run:
    layout = SketchLayout(problem.page_size, problem.d)

    def encode(k_cache: Tensor, pages: Tensor, filled: Tensor) -> Tensor:
        used = torch.arange(problem.page_size, device=pages.device) < filled[:, None, None]
        return layout.encode(gather_rows(k_cache, (pages,)).transpose(1, 2), used)

    return updater(problem, "sketch", encode)
