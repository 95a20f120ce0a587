"""`merge_attention`."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from topkern._core.checks import FLOATS, Shapes, check_dtype, check_range
from topkern._core.operation import Operation
from topkern._core.problem import Outputs, Problem


class MergeArgs(NamedTuple):
    outs: Tensor
    lses: Tensor
    out: Tensor
    lse: Tensor


@dataclass(frozen=True, kw_only=True)
class MergeProblem(Problem):
    parts: int
    heads: tuple[int, ...]  # the dimensions between parts and d_v
    d_v: int
    dtype: torch.dtype

    @property
    def rows(self) -> int:
        return math.prod(self.heads)

    def outputs(self) -> Outputs:
        return {"out": ((*self.heads, self.d_v), self.dtype), "lse": (self.heads, torch.float32)}


def _describe(args: MergeArgs, shapes: Shapes) -> MergeProblem:
    outs, lses = args.outs, args.lses
    check_dtype("outs", outs, FLOATS)
    check_dtype("lses", lses, FLOATS)
    if outs.dim() < 2:
        raise ValueError(f"outs must have shape [parts, ..., d_v], got {list(outs.shape)}")
    if lses.shape != outs.shape[:-1]:
        raise ValueError(f"lses must have shape {list(outs.shape[:-1])}, that of outs less d_v, got {list(lses.shape)}")
    check_range("the last dimension of outs", outs.shape[-1], 1)
    return MergeProblem(parts=outs.shape[0], heads=tuple(outs.shape[1:-1]), d_v=outs.shape[-1], dtype=outs.dtype)


_MERGE = Operation(
    "merge_attention",
    MergeArgs,
    _describe,
    results=("out", "lse"),
    kernels=("triton_merge", "cpu_merge", "torch_merge"),
)


def merge_attention(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Join attention over disjoint sets of keys.

    Args:
        outs: [parts, ..., d_v], each part normalised by itself and without a sink.
        lses: [parts, ...], natural logs. A part whose lse is -inf is ignored, whatever its `outs` hold.

    Returns:
        out [..., d_v] in the dtype of `outs`, and FP32 lse [...].
    """
    done = _MERGE.run(outs, lses)
    return done.out, done.lse
