"""The definitions, in FP64."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from topkern._ops.rotary import reference as rotary


def slots_of(table: Tensor, length: Tensor, page_size: int, pool: int) -> Tensor:
    """The slot of each of one request's positions; -1 on a page outside the cache."""
    position = torch.arange(min(max(int(length), 0), len(table) * page_size), device=table.device)
    page = table[position // page_size].long()
    return torch.where((page >= 0) & (page < pool), page * page_size + position % page_size, -1)


def touched_keys(
    k_cache: Tensor, block_table: Tensor, seq_lens: Tensor, new_lens: int | Tensor | None = None
) -> Iterator[tuple[int, Tensor]]:
    """Each page that holds one of a request's new tokens, with its valid keys [tokens, h_kv, d]."""
    pool, page_size = k_cache.shape[:2]
    for i, table in enumerate(block_table):
        length = len(slots_of(table, seq_lens[i], page_size, pool))
        new = length if new_lens is None else new_lens if isinstance(new_lens, int) else int(new_lens[i])
        for position in {token // page_size for token in range(max(length - new, 0), length)}:
            if 0 <= (page := int(table[position])) < pool:
                yield page, k_cache[page, : length - position * page_size].double()


def quest_update(summaries: Tensor, **paged: Any) -> Tensor:
    """The summaries after the call."""
    result = summaries.double().clone()
    for page, keys in touched_keys(**paged):
        result[page] = torch.stack([keys.amin(0), keys.amax(0)])
    return result


def page_scores(q: Tensor, summaries: Tensor, spread: float) -> Tensor:
    """[h_kv, pages] for one request's queries."""
    low, high = summaries.double().unbind(1)
    q = q.double().reshape(low.shape[1], -1, low.shape[2])
    centre, radius = torch.einsum("hgd,phd->hpg", q, high + low), torch.einsum("hgd,phd->hpg", q.abs(), high - low)
    scores = centre / 2 + spread * radius / 2
    return scores.masked_fill(scores.isnan(), -torch.inf).amax(2)


def quest_select(
    q: Tensor, summaries: Tensor, block_table: Tensor, seq_lens: Tensor, page_size: int, budget: int,
    first_pages: int = 1, recent_pages: int = 2, spread: float = 0.5,
) -> Tensor:  # fmt: skip
    keep = -(-budget // page_size)
    result = torch.full((len(q), summaries.shape[2], keep), -1, dtype=torch.int32, device=q.device)
    for i, table in enumerate(block_table):
        first_slots = slots_of(table, seq_lens[i], page_size, len(summaries))[::page_size].tolist()
        pages, count = {p: slot // page_size for p, slot in enumerate(first_slots) if slot >= 0}, len(first_slots)
        kept = {p for p in pages if p < first_pages or p >= count - recent_pages or count <= keep}
        for head, row in enumerate(page_scores(q[i], summaries[list(pages.values())], spread).tolist()):
            rivals = [(-score, p) for p, score in zip(pages, row, strict=True) if p not in kept and score > -torch.inf]
            best = sorted(kept | {p for _, p in sorted(rivals)[: keep - len(kept)]})
            result[i, head, : len(best)] = result.new_tensor(best)
    return result


def sparse_gqa(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, indices: Any, softmax_scale: float | None = None,
    k_scale: float | Tensor | None = None, v_scale: float | Tensor | None = None, sink: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    pool, page_size, h_kv, d = k_cache.shape
    q = q.double().unflatten(1, (h_kv, -1)) * (d**-0.5 if softmax_scale is None else softmax_scale)
    out, lse = q.new_empty(*q.shape[:3], v_cache.shape[3]), q.new_empty(q.shape[:3])

    def rows(cache: Tensor, scale: float | Tensor | None, slots: Tensor, head: int) -> Tensor:
        stored = cache.view(torch.uint8) if cache.itemsize == 1 else cache
        values = stored[slots // page_size, slots % page_size, head].view(cache.dtype).double()
        return values * float(scale) if cache.itemsize == 1 and scale is not None else values

    for i, lists in enumerate(indices):
        for head in range(h_kv):
            slots = lists[head % len(lists)].long()
            slots = slots[(slots >= 0) & (slots < pool * page_size)]
            logits = q[i, head] @ rows(k_cache, k_scale, slots, head).T
            out[i, head], lse[i, head] = logits.softmax(1) @ rows(v_cache, v_scale, slots, head), logits.logsumexp(1)
    out, lse = out.flatten(1, 2), lse.flatten(1)
    if sink is not None:
        out *= torch.where(lse == -torch.inf, 0, (lse - sink).sigmoid())[..., None]
    return out, lse


def attend(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor, positions: Tensor,
    softmax_scale: float | None = None, sink: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`quest_decode`, given the positions that `quest_select` returns."""
    (pool, page_size, _, d), lists = k_cache.shape, []
    for table, length, chosen in zip(block_table, seq_lens, positions, strict=True):
        slots = slots_of(table, length, page_size, pool)
        position = torch.arange(len(slots), device=q.device) // page_size
        lists.append([slots[torch.isin(position, row)] for row in chosen])
    return sparse_gqa(q.flatten(1).unflatten(1, (-1, d)), k_cache, v_cache, lists, softmax_scale, sink=sink)


def append(q, k, v, cos, sin, k_cache, v_cache, block_table, seq_lens) -> Tensor:
    """Writes the caches and the lengths. Returns the rotated queries."""
    pool, page_size, h_kv, d = k_cache.shape

    def rotated(x: Tensor) -> Tensor:
        heads = x.unflatten(2, (-1, d))
        return (heads if cos is None else rotary.rotated(heads, cos, sin))[:, 0]

    for i, (key, table) in enumerate(zip(rotated(k), block_table, strict=True)):
        length = len(slots_of(table, seq_lens[i], page_size, pool))
        seq_lens[i] = min(length + 1, len(table) * page_size)
        if length < len(table) * page_size and 0 <= (page := int(table[length // page_size])) < pool:
            k_cache[page, length % page_size], v_cache[page, length % page_size] = key, v[i].reshape(h_kv, -1)
    return rotated(q)
