"""A Quest decode step in Triton: score the pages, attend over the best in splits, and merge the splits.

An attending program owns one KV head's query heads, or a tile of them, and an equal share of the chosen pages. It
loads its queries, waits for the scores, and repeats the top-k itself, which is quicker than a launch for it. It lists
its share in global scratch, and one barrier stands between that and reading the list back. Then keys and values
stream through a pipelined loop around `triton_attention.py`. A table too wide for registers gets the top-k launch
instead.

Each launch may start in the tail of the one before, so nothing that a launch writes is read before `wait_for_producer`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from topkern._core.launch import Launch, cdiv, next_power_of_2, previous_power_of_2
from topkern._core.memory import allocator, strides
from topkern._core.plan import Run
from topkern._lang.basics import load_clamped, release_dependents, wait_for_producer
from topkern._lang.softmax import LOG2_E
from topkern._lang.topk import best_bits, pad, write_positions
from topkern._ops.quest import triton_attention as attention
from topkern._ops.quest import triton_select
from topkern._ops.quest.api import DecodeArgs, DecodeProblem, logit_scale, ranking_queries
from topkern._ops.quest.triton_attention import MOST_SPLITS, fits, splits_to_fill, splitting
from topkern._ops.quest.triton_select import PAGING, head_tile, load_queries, padded, pick

MOST_FUSED = 8192  # table entries that an attending program ranks by itself


class Tactic(NamedTuple):
    block: int  # this and the next two: as in `triton_select.Tactic`
    steps: int
    score_stages: int
    splits: int
    tokens: int  # attended in one step
    stages: int  # 3 also keeps Hopper to one program a processor, where early starters would crowd
    warps: int = 8


def why_not(problem: DecodeProblem) -> str | None:
    return None if tactics(problem) else f"d = {problem.d} and d_v = {problem.d_v} are too wide for this GPU"


def tactics(problem: DecodeProblem) -> list[Tactic]:
    scoring, chosen = triton_select.tactics(problem), problem.keep * problem.page_size
    invariant = previous_power_of_2(min(chosen // 256, MOST_SPLITS))
    splits = invariant if problem.batch_invariant else splits_to_fill(problem, problem.b, chosen)
    longest = padded(cdiv(problem.keep, splits) * problem.page_size)
    shapes = dict.fromkeys((min(tokens, longest), stages) for tokens in (128, 64, 32, 16) for stages in (3, 2))
    fitting = [shape for shape in [*shapes, (16, 1)] if fits(problem, *shape)]
    if not scoring or not fitting:
        return []
    smallest = Tactic(*scoring[-1], splits, *fitting[-1])  # for a GPU that refuses the others
    default, *others = (Tactic(*scoring[0], splits, *shape) for shape in fitting)
    changes: list[dict[str, int]] = [{"steps": 2 * default.steps}, {"steps": default.steps // 2}, {"warps": 4}]
    if not problem.batch_invariant:
        changes += [{"splits": max(splits // 2, 1)}, {"splits": min(2 * splits, MOST_SPLITS)}]
    return list(dict.fromkeys([default, *others, smallest, *(default._replace(**change) for change in changes)]))


@triton.jit
def _list_share(
    scores_ptr, pages: tl.tensor, keep: tl.tensor, list_ptr, skip: tl.tensor, share: tl.tensor, WORDS: tl.constexpr,
    BITS: tl.constexpr,
):  # fmt: skip
    """Write entries skip to skip + share of the ascending list of chosen positions, padded with -1."""
    first = tl.arange(0, WORDS) * BITS
    position = first[:, None] + tl.arange(0, BITS)[None, :]
    scores = tl.load(scores_ptr + position, position < tl.cdiv(pages, 16) * 16, other=float("nan"))
    found = write_positions(best_bits(scores, keep, pages, HAS_INF=True), first, list_ptr, -skip, share)
    pad(list_ptr, tl.maximum(found, 0), share)
    tl.debug_barrier()


@triton.jit(do_not_specialize=[*PAGING, "keep", "sink_stride"])
def _attend(
    q_ptr, k_ptr, v_ptr, table_ptr, lens_ptr, scratch_ptr, list_ptr, out_ptr, lse_ptr, sink_ptr, scale: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple, out_strides: tl.tuple, sink_stride: tl.tensor,
    table_stride: tl.tensor, entry_stride: tl.tensor, lens_stride: tl.tensor, capacity: tl.tensor, keep: tl.tensor,
    scores_stride: tl.tensor, parts_at: tl.tensor, lses_at: tl.tensor, H_KV: tl.constexpr, PAGE: tl.constexpr,
    K_PAGE: tl.constexpr, K_TOKEN: tl.constexpr, V_PAGE: tl.constexpr, V_TOKEN: tl.constexpr,
    D: tl.constexpr, D_V: tl.constexpr, GROUP: tl.constexpr, HEADS: tl.constexpr, CHANNELS: tl.constexpr,
    V_CHANNELS: tl.constexpr, SPLITS: tl.constexpr, HELD: tl.constexpr, TOKENS: tl.constexpr, WORDS: tl.constexpr,
    BITS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """HELD pages of the share are in registers at a time. WORDS is 0 if the pages are listed already."""
    TILES: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    split, tile = tl.program_id(0) % SPLITS, tl.program_id(0) // SPLITS
    row, member = tile // TILES, tile % TILES * HEADS + tl.arange(0, HEADS)
    request, kv_head = (row // H_KV).to(tl.int64), (row % H_KV).to(tl.int64)
    length = load_clamped(lens_ptr + request * lens_stride, 0, capacity)
    q_ptr += request * q_strides[0] + kv_head * GROUP * q_strides[1]
    q = load_queries(q_ptr, q_strides, member, tl.arange(0, CHANNELS), GROUP, D)
    k_ptr += kv_head * k_strides[0]
    v_ptr += kv_head * v_strides[0]
    table_ptr += request * table_stride

    pages = tl.cdiv(length, PAGE)
    chosen = tl.minimum(pages, keep)
    skip = split * tl.cdiv(chosen, SPLITS)
    share = tl.minimum(tl.maximum(chosen - skip, 0), tl.cdiv(chosen, SPLITS))
    list_ptr += (tile if WORDS > 0 else row).to(tl.int64) * keep + skip
    release_dependents(DEPENDENT and SPLITS > 1)
    wait_for_producer(DEPENDENT)
    if WORDS > 0:
        _list_share(scratch_ptr + row.to(tl.int64) * scores_stride, pages, keep, list_ptr, skip, share, WORDS, BITS)

    state = attention.no_tokens(HEADS, TOKENS, V_CHANNELS)
    for base in range(0, share, HELD):
        entry = base + tl.arange(0, HELD)
        position = tl.load(list_ptr + entry, entry < share, other=-1)
        # Scoring has left out the pages that lie outside the cache.
        held = tl.load(table_ptr + position.to(tl.int64) * entry_stride, position >= 0, other=0).to(tl.int32)
        filled = tl.where(position >= 0, length - position * PAGE, 0)
        # The bound is a run-time one on purpose: a loop of one constant step is not pipelined.
        for step in range(tl.cdiv(tl.minimum(share - base, HELD) * PAGE, TOKENS)):
            token = (step * TOKENS + tl.arange(0, TOKENS)).to(tl.uint32)  # unsigned division is cheaper
            index, offset = (token // PAGE).to(tl.int32), (token % PAGE).to(tl.int32)
            page, live = pick(held, index), offset < pick(filled, index)
            if HELD * PAGE % TOKENS != 0:
                live &= index < HELD
            keys = attention.load_tokens(k_ptr, k_strides[1], page, offset, live, K_PAGE, K_TOKEN, D, CHANNELS)
            values = attention.load_tokens(v_ptr, v_strides[1], page, offset, live, V_PAGE, V_TOKEN, D_V, V_CHANNELS)
            state = attention.add_tokens(state, q, keys, values, live, scale)

    attention.finish(
        state, 1.0, (request, kv_head * GROUP + member, member < GROUP), split, SPLITS, scratch_ptr, out_ptr, lse_ptr,
        sink_ptr, out_strides, sink_stride, parts_at, lses_at, H_KV * GROUP, D_V,
    )  # fmt: skip


def _score_tile(width: int) -> dict[str, int]:
    """A bitmap word for each of 256 threads, where the row is long enough."""
    if width > MOST_FUSED:
        return {"WORDS": 0, "BITS": 0}
    return {"WORDS": 256, "BITS": next_power_of_2(max(width, 2048)) // 256}


def prepare(problem: DecodeProblem, tactic: Tactic, example: DecodeArgs) -> Run:
    rows, splits = problem.b * problem.h_kv, tactic.splits
    tiles, fused = rows * cdiv(problem.group, head_tile(problem)), problem.width <= MOST_FUSED
    keep, scores_stride = max(min(problem.keep, problem.width), 1), triton_select.scores_stride(problem)
    list_size = (tiles if fused else rows) * keep
    shared, merge, scratch_size = splitting(problem, example, problem.b, splits, lses_at=rows * scores_stride)

    scoring = triton_select.Tactic(block=tactic.block, steps=tactic.steps, stages=tactic.score_stages)
    ranked = example._replace(q=ranking_queries(example.q, example.softmax_scale))
    score = triton_select.scorer(problem, scoring, ranked)
    rank = None if fused else triton_select.ranker(problem, keep)
    k, v = strides(example.k_cache), strides(example.v_cache)
    attend = Launch(
        _attend, (tiles * splits,), q_strides=triton_select.query_strides(problem, example.q),
        K_PAGE=k[0], K_TOKEN=k[1], k_strides=k[2:], V_PAGE=v[0], V_TOKEN=v[1], v_strides=v[2:],
        **triton_select.paging(problem, example), keep=keep, scores_stride=scores_stride, GROUP=problem.group,
        HEADS=head_tile(problem), CHANNELS=padded(problem.d), TOKENS=tactic.tokens,
        HELD=min(max(next_power_of_2(cdiv(problem.keep, splits)), 8), 256), **_score_tile(problem.width), **shared,
        SPLITS=splits, num_warps=tactic.warps, num_stages=tactic.stages,
    )  # fmt: skip
    make_scratch = allocator((scratch_size,), torch.float32, example.q.device)
    make_list = allocator((list_size,), torch.int32, example.q.device)

    def run(args: DecodeArgs) -> None:
        q, table, lens, scratch, chosen = args.q, args.block_table, args.seq_lens, make_scratch(), make_list()
        ends = None if rank is None else chosen.new_empty(rows)
        score(ranking_queries(q, args.softmax_scale), args.summaries, table, lens, scratch, ends, args.spread)
        if rank is not None:
            rank(scratch, None, ends, chosen)
        scale = logit_scale(args) * LOG2_E.value
        attend(q, args.k_cache, args.v_cache, table, lens, scratch, chosen, args.out, args.lse, args.sink, scale)
        merge(scratch, args.out, args.lse, args.sink)

    return run
