"""`_rms_norm` on a CPU: threads share the rows, and pass over each twice. There is no scratch."""

import math

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.norm.api import NormArgs, NormProblem
from topkern._vector import CpuFunction, Float, Launch, Rows, Var, from_storage, loop, share, to_storage, vectors
from topkern._vector.maths import fma, fold, intrinsic, zeros


@CpuFunction
def normalise(x: Rows, weight: Rows, eps: Float, out: Rows) -> None:
    d = weight.shape[0]
    for i in loop(*share(x.rows)):
        row, squares = x.row(i), Var(zeros())
        for start, count in vectors(d):
            values = row.read(start, count)
            squares.value = fma(values, values, squares.value)
        factor = 1.0 / intrinsic("sqrt", fold(squares.value) / d.to("f32") + eps)
        for start, count in vectors(d):
            normed = from_storage(to_storage(row.read(start, count) * factor, x.dtype), x.dtype)
            out.row(i).write(start, normed * weight.read(start, count), count)


def prepare(problem: NormProblem, tactic: NoTactic, example: NormArgs) -> Run:
    launch = Launch(normalise, problem.device, example, work=4 * math.prod(problem.shape))
    return lambda args: launch(*args)
