"""`fp8_linear` in PyTorch, for any device."""

from typing import NamedTuple

from topkern._core.plan import Run
from topkern._ops.moe.chunks import linear_in_chunks
from topkern._ops.moe.problem import CHUNK_TOKENS, LinearArgs, LinearProblem
from topkern._ops.moe.product import decode, project


class Tactic(NamedTuple):
    panel_values: int  # weights decoded at once
    tokens: int = CHUNK_TOKENS


def tactics(problem: LinearProblem) -> list[Tactic]:
    sizes = (1 << 19, 1 << 17, 1 << 21) if problem.device.arch == "cpu" else (1 << 24, 1 << 22)
    return [Tactic(size) for size in sizes]


def prepare(problem: LinearProblem, tactic: Tactic, example: LinearArgs) -> Run:
    def run(args: LinearArgs) -> None:
        x = decode(args.x, args.x_scale, block_rows=1).contiguous()
        y = project(x, args.w, args.w_scale, problem.weight_format, tactic.panel_values, problem.batch_invariant)
        args.out.copy_(y if args.bias is None else y.add_(args.bias))

    return linear_in_chunks(lambda *_: run, problem, example, tactic.tokens)
