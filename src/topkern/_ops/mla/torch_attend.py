"""MLA in PyTorch: gather a few megabytes of rows, widen them to FP32, and fold them into a running softmax.

Scratch is one step's rows and logits, whatever the size of the call. Values are read only on a CPU, to skip what lies
past every length; elsewhere the same steps run masked, without a sync.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from topkern._core.checks import FP8
from topkern._core.launch import cdiv
from topkern._core.plan import Run
from topkern._fp8 import as_fp32, widen
from topkern._ops.cache.formats.views import read_rows
from topkern._ops.mla.problem import MlaArgs, MlaProblem, Operands


class Tactic(NamedTuple):
    keys: int  # of one group in a step
    step_bytes: int  # groups join a step while its FP32 rows and logits stay below this


def tactics(problem: MlaProblem) -> list[Tactic]:
    if problem.device.arch == "cpu":  # a step should stay in the cache
        return [Tactic(keys, 2 << 20) for keys in (1024, 512, 2048)]
    return [Tactic(keys, 128 << 20) for keys in (2048, 8192)]


def prepare(problem: MlaProblem, tactic: Tactic, example: MlaArgs) -> Run:
    # A matrix product's bits depend on its shape, so batch invariance takes groups one by one.
    group_bytes = 4 * (min(tactic.keys, problem.most_blocks(1)) + problem.rows) * (problem.d_qk + problem.rows)
    together = 1 if problem.batch_invariant else max(tactic.step_bytes // group_bytes, 1)

    def run(args: MlaArgs) -> None:
        operands = args.operands()
        for groups in _batches(problem.queries[:1] if problem.dense else problem.queries, together):
            _attend(problem, args, operands, groups, tactic.keys)

    return run


def _batches(sizes: tuple[int, ...], together: int) -> Iterator[tuple[slice, ...]]:
    """Slices that cover the one or two dimensions of the groups, with at most `together` groups in each."""
    steps = (together,) if len(sizes) == 1 else (max(together // sizes[1], 1), together)
    ranges = [[slice(i, i + step) for i in range(0, size, step)] for size, step in zip(sizes, steps, strict=True)]
    return itertools.product(*ranges)


def _attend(problem: MlaProblem, args: MlaArgs, io: Operands, groups: tuple[slice, ...], step: int) -> None:
    q = widen(io.q[groups]).reshape(-1, problem.rows, problem.d_qk)
    kv_scale = as_fp32(io.kv_scale, q)
    scale = as_fp32(io.q_scale, q) * kv_scale * args.softmax_scale
    top = q.new_full((*q.shape[:2], 1), -torch.inf)
    total, acc = torch.zeros_like(top), q.new_zeros((*q.shape[:2], problem.d_v))
    for kv, table, lengths, position in _steps(problem, io, groups, step):
        keys, valid = _gather(problem, kv, table, position, lengths)
        logits = torch.bmm(q, keys.mT).mul_(scale)
        if valid is not None:
            logits.masked_fill_(~valid[:, None], -torch.inf)
        if problem.causal:
            hidden = problem.queries[1] - 1 - torch.arange(problem.rows, device=q.device) // problem.heads
            logits.masked_fill_(position >= (lengths[:, None] - hidden)[..., None], -torch.inf)
            keys.nan_to_num_(0, 0, 0)  # a weight of zero would not hide these. The logits keep them for the other rows
        new_top = torch.maximum(top, logits.amax(2, keepdim=True))
        reference = new_top.clamp_min(-1e38)
        weights, shrink = logits.sub_(reference).exp_(), (top - reference).exp_()
        total = total * shrink + weights.sum(2, keepdim=True)
        acc = acc.mul_(shrink).baddbmm_(weights, keys[..., : problem.d_v])
        top = new_top

    lse, factor = top + total.log(), kv_scale / total
    if io.sink is not None:
        factor *= torch.sigmoid(lse - io.sink.repeat(problem.rows // problem.heads)[:, None])
    empty, unit = total == 0, math.log2(math.e) if args.base2 else 1.0
    results = (
        (io.out, acc.mul_(factor).masked_fill_(empty, 0)),
        (io.lse, (lse * unit).masked_fill_(empty, torch.inf if args.empty_is_inf else -torch.inf)),
        (io.max_logits, top * unit),
    )
    for target, result in results:
        if target is not None:
            target[groups].copy_(result.view(target[groups].shape))


def _steps(problem: MlaProblem, io: Operands, groups: tuple[slice, ...], step: int) -> Iterator[tuple[Tensor, ...]]:
    """(cache, table, lengths, positions) for each step over these groups' keys."""
    for kv, table, lengths in ((io.kv, io.table, io.lengths), (io.extra_kv, io.extra_table, io.extra_lengths)):
        if kv is None or table is None or len(kv) == 0:
            continue
        leading, table = table.shape[:-1], table[groups].flatten(0, -2)
        capacity = table.shape[1] * (problem.page_size if problem.dense else 1)
        if lengths is None:
            lengths = table.new_full((len(table),), capacity)
        else:
            lengths = (lengths if lengths.dim() == len(leading) else lengths[:, None].expand(leading))[groups].flatten()
        lengths = lengths.long().clamp_min(0)
        if kv.is_cpu:
            longest = min(int(lengths.max()), capacity)
        else:  # whole steps, so that their shape does not follow the table's width
            longest = cdiv(capacity, step) * step if problem.batch_invariant else capacity
        for start in range(0, longest, step):
            yield kv, table, lengths, torch.arange(start, min(start + step, longest), device=kv.device)


def _gather(
    problem: MlaProblem, kv: Tensor, table: Tensor, position: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor | None]:
    """FP32 keys [groups, positions, d_qk], zero where there is none, and which exist (None: all of them)."""
    kv = kv if kv.dim() == 3 else kv[:, None]
    pages, page_size, _ = kv.shape
    column = position // page_size if problem.dense else position
    entry = table.index_select(1, column.clamp_max(table.shape[1] - 1)).long()
    valid = (position < lengths[:, None]) & (column < table.shape[1])
    valid &= (entry >= 0) & (entry < (pages if problem.dense else pages * page_size))
    slot = (entry * page_size + position % page_size if problem.dense else entry) * valid
    stored = kv.view(torch.uint8) if kv.dtype == FP8 else kv
    if problem.packing:
        rows = read_rows(problem.packing, kv, slot // page_size, slot % page_size)
    elif page_size == 1 or kv.stride(0) == page_size * kv.stride(1):
        rows = widen(stored.flatten(0, 1).index_select(0, slot.flatten()).view(kv.dtype)).view(*slot.shape, -1)
    else:
        rows = widen(stored[slot // page_size, slot % page_size].view(kv.dtype))
    if kv.is_cpu and valid.all():
        return rows, None
    return rows.masked_fill_(~valid[..., None], 0), valid
