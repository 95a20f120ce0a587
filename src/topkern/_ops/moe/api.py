"""`fused_moe` and `fp8_linear`."""

from torch import Tensor

from topkern._core.checks import Namer
from topkern._core.operation import Operation
from topkern._fp8 import descale_of
from topkern._ops.audits import audit_values
from topkern._ops.moe.arguments import describe_layer, describe_linear
from topkern._ops.moe.problem import LinearArgs, MoeArgs


def _audit(args: MoeArgs, name: Namer) -> None:
    audit_values(name("topk_ids"), args.topk_ids, lambda expert: expert < -1, "-1 or an expert's id")


_LAYERS = "triton_gemv", "gluon_grouped", "triton_few", "triton_grouped", "cpu_moe", "torch_moe"
_LINEARS = "triton_linear", "cpu_linear", "torch_linear"
FUSED_MOE = Operation("fused_moe", MoeArgs, describe_layer, buffers=("out",), kernels=_LAYERS, audit=_audit)
FP8_LINEAR = Operation("fp8_linear", LinearArgs, describe_linear, buffers=("out",), kernels=_LINEARS)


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
    weight_format: str | None = None,
    w13_factor: Tensor | None = None,
    w2_factor: Tensor | None = None,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    activation: str = "swiglu",
    gate_cap: float | None = None,
    up_cap: float | None = None,
    interleaved: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """A layer of gated experts: out[i] = sum over k of topk_weights[i, k] * (w2[e] @ f(gate, up) + w2_bias[e]).

    gate and up are the two halves of w13[e] @ x[i] + w13_bias[e]. Weights are read as checkpoints ship them:

        weight_format   w13 and w2                   a scale for each   scales
        None            BF16, FP16 or FP32                              ignored
        None            FP8                          128 x 128          FP32, BF16, FP16 or e8m0
        "mxfp4"         uint8: two e2m1              1 x 32             e8m0, or its bytes as uint8; 255 is NaN
        "nvfp4"         uint8: two e2m1              1 x 16             e4m3
        "int4"          uint8: two values, plus 8    1 x 32             BF16, FP16 or FP32

    In four bits, a row has half as many bytes as columns, column 2j is the low half of byte j, and hidden and inter are
    multiples of 32.

    Args:
        x: [t, hidden]; BF16, FP16, FP32, or FP8 with `x_scale`.
        w13: [experts, 2 * inter, hidden], gate rows first, then up rows.
        w2: [experts, hidden, inter], in the format of `w13`.
        topk_weights: [t, top_k], any float dtype.
        topk_ids: [t, top_k]. e = topk_ids[i, k] - expert_offset; an e outside [0, experts) adds nothing.
        w13_scale, w2_scale: [experts, blocks of rows, blocks of columns]. The last blocks may be short, and those of
            `w13` run over the joined matrix.
        x_scale: [t, ceil(hidden / 128)], in a dtype of FP8's scales. It is ignored unless `x` is FP8.
        expert_offset: the id of the first expert in `w13` and `w2`.
        swiglu_limit: before the activation, clamps gate to at most this, and up to within plus or minus this.
        weight_format: see above.
        w13_factor, w2_factor: for "nvfp4", further FP32 scales: [experts, 2] for gate and up, and [experts].
        w13_bias, w2_bias: [experts, 2 * inter] and [experts, hidden]; BF16, FP16 or FP32.
        activation: f(g, u). "swiglu" is g * sigmoid(g) * u, "swiglu_oai" is g * sigmoid(1.702 g) * (u + 1), and "situ"
            is a * tanh(g / a) * sigmoid(g) * b * tanh(u / b).
        gate_cap, up_cap: a and b of "situ"; 4 and 25 if None.
        interleaved: the even rows of `w13` and its bias are gates, and the odd ones ups. Scales follow the stored rows.
        out: [t, hidden], written in place.

    Returns:
        out [t, hidden] in the dtype of `x`, or BF16 for an FP8 `x`.
    """
    w13_scale, w2_scale, x_scale = descale_of(w13, w13_scale), descale_of(w2, w2_scale), descale_of(x, x_scale)
    return FUSED_MOE.run(
        x, w13, w2, topk_weights, topk_ids, w13_scale, w2_scale, x_scale, expert_offset, swiglu_limit, weight_format,
        w13_factor, w2_factor, w13_bias, w2_bias, activation, gate_cap, up_cap, interleaved, out=out,
    ).out  # fmt: skip


def fp8_linear(
    x: Tensor,
    w: Tensor,
    w_scale: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """x @ w.T + bias, for FP8 weights with one scale for each 128 x 128 block, or for floats.

    Args:
        x: [..., k]; BF16, FP16, FP32, or FP8 with `x_scale`.
        w: [n, k]; FP8, or BF16, FP16 or FP32, which only a CPU has a quick kernel for.
        w_scale: [ceil(n / 128), ceil(k / 128)] for an FP8 `w`, and otherwise None; FP32, BF16, FP16 or e8m0.
        bias: [n].
        x_scale: [..., ceil(k / 128)], in one of the same dtypes. It is ignored unless `x` is FP8.
        out: [..., n], written in place.

    Returns:
        out [..., n] in the dtype of `x`, or BF16 for an FP8 `x`.
    """
    return FP8_LINEAR.run(x, w, w_scale, bias, descale_of(x, x_scale), out).out
