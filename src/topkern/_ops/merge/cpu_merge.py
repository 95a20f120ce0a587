"""Merging on a CPU. Threads share the rows; each weighs its parts, then adds them a vector at a time.

Scratch is four bytes a part for each thread.
"""

import math

from topkern._core.checks import FP32_MAX
from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.merge.api import MergeArgs, MergeProblem
from topkern._vector import Array, CpuFunction, Launch, Pointer, Rows, Scratch, Var, loop, share, vectors, when
from topkern._vector.maths import exp, fma, log, maximum, where, zeros


@CpuFunction
def merge(outs: Rows, lses: Array, out: Rows, lse: Array, *, weights: Pointer) -> None:
    parts = outs.shape[0]
    for i in loop(*share(out.rows)):
        index, top, total = out.index_of_row(i), Var(-FP32_MAX), Var(0.0)
        for part in loop(parts):
            top.value = maximum(lses[(part, *index)], top.value)
        for part in loop(parts):
            weights[part] = weight = exp(lses[(part, *index)] - top.value)
            total.value += weight
        lse[index] = top.value + log(total.value)
        factor = where(total.value == 0.0, 0.0, 1.0 / total.value)
        for start, count in vectors(out.shape[-1]):
            sums = Var(zeros())
            for part in loop(parts):
                with when(lses[(part, *index)] != -math.inf):
                    sums.value = fma(outs.at(part, *index).read(start, count), weights[part], sums.value)
            out.at(*index).write(start, sums.value * factor, count)


def prepare(problem: MergeProblem, tactic: NoTactic, example: MergeArgs) -> Run:
    weights = Scratch("f32", problem.parts, each_thread=True)
    launch = Launch(merge, problem.device, example, work=example.outs.numel(), weights=weights)
    return lambda args: launch(*args)
