"""One call of a latent attention module. It stands in for the cache, and so reaches the indexer too."""

from typing import Any

import torch
from torch import Tensor

from topkern.transformers._absorbed import Absorbed, why_not_absorbed
from topkern.transformers._attention import only_hides, warn_unserved, why_unusual
from topkern.transformers._cache import needs_gradient
from topkern.transformers._replacement import is_differentiated
from topkern.transformers._rows import append_latents, storage_layer


class Step:
    def __init__(self, module: Any, cache: Any, hidden: Tensor, kwargs: dict[str, Any], absorbed: Absorbed) -> None:
        self.module, self.cache, self.tokens, self.absorbed = module, cache, hidden.shape[1], absorbed
        self.mask: Any = kwargs.get("attention_mask")
        self.layer: Any = None if cache is None else storage_layer(cache, module.layer_idx)
        self.rows: Tensor | None = None  # [b, capacity, rank + rope], once `update` has stored the new ones
        self.expanded = self.layer is not None and _holds_expanded_keys(self.layer, module.kv_lora_rank)
        self.served = False
        if needs_gradient(module, self.layer, hidden, kwargs):
            return
        reason = self._why_not(hidden.dtype, kwargs)
        self.served = reason is None
        if reason is not None:
            warn_unserved(f"leaves latent attention to transformers, since {reason}")

    def update(self, latent: Tensor, rotary: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """`Cache.update`."""
        if self.cache is None:
            return latent, rotary
        self.served = self.served and not is_differentiated(latent, rotary)  # through a hook, say
        if self.served:
            self.rows = append_latents(self.layer, latent, rotary)
            columns = self.layer.get_mask_sizes(0)[0]
            both, rank = self.rows[:, None, :columns], latent.shape[3]
            return both[..., :rank], both[..., rank:]
        if self.expanded:
            latent, rotary = type(self.module).expand_kv(self.module, latent, rotary)
        return self.cache.update(latent, rotary, *args, **kwargs)

    def _why_not(self, dtype: torch.dtype, kwargs: dict[str, Any]) -> str | None:
        module, mask, is_sparse = self.module, self.mask, hasattr(self.module, "indexer")
        if self.cache is not None and self.layer is None:
            return "this cache is offloaded, quantised or of a custom class"
        if self.expanded:
            return "this cache already holds expanded keys"
        if reason := why_not_absorbed(module.kv_b_proj):
            return reason
        if module.training and module.attention_dropout:
            return "attention has dropout"
        if is_sparse and mask.dim() == 1:
            return "the batch is packed into one row"
        if (is_sparse and counts_tokens(mask)) or (not is_sparse and self.tokens > 1):
            mask = None  # nothing to check in the first, and the model's own function reads the second
        columns = self.tokens if self.layer is None else self.layer.get_mask_sizes(self.tokens)[0]
        if (reason := why_unusual(module, dtype, mask, columns, kwargs)) is not None:
            return reason
        return None if only_hides(mask, may_sync=self.tokens > 1) else "the attention mask adds a bias"


def counts_tokens(mask: Tensor) -> bool:
    """A DSA model's mask is [b, 1, tokens, columns] in transformers 5.17, and later a running count of live tokens."""
    return mask.dim() < 3


def _holds_expanded_keys(layer: Any, rank: int) -> bool:
    """transformers 5.17 caches a key and a value for each head of a DSA model."""
    return layer.is_initialized and layer.keys.dim() == 4 and (layer.keys.shape[1], layer.keys.shape[3]) != (1, rank)
