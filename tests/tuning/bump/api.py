"""An operation that exists only to be tuned: x += 1 + bias in place, and out = 2 x."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from topkern._core.checks import FLOATS
from topkern._core.operation import Operation
from topkern._core.problem import Problem


class BumpArgs(NamedTuple):
    x: Tensor
    bias: Tensor | None
    out: Tensor


@dataclass(frozen=True, kw_only=True)
class BumpProblem(Problem):
    rows: int
    columns: int
    dtype: torch.dtype

    def outputs(self):
        return {"out": ((self.rows, self.columns), self.dtype)}


def _describe(args, shapes):
    shapes.check("x", args.x, "rows columns", FLOATS)
    shapes.check("bias", args.bias, "columns", FLOATS)
    return BumpProblem(rows=shapes["rows"], columns=shapes["columns"], dtype=args.x.dtype)


BUMP = Operation("bump", BumpArgs, _describe, results=("out",), updates=("x",), kernels=("torch_bump",))


def bump(x, bias=None):
    return BUMP.run(x, bias).out


bump.__module__ = "topkern._ops.bump"  # `explain` takes only the package's functions
