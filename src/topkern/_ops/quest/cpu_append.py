"""`_quest_append` on a CPU: threads take the KV heads of each request in turn. There is no scratch."""

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.quest.append_api import AppendArgs, AppendProblem
from topkern._ops.quest.cpu_tiles import by_head
from topkern._ops.quest.cpu_update import Request, summarise
from topkern._vector import Array, Indices, Kernel, Launch, Rows, Value, claim, from_storage, loop, to_storage, when
from topkern._vector.arrays import vectors
from topkern._vector.maths import minimum

Angles = tuple[Array, Array] | None  # one request's cosines and sines


@Kernel
def quest_append(
    q: Rows, k: Rows, v: Rows, cos: Rows | None, sin: Rows | None, k_cache: Rows, v_cache: Rows, summaries: Rows,
    block_table: Indices, seq_lens: Indices, places: Indices | None, rotated_q: Rows,
) -> None:  # fmt: skip
    (pool, page_size, h_kv, d), (b, h_q, _) = k_cache.shape, rotated_q.shape
    for item in claim(b * h_kv):
        i, head, angles = item // h_kv, item % h_kv, None
        if cos is not None and sin is not None:
            row = minimum(i, cos.shape[0] - 1)
            angles = cos.at(row, 0), sin.at(row, 0)
        for h in loop(head * h_q // h_kv, (head + 1) * h_q // h_kv):
            _rotate(by_head(q, d).at(i, 0, h), angles, rotated_q.at(i, h))

        request = Request(block_table, seq_lens, i, page_size, pool)
        place = request.length - 1 if places is None else places[i]
        with when((place >= 0) & (place < block_table.shape[1] * page_size)):
            page, exists = request.page(place // page_size)
            with when(exists):
                at = page, place % page_size, head
                _rotate(by_head(k, d).at(i, 0, head), angles, k_cache.at(*at))
                _copy(by_head(v, v_cache.shape[3]).at(i, 0, head), 0, v_cache.at(*at))

        with when(request.length > 0):
            page, exists = request.page(request.pages - 1)
            with when(exists):
                summarise(k_cache, summaries, page, head, request.filled(request.pages - 1))


def _rotate(x: Array, angles: Angles, out: Array) -> None:
    if angles is None:
        return _copy(x, 0, out)

    def rounded(y: Value) -> Value:
        return from_storage(to_storage(y, x.dtype), x.dtype)

    half = angles[0].shape[0] // 2
    for side in loop(2):
        own, other, sign = side * half, (1 - side) * half, (2 * side - 1).to("f32")
        for start, count in vectors(half):
            cos, sin = (angle.read(own + start, count) for angle in angles)
            straight, crossed = x.read(own + start, count) * cos, x.read(other + start, count) * sign * sin
            out.write(own + start, rounded(straight) + rounded(crossed), count)
    _copy(x, 2 * half, out)


def _copy(x: Array, first: Value | int, out: Array) -> None:
    for start, count in vectors(out.shape[0] - first):
        out.write_stored(first + start, x.read_stored(first + start, count), count)


def why_not(problem: AppendProblem) -> str | None:
    return None


def tactics(problem: AppendProblem) -> list[NoTactic]:
    return [NoTactic()]


def prepare(problem: AppendProblem, tactic: NoTactic, example: AppendArgs) -> Run:
    work = problem.b * problem.d * (problem.h_q + problem.h_kv * problem.page_size)
    launch = Launch(quest_append, problem.device, example, work=work)
    return lambda args: launch(*args)
