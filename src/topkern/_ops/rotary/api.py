"""`_rotary`, a private operation."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from topkern._core.checks import FLOATS, Shapes
from topkern._core.operation import Operation
from topkern._core.problem import Outputs, Problem


class RotaryArgs(NamedTuple):
    q: Tensor
    k: Tensor
    cos: Tensor
    sin: Tensor
    rotated_q: Tensor
    rotated_k: Tensor


@dataclass(frozen=True, kw_only=True)
class RotaryProblem(Problem):
    b: int
    t: int
    h_q: int
    h_kv: int
    d: int
    dtype: torch.dtype

    def outputs(self) -> Outputs:
        heads = {"rotated_q": self.h_q, "rotated_k": self.h_kv}
        return {name: ((self.b, self.t, h, self.d), self.dtype) for name, h in heads.items()}


def check_angles(cos: Tensor, sin: Tensor, shapes: Shapes, dtype: torch.dtype) -> None:
    """`shapes` knows b, t and d."""
    shapes.check("cos", cos, "rows t r", (dtype,))
    shapes.check("sin", sin, "rows t r", (dtype,))
    rows, r, d = shapes["rows"], shapes["r"], shapes["d"]
    if (rows != 1 and rows != shapes["b"]) or r > d or r % 2 != 0:
        raise ValueError(f"cos must be [b or 1, t, r] with r even and at most {d}, got {list(cos.shape)}")


def _describe(args: RotaryArgs, shapes: Shapes) -> RotaryProblem:
    dtype = args.q.dtype
    shapes.check("q", args.q, "b t h_q d", FLOATS)
    shapes.check("k", args.k, "b t h_kv d", (dtype,))
    check_angles(args.cos, args.sin, shapes, dtype)
    b, t, h_q, d = args.q.shape
    return RotaryProblem(b=b, t=t, h_q=h_q, h_kv=shapes["h_kv"], d=d, dtype=dtype)


_ROTARY = Operation(
    "_rotary", RotaryArgs, _describe, results=("rotated_q", "rotated_k"), kernels=("cpu_rotary", "torch_rotary")
)


def _rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` on the first r channels of each head of q and k, which are [b, t, heads, d].

    `cos` and `sin` are [b or 1, t, r]. Each product and the sum are rounded to the dtype, as in transformers.
    """
    done = _ROTARY.run(q, k, cos, sin)
    return done.rotated_q, done.rotated_k
