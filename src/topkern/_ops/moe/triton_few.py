"""The MoE layer for up to 128 tokens in Triton: two products and the combine, with no sort.

A program owns some weight rows of one expert, and finds that expert's pairs by scanning the ids. Weights are the tall
side of the product and a few pairs the narrow one. Activations are brought into the range of FP8 or FP16 in the loop,
and four-bit weights are decoded there. The second product scans while the first still runs, then waits for it.
There are no barriers but those of Triton's own pipeline.

With `splits`, programs of the first product take a share of the columns each, and a further launch adds their sums in
a fixed order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from topkern._core.checks import FP8
from topkern._core.device import Device
from topkern._core.launch import Launch, cdiv, dependent, next_power_of_2
from topkern._core.memory import allocator
from topkern._core.plan import Run
from topkern._lang.basics import release_dependents, wait_for_producer
from topkern._ops.moe import operands, tiles
from topkern._ops.moe.combine import combines, prepare_combine
from topkern._ops.moe.operands import Product, down_product, gate_up_product, in_plain_chunks, padded, scale_strides
from topkern._ops.moe.problem import MoeArgs, MoeProblem, ProductProblem, in_full_range

MOST_TOKENS, MOST_PAIRS = 128, 1024
PAIRS_AT_ONCE = 16  # an expert's weights are read again for every so many of its pairs
MOST_LOAD = 12  # pairs for each expert, on average: one expert in ten then has more than PAIRS_AT_ONCE
JOINED_COLUMNS = 512


class Tile(NamedTuple):
    rows: int  # of the weights
    step: int  # columns; BLOCK if activations are quantised
    stages: int = 3
    warps: int = 4


class Tactic(NamedTuple):
    up: Tile
    down: Tile
    slots: int = PAIRS_AT_ONCE  # pairs at once; tuning files hold this name
    down_steps: int = 8  # the most for one program, if it takes several tiles
    splits: int = 1
    widen: bool = False  # FP8 weights are widened, and activations are not quantised


def why_not(problem: MoeProblem) -> str | None:
    if problem.batch_invariant:
        return "rounds at other points than the kernels for more tokens"
    if problem.tokens > MOST_TOKENS or problem.pairs > MOST_PAIRS:
        return f"takes at most {MOST_TOKENS} tokens and {MOST_PAIRS} pairs of a token and an expert"
    if problem.tokens > PAIRS_AT_ONCE and problem.pairs > MOST_LOAD * max(problem.experts, 1):
        return f"takes at most {MOST_LOAD} pairs for each expert, beyond {PAIRS_AT_ONCE} tokens"
    if problem.experts >= 2**16:
        return "takes fewer than 65536 experts"
    return None


def tile_for(problem: ProductProblem, rows: int) -> Tile:
    """A step is 128 bytes of each row; in four bits half that, in one more stage."""
    size = 4 if problem.dot_dtype == torch.float32 else problem.w_dtype.itemsize
    return Tile(rows, 128 // size, stages=2 if problem.device.is_amd else 4 if problem.packed else 3)


def tactics(problem: MoeProblem) -> list[Tactic]:
    up, down = tile_for(problem, 64), tile_for(problem, 64 if problem.packed else 128)
    default = Tactic(up, down)
    return [
        default,
        *([default._replace(slots=8, widen=True)] if problem.dot_dtype == FP8 else []),
        *(default._replace(splits=splits) for splits in (2, 4) if problem.hidden >= 2 * splits * up.step),
        Tactic(up, down._replace(rows=128 if problem.packed else 64), down_steps=4),
        Tactic(up._replace(rows=32, warps=2), down._replace(rows=64)),
        Tactic(up._replace(stages=up.stages + 1), down._replace(stages=down.stages + 1)),
    ]


@triton.jit
def _scan(ids_ptr, pairs: tl.tensor, wanted: tl.tensor, PAIRS: tl.constexpr):
    """For each pair, how many up to and including it hold the id `wanted`; and the total."""
    pair = tl.arange(0, PAIRS)
    hit = (tl.load(ids_ptr + pair, pair < pairs, other=-1) == wanted).to(tl.int32)
    return tl.cumsum(hit, 0), tl.sum(hit, 0)


@triton.jit
def _nth_hits(seen: tl.tensor, nth: tl.tensor):
    return tl.sum((seen[None, :] <= nth[:, None]).to(tl.int32), 1)


@triton.jit
def _narrow_side(x: tl.tensor, scale: tl.tensor, P: tl.constexpr):
    """[pairs, step] activations as the product's second operand, and their scale."""
    if P.quantised and x.dtype.primitive_bitwidth > P.operand.primitive_bitwidth:
        codes, own_scale = tiles.quantise(x, P.operand, P.casts_fp8)
        return codes.T, own_scale[None, :]
    else:
        return x.T, scale


@triton.jit(do_not_specialize=["pairs", "expert_offset"])
def _few_up(
    x_ptr, x_scale_ptr, w_ptr, scale_ptr, ids_ptr, alpha, beta, limit, factor_ptr, bias_ptr, out_ptr, pairs: tl.tensor,
    expert_offset: tl.tensor, x_scale_strides: tl.tuple, out_strides: tl.tuple, P: tl.constexpr, TOP_K: tl.constexpr,
    PAIRS: tl.constexpr, ROWS: tl.constexpr, AT_ONCE: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
    SPLITS: tl.constexpr,
):  # fmt: skip
    """Without ids, every pair is a token of expert 0. With SPLITS, out is FP32 [pairs, SPLITS, 2 if gated, n]."""
    release_dependents(P.dependent)
    STEPS: tl.constexpr = (P.k + STEP - 1) // STEP
    channel, expert = tl.program_id(0) * ROWS, tl.program_id(1)
    if ids_ptr is None:
        count = pairs
    else:
        seen, count = _scan(ids_ptr, pairs, tl.cast(expert_offset, tl.int64) + expert, PAIRS)
    rows, lane = tl.arange(0, ROWS)[:, None], tl.arange(0, STEP)[None, :]
    start, row = tiles.weight_rows(expert, channel, rows, P, P.gate_row, ROWS)
    w_lane = tl.arange(0, STEP // P.weights.packing)[None, :]
    w_gate = w_ptr + start + (row + tiles.weight_columns(w_lane, P))
    gate_scales = tiles.scale_rows(expert, channel, rows, P, P.gate_row, ROWS)
    up_scales = tiles.scale_rows(expert, channel, rows, P, P.up_row, ROWS)
    split = tl.program_id(2) if SPLITS > 1 else 0
    for first in range(0, count, AT_ONCE):
        pair = first + tl.arange(0, AT_ONCE)
        live = pair < count
        if ids_ptr is not None:
            pair = _nth_hits(seen, pair)
        token = tiles.as_index(pair // TOP_K, P)
        x = x_ptr + (token * P.a_stride)[:, None] + lane
        x_scales = (token * x_scale_strides[0])[None, :]
        gate, up = tl.zeros([ROWS, AT_ONCE], tl.float32), tl.zeros([ROWS, AT_ONCE], tl.float32)
        for step in tl.range(split * STEPS // SPLITS, (split + 1) * STEPS // SPLITS, num_stages=STAGES):
            column = step * STEP
            inside, x_block = tiles.within(column + lane, P.k, STEP), step // (tiles.BLOCK // STEP)
            x_scale = tiles.load_block_scale(x_scale_ptr, x_scales, x_block, x_scale_strides[1], P, live[None, :])
            narrow, factor = _narrow_side(tl.load(x + column, live[:, None] & inside, other=0.0), x_scale, P)
            w, scale = tiles.load_weights(w_gate, 0, scale_ptr, gate_scales, step, w_lane, P, STEP)
            gate = tiles.accumulate(gate, w, narrow, factor * scale, P)
            if P.gated:
                w, scale = tiles.load_weights(
                    w_gate, P.up_row - P.gate_row, scale_ptr, up_scales, step, w_lane, P, STEP
                )
                up = tiles.accumulate(up, w, narrow, factor * scale, P)
        channels, target = channel + rows, out_ptr + pair.to(tl.int64)[None, :] * out_strides[0]
        wanted = live[None, :] & tiles.within(channels, P.n, ROWS)
        if SPLITS == 1:
            result = tiles.finish(gate, up, expert, channels, alpha, beta, limit, factor_ptr, bias_ptr, P)
            tl.store(target + channels.to(tl.int64) * out_strides[1], result, wanted)
        else:
            target += split * (2 * P.n if P.gated else P.n) + channels
            tl.store(target, gate, wanted)
            if P.gated:
                tl.store(target + P.n, up, wanted)


@triton.jit(do_not_specialize=["expert_offset"])
def _join_splits(
    sums_ptr, ids_ptr, alpha, beta, limit, factor_ptr, bias_ptr, out_ptr, expert_offset: tl.tensor,
    out_strides: tl.tuple, P: tl.constexpr, EXPERTS: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    release_dependents(P.dependent)
    PART: tl.constexpr = 2 * P.n if P.gated else P.n
    pair, channel = tl.program_id(1).to(tl.int64), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    expert, wanted = 0, channel < P.n
    if ids_ptr is not None:
        expert, local = tiles.local_expert(ids_ptr, pair, True, expert_offset, EXPERTS)
        wanted &= local
    wait_for_producer(P.dependent)
    gate, up = tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.float32)
    for split in tl.static_range(SPLITS):
        sums = sums_ptr + (pair * SPLITS + split) * PART + channel
        gate += tl.load(sums, wanted, other=0.0)
        if P.gated:
            up += tl.load(sums + P.n, wanted, other=0.0)
    result = tiles.finish(gate, up, expert, channel, alpha, beta, limit, factor_ptr, bias_ptr, P)
    tl.store(out_ptr + pair * out_strides[0] + channel.to(tl.int64) * out_strides[1], result, wanted)


@triton.jit
def _store_tile(
    y, total: tl.tensor, expert: tl.tensor, channel: tl.tensor, rows: tl.tensor, live: tl.tensor, factor_ptr, bias_ptr,
    P: tl.constexpr,
):  # fmt: skip
    total = tiles.adjusted(total, expert, channel + rows, factor_ptr, bias_ptr, P, UP=0)
    tl.store(y + channel, total, live[None, :] & tiles.within(channel + rows, P.n, rows.shape[0]))


@triton.jit(do_not_specialize=["pairs", "expert_offset"])
def _few_down(
    act_ptr, w_ptr, scale_ptr, ids_ptr, factor_ptr, bias_ptr, y_ptr, pairs: tl.tensor, expert_offset: tl.tensor,
    P: tl.constexpr, PAIRS: tl.constexpr, TILES: tl.constexpr, ROWS: tl.constexpr, AT_ONCE: tl.constexpr,
    STEP: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """TILES tiles of channels in one flat loop, so that the pipeline survives a short k.

    Four-bit weights take one tile, and store it after the loop: within it, Triton 3.6 would not wait for their `wgmma`.
    """
    release_dependents(P.dependent)
    STEPS: tl.constexpr = (P.k + STEP - 1) // STEP
    expert = tl.program_id(1)
    seen, count = _scan(ids_ptr, pairs, tl.cast(expert_offset, tl.int64) + expert, PAIRS)
    rows, lane = tl.arange(0, ROWS)[:, None], tl.arange(0, STEP)[None, :]
    w_lane = tl.arange(0, STEP // P.weights.packing)[None, :]
    for first in tl.range(0, count, AT_ONCE, num_stages=1):
        nth = first + tl.arange(0, AT_ONCE)
        pair, live = _nth_hits(seen, nth), nth < count
        act = act_ptr + tiles.as_index(pair, P)[:, None] * P.a_stride + lane
        y = y_ptr + pair.to(tl.int64)[None, :] * P.n + rows
        total = tl.zeros([ROWS, AT_ONCE], tl.float32)
        wait_for_producer(P.dependent)
        for turn in tl.range(TILES * STEPS, num_stages=STAGES):
            channel, step = (tl.program_id(0) * TILES + turn // STEPS) * ROWS, turn % STEPS
            inside = tiles.within(step * STEP + lane, P.k, STEP)
            narrow, factor = _narrow_side(tl.load(act + step * STEP, live[:, None] & inside, other=0.0), 1.0, P)
            start, row = tiles.weight_rows(expert, channel, rows, P, 0, ROWS)
            pointers = w_ptr + (row + tiles.weight_columns(w_lane, P)) + start
            scales = tiles.scale_rows(expert, channel, rows, P, 0, ROWS)
            w, scale = tiles.load_weights(pointers, 0, scale_ptr, scales, step, w_lane, P, STEP)
            total = tiles.accumulate(total, w, narrow, factor * scale, P)
            if P.weights.nibble is None and step == STEPS - 1:
                _store_tile(y, total, expert, channel, rows, live, factor_ptr, bias_ptr, P)
                total = tl.zeros([ROWS, AT_ONCE], tl.float32)
        if P.weights.nibble is not None:
            _store_tile(y, total, expert, tl.program_id(0) * ROWS, rows, live, factor_ptr, bias_ptr, P)
    if tl.program_id(0) + expert == 0:  # with no local pair too: what follows takes this kernel's end for both
        wait_for_producer(P.dependent)


def _scanned(pairs: int) -> int:
    return max(next_power_of_2(pairs), 128)


def launch_up(
    product: Product, tile: Tile, at_once: int, splits: int, *, device: Device, where: torch.device, experts: int,
    pairs: int, expert_offset: int, out_strides: tuple[int, ...], **fixed: Any,
) -> Callable[..., None]:  # fmt: skip
    """The result takes the leading arguments of `_few_up`."""
    part = 2 * product.n if product.gated else product.n
    up = Launch(
        _few_up, (cdiv(product.n, tile.rows), experts, splits), pairs=pairs, expert_offset=expert_offset, P=product,
        out_strides=out_strides if splits == 1 else (splits * part, 1), PAIRS=_scanned(pairs), ROWS=tile.rows,
        AT_ONCE=at_once, STEP=tile.step, STAGES=tile.stages, SPLITS=splits, num_warps=tile.warps, **fixed,
    )  # fmt: skip
    if splits == 1:
        return up
    make_sums = allocator((pairs, splits, part), torch.float32, where)
    join = Launch(
        _join_splits, (cdiv(product.n, JOINED_COLUMNS), pairs), expert_offset=expert_offset, out_strides=out_strides,
        P=product, EXPERTS=experts, SPLITS=splits, COLUMNS=JOINED_COLUMNS, num_warps=4, **dependent(device),
    )  # fmt: skip

    def up_and_join(
        x: Any, x_scale: Any, w: Any, scale: Any, ids: Any, alpha: Any, beta: Any, limit: Any, factor: Any, bias: Any,
        out: Any,
    ) -> None:  # fmt: skip
        up(x, x_scale, w, scale, ids, alpha, beta, limit, factor, bias, sums := make_sums())
        join(sums, ids, alpha, beta, limit, factor, bias, out)

    return up_and_join


@in_plain_chunks
def prepare(problem: MoeProblem, tactic: Tactic, example: MoeArgs) -> Run:
    pairs, where, tile = problem.pairs, example.x.device, tactic.down
    dtype = problem.out_dtype if tactic.widen else problem.dot_dtype
    make_act = allocator((pairs, padded(problem.inter)), in_full_range(dtype), where)
    make_y = allocator((pairs, problem.hidden), in_full_range(dtype) if tactic.widen else problem.y_dtype, where)
    up = launch_up(
        gate_up_product(problem, example, example.x, example.x_scale, dtype), tactic.up, tactic.slots,
        tactic.splits, device=problem.device, where=where, experts=problem.experts, pairs=pairs,
        expert_offset=example.expert_offset, out_strides=(padded(problem.inter), 1),
        x_scale_strides=scale_strides(example.x_scale), TOP_K=problem.top_k,
    )  # fmt: skip
    all_tiles = cdiv(problem.hidden, tile.rows)
    most = 1 if problem.packed else max(tactic.down_steps * tile.step // problem.inter, 1)
    each = max(count for count in range(1, min(most, all_tiles) + 1) if all_tiles % count == 0)
    down = Launch(
        _few_down, (all_tiles // each, problem.experts), pairs=pairs, expert_offset=example.expert_offset,
        P=down_product(problem, example, make_act(), None, dtype), PAIRS=_scanned(pairs), TILES=each,
        ROWS=tile.rows, AT_ONCE=tactic.slots, STEP=tile.step, STAGES=tile.stages, num_warps=tile.warps,
        **dependent(problem.device),
    )  # fmt: skip
    combine = prepare_combine(problem, combines(problem)[0], example)

    def run(args: MoeArgs) -> None:
        act, y = make_act(), make_y()
        up(args.x, args.x_scale, args.w13, args.w13_scale, args.topk_ids, *operands.after_gate_up(args), act)
        down(act, args.w2, args.w2_scale, args.topk_ids, args.w2_factor, args.w2_bias, y)
        combine(args, y, None)

    return run
