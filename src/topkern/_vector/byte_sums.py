"""Sums of signed bytes, each taken or left by a flag, with the best instruction that the unit has."""

from topkern._vector.control import Var
from topkern._vector.maths import _x86, dot_pairs, joined, zeros
from topkern._vector.values import Value, call, const, type_of, unit

MOST_STEPS = 128  # 16 bits hold the sums of so many
_DOT_PRODUCTS = {4: "dotprod", 8: "avxvnni", 16: "avx512vnni"}  # by lanes: features that sum straight into 32 bits


class ByteSums(Var):
    """Each i32 lane adds up its own four bytes, for at most `MOST_STEPS` steps."""

    def __init__(self, start: Value | None = None) -> None:
        """`start` has the bits of an earlier `value`, or of its negative. Sums may wrap on their way."""
        self.is_wide = unit().has(_DOT_PRODUCTS[unit().lanes])
        first = zeros("i32") if start is None else start
        super().__init__(first if self.is_wide else first.view("i16"))

    def add(self, flags: Value, weights: Value) -> None:
        """Both are i32 vectors. The bytes of `flags` are 0 or 1; on x86 also larger, for that many fewer steps."""
        total, a, b = self.value, flags.view("i8"), weights.view("i8")
        if self.is_wide and unit().is_x86:
            name = f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}"
            self.value = Value(call(name, total.node.type, total.node, flags.node, weights.node))
        elif self.is_wide:
            self.value = Value(call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.node.type, total.node, a.node, b.node))
        elif unit().is_x86:
            self.value = total + _x86("pmadd.ub.sw", "pmaddubs.w", "i16", a, b)
        else:
            pairs = (call("llvm.aarch64.neon.saddlp.v8i16.v16i8", type_of("i16", 8), x.node) for x in (a * b).split(16))
            self.value = total + joined([Value(x) for x in pairs])

    def totals(self, factor: int = 1) -> Value:
        return self.value * factor if self.is_wide else dot_pairs(self.value, const(factor, "i16", self.lanes))
