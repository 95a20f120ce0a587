"""The arguments of `fused_moe` and `fp8_linear`, and what kernels are told of a call."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from topkern._core.checks import FP8
from topkern._core.problem import Outputs, Problem
from topkern._ops.moe.formats import WeightFormat, format_of

BLOCK = 128  # the columns under one scale of an activation, and in one run of the blocked layout
CHUNK_TOKENS = 8192  # longer calls run in chunks, so scratch stops growing here
BY_TOKEN = "x", "topk_weights", "topk_ids", "x_scale"  # the inputs that have a row for each token


class MoeArgs(NamedTuple):
    """The fields up to `swiglu_limit`, and `out`, are those of `fused_moe`. The others are private.

    They serve other libraries' layouts without a copy of the weights. Each is compiled in, and free when it is off.

    up_first: w13 holds the up rows first, then the gate rows.
    shuffled: in each run of 16 rows of w13 and of w2, row i is stored at i // 2 + 8 * (i % 2). Scales are not moved.
    blocked: w13 is [experts, hidden / 128, 2 * inter, 128] and w2 is [experts, inter / 128, hidden, 128].
    alpha, beta, limit: FP32 [experts] each, by local expert. With gate at most `limit` and up within +-`limit`, the
        activation is gate * sigmoid(alpha * gate) * (up + beta). `limit` excludes `swiglu_limit`.

    `x_scale` may be a transposed view and `topk_weights` BF16; neither needs an option. Call it by keyword:
    `FUSED_MOE(*MoeArgs(x, w13, w2, weights, ids, w13_scale=..., up_first=True)).out`.
    """

    x: Tensor
    w13: Tensor
    w2: Tensor
    topk_weights: Tensor
    topk_ids: Tensor
    w13_scale: Tensor | None = None
    w2_scale: Tensor | None = None
    x_scale: Tensor | None = None
    expert_offset: int = 0
    swiglu_limit: float | None = None
    up_first: bool = False
    shuffled: bool = False
    blocked: bool = False
    alpha: Tensor | None = None
    beta: Tensor | None = None
    limit: Tensor | None = None
    out: Tensor = None  # type: ignore[assignment]  # allocated before a kernel sees it


class LinearArgs(NamedTuple):
    x: Tensor
    w: Tensor
    w_scale: Tensor | None
    bias: Tensor | None
    out: Tensor


@dataclass(frozen=True, kw_only=True)
class ProductProblem(Problem):
    """What decides the arithmetic of a product of activations and weights."""

    x_dtype: torch.dtype
    w_dtype: torch.dtype

    @property
    def weight_format(self) -> WeightFormat:
        return format_of(self.w_dtype)

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.x_dtype == FP8 else self.x_dtype

    @property
    def dot_dtype(self) -> torch.dtype:
        """What the matrix units multiply. FP8 means that activations are quantised; nothing else rounds an input."""
        if self.w_dtype != FP8:
            return self.w_dtype if self.x_dtype in (FP8, self.w_dtype) else torch.float32
        return FP8 if self.device.reads_fp8 and self.x_dtype != torch.float32 else self.out_dtype

    @property
    def y_dtype(self) -> torch.dtype:
        """Of what an expert stores on the way. Beside FP8 products, BF16 loses nothing and cannot overflow."""
        return torch.bfloat16 if self.dot_dtype == FP8 else self.out_dtype


@dataclass(frozen=True, kw_only=True)
class MoeProblem(ProductProblem):
    tokens: int
    top_k: int
    experts: int  # local ones
    hidden: int
    inter: int
    clamped: bool = False  # swiglu_limit is given
    up_first: bool = False
    shuffled: bool = False
    blocked: bool = False
    per_expert: tuple[str, ...] = ()  # which of alpha, beta and limit are given
    whole_rows: bool = True  # the weights' outer strides are multiples of their row stride

    @property
    def slots(self) -> int:
        """A slot is one choice of one token."""
        return self.tokens * self.top_k

    def outputs(self) -> Outputs:
        return {"out": ((self.tokens, self.hidden), self.out_dtype)}


@dataclass(frozen=True, kw_only=True)
class LinearProblem(ProductProblem):
    leading: tuple[int, ...]
    n: int
    k: int
    has_bias: bool = False

    @property
    def tokens(self) -> int:
        return math.prod(self.leading)

    def outputs(self) -> Outputs:
        return {"out": ((*self.leading, self.n), self.out_dtype)}
