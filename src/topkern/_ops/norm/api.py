"""`_rms_norm`. In a one-token step on a CPU, the eight operators that it replaces cost as much as a linear layer."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from topkern._core.checks import FLOATS, Shapes, check_dtype
from topkern._core.operation import Operation
from topkern._core.problem import Outputs, Problem


class NormArgs(NamedTuple):
    x: Tensor
    weight: Tensor
    eps: float
    out: Tensor


@dataclass(frozen=True, kw_only=True)
class NormProblem(Problem):
    shape: tuple[int, ...]
    dtype: torch.dtype

    def outputs(self) -> Outputs:
        return {"out": (self.shape, self.dtype)}


def _describe(args: NormArgs, shapes: Shapes) -> NormProblem:
    check_dtype("x", args.x, FLOATS)
    if args.x.dim() == 0:
        raise ValueError("x must have shape [..., d], got []")
    shapes.bind("d", args.x.shape[-1], "x")
    shapes.check("weight", args.weight, "d", (args.x.dtype,))
    return NormProblem(shape=tuple(args.x.shape), dtype=args.x.dtype)


_NORM = Operation("_rms_norm", NormArgs, _describe, results=("out",), kernels=("cpu_norm", "torch_norm"))


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x [..., d] over the root of its mean square plus `eps`, rounded to its dtype as Llama does, times weight [d]."""
    return _NORM.run(x, weight, eps).out
