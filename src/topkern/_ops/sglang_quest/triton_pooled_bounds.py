"""SGLang's page summaries in Triton.

A program owns a range of one head's channels in every `workers`-th wanted page of one request. There are no barriers.
"""

import torch
import triton
import triton.language as tl

from topkern._core.dispatch import NoTactic
from topkern._core.launch import Launch, cdiv, next_power_of_2
from topkern._core.memory import strides
from topkern._core.plan import Run
from topkern._fp8 import for_kernel
from topkern._lang.basics import load_clamped
from topkern._ops.quest.triton_update import extremes
from topkern._ops.sglang_quest.api import BoundsArgs, BoundsProblem


@triton.jit(do_not_specialize=["requests", "capacity", "slots", "pool", "workers"])
def _bounds(
    k_ptr, table_ptr, reqs_ptr, lens_ptr, start_ptr, end_ptr, min_ptr, max_ptr, valid_ptr, k_strides: tl.tuple,
    table_strides: tl.tuple, requests: tl.tensor, capacity: tl.tensor, slots: tl.tensor, pool: tl.tensor,
    workers: tl.tensor, H_KV: tl.constexpr, PAGE: tl.constexpr, D: tl.constexpr, TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    head, worker, i = (program % H_KV).to(tl.int64), program // H_KV % workers, program // H_KV // workers
    channel = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)).to(tl.int64)
    k_ptr += head * k_strides[1] + channel * k_strides[2]

    row, length = tl.load(reqs_ptr + i).to(tl.int64), load_clamped(lens_ptr + i, 0, capacity)
    pages = tl.where((row >= 0) & (row < requests), tl.cdiv(length, PAGE), 0)
    for position in range(load_clamped(start_ptr + i, 0, pages) + worker, load_clamped(end_ptr + i, 0, pages), workers):
        slots_ptr = table_ptr + row * table_strides[0] + tl.cast(position, tl.int64) * PAGE * table_strides[1]
        slot = tl.load(slots_ptr).to(tl.int64)
        filled, page = tl.minimum(length - position * PAGE, PAGE), slot // PAGE
        if (slot >= 0) & (slot < slots) & (page < pool):
            low, high = extremes(k_ptr, k_strides[0], filled, channel < D, TOKENS, slots_ptr, table_strides[1], slots)
            at = (page * H_KV + head) * D + channel
            tl.store(min_ptr + at, low, channel < D)
            tl.store(max_ptr + at, high, channel < D)
            tl.store(valid_ptr + page, 1, (head == 0) & (tl.program_id(1) == 0))


def prepare(problem: BoundsProblem, tactic: NoTactic, example: BoundsArgs) -> Run:
    rows, channels = problem.b * problem.h_kv, min(next_power_of_2(problem.d), 128)
    workers = min(problem.width, cdiv(32 * problem.device.processors, max(rows, 1)))
    launch = Launch(
        _bounds, (rows * workers, cdiv(problem.d, channels)), k_strides=strides(example.k_buffer),
        table_strides=strides(example.req_to_token), requests=problem.requests, capacity=problem.capacity,
        slots=problem.slots, pool=problem.pool, workers=workers, H_KV=problem.h_kv, PAGE=problem.page_size, D=problem.d,
        TOKENS=min(next_power_of_2(problem.page_size), 16), CHANNELS=channels, num_warps=2, num_stages=1,
    )  # fmt: skip

    def run(args: BoundsArgs) -> None:
        each = (x.contiguous() for x in (args.reqs, args.seq_lens, args.start_page, args.end_page))
        keys, valid = for_kernel(args.k_buffer, problem.device), args.page_valid.view(torch.uint8)
        launch(keys, args.req_to_token, *each, args.page_k_min, args.page_k_max, valid)

    return run
