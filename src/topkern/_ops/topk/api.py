"""`topk_indices`."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from topkern._core.checks import FLOATS, INDICES, Namer, Shapes, check_range
from topkern._core.operation import Operation
from topkern._core.problem import Outputs, Problem
from topkern._ops.audits import audit_lengths

MOST_COLUMNS = 2**30  # leaves int32 room to round a position up to a whole tile


class TopkArgs(NamedTuple):
    scores: Tensor
    k: int
    starts: Tensor | None
    ends: Tensor | None
    indices: Tensor


@dataclass(frozen=True, kw_only=True)
class TopkProblem(Problem):
    rows: int
    n: int
    k: int

    def outputs(self) -> Outputs:
        return {"indices": ((self.rows, self.k), torch.int32)}


def _describe(args: TopkArgs, shapes: Shapes) -> TopkProblem:
    shapes.check("scores", args.scores, "rows n", FLOATS)
    shapes.check("starts", args.starts, "rows", INDICES)
    shapes.check("ends", args.ends, "rows", INDICES)
    check_range("k", args.k, 0, MOST_COLUMNS)
    check_range("the last dimension of scores", shapes["n"], 0, MOST_COLUMNS)
    return TopkProblem(rows=shapes["rows"], n=shapes["n"], k=args.k)


def _audit(args: TopkArgs, name: Namer) -> None:
    for field, bounds in (("starts", args.starts), ("ends", args.ends)):
        if bounds is not None:
            audit_lengths(name(field), bounds, args.scores.shape[1])


_TOPK = Operation(
    "topk_indices",
    TopkArgs,
    _describe,
    results=("indices",),
    kernels=("triton_topk", "cpu_topk", "torch_topk"),
    audit=_audit,
)


def topk_indices(scores: Tensor, k: int, *, starts: Tensor | None = None, ends: Tensor | None = None) -> Tensor:
    """The columns of each row's `k` highest scores, exactly.

    Ties go to the lower column, and NaN and -inf are never chosen.

    Args:
        scores: [rows, n].
        k: how many to choose; it may exceed n.
        starts, ends: [rows]. Row i chooses among the columns `starts[i] <= j < ends[i]`. Both are clamped to [0, n].

    Returns:
        int32 [rows, k]: column numbers, ascending, padded at the end with -1.
    """
    return _TOPK.run(scores, k, starts, ends).indices
