"""Choosing tokens in Triton: `triton_scores.py` scores as many rows as fit the scratch, and an exact top-k ranks them.

A row is one KV head of one request. A ranking program owns one; `_lang/topk.py` has its steps and barriers. The
tokens that are always kept stay out of the ranking, where they would mislead its sample. After one more barrier the
program reads its positions back and writes their slots. For rows too long for registers, a launch in between spreads
the pass that marks candidates over the GPU.

Scratch is about 4.3 bytes for each token that the table can hold and each row of a pass, which takes at most 128 MiB
unless one row needs more. At 1,048,576 tokens a row takes 4.3 MiB.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from topkern._core.launch import Launch, cdiv, dependent, next_power_of_2
from topkern._core.memory import allocator, strides
from topkern._core.plan import Run
from topkern._lang.basics import load_clamped, release_dependents, wait_for_producer
from topkern._lang.topk import guess_threshold, mark, pad, select_resident, select_sampled
from topkern._ops.quest.triton_select import SPARE_BYTES, paging
from topkern._ops.sketch.api import SelectArgs, SelectProblem
from topkern._ops.sketch.layout import UNALIGNED, WORD, SketchLayout
from topkern._ops.sketch.triton_scores import VARYING, load_pages, ranked_range, score
from topkern._ops.topk import triton_topk
from topkern._ops.topk.api import TopkProblem

WARPS = 4
KEPT = tl.constexpr(1024)  # positions in one step of listing the kept tokens
MAPPED = tl.constexpr(2048)  # positions in one step of turning the chosen ones into slots


class Tactic(NamedTuple):
    tokens: int  # scored in one step
    stages: int
    programs: int  # that score, for each processor
    resident: bool  # a row stays in registers; otherwise it is sampled


def _words(problem: SelectProblem) -> int:
    return next_power_of_2(SketchLayout(problem.page_size, problem.d).words)


def _heads(problem: SelectProblem) -> int:
    """Query heads in one product. A larger group takes several."""
    return 8 if problem.group <= 8 and not problem.device.is_amd else 16


def _run(problem: SelectProblem, tokens: int) -> int:
    """Tokens that share one load of their page's levels."""
    return min(problem.page_size & -problem.page_size, tokens // WARPS)


def _fits(problem: SelectProblem, tokens: int, stages: int) -> bool:
    channels = WORD * _words(problem)
    step = tokens // _run(problem, tokens) * 4 * channels + tokens * channels // 8
    operands = 2 * channels * max(tokens, WARPS * _heads(problem))  # in case they change layout
    return stages // 2 * step + operands + SPARE_BYTES <= problem.device.shared_bytes


def _ranking(problem: SelectProblem) -> TopkProblem:
    return TopkProblem(device=problem.device, rows=1, n=problem.capacity, k=problem.topk)


def why_not(problem: SelectProblem) -> str | None:
    if "sketch" in problem.unaligned:
        return UNALIGNED
    return None if tactics(problem) else f"a sketch with d = {problem.d} is too wide for this GPU"


def tactics(problem: SelectProblem) -> list[Tactic]:
    sizes = (256, 128, 64) if problem.d <= 128 and _run(problem, 128) >= 16 else (64,)
    shapes = [(tokens, stages) for tokens in sizes for stages in (7, 5, 1) if _fits(problem, tokens, stages)]
    if not shapes:
        return []
    resident = triton_topk.tactics(_ranking(problem))[0].resident
    default, *others = (Tactic(*shape, 4, resident) for shape in shapes)
    changes = [default._replace(programs=8), default._replace(programs=16), default._replace(resident=False)]
    return list(dict.fromkeys([default, *others, *changes]))


@triton.jit
def _slots(table: tl.tuple, position: tl.tensor, wanted: tl.tensor, PAGE: tl.constexpr):
    """The slots of positions, and whether each lies in the cache. `table` is (its row, the stride, pages in all)."""
    page, exists = load_pages(table[0], table[1], position // PAGE, wanted, table[2])
    return tl.where(exists, page, 0) * PAGE + position % PAGE, exists


@triton.jit
def _keep(table: tl.tuple, start: tl.tensor, end: tl.tensor, out_ptr, PAGE: tl.constexpr):
    """Count the positions from `start` to `end` that lie in the cache, and list their slots if there is `out_ptr`."""
    found = 0
    for base in range(start, end, KEPT):
        position = base + tl.arange(0, KEPT)
        slot, exists = _slots(table, position, position < end, PAGE)
        if out_ptr is not None:
            tl.store(out_ptr + found + tl.cumsum(exists.to(tl.int32), 0) - 1, slot, exists)
        found += tl.sum(exists.to(tl.int32))
    return found


@triton.jit
def _to_slots(table: tl.tuple, out_ptr, k: tl.tensor, PAGE: tl.constexpr):
    """Replace the positions in out[:k] by their slots, and count them."""
    tl.debug_barrier()
    found = 0
    for base in range(0, k, MAPPED):
        at = base + tl.arange(0, MAPPED)
        position = tl.load(out_ptr + at, at < k, other=-1)
        slot, exists = _slots(table, position, position >= 0, PAGE)
        tl.store(out_ptr + at, slot, exists)
        found += tl.sum(exists.to(tl.int32))
    return found


@triton.jit(do_not_specialize=["lens_stride", "capacity", "topk", "first_tokens", "recent_tokens", "first_row"])
def _mark_share(
    lens_ptr, scores_ptr, scratch_ptr, lens_stride: tl.tensor, capacity: tl.tensor, topk: tl.tensor,
    first_tokens: tl.tensor, recent_tokens: tl.tensor, first_row: tl.tensor, width: tl.tensor, row_words: tl.tensor,
    H_KV: tl.constexpr, ROOM: tl.constexpr, TILE: tl.constexpr, SAMPLES: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """Every program of a row draws the same sample, so they agree on the threshold, which ends the row's scratch."""
    i, share = tl.program_id(0).to(tl.int64), tl.program_id(1)
    length = load_clamped(lens_ptr + (first_row + i) // H_KV * lens_stride, 0, capacity)
    start, end = ranked_range(length, topk, first_tokens, recent_tokens)
    span = tl.cdiv(tl.cdiv(end, TILE), tl.num_programs(1)) * TILE
    scores_ptr, scratch_ptr, stride = scores_ptr + i * width, scratch_ptr + i * row_words, tl.full([], 1, tl.int64)
    wait_for_producer(DEPENDENT)
    release_dependents(DEPENDENT)
    if share * span < end:
        row = scores_ptr, stride, start, end, width
        threshold = guess_threshold(row, topk - first_tokens - recent_tokens, ROOM, SAMPLES)
        tl.store(scratch_ptr + row_words - 1, threshold.to(tl.int32, bitcast=True), share == 0)
        own = scores_ptr, stride, share * span, tl.minimum(share * span + span, end), width
        mark(own, threshold, scratch_ptr + ROOM, TILE)


@triton.jit(do_not_specialize=VARYING)
def rank(
    table_ptr, lens_ptr, scores_ptr, scratch_ptr, out_ptr, table_stride: tl.tensor, entry_stride: tl.tensor,
    lens_stride: tl.tensor, capacity: tl.tensor, pool: tl.tensor, topk: tl.tensor, first_tokens: tl.tensor,
    recent_tokens: tl.tensor, first_row: tl.tensor, width: tl.tensor, row_words: tl.tensor, bitmap_words: tl.tensor,
    H_KV: tl.constexpr, PAGE: tl.constexpr, WORDS: tl.constexpr, ROOM: tl.constexpr, TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
):  # fmt: skip
    """What comes before the wait overlaps the scoring, which began only when all earlier work had ended."""
    i = tl.program_id(0).to(tl.int64)
    request = (first_row + i) // H_KV
    table, out_ptr = (table_ptr + request * table_stride, entry_stride, pool), out_ptr + (first_row + i) * topk
    length = load_clamped(lens_ptr + request * lens_stride, 0, capacity)
    start, end = ranked_range(length, topk, first_tokens, recent_tokens)
    found = _keep(table, 0, start, out_ptr, PAGE)
    k = tl.where(start < end, topk - found, 0) - _keep(table, end, tl.where(start < end, length, 0), None, PAGE)
    wait_for_producer(DEPENDENT)
    release_dependents(DEPENDENT)
    if k > 0:
        row = scores_ptr + i * width, tl.full([], 1, tl.int64), start, end, width
        if WORDS > 0:
            select_resident(row, k, out_ptr + found, WORDS)
        else:
            own_ptr = scratch_ptr + i * row_words
            threshold = tl.load(own_ptr + row_words - 1).to(tl.float32, bitcast=True)
            select_sampled(row, k, out_ptr + found, own_ptr, bitmap_words, ROOM, TILE, threshold)
        found += _to_slots(table, out_ptr + found, k, PAGE)
        tl.debug_barrier()  # the recent tokens may overwrite padding that was just read
    pad(out_ptr, found + _keep(table, end, length, out_ptr + found, PAGE), topk)


def prepare(problem: SelectProblem, tactic: Tactic, example: SelectArgs) -> Run:
    device, rows = problem.device, problem.b * problem.h_kv
    sizes, words = triton_topk.sizes_of(_ranking(problem), triton_topk.Tactic(tactic.resident, registers=128))
    width, row_words = cdiv(problem.capacity, 256) * 256, words + 16 if words else 0
    step = max(triton_topk.SCRATCH_BYTES // max(4 * (width + row_words), 1), 1)
    step = cdiv(rows, cdiv(rows, step)) if rows else 1
    page_stride, head_stride, _ = strides(example.sketch)
    facts = {
        **paging(problem, example), **sizes, "pool": problem.pool, "topk": problem.topk, "width": width,
        "first_tokens": problem.first_tokens, "recent_tokens": problem.recent_tokens, "row_words": row_words,
        "DEPENDENT": device.dependent_launch,
    }  # fmt: skip
    scoring = {
        "q_strides": strides(example.q), "head_stride": head_stride, "PAGE_STRIDE": page_stride,
        "GROUP": problem.group, "HEADS": _heads(problem), "WORDS": _words(problem), "RUN": _run(problem, tactic.tokens),
        "TOKENS": tactic.tokens, "WARPS": WARPS, "PTX": device.takes_ptx, "num_warps": WARPS,
        "num_stages": tactic.stages,
    }  # fmt: skip
    # With 2,048 samples of a million scores, one row in 25 would take the top-k's slow way.
    sampling = {"SAMPLES": 2048 if problem.capacity <= 2**18 else 8192, "num_warps": sizes["num_warps"]}
    ranking = {name: x for name, x in sizes.items() if name in ("num_warps", "maxnreg")}

    def launches(first_row: int) -> list[Launch]:
        count, given = min(step, rows - first_row), facts | {"first_row": first_row}
        shares = max(min(tactic.programs * device.processors // count, cdiv(width, tactic.tokens)), 1)
        marking = min(cdiv(2 * device.processors, count), cdiv(width, sizes["TILE"])) if sizes["ROOM"] else 0
        return [
            Launch(kernel, grid, **{x: given[x] for x in kernel.arg_names if x in given} | more, **dependent(device))
            for kernel, grid, more in (
                (score, (count * shares,), scoring | {"shares": shares}),
                (_mark_share, (count, marking), sampling),
                (rank, (count,), ranking),
            )
        ]

    passes = [launches(first_row) for first_row in range(0, rows, step)]
    make_scores = allocator((step * width,), torch.float32, example.q.device)
    make_scratch = allocator((step * row_words,), torch.int32, example.q.device)

    def run(args: SelectArgs) -> None:
        table, lens, scores, scratch = args.block_table, args.seq_lens, make_scores(), make_scratch()
        for score_rows, mark_rows, rank_rows in passes:
            score_rows(args.q, args.sketch, table, lens, scores)
            mark_rows(lens, scores, scratch)
            rank_rows(table, lens, scores, scratch, args.indices)

    return run
