"""Device functions of the MoE kernels: finding and decoding weights and scales, multiplying, and the activation.

P is a `Product`. A tile of weights is the ROWS rows from `first` of the panel that starts at row PANEL; `rows` is
arange(ROWS) in whatever shape the caller needs. Rows past n repeat the last one, so only columns are ever masked.
"""

import triton
import triton.language as tl

from topkern._lang.fp8 import as_operand, decode_fp8, encode_fp8, finite_or_nan
from topkern._ops.moe import problem

BLOCK = tl.constexpr(problem.BLOCK)
LEAST_TOP = tl.constexpr(1e-30)  # keeps the scale of a block of zeros, and its inverse, normal numbers
TRITON_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))


@triton.jit
def local_expert(ids_ptr, pair: tl.tensor, live: tl.tensor, expert_offset: tl.tensor, EXPERTS: tl.constexpr):
    """A pair's expert as an int32, or 0, and whether it is a local one."""
    expert = tl.maximum(tl.load(ids_ptr + pair, live, other=-1), -1) - expert_offset
    local = (expert >= 0) & (expert < EXPERTS)
    return tl.where(local, expert, 0).to(tl.int32), local


@triton.jit
def within(index: tl.tensor, SIZE: tl.constexpr, STEP: tl.constexpr):
    """A mask that compiles to nothing where the steps fit the size."""
    if SIZE % STEP == 0:
        return True
    else:
        return index < SIZE


@triton.jit
def as_index(x: tl.tensor, P: tl.constexpr):
    """Wide enough to be multiplied by a stride."""
    if P.needs_int64:
        return tl.cast(x, tl.int64)
    else:
        return x


@triton.jit
def _stored_row(row: tl.tensor, P: tl.constexpr):
    if P.shuffled:
        return row // 16 * 16 + row % 16 // 2 + row % 2 * 8
    else:
        return row


@triton.jit
def weight_rows(
    expert: tl.tensor, first: tl.tensor, rows: tl.tensor, P: tl.constexpr, PANEL: tl.constexpr, ROWS: tl.constexpr
):
    """Where a tile's rows start: a 64-bit offset that they share, and one for each."""
    STRIDE: tl.constexpr = P.row_stride * P.row_step
    start = tl.cast(expert, tl.int64) * P.expert_stride + PANEL * P.row_stride
    if P.n % ROWS == 0 and (ROWS % 16 == 0 or not P.shuffled):
        return start + as_index(first, P) * STRIDE, as_index(_stored_row(rows, P), P) * STRIDE
    else:
        return start, as_index(_stored_row(tl.minimum(first + rows, P.n - 1), P), P) * STRIDE


@triton.jit
def weight_columns(column: tl.tensor, P: tl.constexpr):
    if P.block_stride == BLOCK * P.column_stride:
        return as_index(column, P) * P.column_stride
    else:
        return as_index(column // BLOCK, P) * P.block_stride + as_index(column % BLOCK, P) * P.column_stride


@triton.jit
def scale_rows(
    expert: tl.tensor, first: tl.tensor, rows: tl.tensor, P: tl.constexpr, PANEL: tl.constexpr, ROWS: tl.constexpr
):
    """The offset of a tile's first scale: one for all its rows, unless the tile may straddle two blocks."""
    BLOCK_ROWS: tl.constexpr = P.weights.block_rows
    start = tl.cast(expert, tl.int64) * P.scale_expert_stride
    if PANEL % ROWS == 0 and BLOCK_ROWS % (ROWS * P.row_step) == 0:
        return start + as_index((PANEL + first * P.row_step) // BLOCK_ROWS, P) * P.scale_row_stride
    else:
        row = PANEL + tl.minimum(first + rows, P.n - 1) * P.row_step
        return start + as_index(row // BLOCK_ROWS, P) * P.scale_row_stride


@triton.jit
def decode_scale(stored: tl.tensor, P: tl.constexpr):
    """As FP32. Plain bytes are exponents, unless the format's scales are e4m3."""
    if stored.dtype.primitive_bitwidth > 8:
        return stored.to(tl.float32)
    elif P.e4m3_scales:
        return decode_fp8(stored).to(tl.float32)
    else:
        # Exponent 0 is a subnormal, and 255 is NaN.
        return finite_or_nan(tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True))


@triton.jit
def load_block_scale(
    scale_ptr, row_offset: tl.tensor, block: tl.tensor, stride: tl.tensor, P: tl.constexpr, live: tl.tensor = None
):
    """The scale of a row's nth block of columns, or 1 if there are no scales."""
    if scale_ptr is None:
        return 1.0
    elif live is None:
        return decode_scale(tl.load(scale_ptr + row_offset + as_index(block, P) * stride), P)
    else:
        return decode_scale(tl.load(scale_ptr + row_offset + as_index(block, P) * stride, live, other=0.0), P)


@triton.jit
def _unpack(codes: tl.tensor, P: tl.constexpr):
    """[rows, n] bytes to [rows, n, 2] BF16. A byte's nibbles move to the two halves of a word, and decode together."""
    both = codes.to(tl.uint32) * 0x1001 & 0x000F000F
    # In BF16, 0x4300 + n is 128 + n. An e2m1 with its sign in bit 15 and the rest in 6 to 8 is its value over 2^126.
    both = both | 0x43004300 if P.weights.nibble == "int4" else both * 0x1040 & 0x81C081C0
    values = tl.join(both.to(tl.int16), (both >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)
    if P.weights.nibble == "int4":
        return values - tl.full([], 136, tl.bfloat16)
    else:
        return values * tl.full([], 2.0**126, tl.bfloat16)


@triton.jit
def load_weights(
    w, BELOW: tl.constexpr, scale_ptr, scale_row: tl.tensor, step: tl.tensor, lane: tl.tensor, P: tl.constexpr,
    STEP: tl.constexpr,
):  # fmt: skip
    """A step of the tile that lies BELOW rows under `w`, and the scale of its product. `lane` counts stored elements.

    Four-bit weights are [rows, STEP], and come with their scales multiplied in.
    """
    STORED: tl.constexpr = STEP // P.weights.packing
    inside = within(step * STORED + lane, P.k // P.weights.packing, STORED)
    w = w + weight_columns(step * STORED, P) + BELOW * P.row_stride
    if P.weights.nibble is None:
        block = step // (P.weights.block_columns // STEP)
        scale = load_block_scale(scale_ptr, scale_row, block, P.scale_column_stride, P)
        return tl.load(w, inside, other=0.0), scale
    else:
        GROUP: tl.constexpr = P.weights.block_columns
        group = tl.minimum(step * (STEP // GROUP) + tl.arange(0, STEP // GROUP)[None, :], P.k // GROUP - 1)
        scales = load_block_scale(scale_ptr, scale_row, group, P.scale_column_stride, P)
        if scale_ptr.dtype.element_ty != tl.float16 and scale_ptr.dtype.element_ty != tl.float32:
            scales = scales.to(P.operand)  # exactly; finer scales multiply in FP32, so that a weight is rounded once
        values = _unpack(tl.load(w, inside, other=0), P).to(scales.dtype)
        values = values.reshape(w.shape[0], STEP // GROUP, GROUP) * scales[:, :, None]
        return values.to(P.operand).reshape(w.shape[0], STEP), 1.0


@triton.jit
def quantise(x: tl.tensor, dtype: tl.constexpr, CASTS: tl.constexpr):
    """[rows, columns] into the range of e4m3 or FP16, and one FP32 scale for each row.

    An infinity becomes NaN, as then does every product with its row.
    """
    TOP: tl.constexpr = 32768.0 if dtype == tl.float16 else 448.0
    x = x.to(tl.float32)
    top = tl.maximum(tl.max(tl.abs(x), 1), LEAST_TOP)
    x *= (TOP / top)[:, None]
    return x.to(dtype) if dtype == tl.float16 else encode_fp8(x, dtype, CASTS), top * (1.0 / TOP)


@triton.jit
def accumulate(total: tl.tensor, left: tl.tensor, right: tl.tensor, scale: tl.tensor, P: tl.constexpr):
    """total + left @ right * scale. A scaled step ends within a block, and is added in FP32."""
    left, right = as_operand(left, P.operand, P.ptx, PIN=False), as_operand(right, P.operand, P.ptx, PIN=False)
    if P.scaled:
        return total + tl.dot(left, right, input_precision=P.precision) * scale
    else:
        return tl.dot(left, right, total, input_precision=P.precision)


@triton.jit
def _of_expert(value, expert: tl.tensor):
    if isinstance(value, tl.tensor) and value.dtype.is_ptr():
        return tl.load(value + expert)
    else:
        return tl.cast(value, tl.float32)


@triton.jit
def _capped(x: tl.tensor, CAP: tl.constexpr):
    """CAP * tanh(x / CAP). Near zero the exponential would cancel, so a series takes over."""
    z = x * (1 / CAP)
    series = x + x * (z * z) * (z * z * (2 / 15) - 1 / 3)
    return tl.where(tl.abs(z) < 0.125, series, CAP - 2 * CAP / (tl.exp(2 * z) + 1))


@triton.jit
def shape_inputs(gate: tl.tensor, up: tl.tensor, expert: tl.tensor, alpha, beta, limit, P: tl.constexpr):
    """(a, b, c) such that the activation is a * sigmoid(b) * c. Each option is None, a number or a pointer."""
    if limit is not None:
        most = _of_expert(limit, expert)
        gate = tl.minimum(gate, most, tl.PropagateNan.ALL)
        up = tl.maximum(tl.minimum(up, most, tl.PropagateNan.ALL), -most, tl.PropagateNan.ALL)
    if beta is not None:
        up += _of_expert(beta, expert)
    logit = gate
    if alpha is not None:
        logit = gate * _of_expert(alpha, expert)
    if P.gate_cap is not None:
        gate, up = _capped(gate, P.gate_cap), _capped(up, P.up_cap)
    return gate, logit, up


@triton.jit
def adjusted(
    total: tl.tensor, expert: tl.tensor, channel: tl.tensor, factor_ptr, bias_ptr, P: tl.constexpr, UP: tl.constexpr
):
    PANELS: tl.constexpr = 2 if P.gated else 1
    if factor_ptr is not None:
        total *= tl.load(factor_ptr + expert * PANELS + UP)
    if bias_ptr is not None:
        bias_ptr += tl.cast(expert, tl.int64) * (PANELS * P.n) + (P.up_row if UP else P.gate_row)
        total += tl.load(bias_ptr + channel * P.row_step, channel < P.n, other=0.0).to(tl.float32)
    return total


@triton.jit
def finish(
    first: tl.tensor, second: tl.tensor, expert: tl.tensor, channel: tl.tensor, alpha, beta, limit, factor_ptr,
    bias_ptr, P: tl.constexpr,
):  # fmt: skip
    """The activation of a gated product's two sums, or else the first; each with its factor and its bias."""
    first = adjusted(first, expert, channel, factor_ptr, bias_ptr, P, UP=0)
    if P.gated:
        second = adjusted(second, expert, channel, factor_ptr, bias_ptr, P, UP=1)
        gate, logit, up = shape_inputs(first, second, expert, alpha, beta, limit, P)
        return gate * tl.sigmoid(logit) * up
    else:
        return first
