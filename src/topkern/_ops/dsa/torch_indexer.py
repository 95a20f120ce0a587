"""The indexer in PyTorch. A block of queries meets the keys span by span, and carries its best so far along.

Scores are summed in FP64 and rounded once. PyTorch's FP32 products round by shape and by place, so equal keys would
not tie, and the choice would change with the batch and with `scratch_bytes`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from topkern._core.checks import FP8
from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._fp8 import widen
from topkern._ops.cache.formats.views import field_views, typed
from topkern._ops.cache.index_format import index_format
from topkern._ops.dsa.problem import IndexerArgs, IndexerProblem, Operands
from topkern._ops.topk.torch_topk import best_columns

RANKING_BYTES = 56  # for each score that is ranked, with its position
LOGITS_SCRATCH = 128 << 20
CPU_ROWS, DEVICE_ROWS = 16, 256
CPU_TILE_BYTES = 4 << 20  # stays in cache
MOST_SPAN = 1 << 16


class Blocking(NamedTuple):
    requests: int  # of a block
    queries: int  # of each request in a block
    tile: int  # keys scored at once
    span: int  # keys ranked at once


def _blocking(problem: IndexerProblem) -> Blocking:
    """Half the scratch is for the queries and the ranking, and half for a tile of keys and its products."""
    on_cpu, half = problem.device.arch == "cpu", (problem.scratch_bytes or LOGITS_SCRATCH) // 2
    kept, query_bytes = min(problem.topk or 0, problem.n), 16 * problem.heads * (problem.d + 1)
    key_bytes, product_bytes = 16 * problem.d + 64, 8 * problem.heads + 32
    rows = min(
        CPU_ROWS if on_cpu else DEVICE_ROWS,
        half // (query_bytes + RANKING_BYTES * (2 * kept + 256)),
        half // (64 * (key_bytes + product_bytes)),
    )
    queries = max(min(rows, problem.s_q), 1)
    requests = max(min(rows // queries, problem.requests), 1)
    tile = min(half, CPU_TILE_BYTES if on_cpu else half) // (requests * (key_bytes + queries * product_bytes))
    span = min((half // (requests * queries) - query_bytes) // RANKING_BYTES - kept, max(MOST_SPAN, kept))
    return Blocking(requests, queries, max(tile, 1), max(span, 1))


class QueryBlock:
    """The queries that are scored together: a range of them in each of a range of requests."""

    def __init__(self, problem: IndexerProblem, x: Operands, requests: slice, queries: slice, tile: int) -> None:
        self.problem, self.x, self.tile = problem, x, tile
        self.wide = torch.float32 if problem.device.arch == "mps" else torch.float64
        q, weights = (x.q, x.weights) if problem.paged else (x.q[None], x.weights[None])
        self.q = widen(q[requests, queries]).to(self.wide).flatten(1, 2)
        self.weights = weights[requests, queries, None].to(self.wide)
        self.table = None if x.table is None else x.table[requests]
        if problem.causal:
            unseen = problem.s_q - 1 - torch.arange(*queries.indices(problem.s_q), device=q.device)
            ends = x.ends[requests, None].clamp_min(0) - unseen
        else:
            ends = x.ends[requests, queries] if problem.paged else x.ends[None, queries]
        self.ends = ends.clamp(0, problem.n).long()[..., None]
        self.starts = torch.zeros_like(self.ends)
        if x.starts is not None:
            self.starts += x.starts[queries, None].clamp(0, problem.n)

    def spans(self, span: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Positions [keys] and their FP32 scores [requests, queries, keys], -inf outside a query's bounds."""
        low, high = (int(self.starts.min()), int(self.ends.max())) if self.q.is_cpu else (0, self.problem.n)
        for first in range(low, high, span):
            positions = torch.arange(first, min(first + span, high), device=self.q.device)
            scores = self.q.new_empty((*self.ends.shape[:2], len(positions)), dtype=torch.float32)
            for at in range(0, len(positions), self.tile):
                scores[..., at : at + self.tile] = self._score(first + at, positions[at : at + self.tile])
            yield positions, scores.masked_fill_((positions < self.starts) | (positions >= self.ends), -torch.inf)

    def _score(self, first: int, positions: Tensor) -> Tensor:
        keys, scales, missing = self._keys(first, positions)
        products = (self.q @ widen(keys).to(self.wide).mT).relu_().unflatten(1, (-1, self.problem.heads))
        scores = (self.weights @ products)[:, :, 0]
        if scales is not None:
            scores *= scales[:, None]
        return scores if missing is None else scores.masked_fill_(missing[:, None], -torch.inf)

    def _keys(self, first: int, positions: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """[requests, keys, d], with their scales and whether their page is out of range."""
        x, problem = self.x, self.problem
        if self.table is None:
            run = slice(first, first + len(positions))
            return x.keys[None, run], None if x.scales is None else x.scales[None, run], None
        named = self.table[:, positions // problem.page_size].long()
        page = named.clamp(0, problem.pages - 1)
        at = page, positions % problem.page_size
        if not problem.packed:
            return x.keys[at], None, page != named
        codes, scales, _ = field_views(index_format(problem.d), x.keys)
        return codes[at].view(FP8), typed(scales[at], torch.float32)[..., 0], page != named


def _choose(block: QueryBlock, span: int, out: Tensor) -> None:
    rows, page_size = out.shape[0] * out.shape[1], block.problem.page_size
    best, chosen = out.new_empty((rows, 0), dtype=torch.float32), out.new_empty((rows, 0))
    for positions, scores in block.spans(span):
        best = torch.cat([best, scores.flatten(0, 1)], 1)
        chosen = torch.cat([chosen, positions.int().expand(rows, -1)], 1)
        columns = best_columns(best, out.shape[2]).long()
        padding = columns < 0
        best = best.gather(1, columns.clamp_min_(0)).masked_fill_(padding, -torch.inf)
        chosen = chosen.gather(1, columns).masked_fill_(padding, -1)
        del columns, padding
    if block.table is not None:
        chosen = chosen.view(len(out), -1)
        page = block.table.gather(1, chosen.clamp_min(0).long() // page_size)
        chosen = torch.where(chosen < 0, -1, page * page_size + chosen % page_size)
    found = chosen.numel() // rows
    out[..., :found] = chosen.view(*out.shape[:2], found)


def _write_logits(block: QueryBlock, span: int, out: Tensor) -> None:
    for positions, scores in block.spans(span):
        columns = positions - block.starts if block.problem.shifted else positions.expand_as(scores)
        # A score with no column is scattered to one in range as -inf, which the maximum there ignores.
        inside = columns.clamp(0, out.shape[2] - 1)
        out.scatter_reduce_(2, inside, scores.masked_fill_(inside != columns, -torch.inf).to(out.dtype), "amax")


def prepare(problem: IndexerProblem, tactic: NoTactic, example: IndexerArgs) -> Run:
    blocking = _blocking(problem)
    write, nothing = (_write_logits, -torch.inf) if problem.topk is None else (_choose, -1)

    def run(args: IndexerArgs) -> None:
        x = args.operands()
        out = x.out.fill_(nothing).view(problem.requests, problem.s_q, -1)
        for request in range(0, problem.requests if problem.has_keys else 0, blocking.requests):
            for query in range(0, problem.s_q, blocking.queries):
                at = slice(request, request + blocking.requests), slice(query, query + blocking.queries)
                write(QueryBlock(problem, x, *at, blocking.tile), blocking.span, out[at])

    return run
