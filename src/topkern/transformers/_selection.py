"""The two ways in which a decode step chooses what to read. Each keeps a summary beside every page."""

from typing import NamedTuple

import torch
from torch import Tensor

import topkern
from topkern._ops.quest.api import ranking_queries
from topkern._ops.sketch.decode_api import _sketch_decode
from topkern._ops.sketch.layout import SketchLayout

LEAST_BUDGET = 48  # either way, a step keeps the first 16 tokens and up to 32 recent ones


class PagedCache(NamedTuple):
    keys: Tensor
    values: Tensor
    summaries: Tensor
    table: Tensor
    lens: Tensor


class ByTokens:
    """The summary is the keys' sketch."""

    description = "sparse decoding, {} tokens chosen by the keys' sketch"

    def page_size(self, d: int) -> int:
        """The least at which the sketch is within 1/16 of 16-bit keys and values, if there is one."""
        return next((size for size in (32, 64, 128) if 4 * SketchLayout(size, d).nbytes <= size * d), 32)

    def summary(self, heads: int, d: int, dtype: torch.dtype) -> tuple[tuple[int, ...], torch.dtype]:
        return (heads, SketchLayout(self.page_size(d), d).nbytes), torch.uint8

    def update(self, cache: PagedCache, new_tokens: int | None) -> None:
        topkern.sketch_update(cache.keys, cache.summaries, cache.table, cache.lens, new_lens=new_tokens)

    def attend(self, q: Tensor, cache: PagedCache, budget: int, scale: float | None, sink: Tensor | None) -> Tensor:
        """Summarises the last token first."""
        if q.is_cpu:  # where one call less is worth more than tuning
            return _sketch_decode(q, *cache, budget, scale, sink)[0]
        self.update(cache, 1)
        slots = topkern.sketch_topk(ranking_queries(q, scale), *cache[2:], page_size=cache.keys.shape[1], topk=budget)
        return topkern.sparse_gqa(q, cache.keys, cache.values, slots, softmax_scale=scale, sink=sink)[0]


class ByPages:
    """The Quest paper's way: the summary is each channel's minimum and maximum."""

    description = "Quest decoding, {} tokens in pages of 16"

    def page_size(self, d: int) -> int:
        return 16

    def summary(self, heads: int, d: int, dtype: torch.dtype) -> tuple[tuple[int, ...], torch.dtype]:
        return (2, heads, d), dtype

    def update(self, cache: PagedCache, new_tokens: int | None) -> None:
        topkern.quest_update(cache.keys, cache.summaries, cache.table, cache.lens, new_lens=new_tokens)

    def attend(self, q: Tensor, cache: PagedCache, budget: int, scale: float | None, sink: Tensor | None) -> Tensor:
        self.update(cache, 1)
        return topkern.quest_decode(q, *cache, budget=budget, softmax_scale=scale, sink=sink)[0]


Selector = ByTokens | ByPages
SELECTIONS: dict[str, Selector] = {"tokens": ByTokens(), "pages": ByPages()}
