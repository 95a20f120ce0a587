"""Choosing pages in Triton: one launch scores them, and the top-k kernel ranks the scores.

A scoring program owns one KV head and a run of table entries. It loads the entries once, then streams their summaries
through a pipelined loop of two dots. It has no barriers of its own. A page that must be kept scores +inf and one that
cannot be read NaN, so the choice is a plain top-k.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from topkern._core.launch import Launch, cdiv, next_power_of_2
from topkern._core.memory import allocator, strides
from topkern._core.plan import Run
from topkern._lang.basics import INF, LOWEST, load_clamped, release_dependents
from topkern._ops.quest.api import DecodeArgs, PagedProblem, SelectArgs, SelectProblem
from topkern._ops.sketch.gqa_api import GqaProblem
from topkern._ops.topk import triton_topk
from topkern._ops.topk.api import TopkProblem

PAGING = ["table_stride", "entry_stride", "lens_stride", "capacity"]  # kernel arguments that vary from call to call
SPARE_BYTES = 8192  # of shared memory, for gathers and layout changes


class Tactic(NamedTuple):
    block: int  # pages scored in one step
    steps: int
    stages: int


def padded(size: int) -> int:
    """The next size that `tl.dot` takes."""
    return max(next_power_of_2(size), 16)


def head_tile(problem: SelectProblem | GqaProblem) -> int:
    """Query heads in one dot. A larger group takes several."""
    return min(padded(problem.group), 32 if problem.d <= 128 and problem.dtype != torch.float32 else 16)


def _fits(problem: SelectProblem, tactic: Tactic) -> bool:
    row_bytes = 2 * padded(problem.d) * problem.dtype.itemsize
    if problem.device.capability in range(90, 120):  # asynchronous products keep more in shared memory
        rows = tactic.stages * tactic.block + 4 * head_tile(problem)
    else:
        rows = max(tactic.stages - 1, 1) * tactic.block + 2 * head_tile(problem)
    return rows * row_bytes + SPARE_BYTES <= problem.device.shared_bytes


def why_not(problem: SelectProblem) -> str | None:
    return None if tactics(problem) else f"summaries with d = {problem.d} are too wide for this GPU"


def tactics(problem: SelectProblem) -> list[Tactic]:
    if problem.dtype == torch.float32:  # the summaries go straight to registers
        block = min(max(2048 // padded(problem.d), 16), 64)
        return [Tactic(block, 256 // block, 1)] if problem.d <= 1024 else []
    shapes = [(64, 3), (64, 2), (32, 3), (32, 2), (16, 2), (16, 1)]
    return [tactic for block, stages in shapes if _fits(problem, tactic := Tactic(block, 256 // block, stages))]


@triton.jit
def pick(values: tl.tensor, index: tl.tensor):
    """Gather from registers. A pipelined loop does so unmasked for steps past its end, so the index wraps."""
    return tl.gather(values, index & (values.shape[0] - 1), 0)


@triton.jit
def load_queries(
    q_ptr, q_strides: tl.tuple, member: tl.tensor, channel: tl.tensor, GROUP: tl.constexpr, D: tl.constexpr
):
    """[members, channels] of one KV head's query heads, padded with zeros."""
    at = q_ptr + member.to(tl.int64)[:, None] * q_strides[1] + channel.to(tl.int64)[None, :] * q_strides[2]
    return tl.load(at, (member < GROUP)[:, None] & (channel < D)[None, :], other=0.0)


@triton.jit
def _signed(q: tl.tensor):
    """-|q| against a page's minima, and |q| against its maxima."""
    return tl.where(tl.arange(0, q.shape[1])[None, :] < q.shape[1] // 2, -tl.abs(q), tl.abs(q))


@triton.jit
def _weights(q: tl.tensor):
    """What a page's minima and maxima are multiplied by for twice its centre, and for twice its radius."""
    return tl.trans(q), tl.trans(_signed(q))


@triton.jit
def _best_head(corners: tl.tensor, weights: tl.tuple, spread: tl.tensor, is_head: tl.tensor):
    # Dots on the stored values: forming the centre and the radius first would round them to 16 bits.
    score = 0.5 * (tl.dot(corners, weights[0]) + spread * tl.dot(corners, weights[1]))
    return tl.max(tl.where(is_head[None, :] & (score == score), score, -INF), 1)


@triton.jit
def _best_head_fp32(
    corners: tl.tensor, q_ptr, q_strides: tl.tuple, spread: tl.tensor, GROUP: tl.constexpr, D: tl.constexpr
):
    """Head by head. No matrix unit takes true FP32, and a dot of this depth would spill kilobytes."""
    best = tl.full([corners.shape[0]], -INF, tl.float32)
    channel = tl.arange(0, corners.shape[1]) % (corners.shape[1] // 2)
    for member in range(GROUP):
        q = load_queries(q_ptr, q_strides, tl.full([1], member, tl.int32), channel, GROUP, D)
        score = tl.sum(corners * (0.5 * (q + spread * _signed(q))), 1)
        best = tl.where(score > best, score, best)
    return best


@triton.jit(do_not_specialize=[*PAGING, "pool", "keep", "first_pages", "recent_pages", "chunks"])
def _score(
    q_ptr, summaries_ptr, table_ptr, lens_ptr, scores_ptr, ends_ptr, spread: tl.tensor, q_strides: tl.tuple,
    summaries_strides: tl.tuple, table_stride: tl.tensor, entry_stride: tl.tensor, lens_stride: tl.tensor,
    capacity: tl.tensor, pool: tl.tensor, keep: tl.tensor, first_pages: tl.tensor, recent_pages: tl.tensor,
    chunks: tl.tensor, scores_stride: tl.tensor, H_KV: tl.constexpr, PAGE: tl.constexpr, D: tl.constexpr,
    GROUP: tl.constexpr, HEADS: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, STEPS: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    release_dependents(DEPENDENT)
    program = tl.program_id(0)
    head, request = (program % H_KV).to(tl.int64), (program // H_KV // chunks).to(tl.int64)
    row, first = request * H_KV + head, program // H_KV % chunks * (STEPS * BLOCK)
    position = first + tl.arange(0, STEPS * BLOCK)
    entries_ptr = table_ptr + request * table_stride + position.to(tl.int64) * entry_stride
    table = tl.load(entries_ptr, position < capacity // PAGE, other=-1)
    pages = tl.cdiv(load_clamped(lens_ptr + request * lens_stride, 0, capacity), PAGE)
    if ends_ptr is not None:
        tl.store(ends_ptr + row, pages, first == 0)

    KEPT: tl.constexpr = -2
    kept = (position < first_pages) | (position >= pages - recent_pages) | (pages <= keep)
    table = tl.where((position < pages) & (table >= 0) & (table < pool), tl.where(kept, KEPT, table.to(tl.int32)), -1)
    column = tl.arange(0, 2 * CHANNELS)  # a page's minima, then its maxima
    channel, member = column % CHANNELS, tl.arange(0, HEADS)
    q_ptr += request * q_strides[0] + head * GROUP * q_strides[1]
    weights = _weights(load_queries(q_ptr, q_strides, member, channel, GROUP, D))
    summaries_ptr += head * summaries_strides[2] + channel.to(tl.int64) * summaries_strides[3]
    summaries_ptr += (column // CHANNELS).to(tl.int64) * summaries_strides[1]

    for base in range(0, tl.minimum(pages - first, STEPS * BLOCK), BLOCK):
        entry = base + tl.arange(0, BLOCK)
        page = pick(table, entry)
        at = summaries_ptr[None, :] + page.to(tl.int64)[:, None] * PAGE_STRIDE
        corners = tl.load(at, (page >= 0)[:, None] & (channel < D)[None, :], other=0.0)
        if corners.dtype == tl.float32:
            score = _best_head_fp32(corners, q_ptr, q_strides, spread, GROUP, D)
        else:
            score = _best_head(corners, weights, spread, member < GROUP)
            if GROUP > HEADS:
                for others in range(HEADS, GROUP, HEADS):
                    more = _weights(load_queries(q_ptr, q_strides, others + member, channel, GROUP, D))
                    score = tl.maximum(score, _best_head(corners, more, spread, others + member < GROUP))
        unscored = tl.where(page == KEPT, INF, float("nan"))
        score = tl.where((page >= 0) & (score > -INF), tl.minimum(score, -LOWEST), unscored)
        tl.store(scores_ptr + row * scores_stride + first + entry, score, first + entry < scores_stride)


def paging(problem: PagedProblem, example: Any) -> dict[str, Any]:
    """The kernel arguments that describe the block table."""
    values = *example.block_table.stride(), example.seq_lens.stride(0), problem.capacity
    return {**dict(zip(PAGING, values, strict=True)), "H_KV": problem.h_kv, "PAGE": problem.page_size, "D": problem.d}


def query_strides(problem: SelectProblem, q: Tensor) -> tuple[int, ...]:
    return strides(q.unflatten(1, (-1, problem.d)) if q.dim() == 2 else q)


def scores_stride(problem: SelectProblem) -> int:
    """The stride of the scores, whose rows are written up to the request's last page, rounded up to 16."""
    return cdiv(max(problem.width, 1), 16) * 16


def scorer(problem: SelectProblem, tactic: Tactic, example: SelectArgs | DecodeArgs) -> Launch:
    """`score(q, summaries, block_table, seq_lens, scores, ends, spread)`. `ends`, if given, gets the page counts."""
    chunks = cdiv(scores_stride(problem), tactic.block * tactic.steps)
    return Launch(
        _score, (problem.b * chunks * problem.h_kv,), q_strides=query_strides(problem, example.q),
        summaries_strides=strides(example.summaries), **paging(problem, example), pool=problem.pool, keep=problem.keep,
        first_pages=problem.first_pages, recent_pages=problem.recent_pages, chunks=chunks,
        scores_stride=scores_stride(problem), GROUP=problem.group, HEADS=head_tile(problem),
        CHANNELS=padded(problem.d), BLOCK=tactic.block, STEPS=tactic.steps, PAGE_STRIDE=strides(example.summaries)[0],
        DEPENDENT=problem.device.dependent_launch, num_warps=4, num_stages=tactic.stages,
    )  # fmt: skip


def ranker(problem: SelectProblem, k: int) -> triton_topk.Selector:
    """The top-k launch that follows `scorer`'s."""
    n = scores_stride(problem)
    ranking = TopkProblem(device=problem.device, rows=problem.b * problem.h_kv, n=n, k=k)
    return triton_topk.selector(ranking, triton_topk.tactics(ranking)[0], (n, 1), follows=True)


def prepare(problem: SelectProblem, tactic: Tactic, example: SelectArgs) -> Run:
    score, rank = scorer(problem, tactic, example), ranker(problem, problem.keep)
    rows, n = problem.b * problem.h_kv, scores_stride(problem)
    make_scores = allocator((rows * n,), torch.float32, example.q.device)
    make_ends = allocator((rows,), torch.int32, example.q.device)

    def run(args: SelectArgs) -> None:
        scores, ends = make_scores(), make_ends()
        score(args.q, args.summaries, args.block_table, args.seq_lens, scores, ends, args.spread)
        rank(scores, None, ends, args.positions)

    return run
