"""The last step of a layer: each token's weighted sum of its rows of y, in a fixed order.

A program owns one token and a range of columns. It reads the routing while the product before it still runs.
"""

from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from topkern._core.launch import Launch, cdiv, dependent, next_power_of_2
from topkern._lang.basics import wait_for_producer
from topkern._ops.moe.problem import MoeArgs, MoeProblem
from topkern._ops.moe.tiles import local_expert


class Combine(NamedTuple):
    at_once: bool  # load all of a token's rows together, for the least latency; else only the local ones, in turn
    columns: int
    warps: int = 4


def combines(problem: MoeProblem) -> list[Combine]:
    """The default first. The two ways add in different orders."""
    at_once, in_turn = Combine(True, max(min(1024, 16384 // next_power_of_2(problem.top_k)), 1)), Combine(False, 4096)
    if problem.tokens < 512 and not problem.batch_invariant:
        return [at_once, in_turn]
    return [in_turn, at_once, Combine(False, 8192, 8)]


@triton.jit(do_not_specialize=["expert_offset"])
def _combine(
    y_ptr, row_ptr, routing_ptr, ids_ptr, out_ptr, expert_offset: tl.tensor, out_strides: tl.tuple,
    EXPERTS: tl.constexpr, HIDDEN: tl.constexpr, TOP_K: tl.constexpr, CHOICES: tl.constexpr, FIRST_ROW: tl.constexpr,
    COLUMNS: tl.constexpr, AT_ONCE: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    token, choice = tl.program_id(0) // tl.cdiv(HIDDEN, COLUMNS), tl.arange(0, CHOICES)
    column = tl.program_id(0) % tl.cdiv(HIDDEN, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    row, inside = token * TOP_K + choice, column < HIDDEN
    _, local = local_expert(ids_ptr, row, choice < TOP_K, expert_offset, EXPERTS)
    weight = tl.load(routing_ptr + row, choice < TOP_K, other=0.0).to(tl.float32)
    y_ptr += FIRST_ROW * HIDDEN
    wait_for_producer(DEPENDENT)
    if row_ptr is not None:
        row = tl.load(row_ptr + row, choice < TOP_K, other=0)  # unwritten, and unused, unless the pair is local
    if AT_ONCE:
        rows = y_ptr + row.to(tl.int64)[:, None] * HIDDEN + column[None, :]
        values = tl.load(rows, local[:, None] & inside[None, :], other=0.0).to(tl.float32)
        total = tl.sum(values * tl.where(local, weight, 0.0)[:, None], 0)
    else:
        total, rank = tl.zeros([COLUMNS], tl.float32), tl.cumsum(local.to(tl.int32), 0)
        for nth in range(tl.sum(local.to(tl.int32), 0)):
            mine = local & (rank == nth + 1)
            source = y_ptr + tl.sum(tl.where(mine, row, 0), 0).to(tl.int64) * HIDDEN + column
            value = tl.load(source, inside, other=0.0, eviction_policy="evict_first").to(tl.float32)
            total += value * tl.sum(tl.where(mine, weight, 0.0), 0)
    tl.store(out_ptr + token.to(tl.int64) * out_strides[0] + column.to(tl.int64) * out_strides[1], total, inside)


def prepare_combine(
    problem: MoeProblem, tactic: Combine, example: MoeArgs, first_row: int = 0
) -> Callable[[MoeArgs, Tensor, Tensor | None], None]:
    """The result takes (args, y, each pair's row). Rows count from `first_row`; with None, a pair is its own row."""
    columns = min(tactic.columns, next_power_of_2(problem.hidden))
    launch = Launch(
        _combine, (problem.tokens * cdiv(problem.hidden, columns),), expert_offset=example.expert_offset,
        out_strides=example.out.stride(), EXPERTS=problem.experts, HIDDEN=problem.hidden, TOP_K=problem.top_k,
        CHOICES=next_power_of_2(problem.top_k), FIRST_ROW=first_row, COLUMNS=columns, AT_ONCE=tactic.at_once,
        DEPENDENT=problem.device.dependent_launch, num_warps=tactic.warps, **dependent(problem.device),
    )  # fmt: skip
    return lambda args, y, row_of: launch(y, row_of, args.topk_weights, args.topk_ids, args.out)
