"""Between FP32 and the formats in which tensors are stored."""

import torch

from topkern._core.checks import FP8
from topkern._vector.maths import fma, intrinsic, minimum, where
from topkern._vector.values import Kind, Operand, Pointer, Value, alike

STORAGE: dict[torch.dtype, Kind] = {
    torch.float64: "f64", torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "i16", FP8: "i8",
    torch.int64: "i64", torch.int32: "i32", torch.int16: "i16", torch.int8: "i8", torch.uint8: "i8", torch.bool: "i8",
    torch.float8_e8m0fnu: "i8",
}  # fmt: skip
E4M3_STEP = 256.0  # e4m3's fields, moved into FP16's, give its value over this


def from_e4m3(codes: Value) -> Value:
    """Each byte's value over `E4M3_STEP`, exactly, subnormals and NaN included."""
    moved = codes.to("i16") << 7  # bit 14 is a second sign, and only NaN's successor carries into it
    return (moved ^ ((moved + 0x80) & 0x4000)).view("f16").to("f32")


def from_e8m0(exponent: Value) -> Value:
    """2 ** (exponent - 127) for an integer in [0, 254], and NaN for 255."""
    power = intrinsic("smax", exponent.to("i32", unsigned=True) << 23, 1 << 22).view("f32")
    return fma(power, 0.0, power)  # infinity times zero is NaN


def from_storage(stored: Value, dtype: torch.dtype) -> Value:
    """Floats as f32, and integers as i64."""
    if dtype == FP8:
        return from_e4m3(stored) * E4M3_STEP
    if dtype == torch.float8_e8m0fnu:
        return from_e8m0(stored)
    if dtype == torch.bfloat16:
        return (stored.to("i32", unsigned=True) << 16).view("f32")
    return stored.to("f32") if dtype.is_floating_point else stored.to("i64", unsigned=not dtype.is_signed)


def to_storage(x: Value, dtype: torch.dtype) -> Value:
    """Floats round to the nearest, and ties to even. e4m3 saturates."""
    if dtype == FP8:
        return _to_e4m3(x)
    if dtype == torch.bfloat16:
        word = x.view("i32")
        return where(x == x, (word + 0x7FFF + ((word >> 16) & 1)) >> 16, 0x7FC0).to("i16")
    return x.to(STORAGE[dtype])


class Halves(Pointer):
    """An i16 pointer through which FP32 values that BF16 holds exactly are stored and loaded."""

    def load(self, lanes: int = 0) -> Value:
        return from_storage(super().load(lanes), torch.bfloat16)

    def store(self, x: Operand) -> None:
        super().store((alike(x)[0].view("i32") >> 16).to("i16"))


def _to_e4m3(x: Value) -> Value:
    word = x.view("i32")
    size = minimum(word & 0x7FFFFFFF, 0x43E00000)  # 448
    normal = (size + (0x7FFFF - (120 << 23)) + ((size >> 20) & 1)) >> 20
    subnormal = (size.view("f32") + 16384.0).view("i32") & 0xF  # beside 2 ** 14, the last place is e4m3's least step
    code = where(x == x, where(size < 0x3C800000, subnormal, normal), 0x7F)
    return (code | ((word >> 24) & 0x80)).to("i8")
