"""The MoE layer for up to four tokens: two matrix-vector kernels in Triton.

Nothing is quantised or sorted, and no tensor core is used. Programs of the first kernel take turns over a few gate and
up rows of each local pair. A program of the second owns a few channels of one token: it loads its weights while the
first kernel still runs, then waits for it, and sums over the token's experts itself. There are no barriers.

Tiles are [groups, rows, 8] or [rows, groups, 8], so that a thread holds the same columns of every operand.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from topkern._core.launch import Launch, dependent, next_power_of_2
from topkern._core.memory import allocator
from topkern._core.plan import Run
from topkern._lang.basics import release_dependents, wait_for_producer
from topkern._lang.fp8 import as_operand
from topkern._ops.moe import operands, tiles
from topkern._ops.moe.operands import Product, down_product, gate_up_product, in_plain_chunks, scale_strides
from topkern._ops.moe.problem import MoeArgs, MoeProblem, ProductProblem, in_full_range

MOST_TOKENS, MOST_PAIRS = 4, 40
GROUP = 8
# Threads must spread over groups, not rows, or the weights pass through shared memory. Triton changed the axis that it
# gives them first.
GROUP_AXIS = tl.constexpr(int(tiles.TRITON_VERSION >= (3, 7)))


class Tile(NamedTuple):
    """What a program loads at once."""

    rows: int
    columns: int
    warps: int


class Tactic(NamedTuple):
    up: Tile
    down: Tile
    programs: int = 8  # of the first kernel, for each processor


def why_not(problem: MoeProblem) -> str | None:
    if problem.batch_invariant:
        return "sums in another order than the kernels for more tokens"
    if problem.packed:
        return "takes no four-bit weights: without tensor cores, their arithmetic would take longer than reading them"
    if problem.tokens > MOST_TOKENS or problem.pairs > MOST_PAIRS:
        return f"takes at most {MOST_TOKENS} tokens and {MOST_PAIRS} pairs of a token and an expert"
    if problem.hidden % GROUP or problem.inter % GROUP:
        return f"needs hidden and inter to be multiples of {GROUP}"
    return None


def tile_for(problem: ProductProblem, rows: int, nbytes: int, warps: int, n: int) -> Tile:
    """`nbytes` of each row. The interpreter's time goes by programs, so there a tile is as tall as n allows."""
    return Tile(math.gcd(n, 128 if problem.device.interpreted else rows), nbytes // problem.w_dtype.itemsize, warps)


def tactics(problem: MoeProblem) -> list[Tactic]:
    ups = [tile_for(problem, *sizes, problem.inter) for sizes in ((2, 8192, 4), (2, 4096, 4), (4, 8192, 8))]
    downs = [tile_for(problem, *sizes, problem.hidden) for sizes in ((8, 2048, 4), (4, 8192, 8), (4, 2048, 4))]
    if 2048 < problem.top_k * problem.inter * problem.w_dtype.itemsize <= 8192:
        downs.insert(0, downs.pop(1))
    return [*(Tactic(up, downs[0]) for up in ups), *(Tactic(ups[0], down) for down in downs[1:])]


@triton.jit
def _along(AXIS: tl.constexpr, SIZE: tl.constexpr):
    if AXIS == 0:
        return tl.arange(0, SIZE)[:, None, None]
    else:
        return tl.arange(0, SIZE)[None, :, None]


@triton.jit
def _nth_local(ids_ptr, nth: tl.tensor, expert_offset: tl.tensor, EXPERTS: tl.constexpr, PAIRS: tl.constexpr):
    """The pair and expert of the nth local pair (a scalar or a tensor), and how many pairs are local."""
    if ids_ptr is None:
        return nth, nth * 0, PAIRS
    else:
        pair, expert, count = nth * 0, nth * 0, 0
        for candidate in tl.static_range(PAIRS):
            chosen = tl.maximum(tl.load(ids_ptr + candidate), -1) - expert_offset
            local = (chosen >= 0) & (chosen < EXPERTS)
            hit = local & (nth == count)
            pair, expert = tl.where(hit, candidate, pair), tl.where(hit, chosen.to(tl.int32), expert)
            count += local.to(tl.int32)
        return pair, expert, count


@triton.jit
def _load_weights(
    w_ptr, scale_ptr, expert: tl.tensor, channel: tl.tensor, column: tl.tensor, live: tl.tensor, P: tl.constexpr,
    PANEL: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The 8 columns from each of `column`, and their scales."""
    rows, lane = _along(1 - GROUP_AXIS, ROWS), tl.arange(0, 8)[None, None, :]
    start, row = tiles.weight_rows(expert, channel, rows, P, PANEL, ROWS)
    w = w_ptr + start + tiles.weight_columns(column, P) + (row + tiles.weight_columns(lane, P))
    values = tl.load(w, live, other=0.0, eviction_policy="evict_first")
    scale_row = tiles.scale_rows(expert, channel, rows, P, PANEL, ROWS)
    block = column // P.weights.block_columns
    return values, tiles.load_block_scale(scale_ptr, scale_row, block, P.scale_column_stride, P, live)


@triton.jit
def _load_vector(ptr, live: tl.tensor, w: tl.tensor):
    """The 8 columns from each of `ptr`, laid out as the weights `w` are. A load gives 8 FP32s to two threads."""
    if w.dtype == tl.float32:
        return tl.load(ptr + tl.max_contiguous(tl.arange(0, 8), 4)[None, None, :], live, other=0.0)
    elif ptr.dtype.element_ty == tl.float32:
        ptr += tl.arange(0, 4)[None, None, :]
        halves = tl.join(tl.load(ptr, live, other=0.0), tl.load(ptr + 4, live, other=0.0))
        return halves.permute(0, 1, 3, 2).reshape(ptr.shape[0], ptr.shape[1], 8)
    else:
        return tl.load(ptr + tl.arange(0, 8)[None, None, :], live, other=0.0)


@triton.jit
def _dot_rows(w: tl.tensor, vector: tl.tensor, scale: tl.tensor, P: tl.constexpr):
    products = as_operand(w, tl.float32, P.ptx) * as_operand(vector, tl.float32, P.ptx)
    return tl.sum(tl.sum(products, 2, keep_dims=True) * scale, GROUP_AXIS, keep_dims=True)


@triton.jit(do_not_specialize=["expert_offset"])
def _vector_up(
    x_ptr, x_scale_ptr, w_ptr, scale_ptr, ids_ptr, alpha, beta, limit, factor_ptr, bias_ptr, out_ptr,
    expert_offset: tl.tensor, x_scale_strides: tl.tuple, out_strides: tl.tuple, P: tl.constexpr, EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr, PAIRS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    release_dependents(P.dependent)
    K: tl.constexpr = P.k
    TILES: tl.constexpr = P.n // ROWS
    rows = _along(1 - GROUP_AXIS, ROWS)
    _, _, local = _nth_local(ids_ptr, tl.program_id(0), expert_offset, EXPERTS, PAIRS)
    for item in range(tl.program_id(0), local * TILES, tl.num_programs(0)):
        pair, expert, _count = _nth_local(ids_ptr, tl.cast(item // TILES, tl.int32), expert_offset, EXPERTS, PAIRS)
        token, channel = tiles.as_index(pair // TOP_K, P), item % TILES * ROWS
        gate, up = tl.zeros(rows.shape, tl.float32), tl.zeros(rows.shape, tl.float32)
        for first in tl.static_range(0, K, COLUMNS):
            column = first + _along(GROUP_AXIS, COLUMNS // 8) * 8
            live = column < P.k
            w_gate, gate_scale = _load_weights(w_ptr, scale_ptr, expert, channel, column, live, P, P.gate_row, ROWS)
            if P.gated:
                w_up, up_scale = _load_weights(w_ptr, scale_ptr, expert, channel, column, live, P, P.up_row, ROWS)
            x = _load_vector(x_ptr + token * P.a_stride + column, live, w_gate)
            x_scale = tiles.load_block_scale(
                x_scale_ptr, token * x_scale_strides[0], column // tiles.BLOCK, x_scale_strides[1], P, live
            )
            gate += _dot_rows(w_gate, x, gate_scale * x_scale, P)
            if P.gated:
                up += _dot_rows(w_up, x, up_scale * x_scale, P)
        channels = channel + rows
        target = out_ptr + pair.to(tl.int64) * out_strides[0] + channels.to(tl.int64) * out_strides[1]
        tl.store(target, tiles.finish(gate, up, expert, channels, alpha, beta, limit, factor_ptr, bias_ptr, P))


@triton.jit(do_not_specialize=["expert_offset"])
def _vector_down(
    act_ptr, w_ptr, scale_ptr, ids_ptr, routing_ptr, bias_ptr, out_ptr, expert_offset: tl.tensor,
    out_strides: tl.tuple, P: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """The token's local experts, laid end to end, form one long dot product for each channel."""
    GROUPS: tl.constexpr = P.k // 8
    channel, token = tl.program_id(0) * ROWS, tl.program_id(1)
    rows = _along(1 - GROUP_AXIS, ROWS)
    ids_ptr += token * TOP_K
    _, _, local = _nth_local(ids_ptr, token, expert_offset, EXPERTS, TOP_K)
    total = tl.zeros(rows.shape, tl.float32)
    for first in tl.range(0, local * GROUPS, COLUMNS // 8, num_stages=1):
        group = first + _along(GROUP_AXIS, COLUMNS // 8)
        live, column = group < local * GROUPS, group % GROUPS * 8
        choice, expert, _count = _nth_local(ids_ptr, group // GROUPS, expert_offset, EXPERTS, TOP_K)
        pair = token * TOP_K + choice
        w, scale = _load_weights(w_ptr, scale_ptr, expert, channel, column, live, P, 0, ROWS)
        weight = tl.load(routing_ptr + pair, live, other=0.0).to(tl.float32)
        factor = scale * weight
        if bias_ptr is not None:
            bias = tl.load(bias_ptr + expert.to(tl.int64) * P.n + channel + rows, live & (column == 0), other=0.0)
            total += tl.sum(bias.to(tl.float32) * weight, GROUP_AXIS, keep_dims=True)
        wait_for_producer(P.dependent)
        act = _load_vector(act_ptr + pair * P.a_stride + column, live, w)
        total += _dot_rows(w, act, factor, P)
    wait_for_producer(P.dependent)  # with no local expert too: what follows takes this kernel's end for both
    channels = (channel + rows).to(tl.int64)
    tl.store(out_ptr + token.to(tl.int64) * out_strides[0] + channels * out_strides[1], total)


def launch_up(product: Product, tile: Tile, programs: int, pairs: int, **fixed: object) -> Launch:
    return Launch(
        _vector_up, (min(programs, pairs * product.n // tile.rows),), P=product, PAIRS=pairs, ROWS=tile.rows,
        COLUMNS=min(tile.columns, next_power_of_2(product.k)), num_warps=tile.warps, **fixed,
    )  # fmt: skip


@in_plain_chunks
def prepare(problem: MoeProblem, tactic: Tactic, example: MoeArgs) -> Run:
    make_act = allocator((problem.pairs, problem.inter), in_full_range(problem.out_dtype), example.x.device)
    routing = {"expert_offset": example.expert_offset, "EXPERTS": problem.experts, "TOP_K": problem.top_k}
    up = launch_up(
        gate_up_product(problem, example, example.x, example.x_scale, torch.float32), tactic.up,
        tactic.programs * problem.device.processors, problem.pairs, **routing,
        x_scale_strides=scale_strides(example.x_scale), out_strides=(problem.inter, 1),
    )  # fmt: skip
    down = Launch(
        _vector_down, (problem.hidden // tactic.down.rows, problem.tokens), **routing,
        out_strides=example.out.stride(), P=down_product(problem, example, make_act(), None, torch.float32),
        ROWS=tactic.down.rows, COLUMNS=tactic.down.columns, num_warps=tactic.down.warps,
        **dependent(problem.device),
    )  # fmt: skip

    def run(args: MoeArgs) -> None:
        act = make_act()
        up(args.x, args.x_scale, args.w13, args.w13_scale, args.topk_ids, *operands.after_gate_up(args), act)
        down(act, args.w2, args.w2_scale, args.topk_ids, args.topk_weights, args.w2_bias, args.out)

    return run
