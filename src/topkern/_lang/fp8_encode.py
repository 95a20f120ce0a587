"""Encoding e4m3 on every GPU, and the scale of a block."""

import triton
import triton.language as tl


@triton.jit
def encode_fp8(x, dtype: tl.constexpr, DIRECT: tl.constexpr = False):
    """Floats to e4m3: to nearest even, saturating at 448, NaN kept.

    `dtype` is `ptr.dtype.element_ty` of a tensor that came through `for_kernel`. For uint8 the bytes are computed.
    DIRECT saves three instructions, and is right from sm90 on.
    """
    if dtype == tl.uint8:
        bits = x.to(tl.float32).to(tl.int32, bitcast=True)
        size = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)  # 448
        normal = (size + (0x7FFFF - (120 << 23)) + ((size >> 20) & 1)) >> 20
        # Beside 2^14, FP32's last place is e4m3's smallest step, so the addition does the rounding.
        subnormal = (size.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(size < 0x3C800000, subnormal, normal)  # 2^-6
        code = tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7F, code)
        return (code | ((bits >> 24) & 0x80)).to(tl.uint8)
    elif DIRECT:
        return x.to(tl.float32).to(dtype)
    else:
        # For sm89, Triton 3.6 truncates to FP16 first, which makes false ties. So FP16's last bit records what is cut.
        bits = x.to(tl.float32).to(tl.int32, bitcast=True)
        return (bits | (((bits & 0x1FFF) + 0x1FFF) & 0x2000)).to(tl.float32, bitcast=True).to(dtype)


@triton.jit
def finite_or_nan(x):
    """As `_fp8.finite_or_nan`. Infinity times zero is NaN."""
    wide = x.to(tl.float32)
    return tl.fma(wide, 0.0, wide)


@triton.jit
def magnitude(x):
    """|x| of `finite_or_nan`'s result, with 0 for NaN, so that a maximum over it is the same everywhere."""
    size = tl.abs(x)
    return tl.where(size > 0, size, 0.0)


@triton.jit
def block_scale(largest, POW2: tl.constexpr = False):
    """From a block's largest `magnitude`: the scale to store, and the factor by which to multiply its values."""
    largest = tl.minimum(tl.maximum(largest, 1e-10), 3.4028234663852886e38)
    if POW2:
        # 448 is 1.75 x 2^8, so a mantissa above 1.75 carries into the exponent.
        exponent = ((largest.to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8
        return (exponent << 23).to(tl.float32, bitcast=True), ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    else:
        return largest * (1 / 448), tl.div_rn(tl.full(largest.shape, 448, tl.float32), largest)
