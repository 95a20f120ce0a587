"""The definitions, in FP64."""

import torch
from torch import Tensor


def _slots(table: Tensor, length: Tensor, page_size: int, pool: int) -> Tensor:
    """The slot of each of one request's positions; -1 on a page outside the cache."""
    position = torch.arange(min(max(int(length), 0), len(table) * page_size), device=table.device)
    page = table[position // page_size].long()
    return torch.where((page >= 0) & (page < pool), page * page_size + position % page_size, -1)


def estimate(keys: Tensor) -> Tensor:
    """What the sketch makes of a page's valid keys, [tokens, ...]. It takes each step in FP32, and stores BF16."""
    keys = keys.double()
    finite = torch.where(keys.isfinite(), keys, torch.nan)
    least, most = finite.nan_to_num(torch.inf).amin(0), finite.nan_to_num(-torch.inf).amax(0)
    least, most = (torch.where(x.isfinite(), x, 0) for x in (least, most))
    quarter, midpoint = ((most - least) / 4).float(), ((most + least) / 2).float()
    limit = torch.finfo(torch.bfloat16).max
    nearer = torch.where(keys > midpoint, most - quarter, least + quarter)
    return nearer.float().clamp(-limit, limit).bfloat16().double()


def sketch_update(
    k_cache: Tensor, block_table: Tensor, seq_lens: Tensor, new_lens: int | Tensor | None = None
) -> dict[int, Tensor]:
    """The estimated keys, [valid tokens, h_kv, d], of each page that the call writes."""
    pool, page_size = k_cache.shape[:2]
    written = {}
    for i, table in enumerate(block_table):
        length = len(_slots(table, seq_lens[i], page_size, pool))
        new = length if new_lens is None else new_lens if isinstance(new_lens, int) else int(new_lens[i])
        for position in {token // page_size for token in range(max(length - new, 0), length)}:
            if 0 <= (page := int(table[position])) < pool:
                written[page] = estimate(k_cache[page, : length - position * page_size])
    return written


def scores(q: Tensor, keys: Tensor) -> Tensor:
    """[h_kv, tokens] from one request's queries and its estimated keys, [tokens, h_kv, d]."""
    by_head = torch.einsum("hgd,thd->hgt", q.double().unflatten(0, (keys.shape[1], -1)), keys.double())
    return by_head.masked_fill(by_head.isnan(), -torch.inf).amax(1)


def ranking(
    q: Tensor, keys: Tensor, table: Tensor, length: Tensor, topk: int, first_tokens: int = 16, recent_tokens: int = 32
) -> tuple[Tensor, Tensor]:
    """One request's slots, and their scores [h_kv, tokens]: inf for one that is always kept, -inf for one never kept.

    `keys` are the estimated ones, laid out as the cache.
    """
    slots = _slots(table, length, keys.shape[1], len(keys))
    position = torch.arange(len(slots), device=q.device)
    kept = (position < first_tokens) | (position >= len(slots) - recent_tokens) | (len(slots) <= topk)
    slots, kept = slots[slots >= 0], kept[slots >= 0]
    estimated = scores(q, keys.flatten(0, 1)[slots]).clamp_max(torch.finfo(torch.float32).max)
    return slots, estimated.masked_fill(kept, torch.inf)


def sketch_topk(q: Tensor, keys: Tensor, block_table: Tensor, seq_lens: Tensor, topk: int, **kept: int) -> Tensor:
    result = torch.full((len(q), keys.shape[2], topk), -1, dtype=torch.int32, device=q.device)
    for i, table in enumerate(block_table):
        slots, ranked = ranking(q[i], keys, table, seq_lens[i], topk, **kept)
        for head, row in enumerate(ranked):
            best = row.argsort(descending=True, stable=True)[:topk]
            best = best[row[best] > -torch.inf].sort().values
            result[i, head, : len(best)] = slots[best]
    return result


def sparse_gqa(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, indices: Tensor, softmax_scale: float | None = None,
    k_scale: float | Tensor | None = None, v_scale: float | Tensor | None = None, sink: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    pool, page_size, h_kv, d = k_cache.shape
    q = q.double().unflatten(1, (h_kv, -1)) * (d**-0.5 if softmax_scale is None else softmax_scale)
    out, lse = q.new_empty(*q.shape[:3], v_cache.shape[3]), q.new_empty(q.shape[:3])

    def rows(cache: Tensor, scale: float | Tensor | None, slots: Tensor, head: int) -> Tensor:
        stored = cache.view(torch.uint8) if cache.itemsize == 1 else cache
        values = stored[slots // page_size, slots % page_size, head].view(cache.dtype).double()
        return values * float(scale) if cache.itemsize == 1 and scale is not None else values

    for i, lists in enumerate(indices.long()):
        for head, slots in enumerate(lists.expand(h_kv, -1)):
            slots = slots[(slots >= 0) & (slots < pool * page_size)]
            logits = q[i, head] @ rows(k_cache, k_scale, slots, head).T
            out[i, head], lse[i, head] = logits.softmax(1) @ rows(v_cache, v_scale, slots, head), logits.logsumexp(1)
    out, lse = out.flatten(1, 2), lse.flatten(1)
    if sink is not None:
        out *= torch.where(lse == -torch.inf, 0, (lse - sink).sigmoid())[..., None]
    return out, lse
