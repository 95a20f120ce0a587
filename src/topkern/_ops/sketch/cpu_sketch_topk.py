"""Choosing tokens on a CPU, for a wave of rows at a time. A row is one KV head of one request.

1. Threads share each request's pages, and score a block of them for one KV head after another (`cpu_score`).
   Meanwhile they prefetch the next block. A request that `topk` covers is not scored.
2. Each row's best tokens are listed by one thread.

Scratch is 4 bytes for each token that the table has room for, in each row of a wave: at most `WAVE_BYTES`, or one
row's, which is 4 MiB at 1,048,576 tokens. Each thread also has at most 14 bytes for each element of one request's
queries, with heads in whole tiles and channels in whole words.
"""

import math
import operator
from typing import Any, NamedTuple

from topkern._core.plan import Run
from topkern._ops.quest.cpu_update import Request
from topkern._ops.sketch.api import SelectArgs, SelectProblem
from topkern._ops.sketch.cpu_score import Scorer, SketchSpec
from topkern._ops.topk.cpu_select import list_best, scores_at
from topkern._vector import Array, CpuFunction, Indices, Int, Launch, Pointer, Rows, Scratch, Value, const
from topkern._vector.control import Var, branch, loop, when
from topkern._vector.maths import maximum, minimum, where
from topkern._vector.threads import claim, thread

WAVE_BYTES = 16 << 20


class Tactic(NamedTuple):
    block: int = 4  # pages that are scored for one head before the next, while its queries stay in the first cache


@CpuFunction
def sketch_topk(
    q: Rows, sketch: Rows, block_table: Indices, seq_lens: Indices, indices: Array, *, first_tokens: Int,
    recent_tokens: Int, wave: Int, block: Int, scores: Pointer, weights: Pointer, spec: SketchSpec,
) -> None:  # fmt: skip
    (b, h_kv, topk), page_size = indices.shape, const(spec.page_size, "i64")
    capacity, threads, scorer = block_table.shape[1] * page_size, thread()[1], Scorer(spec, weights)
    parts = where(threads > 1, 2 * threads, 1)  # a page's scores do not depend on its part

    def request_of(i: Value) -> Request:
        return Request(block_table, seq_lens, i, page_size, sketch.shape[0])

    def score(request: Request, i: Value, head: Value, start: Value, stop: Value, row: Pointer) -> None:
        for position in loop(start, stop):
            page, exists = request.page(position)
            soon = request.page(minimum(position + block, request.pages - 1))[0]  # any address may be prefetched
            for is_there in branch(exists, likely=True):
                if is_there:
                    rows = sketch.at(page, head), sketch.at(soon, head).pointer
                    scorer.score(q.at(i), head, *rows, row + position * page_size)
                else:
                    scorer.clear(row + position * page_size)

    for first in loop(0, b * h_kv, wave):
        last = minimum(first + wave, b * h_kv) - 1
        with when(capacity > topk):
            for item in claim((last // h_kv - first // h_kv + 1) * parts):
                i, part = first // h_kv + item // parts, item % parts
                request, heads = request_of(i), (maximum(first - i * h_kv, 0), minimum(last + 1 - i * h_kv, h_kv))
                start, stop = (request.pages * edge // parts for edge in (part, part + 1))
                with when((request.length > topk) & (start < stop)):
                    for head in loop(*heads):
                        scorer.pack(q.at(i), head)
                    for edge in loop(start, stop, block):
                        for head in loop(*heads):
                            own = scores + (i * h_kv + head - first) * capacity
                            score(request, i, head, edge, minimum(edge + block, stop), own)

        for row in claim(last + 1 - first):
            i, head = (first + row) // h_kv, (first + row) % h_kv
            _list(request_of(i), scores + row * capacity, first_tokens, recent_tokens, indices.at(i, head))


def _list(request: Request, scores: Pointer, first_tokens: Value, recent_tokens: Value, out: Array) -> None:
    (topk,), length, page_size, listed = out.shape, request.length, request.page_size, Var(0)

    def write(j: Value, token: Value) -> None:
        out[j] = request.table[token // page_size] * page_size + token % page_size

    for is_covered in branch(length <= topk):
        if is_covered:
            for position in loop(request.pages):
                page, exists = request.page(position)
                for offset in loop(where(exists, request.filled(position), 0)):
                    out[listed.value] = page * page_size + offset
                    listed.value += 1
        else:
            for start, stop in ((0, first_tokens), (length - recent_tokens, length)):
                for token in loop(start, stop):
                    scores[token] = where(request.page(token // page_size)[1], math.inf, -math.inf)
            listed.value = list_best(scores_at(scores, length), topk, write)
    for j in loop(listed.value, topk):
        out[j] = -1


def tactics(problem: SelectProblem) -> list[Tactic]:
    return [Tactic(), Tactic(1), Tactic(16)]


def binding(problem: SelectProblem, tactic: Tactic) -> dict[str, Any]:
    """The keywords of the kernel's `Launch`."""
    spec, rows = SketchSpec(problem.group, problem.d, problem.page_size), problem.b * problem.h_kv
    scored = problem.capacity if problem.capacity > problem.topk else 0
    wave = max(min(WAVE_BYTES // max(4 * scored, 1), rows), 1)
    return {
        "work": rows * (scored * problem.group * problem.d + problem.topk), "first_tokens": problem.first_tokens,
        "recent_tokens": problem.recent_tokens, "wave": wave, "block": tactic.block, "spec": spec,
        "scores": Scratch("f32", wave * scored), "weights": spec.workspace(problem.h_kv),
    }  # fmt: skip


def prepare(problem: SelectProblem, tactic: Tactic, example: SelectArgs) -> Run:
    passed = operator.attrgetter("q", "sketch", "block_table", "seq_lens", "indices")
    launch = Launch(sketch_topk, problem.device, passed(example), **binding(problem, tactic))
    return lambda args: launch(*passed(args))
