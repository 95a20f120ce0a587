"""DeepSeek's indexer on `dsa_prefill_topk` and `dsa_decode_topk`, which never hold a score for each head.

The result keeps to the contract of the installed transformers, so a layer that shares it need not be patched: columns
padded with -1 where the mask counts tokens, and with hidden columns in 5.17.
"""

from typing import Any

import torch
from torch import Tensor, nn

import topkern
from topkern.transformers._attention import holds, own_function, shown
from topkern.transformers._replacement import NewForward
from topkern.transformers._rows import append_index_keys, first_slots, live_first, live_pages, whole_pages

ROTATIONS = {"DeepseekV32Indexer": "apply_rotary_pos_emb", "GlmMoeDsaIndexer": "apply_rotary_pos_emb_interleave"}


class Indexer(NewForward):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.rotate = own_function(module, ROTATIONS[type(module).__name__])

    def serve(
        self, hidden_states: Tensor, q_resid: Tensor, position_embeddings: Any, attention_mask: Tensor,
        *args: Any, **kwargs: Any,
    ) -> Tensor:  # fmt: skip
        inputs = hidden_states, q_resid, position_embeddings
        name = "past_key_values" if "past_key_values" in kwargs else "cache"
        if hasattr(kwargs.get(name), "served"):  # a `Step` of `_latent.py`
            step = kwargs[name]
            if step.served and (columns := self._choose(step, attention_mask, *inputs)) is not None:
                return columns
            kwargs[name] = step.cache
        return self.stock(*inputs, attention_mask, *args, **kwargs)

    @torch.no_grad()
    def _choose(self, step: Any, mask: Tensor, *inputs: Any) -> Tensor | None:
        """[b, tokens, k] columns, or None for a mask that no range of keys describes."""
        topk = self.module.index_topk
        if counts_tokens(mask):
            q, keys, weights = self._project(*inputs)
            keys = own_function(self.module, "prepare_indexer_keys")(keys, mask)
            counts = mask[:, -step.tokens - 1 :]
            if step.layer is not None:
                keys = append_index_keys(step.layer, keys, counts[:, :1])
            ranks = among_first(q, keys, weights, counts[:, 1:] * (counts.diff() > 0), topk)
            places = torch.searchsorted(mask, ranks.flatten(1), right=True, out_int32=True).view_as(ranks)
            return places - 1 + mask[0, 0]  # a static cache's counts start below zero

        visible = shown(mask).expand(len(inputs[0]), -1, -1)
        ranges = None if step.tokens == 1 else _ranges(visible)
        if step.tokens > 1 and ranges is None:
            return None
        q, keys, weights = self._project(*inputs)
        if step.layer is not None:
            keys = append_index_keys(step.layer, keys, None)
        if ranges is None:
            pages, table, lens = live_pages(keys, visible[:, 0])
            columns = _from_first(topkern.dsa_decode_topk(q, pages, weights, table, lens, topk=topk), keys)
        else:
            order, starts, ends = ranges
            ranks = _in_ranges(q, keys.take_along_dim(order[..., None], 1), weights, starts, ends, topk)
            columns = torch.where(ranks < 0, -1, order[:, None].take_along_dim(ranks.clamp(min=0).long(), 2))
        columns, a_hidden_one = columns[..., : visible.shape[2]], visible.byte().argmin(2, keepdim=True)
        return torch.where(columns < 0, a_hidden_one, columns).int()

    def _project(self, hidden: Tensor, q_resid: Tensor, rotation: Any) -> tuple[Tensor, Tensor, Tensor]:
        """q [b, tokens, h, d], keys [b, tokens, d] and FP32 weights [b, tokens, h]."""
        module, rope = self.module, self.module.qk_rope_head_dim
        q = module.wq_b(q_resid).unflatten(2, (module.n_heads, module.head_dim))
        k = module.k_norm(module.wk(hidden)).unsqueeze(2)
        q_rotated, k_rotated = self.rotate(q[..., :rope], k[..., :rope], *rotation, unsqueeze_dim=2)
        q, k = torch.cat([q_rotated, q[..., rope:]], 3), torch.cat([k_rotated, k[..., rope:]], 3)
        weights = module.weights_proj(hidden.to(module.weights_proj.weight.dtype)).float()
        return q, k[:, :, 0].to(q.dtype), weights * (module.softmax_scale * module.n_heads**-0.5)


def counts_tokens(mask: Tensor) -> bool:
    """A DSA model's mask is [b, 1, tokens, columns] in transformers 5.17, and later a running count of live tokens."""
    return mask.dim() < 3


def _ranges(visible: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """The columns that any query sees, first, and each query's range among them, if it sees all of that range."""
    live = visible.any(1)
    order = live_first(live)
    packed = visible.take_along_dim(order[:, None], 2)
    starts = packed.byte().argmax(2)
    ends = starts + packed.sum(2)
    past_end = torch.arange(packed.shape[2], device=packed.device) >= ends[..., None]
    if not holds(~(packed & past_end).any(), "the indexer does not take this attention mask", may_sync=True):
        return None
    return order, starts, ends


def among_first(q: Tensor, keys: Tensor, weights: Tensor, ends: Tensor, topk: int) -> Tensor:
    if q.shape[1] > 1:
        return _in_ranges(q, keys, weights, torch.zeros_like(ends), ends, topk)
    pages, table = whole_pages(keys)
    return _from_first(topkern.dsa_decode_topk(q, pages, weights, table, ends[:, 0], topk=topk), keys)


def _in_ranges(q: Tensor, keys: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, topk: int) -> Tensor:
    starts, ends = ((bound + first_slots(keys)).flatten() for bound in (starts, ends))
    flat_q, flat_keys, flat_weights = (x.flatten(0, 1) for x in (q, keys, weights))
    slots = topkern.dsa_prefill_topk(flat_q, flat_keys, None, flat_weights, starts, ends, topk=topk)
    return _from_first(slots.view(*q.shape[:2], topk), keys)


def _from_first(slots: Tensor, keys: Tensor) -> Tensor:
    """Slots of the flattened keys, counted from their request's first. -1 stays."""
    return (slots - first_slots(keys)[..., None]).clamp(min=-1)
