"""A Quest decode step on a CPU, in one launch, for a wave of requests at a time.

1. Score the pages and list each KV head's best, as `cpu_select` does. A request that the budget covers needs neither.
2. Threads take the splits of each KV head's tokens in turn (`cpu_attend`).
3. Each KV head's splits are merged by one thread.

Scratch is `cpu_select`'s. A wave also holds each KV head's list of pages, and a state for each query head and split.
"""

from typing import Any, NamedTuple

from topkern._core.launch import cdiv
from topkern._core.plan import Run
from topkern._ops.quest.api import DecodeArgs, DecodeProblem, logit_scale
from topkern._ops.quest.cpu_attend import ITEMS, LEAST_SPLIT, LONG_CHUNK, Attention, AttentionSpec, Runs, split_size
from topkern._ops.quest.cpu_select import PageChooser, Rule, choosing, scoring_work
from topkern._ops.quest.cpu_tiles import Heads, by_head
from topkern._ops.quest.cpu_update import Request
from topkern._vector import Array, CpuFunction, Float, Indices, Int, Launch, Pointer, Rows, Scratch, Value, Var, claim
from topkern._vector.control import loop, when
from topkern._vector.maths import maximum, minimum, where


class Tactic(NamedTuple):
    splits: int  # the most for one KV head
    chunk: int = 16  # tokens in a step of the softmax
    block: int = 8  # as in `cpu_select`


class _HeadTokens:
    """One KV head's tokens. `chosen` holds the number of its pages and their positions, unless it reads all."""

    def __init__(self, request: Request, keep: Value, chosen: Pointer, most_splits: Value) -> None:
        self.request, self.chosen, self.is_cut = request, chosen, request.pages > keep
        entries = Var(request.length)
        with when(self.is_cut):
            entries.value = chosen[0].to("i64") * request.page_size
        self.entries = entries.value
        self.split_size = split_size(self.entries, most_splits)
        self.splits = (self.entries + self.split_size - 1) // self.split_size

    def tokens(self, start: Value, stop: Value) -> Runs:
        page_size = self.request.page_size
        for j in loop(start // page_size, (stop + page_size - 1) // page_size):
            position = Var(j)
            with when(self.is_cut):
                position.value = self.chosen[1 + j].to("i64")
            page, exists = self.request.page(position.value)
            with when(exists, likely=True):
                end = minimum(stop - j * page_size, self.request.filled(position.value))
                yield page, maximum(start - j * page_size, 0), end


@CpuFunction
def quest_decode(
    q: Rows, k_cache: Rows, v_cache: Rows, summaries: Rows, block_table: Indices, seq_lens: Indices, spread: Float,
    scale: Float, sink: Array | None, out: Rows, lse: Array | None, *, keep: Int, first_pages: Int, recent_pages: Int,
    wave: Int, block: Int, most_splits: Int, splits: Int, chunk: Int, listed: Int, scores: Pointer, weights: Pointer,
    lists: Pointer, states: Pointer, workspace: Pointer, spec: AttentionSpec,
) -> None:  # fmt: skip
    (b, width), (pool, page_size, h_kv, _), (group, d) = block_table.shape, k_cache.shape, spec.heads
    queries = by_head(q, d) if len(q.shape) == 2 else q

    def request_of(i: Value) -> Request:
        return Request(block_table, seq_lens, i, page_size, pool)

    rule = Rule(keep, first_pages, recent_pages, spread, sign=where(scale < 0.0, -1.0, 1.0))
    chooser = PageChooser(queries, summaries, request_of, width, rule, spec.heads, block, scores, weights)
    attention = Attention(k_cache, v_cache, spec, workspace, chunk)
    for first in loop(0, b, wave):
        count = minimum(b - first, wave)
        with when(width > keep):
            chooser.score(first, count)
            for row in claim(count * h_kv):
                _choose(chooser, request_of(first + row // h_kv), row // h_kv, row % h_kv, lists + row * listed)

        for item in claim(count * h_kv * splits):
            row, split = item // splits, item % splits
            i, head = first + row // h_kv, row % h_kv
            chosen = _HeadTokens(request_of(i), keep, lists + row * listed, most_splits)
            with when(split < chosen.splits):
                start = split * chosen.split_size
                stop = minimum(start + chosen.split_size, chosen.entries)
                attention.split(queries.at(i), scale, head, chosen.tokens, start, stop, states + item * spec.state)

        for row in claim(count * h_kv):
            i = first + row // h_kv
            used = _HeadTokens(request_of(i), keep, lists + row * listed, most_splits).splits
            for g in loop(group):
                head, own = row % h_kv * group + g, states + row * splits * spec.state
                total = attention.merge(own, used, g, out.at(i, head), None if sink is None else sink[head])
                if lse is not None:
                    lse[i, head] = total


def _choose(chooser: PageChooser, request: Request, i: Value, head: Value, chosen: Pointer) -> None:
    def write(j: Value, position: Value) -> None:
        chosen[1 + j] = position.to("i32")

    with when(request.pages > chooser.rule.keep):
        chosen[0] = chooser.choose(request, i, head, write).to("i32")


def tactics(problem: DecodeProblem) -> list[Tactic]:
    splits = cdiv(ITEMS, problem.h_kv)
    sizes = [(16, 8), (32, 16), (LONG_CHUNK, 32), (128, 64)]
    default = Tactic(splits, *sizes[2 if problem.device.vector_unit.lanes == 16 else 0])
    others = [default._replace(splits=cdiv(splits, 4)), *(Tactic(splits, *pair) for pair in sizes)]
    return list(dict.fromkeys([default, *others]))


def binding(problem: DecodeProblem, tactic: Tactic) -> dict[str, Any]:
    """The keywords of the kernel's `Launch`."""
    spec = AttentionSpec(Heads(problem.group, problem.d), problem.d_v)
    tokens = min(problem.keep, problem.width) * problem.page_size
    splits = min(tactic.splits, cdiv(tokens, LEAST_SPLIT))
    listed = 1 + problem.keep if problem.width > problem.keep else 0
    bound = choosing(problem, tactic.block, 4 * problem.h_kv * (listed + splits * spec.state))
    rows = bound["wave"] * problem.h_kv
    return bound | {
        "work": scoring_work(problem) + problem.b * problem.h_kv * problem.group * tokens * (problem.d + problem.d_v),
        "most_splits": tactic.splits, "splits": splits, "chunk": tactic.chunk, "listed": listed, "spec": spec,
        "lists": Scratch("i32", rows * listed), "states": Scratch("f32", rows * splits * spec.state),
        "workspace": spec.workspace,
    }  # fmt: skip


def _arguments(args: DecodeArgs) -> tuple[object, ...]:
    paging = args.summaries, args.block_table, args.seq_lens
    return args.q, args.k_cache, args.v_cache, *paging, args.spread, logit_scale(args), args.sink, args.out, args.lse


def prepare(problem: DecodeProblem, tactic: Tactic, example: DecodeArgs) -> Run:
    launch = Launch(quest_decode, problem.device, _arguments(example), **binding(problem, tactic))
    return lambda args: launch(*_arguments(args))
