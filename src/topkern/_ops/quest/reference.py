"""The definitions, in FP64."""

import torch
from torch import Tensor

from topkern._ops.rotary import reference as rotary


def _pages(table: Tensor, length: Tensor, page_size: int, pool: int) -> tuple[dict[int, int], int]:
    """One request's readable pages by position, and its length."""
    tokens = min(max(int(length), 0), len(table) * page_size)
    used = table[: -(-tokens // page_size)].tolist()
    return {position: page for position, page in enumerate(used) if 0 <= page < pool}, tokens


def quest_update(
    k_cache: Tensor, summaries: Tensor, block_table: Tensor, seq_lens: Tensor, new_lens: int | Tensor | None = None
) -> Tensor:
    """The summaries after the call."""
    result, page_size = summaries.double().clone(), k_cache.shape[1]
    for i, table in enumerate(block_table):
        pages, length = _pages(table, seq_lens[i], page_size, len(k_cache))
        new = length if new_lens is None else new_lens if isinstance(new_lens, int) else int(new_lens[i])
        for position in {token // page_size for token in range(max(length - new, 0), length)} & pages.keys():
            keys = k_cache[pages[position], : length - position * page_size].double()
            result[pages[position]] = torch.stack([keys.amin(0), keys.amax(0)])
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
        pages, length = _pages(table, seq_lens[i], page_size, len(summaries))
        count = -(-length // page_size)
        kept = {p for p in pages if p < first_pages or p >= count - recent_pages or count <= keep}
        for head, row in enumerate(page_scores(q[i], summaries[list(pages.values())], spread).tolist()):
            rivals = [(-score, p) for p, score in zip(pages, row, strict=True) if p not in kept and score > -torch.inf]
            best = sorted(kept | {p for _, p in sorted(rivals)[: keep - len(kept)]})
            result[i, head, : len(best)] = result.new_tensor(best)
    return result


def attend(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor, positions: Tensor,
    softmax_scale: float | None = None, sink: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`quest_decode`, given the positions that `quest_select` returns."""
    (_, page_size, h_kv, d), d_v = k_cache.shape, v_cache.shape[3]
    q = q.double().flatten(1).unflatten(1, (h_kv, -1, d)) * (d**-0.5 if softmax_scale is None else softmax_scale)
    out, lse = q.new_empty(*q.shape[:3], d_v), q.new_empty(q.shape[:3])
    for i, table in enumerate(block_table):
        for head, chosen in enumerate(positions[i]):
            token = (chosen[chosen >= 0, None] * page_size + torch.arange(page_size, device=q.device)).flatten()
            token = token[token < seq_lens[i]]
            at = table[token // page_size], token % page_size, head
            logits = q[i, head] @ k_cache[at].double().T
            out[i, head], lse[i, head] = logits.softmax(1) @ v_cache[at].double(), logits.logsumexp(1)
    out, lse = out.flatten(1, 2), lse.flatten(1)
    if sink is not None:
        out *= torch.where(lse == -torch.inf, 0, (lse - sink).sigmoid())[..., None]
    return out, lse


def append(q, k, v, cos, sin, k_cache, v_cache, block_table, seq_lens) -> Tensor:
    """Writes the caches and the lengths. Returns the rotated queries."""
    pool, page_size, h_kv, d = k_cache.shape

    def rotated(x: Tensor) -> Tensor:
        heads = x.unflatten(2, (-1, d))
        return (heads if cos is None else rotary.rotated(heads, cos, sin))[:, 0]

    for i, (key, table) in enumerate(zip(rotated(k), block_table, strict=True)):
        length = _pages(table, seq_lens[i], page_size, pool)[1]
        seq_lens[i] = min(length + 1, len(table) * page_size)
        if length < len(table) * page_size and 0 <= (page := int(table[length // page_size])) < pool:
            k_cache[page, length % page_size], v_cache[page, length % page_size] = key, v[i].reshape(h_kv, -1)
    return rotated(q)
