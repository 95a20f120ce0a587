"""The register tile of a matrix product."""

from collections.abc import Callable

from topkern._vector.control import Var, loop, settle
from topkern._vector.maths import add_bf16_pairs, dot_pairs, fma, zeros
from topkern._vector.values import Index, Kind, Pointer, unit

Locator = Callable[[int, Index], Pointer]
Sums = list[list[Var]]


def empty_sums(rows: int, vectors: int, kind: Kind = "f32") -> Sums:
    return [[Var(zeros(kind)) for _ in range(vectors)] for _ in range(rows)]


def add_products(
    sums: Sums, steps: Index, left: Locator, right: Locator, *, group: int = 1, unroll: int = 1,
    each_turn: Callable[[Index], None] | None = None,
) -> None:  # fmt: skip
    """sums[r][v] += left(r, step) * right(v, step), for a number of steps that `unroll` divides.

    `right` points at a vector, and `left` at `group` words, which are repeated over the lanes. With a group of 4, a
    vector holds four terms of the sum for each of lanes / 4 columns: so few columns fill it, and rows need no
    transposing. Words are f32, or pairs behind an i32 pointer: of i16 for i32 sums, of BF16 for f32 ones.
    `each_turn` is a place for prefetches.
    """
    lanes = unit().lanes
    for first in loop(0, steps, unroll):
        if each_turn:
            each_turn(first)
        for step in (first + i for i in range(unroll)):
            columns = [right(v, step).load(lanes) for v in range(len(sums[0]))]
            for r, row in enumerate(sums):
                a = left(r, step).load(group).shuffle(i % group for i in range(lanes))
                for total, b in zip(row, columns, strict=True):
                    if a.is_float:
                        total.value = fma(a, b, total.value)
                    elif total.value.is_float:
                        total.value = add_bf16_pairs(total.value, a, b)
                    else:
                        total.value += dot_pairs(a.view("i16"), b.view("i16"))
                if not a.is_float:  # LLVM would regroup these sums, and spill
                    settle(*row)
