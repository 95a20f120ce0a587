"""SGLang's page summaries in PyTorch, a few megabytes of keys at a time.

On a CPU the wanted pages are picked out. Elsewhere work spans the table, so that nothing syncs.
"""

import torch
from torch import Tensor

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.quest.torch_select import step_size
from topkern._ops.quest.torch_update import write_wanted
from topkern._ops.sglang_quest.api import BoundsArgs, BoundsProblem


def prepare(problem: BoundsProblem, tactic: NoTactic, example: BoundsArgs) -> Run:
    step = step_size(problem, problem.page_size * problem.h_kv * problem.d)

    def run(args: BoundsArgs) -> None:
        filled = _filled(problem, args)
        entries = torch.arange(len(filled), device=filled.device)
        if problem.device.arch == "cpu":
            entries = entries[filled > 0]
        for first in range(0, len(entries), step):
            piece = entries[first : first + step]
            _write(problem, args, piece, filled[piece])

    return run


def _filled(problem: BoundsProblem, args: BoundsArgs) -> Tensor:
    """[b * width]: how many valid tokens each page holds, or 0 if it must be left alone."""
    rows = args.reqs.long().clamp(0, problem.requests - 1)
    slots = args.req_to_token[:, :: problem.page_size][rows]
    position = torch.arange(problem.width, device=slots.device)
    length = args.seq_lens.long().clamp(0, problem.capacity)[:, None]
    wanted = (rows == args.reqs)[:, None] & (position >= args.start_page[:, None]) & (position < args.end_page[:, None])
    wanted &= (slots >= 0) & (slots < problem.slots) & (slots // problem.page_size < problem.pool)
    return ((length - position * problem.page_size).clamp(0, problem.page_size) * wanted).flatten()


def _write(problem: BoundsProblem, args: BoundsArgs, entries: Tensor, filled: Tensor) -> None:
    entries, filled = entries[:, None], filled[:, None]
    token = torch.minimum(torch.arange(args.page_size, device=entries.device), (filled - 1).clamp_min(0))
    rows = args.reqs[entries // problem.width].clamp(0, problem.requests - 1)
    slots = args.req_to_token[rows, entries % problem.width * args.page_size + token] * (filled > 0)
    keys = args.k_buffer[torch.where((slots >= 0) & (slots < problem.slots), slots, slots[:, :1])].float()
    wanted, bounds = filled[:, 0] > 0, ((args.page_k_min, keys.amin(1)), (args.page_k_max, keys.amax(1)))
    write_wanted(wanted, (slots[:, 0] // args.page_size,), *bounds, (args.page_valid, wanted))
