"""SGLang's page scores in PyTorch, a few megabytes of summaries at a time."""

import torch

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.quest.torch_select import step_size
from topkern._ops.sglang_quest.api import ScoresArgs, ScoresProblem


def prepare(problem: ScoresProblem, tactic: NoTactic, example: ScoresArgs) -> Run:
    step = step_size(problem, 2 * problem.h_kv * problem.d)

    def run(args: ScoresArgs) -> None:
        queries, given, scores = args.queries.float().flatten(1), args.phys_pages.flatten(), args.scores.view(-1)
        pages = given.long().clamp(0, problem.pool - 1)
        valid = (pages == given) & args.page_valid[pages]
        entries = torch.arange(len(pages), device=pages.device)
        for piece in (entries[valid] if problem.device.arch == "cpu" else entries).split(step):
            q = queries[piece // problem.width]
            low, high = (x.flatten(1).index_select(0, pages[piece]) for x in (args.page_k_min, args.page_k_max))
            scores[piece] = torch.where(q >= 0, high, low).mul_(q).sum(1)
        scores.masked_fill_(~valid, -torch.inf)

    return run
