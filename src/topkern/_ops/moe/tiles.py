"""Device functions of the MoE kernels: finding weights and scales, multiplying, and the activation.

P is a `Product`. A tile of weights is the ROWS rows from `first` of the panel that starts at row PANEL; `rows` is
arange(ROWS) in whatever shape the caller needs. Rows past n repeat the last one, so only columns are ever masked.
"""

import triton
import triton.language as tl

from topkern._lang.fp8 import decode_fp8
from topkern._lang.fp8_encode import encode_fp8
from topkern._ops.moe import problem

BLOCK = tl.constexpr(problem.BLOCK)
TRITON_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))


@triton.jit
def local_expert(ids_ptr, slot: tl.tensor, live: tl.tensor, expert_offset: tl.tensor, EXPERTS: tl.constexpr):
    """A slot's expert as an int32, or 0, and whether it is a local one."""
    expert = tl.maximum(tl.load(ids_ptr + slot, live, other=-1), -1) - expert_offset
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
    if P.wide:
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
    start = tl.cast(expert, tl.int64) * P.expert_stride + PANEL * P.row_stride
    if P.n % ROWS == 0 and (ROWS % 16 == 0 or not P.shuffled):
        return start + as_index(first, P) * P.row_stride, as_index(_stored_row(rows, P), P) * P.row_stride
    else:
        return start, as_index(_stored_row(tl.minimum(first + rows, P.n - 1), P), P) * P.row_stride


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
    if PANEL % ROWS == 0:
        return start + as_index((PANEL + first) // BLOCK_ROWS, P) * P.scale_row_stride
    else:
        return start + as_index((PANEL + tl.minimum(first + rows, P.n - 1)) // BLOCK_ROWS, P) * P.scale_row_stride


@triton.jit
def load_block_scale(
    scale_ptr, row_offset: tl.tensor, block: tl.tensor, stride: tl.tensor, P: tl.constexpr, live: tl.tensor = None
):
    """The scale of a row's nth block of columns, or 1 if there are no scales."""
    if scale_ptr is None:
        return 1.0
    elif live is None:
        return tl.load(scale_ptr + row_offset + as_index(block, P) * stride)
    else:
        return tl.load(scale_ptr + row_offset + as_index(block, P) * stride, live, other=0.0)


@triton.jit
def converted(x: tl.tensor, dtype: tl.constexpr, P: tl.constexpr):
    """Stored values, e4m3 or its bytes among them, in `dtype`."""
    if x.dtype == dtype:
        return x
    elif x.dtype.primitive_bitwidth == 8 and dtype == tl.float16:
        return decode_fp8(x, P.ptx)
    elif x.dtype.primitive_bitwidth == 8:
        return decode_fp8(x, P.ptx).to(tl.float32).to(dtype)
    else:
        return x.to(dtype)


@triton.jit
def quantise(x: tl.tensor, DIRECT: tl.constexpr):
    """[rows, BLOCK] to e4m3, and one FP32 scale for each row."""
    x = x.to(tl.float32)
    top = tl.maximum(tl.max(tl.abs(x), 1), 1e-10)
    return encode_fp8(x * (448.0 / top)[:, None], tl.float8e4nv, DIRECT), top * (1.0 / 448.0)


@triton.jit
def accumulate(total: tl.tensor, left: tl.tensor, right: tl.tensor, scale: tl.tensor, P: tl.constexpr):
    """total + left @ right * scale. A scaled step ends within a block, and is added in FP32."""
    left, right = converted(left, P.operand, P), converted(right, P.operand, P)
    if P.scaled:
        return total + tl.dot(left, right, input_precision="ieee") * scale
    else:
        return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def _of_expert(value, expert: tl.tensor):
    if isinstance(value, tl.tensor) and value.dtype.is_ptr():
        return tl.load(value + expert)
    else:
        return tl.cast(value, tl.float32)


@triton.jit
def shape_inputs(gate: tl.tensor, up: tl.tensor, expert: tl.tensor, alpha_ptr, beta_ptr, limit):
    """(a, b, c) such that the activation is a * sigmoid(b) * c. `limit` is None, a number or a pointer."""
    if limit is not None:
        most = _of_expert(limit, expert)
        gate = tl.minimum(gate, most, tl.PropagateNan.ALL)
        up = tl.maximum(tl.minimum(up, most, tl.PropagateNan.ALL), -most, tl.PropagateNan.ALL)
    if beta_ptr is not None:
        up += tl.load(beta_ptr + expert)
    if alpha_ptr is not None:
        return gate, gate * tl.load(alpha_ptr + expert), up
    else:
        return gate, gate, up


@triton.jit
def finish(
    first: tl.tensor, second: tl.tensor, expert: tl.tensor, channel: tl.tensor, alpha_ptr, beta_ptr, limit, bias_ptr,
    P: tl.constexpr,
):  # fmt: skip
    """The activation of a gated product's two sums; else the first, with its bias."""
    if P.gated:
        gate, logit, up = shape_inputs(first, second, expert, alpha_ptr, beta_ptr, limit)
        return gate * tl.sigmoid(logit) * up
    elif bias_ptr is not None:
        return first + tl.load(bias_ptr + channel, channel < P.n, other=0.0).to(tl.float32)
    else:
        return first
