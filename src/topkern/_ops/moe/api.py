"""`fused_moe` and `fp8_linear`."""

import torch
from torch import Tensor

from topkern._core.checks import FLOATS, FP8, INDICES, Shapes, check_dtype, check_range
from topkern._core.operation import Operation
from topkern._core.signature import descale_of, require_scale
from topkern._ops.audits import audit_values
from topkern._ops.moe.problem import BLOCK, LinearArgs, LinearProblem, MoeArgs, MoeProblem


def _blocks(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


def _check_scale(name: str, scale: Tensor | None, owner: str, x: Tensor, shape: tuple[int, ...], block: str) -> None:
    require_scale(name, scale, owner, x)
    if scale is not None and x.dtype == FP8:
        check_dtype(name, scale, (torch.float32,))
        if tuple(scale.shape) != shape:
            raise ValueError(
                f"{name} must have shape {list(shape)}, one for each {block} block of {owner}, got {list(scale.shape)}"
            )


def _check_weights(args: MoeArgs, shapes: Shapes) -> int:
    """Returns inter."""
    hidden = shapes["hidden"]
    if args.blocked:
        shapes.check("w13", args.w13, "experts hidden/128 2*inter 128", (*FLOATS, FP8))
        shapes.check("w2", args.w2, "experts inter/128 hidden 128", (*FLOATS, FP8))
        if shapes["hidden/128"] * BLOCK != hidden:
            raise ValueError(f"w13 must have {hidden} columns in blocks of 128, as x has, got {list(args.w13.shape)}")
        inter = shapes["inter/128"] * BLOCK
    else:
        shapes.check("w13", args.w13, "experts 2*inter hidden", (*FLOATS, FP8))
        shapes.check("w2", args.w2, "experts hidden inter", (*FLOATS, FP8))
        inter = shapes["inter"]
    check_dtype("w2", args.w2, (args.w13.dtype,), "like w13")
    if shapes["2*inter"] != 2 * inter:
        raise ValueError(f"w13 must have {2 * inter} rows, twice the columns of w2, got shape {list(args.w13.shape)}")
    if args.shuffled and (hidden % 16 != 0 or inter % 16 != 0):
        raise ValueError(f"shuffled weights need hidden and inter to be multiples of 16, got {hidden} and {inter}")
    experts, across = shapes["experts"], _blocks(hidden)
    _check_scale("w13_scale", args.w13_scale, "w13", args.w13, (experts, _blocks(2 * inter), across), "128 x 128")
    _check_scale("w2_scale", args.w2_scale, "w2", args.w2, (experts, across, _blocks(inter)), "128 x 128")
    return inter


def _has_whole_rows(w: Tensor) -> bool:
    row = w.stride(-2)
    return w.numel() == 0 or (row > 0 and all(w.shape[i] == 1 or w.stride(i) % row == 0 for i in range(w.dim() - 2)))


def _describe(args: MoeArgs) -> MoeProblem:
    shapes = Shapes()
    shapes.check("x", args.x, "t hidden", (*FLOATS, FP8))
    inter = _check_weights(args, shapes)
    shapes.check("topk_weights", args.topk_weights, "t top_k", (*FLOATS, torch.float64))
    shapes.check("topk_ids", args.topk_ids, "t top_k", INDICES)
    _check_scale("x_scale", args.x_scale, "x", args.x, (shapes["t"], _blocks(shapes["hidden"])), "1 x 128")
    check_range("expert_offset", args.expert_offset, 0)
    per_expert = {"alpha": args.alpha, "beta": args.beta, "limit": args.limit}
    for name, values in per_expert.items():
        shapes.check(name, values, "experts", (torch.float32,))
    if args.swiglu_limit is not None:
        if not args.swiglu_limit > 0:
            raise ValueError(f"swiglu_limit must be positive, or None for no limit, got {args.swiglu_limit}")
        if args.limit is not None:
            raise ValueError("swiglu_limit must be None when each expert has its own limit")
    return MoeProblem(
        tokens=shapes["t"], top_k=shapes["top_k"], experts=shapes["experts"], hidden=shapes["hidden"], inter=inter,
        x_dtype=args.x.dtype, w_dtype=args.w13.dtype, clamped=args.swiglu_limit is not None, up_first=args.up_first,
        shuffled=args.shuffled, blocked=args.blocked,
        per_expert=tuple([name for name, values in per_expert.items() if values is not None]),
        whole_rows=_has_whole_rows(args.w13) and _has_whole_rows(args.w2),
    )  # fmt: skip


def _audit(args: MoeArgs) -> None:
    audit_values("topk_ids", args.topk_ids, lambda expert: expert < -1, "-1 or an expert's id")


def _describe_linear(args: LinearArgs) -> LinearProblem:
    check_dtype("x", args.x, FLOATS)
    if args.x.dim() == 0:
        raise ValueError("x must have shape [..., k], got []")
    shapes = Shapes()
    shapes.bind("k", args.x.shape[-1], "x")
    if args.w_scale is not None:
        check_dtype("w", args.w, (FP8,), "to go with w_scale")
    shapes.check("w", args.w, "n k", (FP8, *FLOATS))
    n, k = shapes["n"], shapes["k"]
    _check_scale("w_scale", args.w_scale, "w", args.w, (_blocks(n), _blocks(k)), "128 x 128")
    shapes.check("bias", args.bias, "n", FLOATS)
    return LinearProblem(
        leading=tuple(args.x.shape[:-1]), n=n, k=k, x_dtype=args.x.dtype, w_dtype=args.w.dtype,
        has_bias=args.bias is not None,
    )  # fmt: skip


FUSED_MOE = Operation(
    "fused_moe",
    MoeArgs,
    _describe,
    results=("out",),
    kernels=("triton_gemv", "gluon_grouped", "triton_few", "triton_grouped", "cpu_moe", "torch_moe"),
    audit=_audit,
)
FP8_LINEAR = Operation(
    "fp8_linear",
    LinearArgs,
    _describe_linear,
    results=("out",),
    kernels=("triton_linear", "cpu_linear", "torch_linear"),
)


def fused_moe(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    w13_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    x_scale: Tensor | None = None,
    expert_offset: int = 0,
    swiglu_limit: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """A layer of SwiGLU experts: out[i] = sum over k of topk_weights[i, k] * w2[e] @ (silu(gate) * up).

    Args:
        x: [t, hidden]; BF16, FP16, FP32, or FP8 with `x_scale`.
        w13: [experts, 2 * inter, hidden], gate rows first, then up rows; BF16, FP16, FP32, or FP8 with `w13_scale`.
        w2: [experts, hidden, inter], in the dtype of `w13`.
        topk_weights: [t, top_k], any float dtype.
        topk_ids: [t, top_k]. e = topk_ids[i, k] - expert_offset; an e outside [0, experts) adds nothing.
        w13_scale: FP32 [experts, ceil(2 * inter / 128), ceil(hidden / 128)]. Blocks run over the joined matrix.
        w2_scale: FP32 [experts, ceil(hidden / 128), ceil(inter / 128)].
        x_scale: FP32 [t, ceil(hidden / 128)]. A scale beside a tensor that is not FP8 is ignored.
        expert_offset: the id of the first expert in `w13` and `w2`.
        swiglu_limit: clamps gate to at most this, and up to within plus or minus this.
        out: [t, hidden], written in place.

    Returns:
        out [t, hidden] in the dtype of `x`, or BF16 for an FP8 `x`.
    """
    return FUSED_MOE(
        x, w13, w2, topk_weights, topk_ids, descale_of(w13, w13_scale), descale_of(w2, w2_scale),
        descale_of(x, x_scale), expert_offset, swiglu_limit, False, False, False, None, None, None, out,
    ).out  # fmt: skip


def fp8_linear(
    x: Tensor, w: Tensor, w_scale: Tensor | None = None, *, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """x @ w.T + bias, for FP8 weights with one scale for each 128 x 128 block, or for floats.

    Args:
        x: [..., k]; BF16, FP16 or FP32.
        w: [n, k]; FP8, or BF16, FP16 or FP32, which only a CPU has a quick kernel for.
        w_scale: FP32 [ceil(n / 128), ceil(k / 128)] for an FP8 `w`, and otherwise None.
        bias: [n].
        out: [..., n], written in place.

    Returns:
        out [..., n] in the dtype of `x`.
    """
    return FP8_LINEAR(x, w, w_scale, bias, out).out
