"""Choosing pages on a CPU, for a wave of requests at a time.

1. Threads share each request's pages, and score a block of them for one KV head after another. Meanwhile they prefetch
   the next block. A request that the budget covers is not scored.
2. Each KV head's best pages are listed by one thread.

Scratch is 4 bytes for each table entry and KV head of a wave: at most `WAVE_BYTES`, or one request's. Each thread also
has 8 bytes for each element of one request's queries.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from topkern._core.launch import cdiv
from topkern._core.plan import Run
from topkern._ops.quest import cpu_tiles as tiles
from topkern._ops.quest.api import SelectArgs, SelectProblem
from topkern._ops.quest.cpu_tiles import MOST_ROWS, Dots, Heads, pitch
from topkern._ops.quest.cpu_update import Request
from topkern._ops.topk.cpu_select import list_best, scores_at
from topkern._vector import Array, CpuFunction, Float, Indices, Int, Launch, Rows, Scratch, claim, thread
from topkern._vector.control import Var, branch, loop, stack, when
from topkern._vector.maths import absolute, maximum, minimum, where
from topkern._vector.values import Pointer, Value, const, unit

WAVE_BYTES = 8 << 20
MOST_BLOCK = 64
HIGHEST = torch.finfo(torch.float32).max


class Tactic(NamedTuple):
    block: int = 8  # pages that are scored for one head before the next; a multiple of 8


class Rule(NamedTuple):
    keep: Value
    first_pages: Value
    recent_pages: Value
    spread: Value
    sign: Value | float = 1.0  # of the softmax's scale, by which the queries are multiplied


class PageChooser:
    """`scores` is [wave, h_kv, the table's width in whole tiles], and `weights` each thread's [h_kv, 2, heads, d]."""

    def __init__(
        self, q: Array, summaries: Array, request: Callable[[Value], Request], width: Value, rule: Rule, heads: Heads,
        block: Value, scores: Pointer, weights: Pointer,
    ) -> None:  # fmt: skip
        self.q, self.summaries, self.request, self.rule, self.heads = q, summaries, request, rule, heads
        self.block, self.scores, self.weights = block, scores, weights
        self.h_kv, self.row_size = summaries.shape[2], (width + MOST_ROWS - 1) // MOST_ROWS * MOST_ROWS

    def score(self, first: Value, count: Value) -> None:
        """Score the pages of `count` requests from `first`. Every thread must call this."""
        threads = thread()[1]
        parts = where(threads > 1, 2 * threads, 1)  # a page's score does not depend on its part
        for item in claim(count * parts):
            i, part = item // parts, item % parts
            request = self.request(first + i)
            blocks = (request.pages + self.block - 1) // self.block
            start, stop = (blocks * edge // parts * self.block for edge in (part, part + 1))
            with when((request.pages > self.rule.keep) & (start < stop)):
                self._pack(self.q.at(first + i))
                self._score_pages(request, i, start, minimum(stop, request.pages))

    def choose(self, request: Request, i: Value, head: Value, write: Callable[[Value, Value], None]) -> Value:
        """`list_best` for the wave's request `i`, which the budget does not cover."""
        row, pages = self._row(i, head), request.pages
        for start, stop in ((0, self.rule.first_pages), (pages - self.rule.recent_pages, pages)):
            for position in loop(start, stop):
                row[position] = where(request.page(position)[1], math.inf, -math.inf)
        return list_best(scores_at(row, pages), self.rule.keep, write)

    def _row(self, i: Value, head: Value) -> Pointer:
        return self.scores + (i * self.h_kv + head) * self.row_size

    def _weights(self, head: Value, side: Value | int, g: Value) -> Pointer:
        return self.weights + ((head * 2 + side) * self.heads.padded + g) * pitch(self.heads.d)

    def _pack(self, q: Array) -> None:
        """Store the weights of a page's minima and maxima, in which its score is linear."""
        group, d = self.heads
        for head in loop(self.h_kv):
            for g in loop(self.heads.padded):
                for start, count in tiles.pairs(d):
                    x = q.at(head * group + minimum(g, group - 1)).read(start, count, 2 * unit().lanes)
                    x = tiles.in_widened_order(x, self.summaries.dtype) * self.rule.sign
                    reach = absolute(x) * self.rule.spread
                    for side, weight in enumerate((x - reach, x + reach)):
                        (self._weights(head, side, g) + start).store(weight * 0.5)

    def _score_pages(self, request: Request, i: Value, start: Value, stop: Value) -> None:
        pages, limits = stack("i64", 2 * MOST_BLOCK), stack("f32", 2 * MOST_BLOCK)
        for first in loop(start, stop, self.block):
            for j in loop(2 * self.block):
                page, exists = request.page(minimum(first + j, stop - 1))
                pages[j], limits[j] = where(exists, page, 0), where(exists, HIGHEST, -math.inf)
            for head in loop(self.h_kv):
                for j in loop(0, minimum(stop - first, self.block), self.heads.rows):
                    for r in range(self.heads.rows):
                        for side in range(2):
                            tiles.prefetch_row(self.summaries.at(pages[self.block + j + r], side, head), self.heads.d)
                    best = self._score_tile(pages + j, head)
                    (self._row(i, head) + (first + j)).store(minimum(best, (limits + j).load(best.lanes)))

    def _score_tile(self, pages: Pointer, head: Value) -> Value:
        """A query head whose score is NaN is left out."""
        best = Var(const(-math.inf, "f32", self.heads.rows))
        for g in loop(0, self.heads.padded, self.heads.tile):
            dots = Dots(self.heads)
            for side in loop(2):
                rows = [self.summaries.at(pages[r], side, head) for r in range(self.heads.rows)]
                dots.add(self._weights(head, side, g), rows)
            for scores in dots.totals():
                best.value = maximum(scores, best.value)
        return best.value


@CpuFunction
def quest_select(
    q: Rows, summaries: Rows, block_table: Indices, seq_lens: Indices, spread: Float, positions: Array, *,
    page_size: Int, keep: Int, first_pages: Int, recent_pages: Int, wave: Int, block: Int, scores: Pointer,
    weights: Pointer, heads: Heads,
) -> None:  # fmt: skip
    (b, width), (pool, _, h_kv, _) = block_table.shape, summaries.shape

    def request_of(i: Value) -> Request:
        return Request(block_table, seq_lens, i, page_size, pool)

    rule, queries = Rule(keep, first_pages, recent_pages, spread), tiles.by_head(q, heads.d) if len(q.shape) == 2 else q
    chooser = PageChooser(queries, summaries, request_of, width, rule, heads, block, scores, weights)
    for first in loop(0, b, wave):
        count = minimum(b - first, wave)
        chooser.score(first, count)
        for item in claim(count * h_kv):
            i, head = item // h_kv, item % h_kv
            request, out, listed = request_of(first + i), positions.at(first + i, head), Var(0)
            for is_covered in branch(request.pages <= keep):
                if is_covered:
                    for position in loop(request.pages):
                        with when(request.page(position)[1]):
                            out[listed.value] = position
                            listed.value += 1
                else:
                    listed.value = chooser.choose(request, i, head, out.__setitem__)
            for j in loop(listed.value, keep):
                out[j] = -1


def tactics(problem: SelectProblem) -> list[Tactic]:
    return [Tactic(), Tactic(16), Tactic(64)]


def choosing(problem: SelectProblem, block: int, other_bytes: int = 0) -> dict[str, Any]:
    """What a kernel binds for its `PageChooser`. Each request of a wave takes `other_bytes` beside its scores."""
    heads = Heads(problem.group, problem.d)
    scores = problem.h_kv * cdiv(problem.width, MOST_ROWS) * MOST_ROWS * (problem.width > problem.keep)
    wave = max(min(WAVE_BYTES // max(4 * scores + other_bytes, 1), problem.b), 1)
    return {
        "keep": problem.keep, "first_pages": problem.first_pages, "recent_pages": problem.recent_pages,
        "wave": wave, "block": block, "scores": Scratch("f32", wave * scores),
        "weights": Scratch("f32", problem.h_kv * 2 * heads.padded * pitch(heads.d), each_thread=True),
    }  # fmt: skip


def scoring_work(problem: SelectProblem) -> int:
    return 2 * problem.b * problem.width * problem.h_kv * problem.group * problem.d * (problem.width > problem.keep)


def prepare(problem: SelectProblem, tactic: Tactic, example: SelectArgs) -> Run:
    passed = operator.attrgetter("q", "summaries", "block_table", "seq_lens", "spread", "positions")
    launch = Launch(
        quest_select, problem.device, passed(example), work=scoring_work(problem),
        page_size=problem.page_size, heads=Heads(problem.group, problem.d), **choosing(problem, tactic.block),
    )  # fmt: skip
    return lambda args: launch(*passed(args))
