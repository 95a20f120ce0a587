"""The MoE layer for any number of tokens in Triton: sort, two grouped products, combine.

A program takes one block of an expert's rows and one tile of channels. The first product gathers its rows from x, and
applies the activation in its epilogue, where each tile of an FP8 or FP16 result gets a scale. Four-bit weights are
decoded in registers, so they are the left operand. Each launch starts in the tail of the one before and waits for it at
once. There are no barriers but those of Triton's own pipeline.

A row's sum does not depend on the rows beside it, and the default tiles do not depend on the token count.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from topkern._core.checks import FP8
from topkern._core.device import Device
from topkern._core.launch import Launch, cdiv, dependent
from topkern._core.memory import allocator
from topkern._core.plan import Run
from topkern._lang.basics import release_dependents, wait_for_producer
from topkern._ops.moe import operands, tiles
from topkern._ops.moe.combine import Combine, combines, prepare_combine
from topkern._ops.moe.operands import Product, down_product, gate_up_product, in_plain_chunks, padded, scale_strides
from topkern._ops.moe.problem import BLOCK, MoeArgs, MoeProblem, ProductProblem
from topkern._ops.moe.sorting import Sorter


class Tile(NamedTuple):
    channels: int  # of a result that gets scales, a multiple of the next step
    step: int
    stages: int
    warps: int


class Tactic(NamedTuple):
    rows: int
    up: Tile
    down: Tile
    combine: Combine


def tile_for(problem: ProductProblem, gated: bool) -> Tile:
    """For 64 rows."""
    device, stages = problem.device, 2 if problem.device.is_amd else 3
    if problem.dot_dtype == FP8:
        if device.capability == 90:
            # Two sums just fit the registers of four warps; from Triton 3.8 on, they spill at every step.
            return Tile(128, 128, 3, 8 if gated and tiles.TRITON_VERSION >= (3, 8) else 4)
        return Tile(128, 128, 3, 8 if gated or device.capability >= 100 else 4)
    if problem.dot_dtype == torch.float32:
        return Tile(32 if gated else 64, 32, 2, 4)
    return Tile(64 if gated else 128, 64, stages, 4)


def tactics(problem: MoeProblem) -> list[Tactic]:
    up, down = tile_for(problem, gated=True), tile_for(problem, gated=False)
    combine, *other_combines = combines(problem)
    return [
        Tactic(64, up, down, combine),
        Tactic(128, up._replace(warps=8), down._replace(warps=8), combine),
        Tactic(64, up._replace(warps=12 - up.warps), down._replace(stages=down.stages + 1), combine),
        Tactic(32, up, down, combine),
        Tactic(16, up._replace(stages=2), down._replace(stages=2), combine),
        *(Tactic(64, up, down, other) for other in other_combines),
    ]


@triton.jit
def _add_step(total: tl.tensor, a: tl.tensor, w: tl.tensor, scale: tl.tensor, P: tl.constexpr):
    if P.weights.nibble is None:
        return tiles.accumulate(total, a, w, scale, P)
    else:
        return tiles.accumulate(total, w, a.T, scale, P)


@triton.jit(do_not_specialize=["tokens"])
def _grouped_product(
    a_ptr, a_scale_ptr, w_ptr, scale_ptr, token_ptr, blocks_ptr, header_ptr, alpha, beta, limit, factor_ptr, bias_ptr,
    out_ptr, out_scale_ptr, tokens: tl.tensor, a_scale_strides: tl.tuple, out_strides: tl.tuple, P: tl.constexpr,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    """Without tables, the rows are `tokens` rows of expert 0. BAND blocks of rows run side by side, to share L2."""
    release_dependents(P.dependent)
    wait_for_producer(P.dependent)
    TILES: tl.constexpr = (P.n + CHANNELS - 1) // CHANNELS
    block, tile = tl.program_id(0) // (TILES * BAND) * BAND + tl.program_id(0) % BAND, tl.program_id(0) // BAND % TILES
    if block < (tl.cdiv(tokens, ROWS) if header_ptr is None else tl.load(header_ptr)):
        if header_ptr is None:
            expert, start, count = 0, block * ROWS, tokens - block * ROWS
        else:
            entry = blocks_ptr + block * 4
            expert, start, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        row, live = (start + tl.arange(0, ROWS)).to(tl.int64), tl.arange(0, ROWS) < count
        source = row if token_ptr is None else tl.load(token_ptr + row, live, other=0).to(tl.int64)
        channel, channels, lane = tile * CHANNELS, tl.arange(0, CHANNELS)[None, :], tl.arange(0, STEP)
        a, a_scales = a_ptr + source[:, None] * P.a_stride + lane[None, :], source * a_scale_strides[0]
        w_lane = tl.arange(0, STEP // P.weights.packing)
        if P.weights.nibble is None:
            w_rows, w_lane, gate = channels, w_lane[:, None], tl.zeros([ROWS, CHANNELS], tl.float32)
        else:
            w_rows, w_lane = tl.arange(0, CHANNELS)[:, None], w_lane[None, :]
            gate = tl.zeros([CHANNELS, ROWS], tl.float32)
        w_start, w_row = tiles.weight_rows(expert, channel, w_rows, P, P.gate_row, CHANNELS)
        w_gate, up = w_ptr + w_start + (w_row + tiles.weight_columns(w_lane, P)), gate
        gate_scales = tiles.scale_rows(expert, channel, w_rows, P, P.gate_row, CHANNELS)
        up_scales = tiles.scale_rows(expert, channel, w_rows, P, P.up_row, CHANNELS)
        for step in tl.range((P.k + STEP - 1) // STEP, num_stages=STAGES):
            column = step * STEP
            left = tl.load(a + column, live[:, None] & tiles.within(column + lane[None, :], P.k, STEP), other=0.0)
            factor = tiles.load_block_scale(
                a_scale_ptr, a_scales, step // (P.a_block // STEP), a_scale_strides[1], P, live
            )
            if a_scale_ptr is not None:
                factor = factor[:, None] if P.weights.nibble is None else factor[None, :]
            w, scale = tiles.load_weights(w_gate, 0, scale_ptr, gate_scales, step, w_lane, P, STEP)
            gate = _add_step(gate, left, w, factor * scale, P)
            if P.gated:
                w, scale = tiles.load_weights(
                    w_gate, P.up_row - P.gate_row, scale_ptr, up_scales, step, w_lane, P, STEP
                )
                up = _add_step(up, left, w, factor * scale, P)
        if P.weights.nibble is not None:
            gate, up = gate.T, up.T
        channels += channel
        result = tiles.finish(gate, up, expert, channels, alpha, beta, limit, factor_ptr, bias_ptr, P)
        if out_scale_ptr is not None:
            result, out_scale = tiles.quantise(result, P.operand, P.casts_fp8)
            tl.store(out_scale_ptr + row * TILES + tile, out_scale, live)
        target = out_ptr + row[:, None] * out_strides[0] + channels.to(tl.int64) * out_strides[1]
        tl.store(target, result, live[:, None] & tiles.within(channels, P.n, CHANNELS))


def launch_product(product: Product, tile: Tile, rows: int, blocks: int, device: Device, **fixed: Any) -> Launch:
    return Launch(
        _grouped_product, (blocks * cdiv(product.n, tile.channels),), P=product, ROWS=rows, CHANNELS=tile.channels,
        STEP=tile.step, STAGES=tile.stages, num_warps=tile.warps, **dependent(device), **fixed,
    )  # fmt: skip


@in_plain_chunks
def prepare(problem: MoeProblem, tactic: Tactic, example: MoeArgs) -> Run:
    pairs, where, dtype = problem.pairs, example.x.device, problem.dot_dtype
    sort = Sorter(problem, example, tactic.rows)
    make_y = allocator((pairs, problem.hidden), problem.y_dtype, where)
    make_values = allocator((pairs, padded(problem.inter)), dtype, where)
    make_scales = allocator((pairs, cdiv(problem.inter, tactic.up.channels)), torch.float32, where)

    def make_act() -> tuple[Any, ...]:
        return make_values(), make_scales() if dtype in (FP8, torch.float16) else None

    def launch(describe: Any, operand: tuple[Any, ...], block: int, tile: Tile, out_stride: int) -> Launch:
        return launch_product(
            replace(describe(problem, example, *operand, dtype), a_block=block), tile, tactic.rows,
            sort.most_blocks, problem.device, tokens=0, a_scale_strides=scale_strides(operand[1]),
            out_strides=(out_stride, 1), BAND=1,
        )  # fmt: skip

    up = launch(gate_up_product, sort.operand(example), BLOCK, tactic.up, padded(problem.inter))
    down = launch(down_product, make_act(), tactic.up.channels, tactic.down, problem.hidden)
    combine = prepare_combine(problem, tactic.combine, example)

    def run(args: MoeArgs) -> None:
        x, x_scale, row_of, token_of, *tables = sort(args)
        act, y, after_down = make_act(), make_y(), (args.w2_factor, args.w2_bias)
        up(x, x_scale, args.w13, args.w13_scale, token_of, *tables, *operands.after_gate_up(args), *act)
        down(*act, args.w2, args.w2_scale, None, *tables, *operands.NO_ACTIVATION, *after_down, y, None)
        combine(args, y, row_of)

    return run
