"""Grouped-query attention in PyTorch, as an online softmax over pieces of gathered tokens."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from topkern._core.checks import FP8


class Tokens(NamedTuple):
    keys: Tensor  # FP32 [h_kv, n, d]
    values: Tensor  # FP32 [h_kv, n, d_v], a copy
    unused: Tensor  # [h_kv, n]


def gather_rows(cache: Tensor, at: tuple[Tensor, ...]) -> Tensor:
    """`cache[at]` in FP32. Not every device can index FP8."""
    return (cache.view(torch.uint8)[at].view(FP8) if cache.dtype == FP8 else cache[at]).float().contiguous()


def attend(
    q: Tensor, pieces: Iterable[Tokens], scale: float | Tensor, d_v: int, sink: Tensor | None
) -> tuple[Tensor, Tensor]:
    """FP32 out [h_q, d_v] and lse [h_q], from FP32 `q` [h_kv, group, d]."""
    heads = q.shape[:2]
    top, total, acc = q.new_full((*heads, 1), -1e38), q.new_zeros(*heads, 1), q.new_zeros(*heads, d_v)
    for keys, values, unused in pieces:
        logits = torch.bmm(q, keys.mT).mul_(scale).masked_fill_(unused[:, None], -torch.inf)
        if q.is_cpu:  # touches only the unused rows
            values.view(-1, d_v).index_fill_(0, unused.flatten().nonzero()[:, 0], 0)
        else:
            values.masked_fill_(unused[..., None], 0)
        new_top = torch.maximum(top, logits.amax(2, keepdim=True))
        shrink, weights = (top - new_top).exp(), logits.sub_(new_top).exp_()
        top, total = new_top, total * shrink + weights.sum(2, keepdim=True)
        acc.mul_(shrink).baddbmm_(weights, values)
    out, lse = (acc / total.clamp_min(1e-30)).flatten(0, 1), (top + total.log()).flatten()
    if sink is not None:
        out *= torch.where(lse == -torch.inf, 0, (lse - sink).sigmoid())[:, None]
    return out, lse
