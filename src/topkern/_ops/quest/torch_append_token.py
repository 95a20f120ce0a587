"""`_append_token` in PyTorch. Scratch is a few copies of the new tokens."""

from torch import Tensor

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.quest.append_api import AppendTokenArgs, AppendTokenProblem
from topkern._ops.quest.torch_update import write_wanted
from topkern._ops.rotary.torch_rotary import rotate


def prepare(problem: AppendTokenProblem, tactic: NoTactic, example: AppendTokenArgs) -> Run:
    def run(args: AppendTokenArgs) -> None:
        q, k = (x.unflatten(2, (-1, problem.d)) for x in (args.q, args.k))
        if args.cos is not None and args.sin is not None:
            q, k = rotate(q, args.cos, args.sin), rotate(k, args.cos, args.sin)
        q, k = q[:, 0], k[:, 0]
        if problem.width and problem.pool:
            _store(problem, args, k, args.v.reshape(problem.b, problem.h_kv, problem.d_v))
        args.seq_lens.clamp_(0, problem.capacity).add_(1).clamp_(max=problem.capacity)
        args.rotated.copy_(q)

    return run


def _store(problem: AppendTokenProblem, args: AppendTokenArgs, k: Tensor, v: Tensor) -> None:
    places = args.seq_lens.long().clamp(0, problem.capacity - 1)
    pages = args.block_table.gather(1, places[:, None] // problem.page_size)[:, 0].long()
    wanted = (args.seq_lens < problem.capacity) & (pages >= 0) & (pages < problem.pool)
    write_wanted(wanted, (pages, places % problem.page_size), (args.k_cache, k), (args.v_cache, v))
