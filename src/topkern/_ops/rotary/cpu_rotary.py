"""`_rotary` on a CPU: each thread takes an even share of the tokens. There is no scratch."""

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.rotary.api import RotaryArgs, RotaryProblem
from topkern._vector import Array, CpuFunction, Index, Launch, Rows, Value, from_storage, share, to_storage
from topkern._vector.arrays import vectors
from topkern._vector.control import loop
from topkern._vector.maths import minimum

Angles = tuple[Array, Array] | None  # one token's cosines and sines


@CpuFunction
def rotary(q: Rows, k: Rows, cos: Rows, sin: Rows, rotated_q: Rows, rotated_k: Rows) -> None:
    b, t = q.shape[:2]
    for item in loop(*share(b * t)):
        i, token = item // t, item % t
        for x, out in ((q, rotated_q), (k, rotated_k)):
            for head in loop(x.shape[2]):
                rotate(x.at(i, token, head), angles_of(cos, sin, i, token), out.at(i, token, head))


def angles_of(cos: Array | None, sin: Array | None, i: Value, token: Index) -> Angles:
    if cos is None or sin is None:
        return None
    row = minimum(i, cos.shape[0] - 1)
    return cos.at(row, token), sin.at(row, token)


def rotate(x: Array, angles: Angles, out: Array) -> None:
    """One head. With no angles it is copied."""

    def rounded(y: Value) -> Value:
        return from_storage(to_storage(y, x.dtype), x.dtype)

    half: Index = 0
    if angles is not None:
        half = angles[0].shape[0] // 2
        for side in loop(2):
            own, other, sign = side * half, (1 - side) * half, (2 * side - 1).to("f32")
            for start, count in vectors(half):
                cos, sin = (angle.read(own + start, count) for angle in angles)
                straight, crossed = x.read(own + start, count) * cos, x.read(other + start, count) * sign * sin
                out.write(own + start, rounded(straight) + rounded(crossed), count)
    for start, count in vectors(out.shape[0] - 2 * half):
        out.write_stored(2 * half + start, x.read_stored(2 * half + start, count), count)


def prepare(problem: RotaryProblem, tactic: NoTactic, example: RotaryArgs) -> Run:
    launch = Launch(rotary, problem.device, example, work=2 * (example.q.numel() + example.k.numel()))
    return lambda args: launch(*args)
