"""Decoding and encoding e4m3 on every GPU, and the scale of a block."""

import triton
import triton.language as tl

# Sign-extend, shift and mask two values at a time, which the compiler does not find by itself.
_SHIFT_PAIRS = tl.constexpr("""
    prmt.b32 $0, $2, 0, 0x9180; shl.b32 $0, $0, 7; and.b32 $0, $0, 0xBF80BF80;
    prmt.b32 $1, $2, 0, 0xB3A2; shl.b32 $1, $1, 7; and.b32 $1, $1, 0xBF80BF80;
""")


@triton.jit
def decode_fp8(x, PTX: tl.constexpr = False):
    """e4m3, or its bytes as uint8, to FP16. Exact for all 256 codes, NaN included. PTX allows inline assembly."""
    if x.dtype == tl.uint8:
        # Shifted into place, the bits are an FP16 of value / 256, subnormals too. The NaN codes come out as 480.
        if PTX:
            bits = tl.inline_asm_elementwise(_SHIFT_PAIRS, "=&r,=r,r", [x], tl.int16, is_pure=True, pack=4)
        else:
            bits = (x.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080
        value = bits.to(tl.float16, bitcast=True) * tl.full([], 256, tl.float16)
        # Times 140, 448 is still finite and 480 is not; and infinity times zero is NaN.
        return tl.fma(value * tl.full([], 140, tl.float16), tl.zeros_like(value), value)
    else:
        return x.to(tl.float16)


@triton.jit
def pin(x, PTX: tl.constexpr):
    """With PTX (`device.takes_ptx`), hide a 16-bit tile's origin behind an identity that Triton cannot see through.

    A decoded tile that feeds two products is then decoded once, and read like any other.
    """
    if PTX and x.dtype.primitive_bitwidth == 16:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=2)
    else:
        return x


@triton.jit
def as_operand(x, dtype: tl.constexpr, PTX: tl.constexpr = False, PIN: tl.constexpr = True):
    """Stored values, e4m3 or its bytes among them, in the dtype of a product."""
    if x.dtype == dtype:
        return x
    elif x.dtype.primitive_bitwidth == 8:
        half = decode_fp8(x, PTX)
        return pin(half.to(tl.float32).to(dtype) if dtype == tl.bfloat16 else half.to(dtype), PTX and PIN)
    else:
        return x.to(dtype)


@triton.jit
def encode_fp8(x, dtype: tl.constexpr, CASTS: tl.constexpr = False):
    """Floats to e4m3: to nearest even, saturating at 448, NaN kept.

    `dtype` is `ptr.dtype.element_ty` of a tensor that came through `for_kernel`. For uint8 the bytes are computed.
    CASTS takes Triton's own conversion, which saves three instructions and is right from sm90 on.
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
    elif CASTS:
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
