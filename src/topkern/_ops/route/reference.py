"""The definition, in FP64."""

import torch
from torch import Tensor


def scores_of(logits: Tensor, scoring: str) -> Tensor:
    z = logits.double()
    if scoring == "softmax":
        return z.softmax(-1)
    if scoring == "sqrt_softplus":
        return torch.logaddexp(z, torch.zeros_like(z)).sqrt()
    return z.sigmoid() if scoring == "sigmoid" else z


def best(ranks: Tensor, count: int) -> Tensor:
    return ranks.argsort(dim=-1, descending=True, stable=True)[:, :count]


def ranks_of(
    logits: Tensor, scoring: str, bias: Tensor | None, n_groups: int, topk_groups: int, rank_scores: bool
) -> tuple[Tensor, Tensor]:
    """Each group's rank, and each expert's: -inf in a group that is dropped."""
    ranks = (scores_of(logits, scoring) if rank_scores else logits.double()) + (0 if bias is None else bias)
    groups = ranks.nan_to_num(-1e300, 1e200, -1e200).unflatten(1, (n_groups, -1))
    totals = groups.sort(descending=True).values[..., : 2 if rank_scores else 1].sum(-1)
    kept = torch.zeros_like(totals, dtype=torch.bool).scatter_(1, best(totals, topk_groups), True)
    return totals, groups.masked_fill(~kept[..., None], -torch.inf).flatten(1)


def weights_of(logits: Tensor, ids: Tensor, scoring: str, renormalize: bool, scale: float) -> Tensor:
    weights = scores_of(logits, scoring).gather(1, ids.long())
    return weights / (weights.sum(-1, keepdim=True) + 1e-20 if renormalize else 1) * scale
