"""Checking the arguments of `fused_moe` and `fp8_linear`."""

import torch
from torch import Tensor

from topkern._core.checks import FLOATS, FP8, INDICES, Shapes, check_dtype, check_range
from topkern._fp8 import require_scale
from topkern._ops.moe.formats import BLOCK_FP8, PACKED, WeightFormat, format_of
from topkern._ops.moe.problem import ACTIVATIONS, BLOCK, LinearArgs, LinearProblem, MoeArgs, MoeProblem

_FORMAT_NAMES = ", ".join(map(repr, PACKED))


def _check_scale(owner: str, scale: Tensor | None, stored: WeightFormat, shape: tuple[int, ...], rows: int) -> None:
    name = f"{owner}_scale"
    if scale is None:
        raise ValueError(f"{name} is required with weight_format {stored.name!r}")
    check_dtype(name, scale, stored.scale_dtypes, f"for {stored.name}")
    if tuple(scale.shape) != shape:
        raise ValueError(
            f"{name} must have shape {list(shape)}, one for each {rows} x {stored.block_columns} block of {owner}, "
            f"got {list(scale.shape)}"
        )


def _check_weight_scale(owner: str, w: Tensor, scale: Tensor | None, stored: WeightFormat, *sizes: int) -> None:
    require_scale(f"{owner}_scale", scale, owner, w)
    if stored.is_scaled:
        *experts, rows, columns = sizes
        _check_scale(owner, scale, stored, (*experts, *stored.scale_shape(rows, columns)), stored.block_rows)


def _check_x_scale(x: Tensor, scale: Tensor | None) -> None:
    require_scale("x_scale", scale, "x", x)
    if x.dtype == FP8:
        _check_scale("x", scale, BLOCK_FP8, (*x.shape[:-1], (x.shape[-1] + BLOCK - 1) // BLOCK), 1)


def _check_packed(args: MoeArgs, shapes: Shapes) -> int:
    """Returns inter."""
    if args.weight_format not in PACKED:
        raise ValueError(f"weight_format must be one of {_FORMAT_NAMES}, or None, got {args.weight_format!r}")
    check_dtype("w13", args.w13, (torch.uint8,), f"with weight_format {args.weight_format!r}")
    shapes.check("w13", args.w13, "experts 2*inter hidden/2", (torch.uint8,))
    shapes.check("w2", args.w2, "experts hidden inter/2", (torch.uint8,))
    hidden, inter = shapes["hidden"], 2 * shapes["inter/2"]
    if 2 * shapes["hidden/2"] != hidden:
        raise ValueError(f"w13 must have a byte for every two of x's {hidden} columns, got {list(args.w13.shape)}")
    if shapes["2*inter"] != 2 * inter:
        raise ValueError(f"w13 must have {2 * inter} rows, as w2 packs {inter} columns, got {list(args.w13.shape)}")
    if hidden % 32 != 0 or inter % 32 != 0:
        raise ValueError(f"w13 and w2 in four bits need hidden and inter to be multiples of 32, got {hidden}, {inter}")
    return inter


def _check_unpacked(args: MoeArgs, shapes: Shapes) -> int:
    """Returns inter."""
    hidden = shapes["hidden"]
    if args.w13.dtype == torch.uint8:
        raise TypeError(f"w13 is uint8, so weight_format must be one of {_FORMAT_NAMES}")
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
    return inter


def _check_weights(args: MoeArgs, shapes: Shapes) -> int:
    """Returns inter."""
    if (args.up_first or args.shuffled or args.blocked) and (args.interleaved or args.weight_format is not None):
        raise ValueError("another library's layout goes with neither weight_format nor interleaved")
    inter = _check_unpacked(args, shapes) if args.weight_format is None else _check_packed(args, shapes)
    stored, experts, hidden = format_of(args.w13.dtype, args.weight_format), shapes["experts"], shapes["hidden"]
    _check_weight_scale("w13", args.w13, args.w13_scale, stored, experts, 2 * inter, hidden)
    _check_weight_scale("w2", args.w2, args.w2_scale, stored, experts, hidden, inter)
    for name, factor, shape in (("w13_factor", args.w13_factor, "experts 2"), ("w2_factor", args.w2_factor, "experts")):
        if factor is not None and not stored.has_factor:
            raise ValueError(f"{name} must be None, since {stored.name} weights have no factor")
        shapes.check(name, factor, shape, (torch.float32,))
    shapes.check("w13_bias", args.w13_bias, "experts 2*inter", FLOATS)
    shapes.check("w2_bias", args.w2_bias, "experts hidden", FLOATS)
    return inter


def _check_activation(args: MoeArgs) -> None:
    if args.activation is not None and args.activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(map(repr, ACTIVATIONS))}, got {args.activation!r}")
    for name, value in (("swiglu_limit", args.swiglu_limit), ("gate_cap", args.gate_cap), ("up_cap", args.up_cap)):
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be positive or None, got {value}")
    if args.activation != "situ" and (args.gate_cap is not None or args.up_cap is not None):
        raise ValueError(f"gate_cap and up_cap go with activation 'situ' only, got {args.activation!r}")
    if args.swiglu_limit is not None and args.limit is not None:
        raise ValueError("swiglu_limit must be None when each expert has its own limit")


def _has_whole_rows(w: Tensor) -> bool:
    row = w.stride(-2)
    return w.numel() == 0 or (row > 0 and all(w.shape[i] == 1 or w.stride(i) % row == 0 for i in range(w.dim() - 2)))


def describe_layer(args: MoeArgs, shapes: Shapes) -> MoeProblem:
    shapes.check("x", args.x, "t hidden", (*FLOATS, FP8))
    inter = _check_weights(args, shapes)
    shapes.check("topk_weights", args.topk_weights, "t top_k", (*FLOATS, torch.float64))
    shapes.check("topk_ids", args.topk_ids, "t top_k", INDICES)
    _check_x_scale(args.x, args.x_scale)
    check_range("expert_offset", args.expert_offset, 0)
    _check_activation(args)
    per_expert = {"alpha": args.alpha, "beta": args.beta, "limit": args.limit}
    for name, values in per_expert.items():
        shapes.check(name, values, "experts", (torch.float32,))
    return MoeProblem(
        tokens=shapes["t"], top_k=shapes["top_k"], experts=shapes["experts"], hidden=shapes["hidden"], inter=inter,
        x_dtype=args.x.dtype, w_dtype=args.w13.dtype, packed=args.weight_format, clamped=args.swiglu_limit is not None,
        has_bias=args.w13_bias is not None or args.w2_bias is not None, activation=args.activation or "swiglu",
        interleaved=bool(args.interleaved), up_first=args.up_first, shuffled=args.shuffled, blocked=args.blocked,
        per_expert=tuple([name for name, values in per_expert.items() if values is not None]),
        whole_rows=_has_whole_rows(args.w13) and _has_whole_rows(args.w2), fp32_out=bool(args.fp32_out),
    )  # fmt: skip


def describe_linear(args: LinearArgs, shapes: Shapes) -> LinearProblem:
    check_dtype("x", args.x, (*FLOATS, FP8))
    if args.x.dim() == 0:
        raise ValueError("x must have shape [..., k], got []")
    _check_x_scale(args.x, args.x_scale)
    shapes.bind("k", args.x.shape[-1], "x")
    if args.w_scale is not None:
        check_dtype("w", args.w, (FP8,), "to go with w_scale")
    shapes.check("w", args.w, "n k", (FP8, *FLOATS))
    n, k = shapes["n"], shapes["k"]
    _check_weight_scale("w", args.w, args.w_scale, format_of(args.w.dtype), n, k)
    shapes.check("bias", args.bias, "n", FLOATS)
    return LinearProblem(
        leading=tuple(args.x.shape[:-1]), n=n, k=k, x_dtype=args.x.dtype, w_dtype=args.w.dtype,
        has_bias=args.bias is not None,
    )  # fmt: skip
