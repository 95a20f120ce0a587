"""The indexer on a CPU's vector unit.

A *block* is some queries of one request, which share each decoded panel of keys. A *round* is as many blocks as the
scratch holds. Threads pack its queries, and then take the keys span by span:

1. They claim a block and a stretch of keys, and score them. For a top-k of FP8 keys on x86 they only bound the scores.
2. They claim a query, and keep its best keys so far. Those that the bounds leave in doubt are scored exactly.

So the choice is always that of the FP32 scores, whose bits depend on nothing but their query and their key.

Scratch is within `scratch_bytes`, the threads' own included, and within `USUAL_SCRATCH` unless one query needs more.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from topkern._core.checks import FP8
from topkern._core.launch import cdiv
from topkern._core.plan import Run
from topkern._ops.dsa.cpu_keys import PANEL, Keys, depth_of
from topkern._ops.dsa.cpu_ranking import Ranking
from topkern._ops.dsa.cpu_scores import CROSSED_VECTORS, MOST_BOUNDED, Query, ScoreSpec
from topkern._ops.dsa.problem import IndexerArgs, IndexerProblem, least_scratch
from topkern._ops.topk.cpu_select import scores_at
from topkern._vector.arrays import Array, Indices, Rows, vectors
from topkern._vector.control import Var, loop, stack, when
from topkern._vector.kernel import CpuFunction
from topkern._vector.launch import Launch
from topkern._vector.maths import clamp, maximum, minimum, zeros
from topkern._vector.scratch import Scratch
from topkern._vector.threads import claim
from topkern._vector.values import Index, Int, Pointer, Value, const

USUAL_SCRATCH = 64 << 20
MOST_QUERIES = 128  # of a round
LEAST_SPAN = 1024


class Tactic(NamedTuple):
    queries: int  # of a block
    stretch: int  # keys in one claim; a multiple of PANEL
    integers: bool  # bound the scores first, where that can be done
    crossed: bool  # by Winograd's inner product, which pays unless one instruction both multiplies and adds


def tactics(problem: IndexerProblem) -> list[Tactic]:
    can_bound = problem.topk is not None and problem.dtype == FP8 and max(problem.heads, problem.d) <= MOST_BOUNDED
    vector_unit = problem.device.vector_unit
    integers, has_vnni = can_bound and vector_unit.is_x86, vector_unit.has("avx512vnni") or vector_unit.has("avxvnni")
    fills_tiles = problem.heads % (CROSSED_VECTORS * vector_unit.lanes) == 0
    default = Tactic(queries=8, stretch=768, integers=integers, crossed=integers and fills_tiles and not has_vnni)
    changes: list[dict[str, Any]] = [{"stretch": 192}, {"stretch": 1536}]
    changes += [{"queries": queries} for queries in (2, 16) if problem.s_q > min(queries, default.queries)]
    changes += [{"crossed": not default.crossed}, {"integers": False, "crossed": False}] * integers
    return [default, *(default._replace(**change) for change in changes)]


class Place(NamedTuple):
    """A query of the call."""

    in_q: tuple[Value, ...]
    request: Value
    row: Value  # of the result
    start: Value  # of its keys
    end: Value

    def within(self, start: Value, stop: Value) -> tuple[Value, Value]:
        """The first of its keys in this range, and how many there are."""
        first = maximum(self.start, start)
        return first, maximum(minimum(self.end, stop) - first, 0)


def _copy(source: Pointer, count: Value, target: Array, first: Index = 0) -> None:
    for i, part in vectors(count):
        target.write(i + first, scores_at(source, count).read(i, part), part)


@CpuFunction
def index(
    q: Rows, cache: Rows, scales: Rows | None, weights: Array, starts: Indices | None, ends: Indices,
    table: Indices | None, out: Rows, *, spec: ScoreSpec, n: Int, k: Int, columns: Int, clean: Int, shifted: Int,
    together: Int, blocks_a_round: Int, span: Int, stretch: Int, query_size: Int, ranking_size: Int, packed: Pointer,
    rankings: Pointer | None, addresses: Pointer, factors: Pointer, panel: Pointer,
) -> None:  # fmt: skip
    *outer, s_q, heads, _ = q.shape
    blocks_a_request = (s_q + together - 1) // together
    blocks = blocks_a_request * (outer[0] if outer else 1)
    keys = Keys(cache, scales, table, q.dtype, spec.d, addresses, factors)

    def queries_of(block: Value, first: Index = 0, stop: Value = together) -> Iterator[tuple[Place, Value]]:
        """A loop over a block's queries, each with its index in the round."""
        request, first_query = block // blocks_a_request, block % blocks_a_request * together
        for j in loop(first, minimum(s_q - first_query, stop)):
            query = first_query + j
            in_q = (request, query) if outer else (query,)
            unseen = s_q - 1 - query if len(ends.shape) < len(in_q) else 0
            end = clamp(ends[in_q[: len(ends.shape)]], unseen, n + unseen) - unseen
            start = const(0, "i64") if starts is None else clamp(starts[query], 0, n)
            end = minimum(end, columns + start * shifted)
            yield Place(in_q, request, request * s_q + query, start, end), block % blocks_a_round * together + j

    def claim_queries(first_block: Value, count: Value) -> Iterator[tuple[Place, Value]]:
        for member in claim(count * together):
            yield from queries_of(first_block + member // together, member % together, member % together + 1)

    def range_of(first_block: Value, count: Index) -> tuple[Value, Value]:
        """The range of positions that covers the keys of these blocks."""
        start, end = Var(n), Var(0)
        for block in loop(first_block, first_block + count):
            for place, _ in queries_of(block):
                with when(place.start < place.end):
                    start.value, end.value = minimum(start.value, place.start), maximum(end.value, place.end)
        return start.value, end.value

    def query_at(member: Value) -> Query:
        return Query(packed + member * query_size, spec, heads)

    def ranking_at(member: Value) -> Ranking:
        assert rankings is not None
        return Ranking(rankings + member * ranking_size, k + span, spec.is_bounded)

    def result_of(place: Place) -> Array:
        return Array(out.pointer + place.row * out.shape[-1], out.dtype, out.shape[-1:], [1])

    def begin(place: Place, member: Value) -> None:
        query_at(member).pack(q.at(*place.in_q), weights.at(*place.in_q))
        if rankings is not None:
            ranking_at(member).clear()
            return
        for i, count in vectors(columns * clean):
            result_of(place).write(i, zeros() - math.inf, count)

    def score_stretch(block: Value, span_start: Value, start: Value, stop: Value) -> None:
        lows, highs = stack("f32", PANEL), stack("f32", PANEL)
        keys.clear()
        keys.append(block // blocks_a_request, start, stop)
        for i in loop(PANEL):
            keys.prefetch(i)
        for i in loop(0, stop - start, PANEL):
            words = keys.round(i, panel) if spec.is_bounded else None
            if words is None:
                keys.decode(i, panel)
            for place, member in queries_of(block):
                first, count = place.within(start + i, minimum(start + i + PANEL, stop))
                with when(count > 0):
                    if words is None:
                        query_at(member).score(keys, i, panel, lows)
                    else:
                        query_at(member).bound(keys, i, words, lows, highs)
                    skipped = first - start - i
                    if rankings is None:
                        _copy(lows + skipped, count, result_of(place), first - place.start * shifted)
                        continue
                    ranking = ranking_at(member)
                    at = ranking.kept + first - maximum(place.start, span_start)
                    for source, target in ((lows, ranking.lows), (highs, ranking.highs))[: 1 + spec.is_bounded]:
                        _copy(source + skipped, count, scores_at(target + at, count))

    def rank(place: Place, member: Value, span_start: Value, is_last: Value) -> None:
        def rescore(positions: Pointer, count: Value, scores: Pointer) -> None:
            keys.clear()
            for i in loop(count):
                keys.append(place.request, position := positions[i].to("i64"), position + 1)
                keys.prefetch(i)
            keys.decode(0, panel)
            query_at(member).score(keys, 0, panel, scores)

        ranking, result = ranking_at(member), result_of(place)
        ranking.keep_best(k, *place.within(span_start, span_start + span), rescore)
        with when(is_last):
            for i in loop(ranking.kept):
                result[i] = keys.slot_of(place.request, ranking.positions[i].to("i64"))
            for i in loop(ranking.kept, result.shape[0]):
                result[i] = -1

    for first_block in loop(0, blocks, blocks_a_round):
        count = minimum(blocks - first_block, blocks_a_round)
        for place, member in claim_queries(first_block, count):
            begin(place, member)
        start, end = range_of(first_block, count)
        for span_start in loop(start, maximum(end, start + 1), span):
            span_end = clamp(end, span_start, span_start + span)
            for item in claim((span_end - span_start + stretch - 1) // stretch * count):
                block, first = first_block + item % count, span_start + item // count * stretch
                low, high = range_of(block, 1)
                low, high = maximum(low, first), minimum(high, minimum(first + stretch, span_end))
                with when(low < high):
                    score_stretch(block, span_start, low, high)
            if rankings is not None:
                for place, member in claim_queries(first_block, count):
                    rank(place, member, span_start, span_start + span >= end)


class Blocking(NamedTuple):
    together: int  # queries in a block
    blocks: int  # in a round
    span: int
    threads: int  # at most


def _blocking(problem: IndexerProblem, tactic: Tactic, spec: ScoreSpec, thread_bytes: int) -> Blocking:
    """A quarter of the scratch is for the threads' own. Spans are long, as far as that leaves room for many queries."""
    k, limit = min(problem.topk or 0, problem.n), problem.scratch_bytes or math.inf
    budget = int(min(limit, max(USUAL_SCRATCH, least_scratch(k, problem.heads, problem.d))))
    threads = max(budget // 4 // thread_bytes, 1)
    room = (budget - threads * thread_bytes) // 4 - 64  # in words, less the padding of the pieces
    query_size, span = spec.query_size(problem.heads), max(problem.n, 1)
    if problem.topk is not None:
        share = room // min(problem.rows, MOST_QUERIES // 2) - query_size
        span = min(max(share // (2 + spec.is_bounded) - k - 16, k, LEAST_SPAN), span)
        query_size += Ranking.size(k + span, spec.is_bounded)
    queries = min(max(room // query_size, 1), MOST_QUERIES)
    together = min(tactic.queries, problem.s_q, queries)
    return Blocking(together, min(queries // together, problem.requests * cdiv(problem.s_q, together)), span, threads)


def prepare(problem: IndexerProblem, tactic: Tactic, example: IndexerArgs) -> Run:
    ranks, k = problem.topk is not None, min(problem.topk or 0, problem.n)
    spec = ScoreSpec.of(problem.heads, problem.d, problem.device.vector_unit, tactic.integers, tactic.crossed)
    own = {
        "addresses": Scratch("i64", tactic.stretch + PANEL, each_thread=True),
        "factors": Scratch("f32", tactic.stretch + PANEL, each_thread=True),
        "panel": Scratch("f32", PANEL * depth_of(problem.d), each_thread=True),
    }
    blocking = _blocking(problem, tactic, spec, sum(piece.nbytes for piece in own.values()))
    seats, query_size = blocking.together * blocking.blocks, spec.query_size(problem.heads)
    ranking_size = Ranking.size(k + blocking.span, spec.is_bounded)
    launch = Launch(
        index, problem.device, example.operands(), work=problem.rows * problem.n * problem.heads * problem.d,
        most_threads=blocking.threads, spec=spec, n=problem.n, k=k,
        columns=problem.n if ranks else problem.columns, clean=problem.clean, shifted=problem.shifted,
        together=blocking.together, blocks_a_round=blocking.blocks, span=blocking.span, stretch=tactic.stretch,
        query_size=query_size, ranking_size=ranking_size, packed=Scratch("f32", seats * query_size),
        rankings=Scratch("f32", seats * ranking_size) if ranks else None, **own,
    )  # fmt: skip
    return lambda args: launch(*args.operands())
