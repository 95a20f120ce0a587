"""Merging in Triton.

A program owns one head and a range of its columns, and reads the parts a few at a time. There are no barriers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from topkern._core.launch import Launch, cdiv, next_power_of_2
from topkern._core.plan import Run
from topkern._lang.softmax import merge_parts
from topkern._ops.merge.api import MergeArgs, MergeProblem


class Tactic(NamedTuple):
    parts: int  # read at once
    columns: int
    warps: int


def tactics(problem: MergeProblem) -> list[Tactic]:
    parts = 4 if problem.parts <= 8 else 32
    columns = min(next_power_of_2(problem.d_v), 2048 // parts)
    return [Tactic(parts, columns, warps) for warps in (2, 1, 4)]


@triton.jit(do_not_specialize=["parts", "lses_part_stride", "lses_row_stride"])
def _merge(
    outs_ptr, lses_ptr, out_ptr, lse_ptr, parts: tl.tensor, outs_strides: tl.tuple, lses_part_stride: tl.tensor,
    lses_row_stride: tl.tensor, D_V: tl.constexpr, PARTS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    values_ptr = outs_ptr + row * outs_strides[1] + column.to(tl.int64) * outs_strides[2]
    out, lse = merge_parts(
        values_ptr, lses_ptr + row * lses_row_stride, parts, outs_strides[0], lses_part_stride, column < D_V, PARTS
    )
    tl.store(out_ptr + row * D_V + column, out, column < D_V)
    tl.store(lse_ptr + row, lse, tl.program_id(1) == 0)


def prepare(problem: MergeProblem, tactic: Tactic, example: MergeArgs) -> Run:
    shape = problem.parts, problem.rows
    outs, lses = example.outs.reshape(*shape, problem.d_v), example.lses.reshape(shape)
    launch = Launch(
        _merge, (problem.rows, cdiv(problem.d_v, tactic.columns)), parts=problem.parts, outs_strides=outs.stride(),
        lses_part_stride=lses.stride(0), lses_row_stride=lses.stride(1), D_V=problem.d_v, PARTS=tactic.parts,
        COLUMNS=tactic.columns, num_warps=tactic.warps,
    )  # fmt: skip

    def run(args: MergeArgs) -> None:
        launch(args.outs.reshape(*shape, problem.d_v), args.lses.reshape(shape), args.out, args.lse)

    return run
