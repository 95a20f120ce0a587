"""The FP8 MoE layer on Hopper: sort, a persistent grouped product in Gluon twice, combine.

A tile is up to 128 rows of one expert by two panels of 128 weight rows. One warpgroup claims tiles from a counter and
fills a ring: weights by TMA, rows and scales by cp.async, and with a tile's first step the notes that describe it. Two
more take 64 rows each, and add every 128 columns' product in FP32. In the second product they share a tile of up to 64
rows by panels instead.

    full[stage]   the producer's one `expect` with the TMA's bytes, and the copies of each of its 128 threads
    empty[stage]  each consumer, once its products have read the stage

With `overlap`, the second product starts on each processor as the first leaves it. The first counts finished tiles for
each block of rows; the second waits for the whole of the first only on meeting an unfinished block, and at its end.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from topkern._core.checks import FP8
from topkern._core.launch import Launch, cdiv, dependent
from topkern._core.memory import allocator, span, strides
from topkern._core.plan import Run
from topkern._lang.hopper import Describer, make_barriers
from topkern._ops.moe import operands
from topkern._ops.moe.combine import Combine, combines, prepare_combine
from topkern._ops.moe.formats import BLOCK_FP8
from topkern._ops.moe.hopper_roles import Schedule, consume, produce
from topkern._ops.moe.operands import Product, down_product, gate_up_product, in_plain_chunks, padded, scale_strides
from topkern._ops.moe.problem import BLOCK, MoeArgs, MoeProblem
from topkern._ops.moe.sorting import Sorter

FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
OPERAND = gl.constexpr(gl.NVMMASharedLayout(128, 8))
STAGING = gl.NVMMASharedLayout(128, 16, rank=3)
SLACK = 64  # rows before y's first, for the box of a short store to start in


class Tactic(NamedTuple):
    pairs: bool  # of stages; see `two_stages`
    combine: Combine
    overlap: bool = True
    run_steps: int = 8  # the most that the second product claims at once, if that is several tiles
    stages: int = 4
    registers: int = 224  # of a consumer; with more, the producer spills
    fenced: bool = True  # else wgmma reads copied rows with no proxy fence, which the PTX manual does not allow


def why_not(problem: MoeProblem) -> str | None:
    if problem.weight_format != BLOCK_FP8 or problem.dot_dtype != FP8:  # a panel's step is one block of weights
        return "takes FP8 weights, and a 16-bit or FP8 x"
    if problem.has_bias or problem.interleaved:
        return "takes neither biases nor interleaved rows"
    if problem.hidden % 16 or problem.inter % 16:
        return "needs hidden and inter to be multiples of 16"
    if problem.hidden * problem.inter and ({"w13", "w2"} & set(problem.unaligned) or not problem.whole_rows):
        return "needs the weights' rows contiguous, 16-byte aligned, and a whole number of rows between experts"
    return None


def tactics(problem: MoeProblem) -> list[Tactic]:
    combine, *other_combines = combines(problem)
    default = Tactic(problem.tokens <= 2048, combine)
    changes: list[dict[str, Any]] = [
        {"pairs": not default.pairs}, {"overlap": False}, {"run_steps": 1}, {"run_steps": 16}, {"fenced": False},
        {"fenced": False, "registers": 216},
        *({"combine": other} for other in other_combines),
    ]  # fmt: skip
    return [default, *(default._replace(**change) for change in changes)]


@gluon.jit
def _grouped_product(
    a_ptr, a_scale_ptr, w_desc, w_scale_ptr, token_ptr, blocks_ptr, header_ptr, alpha, beta, limit, out,
    out_scale_ptr, a_scale_strides: gl.tuple, P: gl.constexpr, S: gl.constexpr, POST_EXPERT: gl.constexpr,
):  # fmt: skip
    ring = (
        gl.allocate_shared_memory(gl.float8e4nv, [S.stages, 128, 128], OPERAND),
        gl.allocate_shared_memory(gl.float8e4nv, [2 * S.stages, 128, 128], OPERAND),
        gl.allocate_shared_memory(gl.float32, [S.stages, 128], FLAT),
        gl.allocate_shared_memory(gl.float32, [S.stages, S.scales], FLAT),
        gl.allocate_shared_memory(gl.int32, [4 * S.stages, 1], FLAT),  # row count, first row, tile and expert
        make_barriers(S.stages, 129, 129),
        make_barriers(S.stages, 2, 2),
    )
    if P.gated or not S.overlap:
        gdc_wait()
    gdc_launch_dependents()  # after the wait: the second product reads the tables without one
    (last,) = gl.warp_specialize(
        [
            (produce, (ring, w_desc, a_ptr, a_scale_ptr, w_scale_ptr, token_ptr, blocks_ptr, header_ptr,
                       a_scale_strides, P, S, POST_EXPERT)),
            (consume, (ring, out, out_scale_ptr, alpha, beta, limit, gl.constexpr(0), P, S, POST_EXPERT)),
            (consume, (ring, out, out_scale_ptr, alpha, beta, limit, gl.constexpr(1), P, S, POST_EXPERT)),
        ],
        [4, 4],
        [S.registers, S.registers],
    )  # fmt: skip
    if S.overlap:
        if not P.gated:
            gdc_wait()
        elif last >= 0:
            gl.atomic_add(blocks_ptr + last * 4 + 3, 1, sem="release")


class _Weights:
    """All experts as one matrix, in which a blocked layout's runs of columns lie one below the other."""

    def __init__(self, w: Tensor) -> None:
        *outer, stride, _ = strides(w)
        self.expert_rows, self.step_rows = outer[0] // stride, outer[1] // stride if w.dim() == 4 else 0
        rows = (span(w) - w.shape[-1]) // stride + 1
        self.describe = Describer([rows, w.shape[-1]], [stride, 1], [BLOCK, BLOCK], OPERAND.value)


def _act_scale_stride(problem: MoeProblem) -> int:
    """A row's scales fill whole 32-byte sectors, so that L1 never holds a part of an unfinished row."""
    return cdiv(problem.inter, 8 * BLOCK) * 8


def _launch(problem: MoeProblem, tactic: Tactic, product: Product, w: _Weights, scale: Tensor, a_scale: Any) -> Launch:
    steps, tiles = cdiv(product.k, BLOCK), cdiv(product.n, BLOCK if product.gated else 2 * BLOCK)
    longest_run = 1 if product.gated else max(tactic.run_steps // steps, 1)
    schedule = Schedule(
        stages=tactic.stages, steps=steps, tiles=tiles, two_stages=tactic.pairs, registers=tactic.registers,
        fenced=tactic.fenced,
        run=max(run for run in range(1, longest_run + 1) if tiles % run == 0),
        # A tile is counted when the ring has turned once within the next.
        overlap=tactic.overlap and cdiv(problem.hidden, BLOCK) > tactic.stages,
        expert_rows=w.expert_rows, step_rows=w.step_rows, scales=4 if product.gated and product.n % BLOCK else 2,
        act_scale_stride=_act_scale_stride(problem),
    )  # fmt: skip
    return Launch(
        _grouped_product, (problem.device.processors,), a_scale_strides=scale_strides(a_scale),
        P=replace(product, needs_int64=product.needs_int64 or span(scale) >= scale.itemsize * 2**31), S=schedule,
        POST_EXPERT=product.gated and bool(problem.per_expert), num_warps=4, maxnreg=168, **dependent(problem.device),
    )  # fmt: skip


@in_plain_chunks
def prepare(problem: MoeProblem, tactic: Tactic, example: MoeArgs) -> Run:
    pairs, hidden, where = problem.pairs, problem.hidden, example.x.device
    assert example.w13_scale is not None and example.w2_scale is not None
    sort, w13, w2 = Sorter(problem, example, BLOCK), _Weights(example.w13), _Weights(example.w2)
    make_act = allocator((pairs, padded(problem.inter)), FP8, where)
    make_act_scale = allocator((pairs, _act_scale_stride(problem)), torch.float32, where)
    make_y = allocator((SLACK + pairs, hidden), torch.bfloat16, where)
    x, x_scale = sort.operand(example)
    act, act_scale = make_act(), make_act_scale()
    up = _launch(problem, tactic, gate_up_product(problem, example, x, x_scale, FP8), w13, example.w13_scale, x_scale)
    down = _launch(
        problem, tactic, down_product(problem, example, act, act_scale, FP8), w2, example.w2_scale, act_scale
    )
    combine = prepare_combine(problem, tactic.combine, example, SLACK)
    # Element (i, j) is row i + j of y, so a box at (start + count, 64 - count) begins at row 64 + start.
    describe_y = Describer([pairs + 1, SLACK, hidden], [hidden, hidden, 1], [1, SLACK, BLOCK], STAGING)

    def run(args: MoeArgs) -> None:
        x, x_scale, row_of, *tables = sort(args)
        act, act_scale, y = make_act(), make_act_scale(), make_y()
        up(x, x_scale, w13.describe(args.w13), args.w13_scale, *tables, *operands.activation_of(args), act, act_scale)
        down(act, act_scale, w2.describe(args.w2), args.w2_scale, *tables, *operands.NO_ACTIVATION, describe_y(y), None)
        combine(args, y, row_of)

    return run
