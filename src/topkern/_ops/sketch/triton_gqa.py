"""Attention over listed tokens in Triton: a pipelined loop around `quest/triton_attention.py`, which Quest shares.

A list's tiles are dealt to the splits in turn, so a list that ends in padding keeps them all busy, and its width
stays out of the bits. The launch may start in the tail of the one before, and reads nothing until that has ended.

Scratch is `d_v + 1` FP32 values for each query head and split, and there is none with one split. Queries go in waves
that keep it within 64 MiB, unless one query needs more. It does not follow the length of a list or of the cache.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from topkern._core.checks import FP8
from topkern._core.launch import Launch, cdiv
from topkern._core.memory import allocator, strides
from topkern._core.plan import Run
from topkern._fp8 import for_kernel
from topkern._lang.basics import load_scale, release_dependents, wait_for_producer
from topkern._lang.fp8 import as_operand
from topkern._lang.softmax import LOG2_E
from topkern._ops.quest import triton_attention as attention
from topkern._ops.quest.api import logit_scale
from topkern._ops.quest.triton_attention import MOST_SPLITS, fits, splits_to_fill, splitting
from topkern._ops.quest.triton_select import head_tile, load_queries, padded
from topkern._ops.sketch.gqa_api import GqaArgs, GqaProblem

SCRATCH_BYTES = 64 << 20
INVARIANT_SPLITS = 8


class Tactic(NamedTuple):
    splits: int
    tokens: int  # attended in one step
    stages: int  # of the keys and values
    warps: int = 8


def why_not(problem: GqaProblem) -> str | None:
    return None if tactics(problem) else f"d = {problem.d} and d_v = {problem.d_v} are too wide for this GPU"


def tactics(problem: GqaProblem) -> list[Tactic]:
    splits = INVARIANT_SPLITS if problem.batch_invariant else splits_to_fill(problem, problem.t, problem.n)
    shapes = [*((tokens, stages) for tokens in (128, 64, 32, 16) for stages in (3, 2)), (16, 1)]
    fitting = [Tactic(splits, *shape) for shape in shapes if fits(problem, *shape, problem.cache_dtype == FP8)]
    if not fitting:
        return []
    changes: list[dict[str, int]] = [{"warps": 4}, {"warps": 4, "tokens": min(fitting[0].tokens, 64)}]
    if not problem.batch_invariant:
        changes += [{"splits": max(splits // 2, 1)}, {"splits": min(2 * splits, MOST_SPLITS)}]
    return list(dict.fromkeys([*fitting, *(fitting[0]._replace(**change) for change in changes)]))


@triton.jit(do_not_specialize=["sink_stride", "query_stride", "list_stride", "n", "slots", "splits"])
def _attend_listed(
    q_ptr, k_ptr, v_ptr, indices_ptr, scratch_ptr, out_ptr, lse_ptr, sink_ptr, scale: tl.tensor, k_scale, v_scale,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple, out_strides: tl.tuple, sink_stride: tl.tensor,
    query_stride: tl.tensor, list_stride: tl.tensor, entry_stride: tl.tensor, n: tl.tensor, slots: tl.tensor,
    splits: tl.tensor, parts_at: tl.tensor, lses_at: tl.tensor, H_KV: tl.constexpr, PAGE: tl.constexpr,
    K_PAGE: tl.constexpr, K_TOKEN: tl.constexpr, V_PAGE: tl.constexpr, V_TOKEN: tl.constexpr, D: tl.constexpr,
    D_V: tl.constexpr, GROUP: tl.constexpr, HEADS: tl.constexpr, CHANNELS: tl.constexpr, V_CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr, PTX: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    wait_for_producer(DEPENDENT)
    release_dependents(DEPENDENT)
    TILES: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    split, tile = tl.program_id(0) % splits, tl.program_id(0) // splits
    row, member = tile // TILES, tile % TILES * HEADS + tl.arange(0, HEADS)
    query, kv_head = (row // H_KV).to(tl.int64), (row % H_KV).to(tl.int64)
    q_ptr += query * q_strides[0] + kv_head * GROUP * q_strides[1]
    q = load_queries(q_ptr, q_strides, member, tl.arange(0, CHANNELS), GROUP, D)
    k_ptr += kv_head * k_strides[0]
    v_ptr += kv_head * v_strides[0]
    indices_ptr += query * query_stride + kv_head * list_stride
    scale *= load_scale(k_scale)

    state = attention.no_tokens(HEADS, TOKENS, V_CHANNELS)
    for step in range(split, tl.cdiv(n, TOKENS), splits):
        entry = step * TOKENS + tl.arange(0, TOKENS)
        slot = tl.load(indices_ptr + entry.to(tl.int64) * entry_stride, entry < n, other=0)
        slot = slot.to(tl.uint32 if slot.dtype == tl.int32 else tl.uint64)  # one comparison, and a cheaper division
        page, offset, live = slot // PAGE, slot % PAGE, (entry < n) & (slot < slots)
        keys = attention.load_tokens(k_ptr, k_strides[1], page, offset, live, K_PAGE, K_TOKEN, D, CHANNELS)
        values = attention.load_tokens(v_ptr, v_strides[1], page, offset, live, V_PAGE, V_TOKEN, D_V, V_CHANNELS)
        keys, values = as_operand(keys, q.dtype, PTX), as_operand(values, q.dtype, PTX)
        state = attention.add_tokens(state, q, keys, values, live, scale)

    attention.finish(
        state, load_scale(v_scale), (query, kv_head * GROUP + member, member < GROUP), split, splits, scratch_ptr,
        out_ptr, lse_ptr, sink_ptr, out_strides, sink_stride, parts_at, lses_at, H_KV * GROUP, D_V,
    )  # fmt: skip


def _wave(problem: GqaProblem, splits: int) -> int:
    """Queries in one launch. A multiple of 16 keeps every wave's tensors aligned alike."""
    if splits == 1:
        return max(problem.t, 1)
    room = SCRATCH_BYTES // (4 * problem.h_kv * problem.group * splits * (problem.d_v + 1))
    return max(min(room // 16 * 16 or room, problem.t), 1)


def prepare(problem: GqaProblem, tactic: Tactic, example: GqaArgs) -> Run:
    device, splits, wave = problem.device, tactic.splits, _wave(problem, tactic.splits)
    tiles = problem.h_kv * cdiv(problem.group, head_tile(problem))  # of one query's heads
    k, v, lists = strides(example.k_cache), strides(example.v_cache), strides(example.indices)
    slots = min(problem.pool * problem.page_size, torch.iinfo(example.indices.dtype).max + 1)

    def launches(queries: int) -> tuple[Launch, Launch, int]:
        shared, merge, scratch_size = splitting(problem, example, queries, splits, splits_vary=True)
        attend = Launch(
            _attend_listed, (queries * tiles * splits,), q_strides=strides(example.q), K_PAGE=k[0],
            K_TOKEN=k[1], k_strides=k[2:], V_PAGE=v[0], V_TOKEN=v[1], v_strides=v[2:], query_stride=lists[0],
            list_stride=lists[1], entry_stride=example.indices.stride(2), n=problem.n, splits=splits,
            slots=slots, H_KV=problem.h_kv, PAGE=problem.page_size, D=problem.d,
            GROUP=problem.group, HEADS=head_tile(problem), CHANNELS=padded(problem.d), TOKENS=tactic.tokens,
            PTX=device.takes_ptx, **shared, num_warps=tactic.warps,
            num_stages=2 * tactic.stages - 1,  # the slots take half of them
        )  # fmt: skip
        return attend, merge, scratch_size

    waves = {first: launches(min(wave, problem.t - first)) for first in range(0, problem.t, wave)}
    make_scratch = allocator((max((size for *_, size in waves.values()), default=0),), torch.float32, example.q.device)
    is_fp8 = problem.cache_dtype == FP8

    def run(args: GqaArgs) -> None:
        caches, scratch = (for_kernel(args.k_cache, device), for_kernel(args.v_cache, device)), make_scratch()
        scale = logit_scale(args) * LOG2_E.value
        descales = (args.k_scale, args.v_scale) if is_fp8 else (1.0, 1.0)
        whole = args.q, args.indices, args.out, args.lse
        for first, (attend, merge, _) in waves.items():
            q, indices, out, lse = (x[first:] for x in whole) if first else whole
            attend(q, *caches, indices, scratch, out, lse, args.sink, scale, *descales)
            merge(scratch, out, lse, args.sink)

    return run
