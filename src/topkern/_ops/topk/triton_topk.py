"""Exact top-k in Triton.

A program owns one row; `_lang/topk.py` has its steps and barriers. Short rows, and long ones while each has a
processor to itself, stay in registers. The rest are sampled, which needs scratch but few registers.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from topkern._core.launch import Launch, cdiv, dependent, next_power_of_2
from topkern._core.plan import Run
from topkern._lang.basics import wait_for_producer
from topkern._lang.topk import SAMPLES, open_row, select_resident, select_sampled
from topkern._ops.topk.api import TopkArgs, TopkProblem

MOST_RESIDENT = 32768  # columns
MOST_ROOM = 8192  # candidates
DEVIATIONS = 2.3  # of the estimate, between its aim and k: under 1% of rows then take the slow way
SCRATCH_BYTES = 128 << 20  # unless one row needs more

Selector = Callable[[Tensor, Tensor | None, Tensor | None, Tensor], None]


class Tactic(NamedTuple):
    resident: bool
    tile: int = 8192  # columns marked in one step of the sampled way
    registers: int = 80  # its limit: three programs share a processor


def tactics(problem: TopkProblem) -> list[Tactic]:
    resident, sampled = [Tactic(True)], [Tactic(False), Tactic(False, registers=128)]
    if problem.n > MOST_RESIDENT:
        return sampled
    if problem.n <= 8192 or problem.rows <= problem.device.processors or _room(problem.k, problem.n) == 0:
        return resident + sampled
    return sampled + resident


_VARYING = ["first_row", "n", "k", "row_stride", "starts_stride", "ends_stride"]


@triton.jit(do_not_specialize=_VARYING)
def _topk(
    scores_ptr, starts_ptr, ends_ptr, out_ptr, scratch_ptr, first_row: tl.tensor, n: tl.tensor, k: tl.tensor,
    row_stride: tl.tensor, column_stride: tl.tensor, starts_stride: tl.tensor, ends_stride: tl.tensor,
    bitmap_words: tl.tensor, ALIGN: tl.constexpr, WORDS: tl.constexpr, ROOM: tl.constexpr, TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    i = first_row + program
    wait_for_producer(DEPENDENT)
    row = open_row(scores_ptr, starts_ptr, ends_ptr, i, n, row_stride, column_stride, starts_stride, ends_stride, ALIGN)
    if scratch_ptr is None:
        select_resident(row, k, out_ptr + i * k, WORDS)
    else:
        scratch_ptr += program * (ROOM + 2 * bitmap_words)
        select_sampled(row, k, out_ptr + i * k, scratch_ptr, bitmap_words, ROOM, TILE)


def _room(k: int, n: int) -> int:
    """Room for candidates. A sample's estimate must land between k and this, and errs more on longer rows."""
    k, spacing = next_power_of_2(k), next_power_of_2(n) / SAMPLES.value
    room = max(2 * k, 1024)
    while room < MOST_ROOM and 0.35 * (room - k) < DEVIATIONS * math.sqrt((0.65 * k + 0.35 * room) * spacing):
        room *= 2
    return room if room <= MOST_ROOM else 0


def sizes_of(problem: TopkProblem, tactic: Tactic) -> tuple[dict[str, Any], int]:
    """A tactic's arguments and options for a kernel like `_topk`, and the int32 words of scratch that a row needs."""
    if tactic.resident:
        words = next_power_of_2(max(problem.n, 2048)) // 32
        return {"bitmap_words": 0, "WORDS": words, "ROOM": 0, "TILE": 0, "num_warps": 8}, 0
    room, bitmap_words = _room(problem.k, problem.n), (cdiv(problem.n, tactic.tile) + 1) * tactic.tile // 32
    sizes = {"bitmap_words": bitmap_words, "WORDS": 0, "ROOM": room, "TILE": tactic.tile, "num_warps": 8}
    if not problem.device.is_amd and room < MOST_ROOM:
        sizes["maxnreg"] = tactic.registers
    return sizes, room + 2 * bitmap_words


def selector(
    problem: TopkProblem, tactic: Tactic, strides: tuple[int, int], bound_strides: tuple[int, int] = (1, 1),
    follows: bool = False,
) -> Selector:  # fmt: skip
    """`select(scores, starts, ends, out)`, for this and for other operations that rank scores of their own.

    The tensors serve as pointers: `strides` are those of the scores, `bound_strides` those of starts and ends, and
    out is contiguous. `follows` lets the launch overlap the tail of the kernel that writes the scores.
    """
    device, rows, n = problem.device, problem.rows, problem.n
    sizes, row_words = sizes_of(problem, tactic)
    fixed: dict[str, Any] = {
        "n": n, "k": problem.k, "row_stride": strides[0], "column_stride": strides[1],
        "starts_stride": bound_strides[0], "ends_stride": bound_strides[1],
        "ALIGN": 4 if n % 4 == 0 and strides[0] % 4 == 0 else 1, "DEPENDENT": follows and device.dependent_launch,
        **sizes, **(dependent(device) if follows else {}),
    }  # fmt: skip
    step = max(min(SCRATCH_BYTES // (4 * row_words), rows) if row_words else rows, 1)
    launches = [Launch(_topk, (min(step, rows - first),), first_row=first, **fixed) for first in range(0, rows, step)]

    def select(scores: Tensor, starts: Tensor | None, ends: Tensor | None, out: Tensor) -> None:
        scratch = torch.empty(step * row_words, dtype=torch.int32, device=out.device) if row_words else None
        for launch in launches:
            launch(scores, starts, ends, out, scratch)

    return select


def prepare(problem: TopkProblem, tactic: Tactic, example: TopkArgs) -> Run:
    row_stride, column_stride = example.scores.stride()
    starts_stride, ends_stride = (0 if x is None else x.stride(0) for x in (example.starts, example.ends))
    select = selector(problem, tactic, (row_stride, column_stride), (starts_stride, ends_stride))
    return lambda args: select(args.scores, args.starts, args.ends, args.indices)
