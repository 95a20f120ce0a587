"""The definitions, in FP64. That of `sparse_gqa` is among Quest's."""

import torch
from torch import Tensor

from topkern._ops.quest.reference import slots_of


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
    slots = slots_of(table, length, keys.shape[1], len(keys))
    position = torch.arange(len(slots), device=q.device)
    kept = (position < first_tokens) | (position >= len(slots) - recent_tokens) | (len(slots) <= topk)
    slots, kept = slots[slots >= 0], kept[slots >= 0]
    estimated = scores(q, keys.flatten(0, 1)[slots]).clamp_max(torch.finfo(torch.float32).max)
    return slots, estimated.masked_fill(kept, torch.inf)
