"""Sums of signed bytes, each taken or left by a flag, with the best instruction that the unit has."""

from topkern._vector.control import Var
from topkern._vector.maths import _x86, dot_pairs, sum_groups, zeros
from topkern._vector.values import Value, call, const, unit

MOST_STEPS = 128  # 16 bits hold the sums of so many


class ByteSums(Var):
    """Each i32 lane adds up its own four bytes, for at most `MOST_STEPS` steps."""

    def __init__(self) -> None:
        has_vnni = unit().has("avx512vnni") and unit().has("avx512bw") if unit().lanes == 16 else unit().has("avxvnni")
        self.is_wide = has_vnni or unit().has("dotprod")
        super().__init__(zeros("i32") if self.is_wide else zeros("i32").view("i16"))

    def add(self, flags: Value, weights: Value) -> None:
        """Both are i32 vectors. The bytes of `flags` are 0 or 1."""
        total, a, b = self.value, flags.view("i8"), weights.view("i8")
        if self.is_wide and unit().is_x86:
            name = f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}"
            self.value = Value(call(name, total.node.type, total.node, flags.node, weights.node))
        elif self.is_wide:
            self.value = Value(call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.node.type, total.node, a.node, b.node))
        elif unit().is_x86 and unit().lanes > 4:
            self.value = total + _x86("pmadd.ub.sw", "pmaddubs.w", "i16", a, b)
        else:
            self.value = total + sum_groups([(a * b).to("i16")], 2)[0]

    def totals(self) -> Value:
        return self.value if self.is_wide else dot_pairs(self.value, const(1, "i16", self.lanes))
