"""`fp8_linear` in PyTorch, for any device."""

from topkern._core.plan import Run
from topkern._ops.moe.chunks import linear_in_chunks
from topkern._ops.moe.problem import LinearArgs, LinearProblem
from topkern._ops.moe.product import Tactic, decode, panel_tactics, project

tactics = panel_tactics


def prepare(problem: LinearProblem, tactic: Tactic, example: LinearArgs) -> Run:
    def run(args: LinearArgs) -> None:
        x = decode(args.x, args.x_scale, block_rows=1).contiguous()
        y = project(x, args.w, args.w_scale, problem.weight_format, tactic.panel_values, problem.batch_invariant)
        args.out.copy_(y if args.bias is None else y.add_(args.bias))

    return linear_in_chunks(lambda *_: run, problem, example, tactic.tokens)
