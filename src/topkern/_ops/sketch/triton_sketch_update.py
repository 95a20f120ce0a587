"""Sketches in Triton.

A program owns a range of one head's channels in every `workers`-th touched page of one request, as for Quest's
summaries. It reads a page twice: for its extremes, and then for its bits. There are no barriers and no scratch.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from topkern._core.launch import cdiv, next_power_of_2
from topkern._core.memory import strides
from topkern._core.plan import Run
from topkern._lang.basics import INF, load_clamped, release_dependents
from topkern._lang.fp8 import as_operand
from topkern._ops.quest.api import UpdateProblem
from topkern._ops.quest.triton_select import PAGING
from topkern._ops.quest.triton_update import touched_pages, update_pages
from topkern._ops.sketch import layout
from topkern._ops.sketch.api import UpdateArgs

HIGHEST_LEVEL = tl.constexpr(layout.HIGHEST_LEVEL)


class Tactic(NamedTuple):
    tokens: int  # read in one step
    words: int  # of 32 channels
    warps: int


def why_not(problem: UpdateProblem) -> str | None:
    return layout.UNALIGNED if "sketch" in problem.unaligned else None


def tactics(problem: UpdateProblem) -> list[Tactic]:
    tokens, words = min(next_power_of_2(problem.page_size), 32), next_power_of_2(cdiv(problem.d, layout.WORD))
    return list(dict.fromkeys(Tactic(tokens, min(words, most), warps) for most, warps in ((2, 4), (4, 4), (1, 1))))


@triton.jit
def _load_keys(keys_ptr, token_stride: tl.tensor, token: tl.tensor, filled: tl.tensor, is_channel: tl.tensor):
    """FP32 [tokens, words, 32], NaN where there is no key."""
    live = (token < filled)[:, None, None] & is_channel[None]
    keys = tl.load(keys_ptr[None] + token.to(tl.int64)[:, None, None] * token_stride, live, other=0.0)
    return tl.where(live, as_operand(keys, tl.float32), float("nan"))


@triton.jit
def _finite_extremes(keys_ptr, token_stride: tl.tensor, filled: tl.tensor, is_channel: tl.tensor, TOKENS: tl.constexpr):
    """Each channel's least and greatest finite key. Both are 0 in a channel with none."""
    least, most = tl.full(is_channel.shape, INF, tl.float32), tl.full(is_channel.shape, -INF, tl.float32)
    for first in range(0, filled, TOKENS):
        keys = _load_keys(keys_ptr, token_stride, first + tl.arange(0, TOKENS), filled, is_channel)
        least = tl.minimum(least, tl.min(tl.where(tl.abs(keys) < INF, keys, INF), 0))
        most = tl.maximum(most, tl.max(tl.where(tl.abs(keys) < INF, keys, -INF), 0))
    return tl.where(least < INF, least, 0.0), tl.where(least < INF, most, 0.0)


@triton.jit
def _level(x: tl.tensor):
    return tl.minimum(tl.maximum(x, -HIGHEST_LEVEL), HIGHEST_LEVEL).to(tl.bfloat16)


@triton.jit(do_not_specialize=[*PAGING, "pool", "new_stride", "new_tokens", "workers"])
def _update_sketch(
    k_ptr, sketch_ptr, table_ptr, lens_ptr, new_ptr, k_strides: tl.tuple, sketch_strides: tl.tuple,
    table_stride: tl.tensor, entry_stride: tl.tensor, lens_stride: tl.tensor, capacity: tl.tensor, pool: tl.tensor,
    new_stride: tl.tensor, new_tokens: tl.tensor, workers: tl.tensor, H_KV: tl.constexpr, PAGE: tl.constexpr,
    D: tl.constexpr, TOKENS: tl.constexpr, WORDS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    release_dependents(DEPENDENT)
    USED: tl.constexpr = (D + 31) // 32
    program = tl.program_id(0)
    head, request = (program % H_KV).to(tl.int64), (program // H_KV // workers).to(tl.int64)
    word, c = tl.program_id(1) * WORDS + tl.arange(0, WORDS), tl.arange(0, 32)
    channel = word[:, None] * 32 + c[None, :]
    bit = tl.full([32], 1, tl.uint32) << (c // 4 + c % 2 * 16 + c % 4 // 2 * 8).to(tl.uint32)
    k_ptr += head * k_strides[2] + channel.to(tl.int64) * k_strides[3]

    length = load_clamped(lens_ptr + request * lens_stride, 0, capacity)
    start, end = touched_pages(length, new_ptr, request * new_stride, new_tokens, PAGE)
    for position in range(start + program // H_KV % workers, end, workers):
        page = tl.load(table_ptr + request * table_stride + tl.cast(position, tl.int64) * entry_stride).to(tl.int64)
        if (page >= 0) & (page < pool):
            keys_ptr, filled = k_ptr + page * k_strides[0], tl.minimum(length - position * PAGE, PAGE)
            own_ptr = sketch_ptr + page * sketch_strides[0] + head * sketch_strides[1]
            levels_ptr = own_ptr.to(tl.pointer_type(tl.bfloat16)) + channel
            bits_ptr = own_ptr.to(tl.pointer_type(tl.uint32)) + 32 * USED
            least, most = _finite_extremes(keys_ptr, k_strides[1], filled, channel < D, TOKENS)
            quarter, midpoint = most * 0.25 - least * 0.25, least * 0.5 + most * 0.5
            tl.store(levels_ptr, _level(least + quarter), channel < 32 * USED)
            tl.store(levels_ptr + 32 * USED, _level(most - quarter), channel < 32 * USED)
            for first in range(0, PAGE, TOKENS):
                token = first + tl.arange(0, TOKENS)
                above = _load_keys(keys_ptr, k_strides[1], token, filled, channel < D) > midpoint[None]
                at = bits_ptr + word.to(tl.int64)[None, :] * PAGE + token[:, None]
                tl.store(at, tl.sum(tl.where(above, bit, 0), 2), (token < PAGE)[:, None] & (word < USED)[None, :])
            if USED * PAGE % 4 != 0:
                spare = tl.arange(0, 4)
                tl.store(bits_ptr + USED * PAGE + spare, 0, (spare < 4 - USED * PAGE % 4) & (tl.program_id(1) == 0))


def prepare(problem: UpdateProblem, tactic: Tactic, example: UpdateArgs) -> Run:
    return update_pages(
        _update_sketch, problem, example, "sketch", cdiv(problem.d, layout.WORD * tactic.words),
        sketch_strides=strides(example.sketch)[:2], TOKENS=tactic.tokens, WORDS=tactic.words,
        DEPENDENT=problem.device.dependent_launch, num_warps=tactic.warps,
    )  # fmt: skip
