"""Page summaries on a CPU: threads share each request's touched pages. There is no scratch."""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.quest.api import UpdateArgs, UpdateProblem
from topkern._vector import Array, CpuFunction, Indices, Int, Launch, Rows, Value, Var, claim, const, loop, thread, unit
from topkern._vector.arrays import vectors
from topkern._vector.control import when
from topkern._vector.maths import clamp, maximum, minimum, where


class Request:
    """One row of a block table, with its length clamped. If it has a token, the cache has a page."""

    def __init__(
        self, block_table: Indices, seq_lens: Indices | Array, i: Value, page_size: Value, pool: Value
    ) -> None:
        self.table, self.page_size, self.pool = block_table.at(i), page_size, pool
        self.length = clamp(seq_lens[i], 0, where(pool > 0, block_table.shape[1] * page_size, 0))
        self.pages = (self.length + page_size - 1) // page_size

    def page(self, position: Value) -> tuple[Value, Value]:
        """The page at a position within the table, and whether the cache has it."""
        page = self.table[position]
        return page, (page >= 0) & (page < self.pool)

    def filled(self, position: Value) -> Value:
        return minimum(self.length - position * self.page_size, self.page_size)


def summarise(k_cache: Array, summaries: Array, page: Value, head: Value, filled: Value) -> None:
    """Write a page's minimum and maximum of each channel. A NaN gives NaN for both."""
    lanes = 2 * unit().lanes
    for start, count in vectors(k_cache.shape[3], lanes):
        low, high = (Var(const(x, "f32", lanes)) for x in (math.inf, -math.inf))
        for offset in loop(filled):
            x = k_cache.at(page, offset, head).read(start, count, lanes)
            low.value = where(x == x, minimum(x, low.value), x)
            high.value = maximum(x, high.value)
        for side, bound in enumerate((low.value, where(low.value == low.value, high.value, low.value))):
            summaries.at(page, side, head).write(start, bound, count)


def touched_pages(
    k_cache: Array, block_table: Indices, seq_lens: Indices, new_lens: Indices | None, most_new: Value
) -> Iterator[tuple[Value, Value, Value]]:
    """A loop over pages with a new token, which all threads share: the page, a head and its count of tokens."""
    (pool, page_size, h_kv, _), parts = k_cache.shape, thread()[1]
    for item in claim(seq_lens.shape[0] * parts):
        i, part = item // parts, item % parts
        request = Request(block_table, seq_lens, i, page_size, pool)
        new = clamp(most_new if new_lens is None else new_lens[i], 0, request.length)
        first = where(new > 0, (request.length - new) // page_size, request.pages)
        for position in loop(first + part, request.pages, parts):
            page, exists = request.page(position)
            with when(exists):
                for head in loop(h_kv):
                    yield page, head, request.filled(position)


@CpuFunction
def quest_update(
    k_cache: Rows, summaries: Rows, block_table: Indices, seq_lens: Indices, new_lens: Indices | None, *, most_new: Int
) -> None:
    for page, head, filled in touched_pages(k_cache, block_table, seq_lens, new_lens, most_new):
        summarise(k_cache, summaries, page, head, filled)


def updater(kernel: CpuFunction, problem: UpdateProblem, target: str, example: Any) -> Run:
    """For a kernel whose parameters are like `quest_update`'s. It writes the argument that `target` names."""

    def passed(args: Any) -> tuple[Tensor | None, ...]:
        new_lens = args.new_lens if isinstance(args.new_lens, Tensor) else None
        return args.k_cache, getattr(args, target), args.block_table, args.seq_lens, new_lens

    work = problem.b * problem.touched * problem.page_size * problem.h_kv * problem.d
    launch = Launch(kernel, problem.device, passed(example), work=work, most_new=problem.new_tokens)
    return lambda args: launch(*passed(args))


def prepare(problem: UpdateProblem, tactic: NoTactic, example: UpdateArgs) -> Run:
    return updater(quest_update, problem, "summaries", example)
