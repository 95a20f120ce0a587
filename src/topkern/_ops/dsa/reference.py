"""The definitions, in FP64. The choice itself is `topk_indices` of these logits."""

import torch
from torch import Tensor

from topkern._ops.cache.index_format import index_format
from topkern._ops.cache.reference import byte_columns


def prefill_logits(
    q: Tensor, k: Tensor, k_scale: Tensor | None, weights: Tensor, starts: Tensor, ends: Tensor
) -> Tensor:
    """[t, n], with -inf outside each query's bounds."""
    logits = torch.einsum("thn,th->tn", (q.double() @ k.double().T).relu(), weights.double())
    logits = logits if k_scale is None else logits * k_scale.double()
    key = torch.arange(len(k), device=k.device)
    return logits.masked_fill((key < starts[:, None]) | (key >= ends[:, None]), -torch.inf)


def slots_of(table: Tensor, pages: int, page_size: int) -> Tensor:
    """The slot of each position of one request, or -1 where its page is out of range."""
    slots = table.long()[:, None] * page_size + torch.arange(page_size, device=table.device)
    return slots.masked_fill(((table < 0) | (table >= pages))[:, None], -1).flatten()


def decode_logits(q: Tensor, index_cache: Tensor, weights: Tensor, table: Tensor, length: Tensor) -> Tensor:
    """[s_q, max_pages * page_size] for one request. Its length is causal, unless each query has its own."""
    (s_q, _, d), (pages, page_size, width) = q.shape, index_cache.shape
    slots = slots_of(table, pages, page_size)
    known = slots.clamp_min(0)
    if index_cache.element_size() == 1:
        column = byte_columns(index_format(d), page_size, known)
        token = index_cache.view(torch.uint8)[known[:, None] // page_size, column // width, column % width]
        k, k_scale = token[:, :d].view(q.dtype), token[:, d:].flatten().clone().view(torch.float32)
    else:
        k, k_scale = index_cache[known // page_size, known % page_size], None
    ends = length if length.dim() else length.clamp_min(0) - torch.arange(s_q - 1, -1, -1, device=q.device)
    return prefill_logits(q, k, k_scale, weights, torch.zeros_like(ends), ends).masked_fill(slots < 0, -torch.inf)
