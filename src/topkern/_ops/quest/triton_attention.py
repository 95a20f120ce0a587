"""Grouped-query attention in Triton, for `quest_decode` and `sparse_gqa`, which differ in how they find their tokens.

A program owns one KV head's query heads, or a tile of them, and one split of the tokens. It starts from `no_tokens`,
calls `add_tokens` for each tile, and ends with `finish`. Several splits leave their parts in FP32 scratch for one more
launch to merge. There are no barriers.
"""

from typing import Any

import triton
import triton.language as tl

from topkern._core.launch import Launch, cdiv, dependent, next_power_of_2, previous_power_of_2
from topkern._core.memory import strides
from topkern._lang.basics import wait_for_producer
from topkern._lang.softmax import FLOOR, LN_2, NEG_INF, merge_parts, sink_share
from topkern._ops.quest.api import DecodeArgs, DecodeProblem
from topkern._ops.quest.triton_select import SPARE_BYTES, head_tile, padded
from topkern._ops.sketch.gqa_api import GqaArgs, GqaProblem

MOST_SPLITS = 16


def fits(problem: DecodeProblem | GqaProblem, tokens: int, stages: int, is_fp8: bool = False) -> bool:
    """Whether the tiles fit shared memory. FP8 tiles wait as bytes, and one passes through again once decoded."""
    d, d_v, heads = padded(problem.d), padded(problem.d_v), head_tile(problem)
    size, waiting = problem.dtype.itemsize, max(stages - 1, 1)
    tiles = (waiting + size if is_fp8 else waiting * size) * tokens * (d + d_v)
    return tiles + heads * (d + tokens) * size + SPARE_BYTES <= problem.device.shared_bytes


def splits_to_fill(problem: DecodeProblem | GqaProblem, queries: int, tokens: int) -> int:
    """As many splits as give each processor a program, while each has 128 of a query's tokens."""
    programs = max(queries, 1) * problem.h_kv * cdiv(problem.group, head_tile(problem))
    return previous_power_of_2(min(problem.device.processors // programs, tokens // 128, MOST_SPLITS))


@triton.jit
def load_tokens(
    cache_ptr, channel_stride: tl.tensor, page: tl.tensor, offset: tl.tensor, live: tl.tensor,
    PAGE_STRIDE: tl.constexpr, TOKEN_STRIDE: tl.constexpr, D: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Load a tile of keys or values. Two strides are constants, which shortens the attending loop."""
    channel = tl.arange(0, CHANNELS).to(tl.int64)
    within_page = cache_ptr + offset.to(tl.int64)[:, None] * TOKEN_STRIDE + channel[None, :] * channel_stride
    at = within_page + page.to(tl.int64)[:, None] * PAGE_STRIDE
    return tl.load(at, live[:, None] & (channel < D)[None, :], other=0.0)


@triton.jit
def no_tokens(HEADS: tl.constexpr, TOKENS: tl.constexpr, V_CHANNELS: tl.constexpr):
    """The largest logits, the weights' totals and the weighted values. Totals are summed across threads at the end."""
    top = tl.full([HEADS], FLOOR, tl.float32)
    return top, tl.zeros([HEADS, TOKENS], tl.float32), tl.zeros([HEADS, V_CHANNELS], tl.float32)


@triton.jit
def add_tokens(state: tl.tuple, q: tl.tensor, keys: tl.tensor, values: tl.tensor, live: tl.tensor, scale: tl.tensor):
    """`scale` gives logits to base 2. A tile with no live token leaves every bit of the state as it was."""
    top, total, acc = state
    logits = tl.where(live[None, :], tl.dot(q, tl.trans(keys), input_precision="ieee") * scale, NEG_INF)
    new_top = tl.maximum(top, tl.max(logits, 1))
    shrink, weights = tl.exp2(top - new_top)[:, None], tl.exp2(logits - new_top[:, None])
    total = total * shrink + weights
    return new_top, total, tl.dot(weights.to(values.dtype), values, acc * shrink, input_precision="ieee")


@triton.jit
def _store_heads(
    out_ptr, lse_ptr, sink_ptr, out_strides: tl.tuple, sink_stride: tl.tensor, heads: tl.tuple, out: tl.tensor,
    lse: tl.tensor, H_Q: tl.constexpr, D_V: tl.constexpr,
):  # fmt: skip
    """The final results of some heads: out [heads, channels] and lse [heads]."""
    request, head, is_head = heads
    if sink_ptr is not None:
        out *= sink_share(lse, tl.load(sink_ptr + head * sink_stride, is_head, other=0.0))[:, None]
    channel = tl.arange(0, out.shape[1]).to(tl.int64)
    at = out_ptr + request * out_strides[0] + head[:, None] * out_strides[1] + channel[None, :] * out_strides[2]
    tl.store(at, out, is_head[:, None] & (channel < D_V)[None, :])
    tl.store(lse_ptr + request * H_Q + head, lse, is_head)


@triton.jit
def finish(
    state: tl.tuple, v_scale: tl.tensor, heads: tl.tuple, split: tl.tensor, splits: tl.tensor, scratch_ptr, out_ptr,
    lse_ptr, sink_ptr, out_strides: tl.tuple, sink_stride: tl.tensor, parts_at: tl.tensor, lses_at: tl.tensor,
    H_Q: tl.constexpr, D_V: tl.constexpr,
):  # fmt: skip
    """Write the results, or one split's part. `heads` is (the request, its query heads, which of those exist)."""
    top, total, acc = state
    norm = tl.sum(total, 1)
    out, lse = acc * tl.where(norm == 0, 0.0, 1 / norm * v_scale)[:, None], (top + tl.log2(norm)) * LN_2
    if splits == 1:
        _store_heads(out_ptr, lse_ptr, sink_ptr, out_strides, sink_stride, heads, out, lse, H_Q, D_V)
    else:
        request, head, is_head = heads
        part, channel = (request * H_Q + head) * splits + split, tl.arange(0, out.shape[1])
        at = scratch_ptr + parts_at + part[:, None] * D_V + channel[None, :]
        tl.store(at, out, is_head[:, None] & (channel < D_V)[None, :])
        tl.store(scratch_ptr + lses_at + part, lse, is_head)


@triton.jit(do_not_specialize=["sink_stride", "splits"])
def _merge(
    scratch_ptr, out_ptr, lse_ptr, sink_ptr, out_strides: tl.tuple, sink_stride: tl.tensor, parts_at: tl.tensor,
    lses_at: tl.tensor, splits: tl.tensor, H_Q: tl.constexpr, D_V: tl.constexpr, V_CHANNELS: tl.constexpr,
    SPLITS: tl.constexpr, PARTS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    program, channel = tl.program_id(0), tl.arange(0, V_CHANNELS)
    count = SPLITS if splits is None else splits
    first = program.to(tl.int64) * count
    wait_for_producer(DEPENDENT)
    values_ptr = scratch_ptr + parts_at + first * D_V + channel
    out, lse = merge_parts(values_ptr, scratch_ptr + lses_at + first, count, D_V, 1, channel < D_V, PARTS)
    head = tl.full([1], program % H_Q, tl.int64)
    heads = (program // H_Q).to(tl.int64), head, head >= 0
    _store_heads(out_ptr, lse_ptr, sink_ptr, out_strides, sink_stride, heads, out[None, :], lse[None], H_Q, D_V)


def splitting(
    problem: DecodeProblem | GqaProblem, example: DecodeArgs | GqaArgs, requests: int, splits: int,
    lses_at: int = 0, splits_vary: bool = False,
) -> tuple[dict[str, Any], Launch, int]:  # fmt: skip
    """An attending kernel's arguments for `finish`, `merge(scratch, out, lse, sink)`, and the size of the scratch.

    From element `lses_at` on it holds the splits' lses, then their values. With `splits_vary`, one compiled merge
    serves any number of splits. Otherwise that is a constant.
    """
    h_q = problem.h_kv * problem.group
    parts = requests * h_q * splits if splits > 1 else 0
    parts_at = lses_at + cdiv(parts, 16) * 16
    shared = {
        "out_strides": strides(example.out), "sink_stride": 0 if example.sink is None else example.sink.stride(0),
        "parts_at": parts_at, "lses_at": lses_at, "D_V": problem.d_v, "V_CHANNELS": padded(problem.d_v),
        "DEPENDENT": problem.device.dependent_launch, **dependent(problem.device),
    }  # fmt: skip
    most = MOST_SPLITS if splits_vary else splits
    counts = {"splits": splits if splits_vary else None, "SPLITS": most, "PARTS": next_power_of_2(most)}
    merge = Launch(_merge, (parts // splits,), H_Q=h_q, **counts, **shared, num_warps=1)
    return shared, merge, parts_at + parts * problem.d_v
