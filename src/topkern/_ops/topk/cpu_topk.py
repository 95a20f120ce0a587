"""Top-k on a CPU: threads take rows in turn, and choose in each where it lies. There is no scratch."""

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.topk.api import TopkArgs, TopkProblem
from topkern._ops.topk.cpu_select import list_best
from topkern._vector import Array, CpuFunction, Indices, Launch, Rows, Value, claim, clamp, const, loop


@CpuFunction
def topk(scores: Rows, starts: Indices | None, ends: Indices | None, indices: Array) -> None:
    rows, n = scores.shape
    for i in claim(rows):
        start = const(0, "i64") if starts is None else clamp(starts[i], 0, n)
        end = n if ends is None else clamp(ends[i], start, n)
        row = Rows(scores.at(i, start).pointer, scores.dtype, [end - start], scores.strides[1:])
        _choose(row, start, indices.at(i))


def _choose(row: Rows, start: Value, out: Array) -> None:
    def write(i: Value, place: Value) -> None:
        out[i] = start + place

    for i in loop(list_best(row, out.shape[0], write), out.shape[0]):
        out[i] = -1


def prepare(problem: TopkProblem, tactic: NoTactic, example: TopkArgs) -> Run:
    passed = example.scores, example.starts, example.ends, example.indices
    launch = Launch(topk, problem.device, passed, work=4 * (problem.rows - 1) * problem.n)
    return lambda args: launch(args.scores, args.starts, args.ends, args.indices)
