"""`fp8_linear` in Triton: the first product of one of the MoE kernels, with one expert and no gate.

One token takes the matrix-vector product, and up to 64 the few-token one, split over k until the GPU is full. More
take the grouped product, after a launch that quantises x.
"""

from typing import Any, NamedTuple

from topkern._core.checks import FP8
from topkern._core.launch import cdiv, next_power_of_2, previous_power_of_2
from topkern._core.plan import Run
from topkern._ops.moe import triton_few, triton_gemv, triton_grouped
from topkern._ops.moe.operands import in_plain_chunks, linear_product, scale_strides
from topkern._ops.moe.problem import LinearArgs, LinearProblem
from topkern._ops.moe.sorting import prepare_quantiser, room_for_codes

FEW_TOKENS = 64
MOST_SPLITS, LEAST_STEPS = 8, 4
BAND = 8


class Tactic(NamedTuple):
    product: str  # "vector", "few" or "grouped"
    tile: Any  # that kernel's Tile
    tokens: int  # multiplied at once
    splits: int = 1


def why_not(problem: LinearProblem) -> str | None:
    return None if problem.weight_format.is_scaled else "takes FP8 weights only"


def _few_tactics(problem: LinearProblem) -> list[Tactic]:
    tile = triton_few.tile_for(problem, 64)
    to_fill = 2 * problem.device.processors // max(cdiv(problem.n, tile.rows), 1)
    splits = previous_power_of_2(min(to_fill, problem.k // (LEAST_STEPS * tile.step), MOST_SPLITS))
    counts = dict.fromkeys((splits, 1, min(2 * splits, MOST_SPLITS)))
    return [Tactic("few", tile, max(next_power_of_2(problem.tokens), 16), count) for count in counts]


def tactics(problem: LinearProblem) -> list[Tactic]:
    tile = triton_grouped.tile_for(problem, gated=False)
    found = [Tactic("grouped", tile, 64), Tactic("grouped", tile._replace(warps=8), 128)]
    if problem.batch_invariant or problem.tokens > FEW_TOKENS:
        return found
    found = _few_tactics(problem) + found[:1]
    if problem.tokens == 1 and problem.k % triton_gemv.GROUP == 0:
        tiles = (triton_gemv.tile_for(problem, *sizes, problem.n) for sizes in ((4, 8192, 4), (8, 2048, 4)))
        found = [Tactic("vector", tile, 1) for tile in tiles] + found
    return found


def _grouped(problem: LinearProblem, tactic: Tactic, example: LinearArgs) -> Run:
    make_codes = room_for_codes(problem.tokens, problem.k, example.x.device)
    quantise = prepare_quantiser(problem, example.x) if problem.dot_dtype == FP8 != problem.x_dtype else None
    a, a_scale = make_codes() if quantise else (example.x, example.x_scale)
    multiply = triton_grouped.launch_product(
        linear_product(problem, example, a, a_scale), tactic.tile, tactic.tokens,
        cdiv(problem.tokens, tactic.tokens * BAND) * BAND, problem.device, tokens=problem.tokens,
        a_scale_strides=scale_strides(a_scale), out_strides=example.out.stride(), BAND=BAND,
    )  # fmt: skip
    token_of = blocks = header = alpha = beta = limit = factor = out_scale = None  # only experts have these

    def run(args: LinearArgs) -> None:
        x, x_scale, w, w_scale, bias = args.x, args.x_scale, args.w, args.w_scale, args.bias
        if quantise is not None:
            x, x_scale = make_codes()
            quantise(args.x, x, x_scale)
        multiply(
            x, x_scale, w, w_scale, token_of, blocks, header, alpha, beta, limit, factor, bias, args.out, out_scale
        )

    return run


@in_plain_chunks
def prepare(problem: LinearProblem, tactic: Tactic, example: LinearArgs) -> Run:
    if tactic.product == "grouped":
        return _grouped(problem, tactic, example)
    product, device = linear_product(problem, example, example.x, example.x_scale), problem.device
    fixed: dict[str, Any] = {
        "pairs": problem.tokens, "expert_offset": 0, "x_scale_strides": scale_strides(example.x_scale),
        "out_strides": example.out.stride(), "TOP_K": 1,
    }  # fmt: skip
    multiply: Any
    if tactic.product == "vector":
        multiply = triton_gemv.launch_up(product, tactic.tile, 8 * device.processors, EXPERTS=1, **fixed)
    else:
        multiply = triton_few.launch_up(
            product, tactic.tile, tactic.tokens, tactic.splits, device=device, where=example.x.device, experts=1,
            **fixed,
        )  # fmt: skip
    ids = alpha = beta = limit = factor = None  # only experts have these

    def run(args: LinearArgs) -> None:
        multiply(args.x, args.x_scale, args.w, args.w_scale, ids, alpha, beta, limit, factor, args.bias, args.out)

    return run
