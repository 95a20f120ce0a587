"""DeepSeek-V4's compressed entries: where they are stored, and which of them each query sees.

The model's own compressor and indexer pool the new tokens, with a stand-in for the cache. It stores their entries in
preallocated rows and hands none back, so they score and mask nothing, and no step copies or reads all entries.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from topkern.transformers._attention import View
from topkern.transformers._indexer import among_first
from topkern.transformers._rows import append_entries


class _Store:
    """Stands in for the cache, and in transformers 5.17 also for its layer."""

    def __init__(self, cache: Any, index: int) -> None:
        self.cache, self.layer = cache, cache.layers[index]
        self.layers = {index: View(self.layer, update_compressor_states=self._append)}
        self.entries: dict[str, Tensor] = {}  # [b, capacity, d], of the "compressor" and of the "indexer"

    def get_compression_tail(self, *args: Any, **kwargs: Any) -> Any:
        return self.cache.get_compression_tail(*args, **kwargs)

    def update_compressed_states(
        self,
        new: Tensor,
        index: int,
        counts: Tensor,
        tokens: int,
        group_size: int,
        name: str = "indexer",
        **kwargs: Any,
    ) -> Tensor:
        """The cache writes in place if it has room: for all its columns, since padding differs between requests."""
        rows = None
        if type(self.layer).__name__ == "DynamicSlidingWindowCompressedLayer" and not self.cache.offloading:
            held = self.layer.compressed_states
            missing = -((1 - counts.shape[1]) // group_size) - (held[name].shape[1] if name in held else 0)
            rows = append_entries(self.layer, held, name, new.new_zeros(len(new), max(missing, 0), new.shape[2]))
        stored = self.cache.update_compressed_states(new, index, counts, tokens, group_size, name, **kwargs)
        self.entries[name] = stored if rows is None else rows
        return new[:, :0]

    def _append(self, name: str, new: Tensor) -> Tensor:
        self.entries[name] = append_entries(self.layer, self.layer.compressed_kv, name, new)
        self.layer.entry_count[name] += new.shape[1]
        return new[:, :0]


def compress(
    attention: Any, hidden: Tensor, q_residual: Tensor, position_ids: Tensor, counts: Tensor | None, cache: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Add a step to the cache. Returns all entries [b, capacity, d], a list of them for each query, and its length."""
    compressor, store, queries = attention.compressor, _Store(cache, attention.layer_idx), []

    def keep_queries(q: Tensor, keys: Tensor, hidden: Tensor) -> Tensor:
        queries.append(q)
        return q.new_empty(*q.shape[:2], 0)

    if (indexer := getattr(compressor, "indexer", None)) is not None:
        unscored = functools.partial(type(indexer).forward, View(indexer, scorer=keep_queries))
    rest = (store, attention.layer_idx) if counts is None else (counts, store)
    view = compressor if indexer is None else View(compressor, indexer=unscored)
    type(compressor).forward(view, hidden, q_residual, position_ids, *rest)

    entries, (batch, tokens, _) = store.entries["compressor"], hidden.shape
    if counts is not None:
        counts = counts[:, -tokens - 1 :]
        complete = counts[:, 1:] * (counts.diff() > 0) // compressor.compress_rate
    else:  # transformers 5.17 pools padding too, and masks no entry from a lone query that has no indexer
        stored = store.layer.entry_count["compressor"]
        complete = ((position_ids + 1) // compressor.compress_rate).clamp_max(stored)
        complete = complete.clamp_min(stored) if tokens == 1 and indexer is None else complete
    complete = complete.expand(batch, tokens)
    if indexer is None:
        every = torch.arange(entries.shape[1], dtype=torch.int32, device=hidden.device)
        return entries, every.expand(1, tokens, -1), complete
    scorer, keys = indexer.scorer, store.entries["indexer"]
    weights = scorer.weights_proj(hidden).float() * (scorer.weights_scaling * scorer.softmax_scale)
    chosen = among_first(queries[0].to(keys.dtype), keys, weights, complete, indexer.index_topk)
    return entries, chosen, complete.clamp_max(indexer.index_topk)
