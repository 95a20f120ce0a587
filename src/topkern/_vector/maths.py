"""Arithmetic beyond the operators, within and across lanes."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from llvmlite import ir

from topkern._vector.values import Kind, Operand, Value, alike, bits, call, const, trace, type_of, unit

Reducer = Callable[[Value, Value], Value]

_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4  # a whole multiple of the first is exact


def intrinsic(name: str, *operands: Operand) -> Value:
    """One of LLVM's whose operands and result have one type, such as "sqrt", "rint" or "ctpop"."""
    first, *_ = values = alike(*operands)
    suffix = f"v{first.lanes}{first.kind}" if first.lanes else first.kind
    return Value(call(f"llvm.{name}.{suffix}", first.node.type, *(x.node for x in values)))


def zeros(kind: Kind = "f32") -> Value:
    return const(0, kind, unit().lanes)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    x, y = (side.splat(side.lanes or condition.lanes) for side in alike(a, b))
    return Value(trace.builder.select(condition.node, x.node, y.node))


def maximum(a: Operand, b: Operand) -> Value:
    """`b` if either is NaN."""
    x, y = alike(a, b)
    return where(x > y, x, y)


def minimum(a: Operand, b: Operand) -> Value:
    """`b` if either is NaN."""
    x, y = alike(a, b)
    return where(x < y, x, y)


def clamp(x: Operand, low: Operand, high: Operand) -> Value:
    """NaN stays NaN."""
    return minimum(high, maximum(low, x))


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    return intrinsic("fma", a, b, c)


def absolute(x: Value) -> Value:
    return intrinsic("fabs", x)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The highest power first."""
    return functools.reduce(lambda total, c: fma(total, x, c), coefficients[1:], const(coefficients[0], "f32"))


def exp(x: Value) -> Value:
    """Within 3e-7 from -87 to 88. It is 0 below and infinite above, and NaN stays NaN."""
    inside = clamp(x, -87.0, 88.0)
    rounded = fma(inside, math.log2(math.e), 1.5 * 2**23)  # its low bits are the nearest whole number
    power = rounded - 1.5 * 2**23
    rest = fma(power, -_LN2_LOW, fma(power, -_LN2_HIGH, inside))
    series = _polynomial(rest, [1 / math.factorial(n) for n in range(6, -1, -1)])
    result = series * ((rounded.view("i32") + 127) << 23).view("f32")
    return where(x < -87.0, 0.0, where(x > 88.0, math.inf, result))


def log(x: Value) -> Value:
    """Within 3e-7 for normal numbers. 0 gives -inf; infinity and NaN stay."""
    power = (x.view("i32") - 0x3F3504F3) >> 23  # leaves a mantissa between the roots of 1/2 and 2
    mantissa = (x.view("i32") - (power << 23)).view("f32")
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = _polynomial(ratio * ratio, [2 / n for n in (9, 7, 5, 3, 1)]) * ratio
    result = fma(power.to("f32"), _LN2_HIGH, fma(power.to("f32"), _LN2_LOW, series))
    return where(x == 0.0, -math.inf, where(x < math.inf, result, x))


def fold(x: Value, combine: Reducer = operator.add) -> Value:
    """All lanes, a power of two of them, into a scalar."""
    while x.lanes > 1:
        x = combine(*x.split(x.lanes // 2))
    return x.lane(0)


def any_lane(mask: Value) -> Value:
    as_bits = ir.IntType(mask.lanes)
    return Value(trace.builder.icmp_signed("!=", trace.builder.bitcast(mask.node, as_bits), as_bits(0)))


def sum_groups(xs: Sequence[Value], group: int, combine: Reducer = operator.add) -> list[Value]:
    """The sum of each `group` neighbouring lanes of several vectors, packed in order into as few as hold them."""
    sums = list(xs)
    while group > 1:
        pairs = [(a, b, a.lanes + b.lanes) for a, b in zip(sums[::2], sums[1::2], strict=False)]
        pairs += [(sums[-1], sums[-1], sums[-1].lanes)] if len(sums) % 2 else []
        sums = [combine(*(a.shuffle(range(odd, n, 2), padded(b, a.lanes)) for odd in (0, 1))) for a, b, n in pairs]
        group //= 2
    return sums


def padded(x: Value, lanes: int) -> Value:
    """With zeros in the further lanes."""
    return x if x.lanes == lanes else x.shuffle((min(i, x.lanes) for i in range(lanes)), const(0, x.kind, x.lanes))


def _x86(avx2: str, avx512: str, kind: Kind, a: Value, b: Value) -> Value:
    """An instruction whose result is as wide as its operands, on as many registers as the vectors fill."""
    name, width = (f"avx512.{avx512}.512", 512) if unit().has("avx512bw") else (f"avx2.{avx2}", 256)
    lanes = width // bits(a.kind)
    if a.lanes > lanes:
        return joined([_x86(avx2, avx512, kind, *pair) for pair in zip(a.split(lanes), b.split(lanes), strict=True)])
    operands = padded(a, lanes).node, padded(b, lanes).node
    result = Value(call(f"llvm.x86.{name}", type_of(kind, width // bits(kind)), *operands))
    return result if a.lanes == lanes else result.shuffle(range(result.lanes * a.lanes // lanes))


def dot_pairs(a: Value, b: Value) -> Value:
    """i32 lane j is a[2j] * b[2j] + a[2j + 1] * b[2j + 1], of i16s. On x86 that is twice FP32's rate; elsewhere not."""
    if unit().is_x86:
        return _x86("pmadd.wd", "pmaddw.d", "i32", a, b)
    return sum_groups([a.to("i32") * b.to("i32")], 2)[0]


def narrowed(a: Value, b: Value) -> Value:
    """Within each 16 bytes, a's i32 lanes and then b's, as i16s. They saturate. For x86 only."""
    return _x86("packssdw", "packssdw", "i16", a, b)


def add_bf16_pairs(total: Value, a: Value, b: Value) -> Value:
    """As `dot_pairs`, of BF16s held in i16s, added to 16 FP32s. Subnormals count as zero. For AVX512-BF16 only."""
    operands = (Value(trace.builder.bitcast(x.node, type_of("b16", 32))) for x in (a, b))
    return Value(call("llvm.x86.avx512bf16.dpbf16ps.512", total.node.type, total.node, *(x.node for x in operands)))


def multiply_high(a: Value, b: Value) -> Value:
    """a * b / 2 ** 15 of i16s, rounded. For x86 only."""
    return _x86("pmul.hr.sw", "pmul.hr.sw", "i16", a, b)


def look_up(table: Sequence[int] | Value, index: Value) -> Value:
    """Entries of a table of 16 bytes, by bytes from 0 to 15. x86 ignores their bits 4 to 6, and gives 0 for bit 7."""
    entries = table if isinstance(table, Value) else const(table, "i8")
    if not unit().is_x86:
        parts = (call("llvm.aarch64.neon.tbl1.v16i8", x.node.type, entries.node, x.node) for x in index.split(16))
        return joined([Value(part) for part in parts])
    return _x86("pshuf.b", "pshuf.b", "i8", entries.shuffle(i % 16 for i in range(index.lanes)), index)


def look_up_nibbles(table: Sequence[int], x: Value) -> Value:
    """As `look_up`, by the low four bits of any bytes."""
    if x.lanes == 64 and unit().has("avx512vbmi"):  # its shuffle reads six bits, and needs no mask
        return Value(call("llvm.x86.avx512.permvar.qi.512", x.node.type, const([*table] * 4, "i8").node, x.node))
    return look_up(table, x & 15)


def with_sign_of(x: Value, signs: Value) -> Value:
    """Bytes of x, negated where `signs` is negative. Where that is zero, the result may be."""
    if unit().is_x86 and not unit().has("avx512bw"):
        return _x86("psign.b", "", "i8", x, signs)
    return where(signs < 0, -x, x)


def interleaved(a: Value, b: Value) -> list[Value]:
    """Within each 16 bytes, a's and b's lanes in turn: those of the low halves, and those of the high halves."""
    size = 128 // bits(a.kind)
    low = [first + i // 2 + i % 2 * a.lanes for first in range(0, a.lanes, size) for i in range(size)]
    return [a.shuffle(low, b), a.shuffle((lane + size // 2 for lane in low), b)]


def transposed(rows: Sequence[Value]) -> list[Value]:
    """As many vectors as 16 bytes have lanes, transposed within each 16 bytes."""
    result, half = list(rows), len(rows) // 2
    for _ in range(half.bit_length()):
        result = [x for a, b in zip(result[:half], result[half:], strict=True) for x in interleaved(a, b)]
    return result


def joined(parts: Sequence[Value]) -> Value:
    """A power of two of equal vectors, end to end."""
    half = len(parts) // 2
    return joined(parts[:half]).join(joined(parts[half:])) if half else parts[0]


def low_bytes_times(words: Value, factor: int) -> Value:
    """The signed low byte of each i16, times a factor of at most 128. One instruction on x86."""
    if unit().is_x86:
        return _x86("pmadd.ub.sw", "pmaddubs.w", "i16", const(factor, "i16", words.lanes).view("i8"), words.view("i8"))
    return ((words << 8) >> 8) * factor
