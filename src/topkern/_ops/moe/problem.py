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


class Activation(NamedTuple):
    """g * sigmoid(alpha * g) * (u + beta). With caps, g and u outside the sigmoid become cap * tanh(. / cap)."""

    alpha: float | None = None
    beta: float | None = None
    caps: tuple[float, float] | None = None


ACTIVATIONS = {"swiglu": Activation(), "swiglu_oai": Activation(1.702, 1.0), "situ": Activation(caps=(4.0, 25.0))}


class MoeArgs(NamedTuple):
    """The fields up to `interleaved`, and `out`, are those of `fused_moe`. The others are private.

    They serve other libraries' layouts without a copy of the weights. Each is compiled in, and free when it is off.

    up_first: w13 holds the up rows first, then the gate rows.
    shuffled: in each run of 16 rows of w13 and of w2, row i is stored at i // 2 + 8 * (i % 2). Scales are not moved.
    blocked: w13 is [experts, hidden / 128, 2 * inter, 128] and w2 is [experts, inter / 128, hidden, 128].
    alpha, beta, limit: FP32 [experts] each, by local expert. With gate at most `limit` and up within +-`limit`, the
        activation is gate * sigmoid(alpha * gate) * (up + beta). `limit` excludes `swiglu_limit`.
    fp32_out: the result is a part of a later sum, and is not rounded.

    `x_scale` may be a transposed view and `topk_weights` BF16; neither needs an option. Pass the options by keyword:
    `FUSED_MOE.run(x, w13, w2, weights, ids, w13_scale=..., up_first=True).out`.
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
    weight_format: str | None = None
    w13_factor: Tensor | None = None
    w2_factor: Tensor | None = None
    w13_bias: Tensor | None = None
    w2_bias: Tensor | None = None
    activation: str | None = None
    gate_cap: float | None = None
    up_cap: float | None = None
    interleaved: bool | None = None
    up_first: bool = False
    shuffled: bool = False
    blocked: bool = False
    alpha: Tensor | None = None
    beta: Tensor | None = None
    limit: Tensor | None = None
    fp32_out: bool | None = None
    out: Tensor = None  # type: ignore[assignment]  # allocated before a kernel sees it

    @property
    def formula(self) -> Activation:
        """Each expert's own `alpha` and `beta` come before these."""
        found = ACTIVATIONS[self.activation or "swiglu"]
        if not found.caps:
            return found
        return found._replace(caps=(self.gate_cap or found.caps[0], self.up_cap or found.caps[1]))


class LinearArgs(NamedTuple):
    x: Tensor
    w: Tensor
    w_scale: Tensor | None
    bias: Tensor | None
    x_scale: Tensor | None
    out: Tensor


def in_full_range(dtype: torch.dtype) -> torch.dtype:
    """The dtype of intermediates: as precise as `dtype`, with FP32's range."""
    return {FP8: torch.bfloat16, torch.float16: torch.float32}.get(dtype, dtype)


@dataclass(frozen=True, kw_only=True)
class ProductProblem(Problem):
    """What decides the arithmetic of a product of activations and weights."""

    x_dtype: torch.dtype
    w_dtype: torch.dtype
    packed: str | None = None  # the name of a four-bit format
    has_bias: bool = False

    @property
    def weight_format(self) -> WeightFormat:
        return format_of(self.w_dtype, self.packed)

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.x_dtype == FP8 else self.x_dtype

    @property
    def dot_dtype(self) -> torch.dtype:
        """What the matrix units multiply. FP8 means that activations are quantised; nothing else rounds an input."""
        if self.packed:  # its scales may leave FP16's range
            return torch.bfloat16 if self.out_dtype == torch.bfloat16 else torch.float32
        if self.w_dtype != FP8:
            return self.w_dtype if self.x_dtype in (FP8, self.w_dtype) else torch.float32
        return FP8 if self.device.reads_fp8 and self.x_dtype != torch.float32 else self.out_dtype

    @property
    def y_dtype(self) -> torch.dtype:
        """Of an expert's result. Beside FP8 products, BF16 loses nothing."""
        return torch.bfloat16 if self.dot_dtype == FP8 else in_full_range(self.out_dtype)


@dataclass(frozen=True, kw_only=True)
class MoeProblem(ProductProblem):
    tokens: int
    top_k: int
    experts: int  # local ones
    hidden: int
    inter: int
    clamped: bool = False  # swiglu_limit is given
    activation: str = "swiglu"
    interleaved: bool = False
    up_first: bool = False
    shuffled: bool = False
    blocked: bool = False
    per_expert: tuple[str, ...] = ()  # which of alpha, beta and limit are given
    whole_rows: bool = True  # the weights' outer strides are multiples of their row stride
    fp32_out: bool = False

    @property
    def pairs(self) -> int:
        """A pair is a token with one of its experts."""
        return self.tokens * self.top_k

    def outputs(self) -> Outputs:
        return {"out": ((self.tokens, self.hidden), torch.float32 if self.fp32_out else self.out_dtype)}


@dataclass(frozen=True, kw_only=True)
class LinearProblem(ProductProblem):
    leading: tuple[int, ...]
    n: int
    k: int

    @property
    def tokens(self) -> int:
        return math.prod(self.leading)

    def outputs(self) -> Outputs:
        return {"out": ((*self.leading, self.n), self.out_dtype)}
