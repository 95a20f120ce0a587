"""Tuning `topk_indices`."""

import torch

from topkern._core.tuning import Outline, Tuning
from topkern._ops.topk import cases
from topkern._ops.topk.api import topk_indices
from topkern._testing.case import Case, Inputs, Sampler


def _case(outline: Outline, ragged: bool) -> Case:
    rows, n = outline.problem.rows, outline.problem.n

    def inputs(sample: Sampler) -> Inputs:
        scores, starts = sample.normal(rows, n), torch.zeros(rows, dtype=torch.int32, device=sample.device)
        ends = starts + n
        if ragged:
            for row, distribution in zip(reversed(range(rows)), cases.DISTRIBUTIONS.values(), strict=False):
                scores[row] = distribution(sample, 1, n)[0]
            starts, ends = sample.integers(0, n // 4 + 1, rows), sample.integers(n // 2, n + 1, rows)
        return {"scores": scores, "k": outline.problem.k, "starts": starts, "ends": ends}

    return Case("topk-tuned", topk_indices, inputs, cases._verify)


TUNING = {"topk_indices": Tuning(_case, ("rows", "n"), {"scores": "bl", "starts": "b", "ends": "b"})}
