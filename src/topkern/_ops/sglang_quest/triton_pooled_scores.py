"""SGLang's page scores in Triton.

A program owns a few pages of one request, and walks the channels of all KV heads as one row. A page with no summary is
not read. There are no barriers.
"""

import torch
import triton
import triton.language as tl

from topkern._core.dispatch import NoTactic
from topkern._core.launch import Launch, cdiv, next_power_of_2
from topkern._core.plan import Run
from topkern._lang.basics import INF
from topkern._ops.sglang_quest.api import ScoresArgs, ScoresProblem

PAGES_OF_A_PROGRAM = 16


@triton.jit(do_not_specialize=["width", "pool"])
def _scores(
    q_ptr, min_ptr, max_ptr, valid_ptr, pages_ptr, scores_ptr, width: tl.tensor, pool: tl.tensor, ROW: tl.constexpr,
    PAGES: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(width, PAGES)
    request = (tl.program_id(0) // blocks).to(tl.int64)
    position = tl.program_id(0) % blocks * PAGES + tl.arange(0, PAGES)
    page = tl.load(pages_ptr + request * width + position, position < width, other=-1).to(tl.int64)
    valid = tl.load(valid_ptr + page, (page >= 0) & (page < pool), other=0) != 0
    total = tl.zeros([PAGES, CHANNELS], tl.float32)
    for first in range(0, ROW, CHANNELS):
        channel = first + tl.arange(0, CHANNELS)
        q = tl.load(q_ptr + request * ROW + channel, channel < ROW, other=0.0).to(tl.float32)[None, :]
        at, live = page[:, None] * ROW + channel[None, :], valid[:, None] & (channel < ROW)[None, :]
        total += q * tl.where(q >= 0, tl.load(max_ptr + at, live, other=0.0), tl.load(min_ptr + at, live, other=0.0))
    tl.store(scores_ptr + request * width + position, tl.where(valid, tl.sum(total, 1), -INF), position < width)


def prepare(problem: ScoresProblem, tactic: NoTactic, example: ScoresArgs) -> Run:
    row = problem.h_kv * problem.d
    launch = Launch(
        _scores, (problem.b * cdiv(problem.width, PAGES_OF_A_PROGRAM),), width=problem.width, pool=problem.pool,
        ROW=row, PAGES=PAGES_OF_A_PROGRAM, CHANNELS=min(next_power_of_2(row), 128), num_warps=4, num_stages=1,
    )  # fmt: skip

    def run(args: ScoresArgs) -> None:
        queries, valid = args.queries.contiguous(), args.page_valid.view(torch.uint8)
        launch(queries, args.page_k_min, args.page_k_max, valid, args.phys_pages.contiguous(), args.scores)

    return run
