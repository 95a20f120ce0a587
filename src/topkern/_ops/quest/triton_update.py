"""Page summaries in Triton.

A program owns a range of one head's channels in every `workers`-th touched page of one request, so the grid need not
know how many tokens are new. There are no barriers.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from topkern._core.launch import Launch, cdiv, next_power_of_2
from topkern._core.memory import strides
from topkern._core.plan import Run
from topkern._fp8 import for_kernel
from topkern._lang.basics import INF, load_clamped
from topkern._lang.fp8 import as_operand
from topkern._ops.quest.api import UpdateArgs, UpdateProblem
from topkern._ops.quest.triton_select import PAGING, paging


class Tactic(NamedTuple):
    tokens: int  # read in one step
    channels: int
    warps: int


def tactics(problem: UpdateProblem) -> list[Tactic]:
    tokens, channels = min(next_power_of_2(problem.page_size), 16), min(next_power_of_2(problem.d), 128)
    return [Tactic(tokens, channels, warps) for warps in (2, 1, 4)]


@triton.jit
def extremes(
    keys_ptr, token_stride: tl.tensor, filled: tl.tensor, live: tl.tensor, TOKENS: tl.constexpr, slots_ptr=None,
    slots_stride: tl.tensor = 0, slots: tl.tensor = 0,
):  # fmt: skip
    """Each channel's minimum and maximum over `filled` tokens. A NaN among them gives NaN, as in PyTorch.

    Tokens are consecutive, or listed at `slots_ptr`, where the first stands in for any outside [0, slots).
    """
    low, high = tl.full(live.shape, INF, tl.float32), tl.full(live.shape, -INF, tl.float32)
    nans = tl.zeros(live.shape, tl.int32)
    for first in range(0, filled, TOKENS):
        token = tl.minimum(first + tl.arange(0, TOKENS), filled - 1)  # the last valid token stands in for the rest
        if slots_ptr is not None:
            token = tl.load(slots_ptr + token.to(tl.int64) * slots_stride)
            token = tl.where((token >= 0) & (token < slots), token, tl.load(slots_ptr))
        at = keys_ptr[None, :] + token.to(tl.int64)[:, None] * token_stride
        keys = as_operand(tl.load(at, live[None, :], other=0.0), tl.float32)
        low, high = tl.minimum(low, tl.min(keys, 0)), tl.maximum(high, tl.max(keys, 0))
        nans += tl.sum((keys != keys).to(tl.int32), 0)
    return tl.where(nans > 0, float("nan"), low), tl.where(nans > 0, float("nan"), high)


@triton.jit
def touched_pages(length: tl.tensor, new_ptr, new_at: tl.tensor, new_tokens: tl.tensor, PAGE: tl.constexpr):
    """The range of a request's table that holds its new tokens."""
    new = tl.minimum(new_tokens, length) if new_ptr is None else load_clamped(new_ptr + new_at, 0, length)
    return (length - new) // PAGE, tl.where(new > 0, tl.cdiv(length, PAGE), 0)


@triton.jit(do_not_specialize=[*PAGING, "pool", "new_stride", "new_tokens", "workers"])
def _update(
    k_ptr, summaries_ptr, table_ptr, lens_ptr, new_ptr, k_strides: tl.tuple, summaries_strides: tl.tuple,
    table_stride: tl.tensor, entry_stride: tl.tensor, lens_stride: tl.tensor, capacity: tl.tensor, pool: tl.tensor,
    new_stride: tl.tensor, new_tokens: tl.tensor, workers: tl.tensor, H_KV: tl.constexpr, PAGE: tl.constexpr,
    D: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    head, worker = (program % H_KV).to(tl.int64), program // H_KV % workers
    request = (program // H_KV // workers).to(tl.int64)
    channel = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)).to(tl.int64)
    k_ptr += head * k_strides[2] + channel * k_strides[3]
    summaries_ptr += head * summaries_strides[2] + channel * summaries_strides[3]

    length = load_clamped(lens_ptr + request * lens_stride, 0, capacity)
    start, end = touched_pages(length, new_ptr, request * new_stride, new_tokens, PAGE)
    for position in range(start + worker, end, workers):
        page = tl.load(table_ptr + request * table_stride + tl.cast(position, tl.int64) * entry_stride).to(tl.int64)
        if (page >= 0) & (page < pool):
            filled = tl.minimum(length - position * PAGE, PAGE)
            low, high = extremes(k_ptr + page * k_strides[0], k_strides[1], filled, channel < D, TOKENS)
            at = summaries_ptr + page * summaries_strides[0]
            tl.store(at, low, channel < D)
            tl.store(at + summaries_strides[1], high, channel < D)


def update_pages(kernel: Any, problem: UpdateProblem, example: Any, target: str, ranges: int, **fixed: Any) -> Run:
    """For a kernel like `_update`, which writes the argument `target`. A head's channels are cut into `ranges`."""
    rows, device = problem.b * problem.h_kv, problem.device
    workers = min(problem.touched, cdiv(32 * device.processors, max(rows, 1)))
    has_new_lens = isinstance(example.new_lens, Tensor)
    launch = Launch(
        kernel, (rows * workers, ranges), k_strides=strides(example.k_cache), **paging(problem, example),
        pool=problem.pool, new_stride=example.new_lens.stride(0) if has_new_lens else 0, new_tokens=problem.new_tokens,
        workers=workers, num_stages=1, **fixed,
    )  # fmt: skip

    def run(args: Any) -> None:
        new_lens = args.new_lens if has_new_lens else None
        launch(for_kernel(args.k_cache, device), getattr(args, target), args.block_table, args.seq_lens, new_lens)

    return run


def prepare(problem: UpdateProblem, tactic: Tactic, example: UpdateArgs) -> Run:
    return update_pages(
        _update, problem, example, "summaries", cdiv(problem.d, tactic.channels),
        summaries_strides=strides(example.summaries), TOKENS=tactic.tokens, CHANNELS=tactic.channels,
        num_warps=tactic.warps,
    )  # fmt: skip
