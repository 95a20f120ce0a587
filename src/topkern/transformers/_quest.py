"""Sparse decoding in multi-head and grouped-query attention.

A served module runs its own forward, but with the cache's layer in place of the cache. That is passed on to
`attention`, which so gets the new keys alone and stores them itself. On a CPU, a step without gradients takes
the shorter forward of `_short.py`.
"""

import math
import numbers
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, Cache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer

from topkern._core.checks import check_range
from topkern.transformers import _short
from topkern.transformers._attention import (
    NewAttention,
    is_attention,
    live_columns,
    only_hides,
    stock_attention,
    warn_unserved,
    why_other_attention,
    why_unusual,
)
from topkern.transformers._cache import needs_gradient, plain_layer
from topkern.transformers._paged_layers import PagedDynamicLayer, PagedLayer, PagedWindowLayer
from topkern.transformers._plain_attention import why_not_plain_attention
from topkern.transformers._replacement import Options, is_differentiated
from topkern.transformers._selection import LEAST_BUDGET, SELECTIONS, Selection
from topkern.transformers._static_layers import PagedRollingLayer, PagedStaticLayer

IMPLEMENTATION = "topkern_quest"


def check_budget(name: str, budget: object) -> int:
    if isinstance(budget, bool) or not isinstance(budget, numbers.Integral):
        raise TypeError(f"{name} must be an int, a number of tokens; got {type(budget).__name__}")
    check_range(name, int(budget), LEAST_BUDGET)
    return int(budget)


concerns = is_attention


def why_not(module: nn.Module, options: Options) -> str | None:
    config = getattr(module, "config", None)
    if hasattr(module, "kv_lora_rank") or hasattr(module, "compressor"):
        return "latent attention (MLA) has no keys per head to summarise"
    if not getattr(module, "is_causal", True) or not getattr(config, "is_causal", True):
        return "attention that is not causal has no decode step"
    window, context = _window(module), getattr(config, "max_position_embeddings", None) or math.inf
    if window and window < context and window <= (options.quest_budget or window):
        return f"a sliding window already limits it to {window} tokens"
    if getattr(module, "attn_logit_softcapping", None):
        return "the kernels have no soft-capping of logits"
    if getattr(module, "is_kv_shared_layer", False):
        return "it reads another layer's keys and values"
    if _layer_type(module).startswith("hybrid"):
        return "its layer of the cache holds a recurrent state too"
    if reason := why_not_plain_attention(module):
        return reason
    if not options.gets_cache:
        return "its model takes no cache, so it has no decode step"
    if reason := why_other_attention(module, config):
        return reason
    if any(weight.dtype == torch.float64 for weight in module.parameters()):
        return "the kernels do not take float64"
    return "quest_budget is None" if options.quest_budget is None else None


def install(module: nn.Module, options: Options) -> "Quest":
    assert options.quest_budget is not None
    return Quest(module, options.quest_budget, SELECTIONS[options.selection])


class Quest(NewAttention):
    def __init__(self, module: Any, budget: int, selection: Selection) -> None:
        super().__init__(module, IMPLEMENTATION)
        self.budget, self.selection, self.window = budget, selection, _window(module)
        self.description = selection.describe(budget)
        if self.window:
            self.description += f", until its window of {self.window} is full"

    def serve_step(self, kwargs: dict[str, Any], name: str) -> Any:
        module = self.module
        if not isinstance(cache := kwargs.get(name), Cache):
            return self.stock(**kwargs)
        layer, hidden = plain_layer(cache, module.layer_idx), kwargs[self.parameters[0]]
        if needs_gradient(module, layer, hidden, kwargs):
            if isinstance(layer, PagedLayer):
                layer.become_stock()
            return self.stock(**kwargs)
        is_windowed = layer is not None and (self.window or getattr(layer, "is_sliding", False))
        if is_windowed and not _fits_window(layer, hidden.shape[1], self.window):
            return self.stock(**kwargs)
        if (layer := _paged_layer(cache, module.layer_idx, self.selection)) is None:
            warn_unserved("decodes densely, since this cache is offloaded, quantised or of a custom class")
            return self.stock(**kwargs)
        layer.take_edits()
        if not torch.compiler.is_compiling() and _short.serves(module, hidden, kwargs.get("position_embeddings")):
            del kwargs[name]
            result = _short.forward(module, layer, self.budget, attention, **kwargs)
        else:
            result = self.stock(**{**kwargs, name: None, "topkern_layer": layer, "topkern_budget": self.budget})
        if isinstance(layer, PagedLayer):
            layer.show_changes()
        return result


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    topkern_layer: Any = None,
    topkern_budget: int = 0,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`query` is [b, h_q, new tokens, d], and the result [b, new tokens, h_q, d_v]."""
    layer, tokens = topkern_layer, query.shape[2]
    if layer is None:
        return stock_attention(module, query, key, value, attention_mask, kwargs)
    if is_differentiated(query, key, value):  # through a hook on a frozen projection, say
        keys, values = layer.become_stock().update(key, value)
        return stock_attention(module, query, keys, values, attention_mask, kwargs)
    columns, _ = layer.get_mask_sizes(tokens)
    unusual = why_unusual(module, query.dtype, attention_mask, columns, kwargs)
    if tokens == 1:
        if unusual is None and only_hides(attention_mask):
            pages = layer.append(key, value, live_columns(attention_mask))
            sink = None if kwargs.get("s_aux") is None else kwargs["s_aux"].detach().float()
            out = pages.attend(
                query[:, :, 0].detach(), layer.most_columns(), topkern_budget, kwargs.get("scaling"), sink
            )
            return out[:, None], None
        warn_unserved(f"decodes densely, since {unusual or 'the attention mask adds a bias'}")
    keys, values = layer.update(key, value)
    result = stock_attention(module, query, keys, values, attention_mask, kwargs)
    if unusual is None:
        layer.after_dense_step(live_columns(attention_mask), topkern_budget)
    return result


AttentionInterface.register(IMPLEMENTATION, attention)


def _fits_window(layer: Any, tokens: int, window: int | None) -> bool:
    """Whether neither this window nor the layer's own hides a token: in this step, or in any of a static layer."""
    if isinstance(layer, StaticLayer):
        if window is None or layer.max_cache_len >= window:
            return False
        if _may_roll(layer):
            return layer.cumulative_length_int + tokens <= layer.max_cache_len
        return getattr(layer, "_is_croppable", True)  # not one that is made for more tokens than its window
    own = getattr(layer, "sliding_window", None)
    return layer.get_seq_length() + tokens < min(window or math.inf, own or math.inf)


def _may_roll(layer: Any) -> bool:
    return isinstance(layer, StaticSlidingWindowLayer) and not hasattr(layer, "_is_croppable")


_PAGED_KINDS: dict[type, Any] = {
    DynamicLayer: PagedDynamicLayer,
    DynamicSlidingWindowLayer: PagedWindowLayer,
    StaticLayer: PagedStaticLayer,
    StaticSlidingWindowLayer: PagedStaticLayer,
}


def _paged_layer(cache: Cache, index: int, selection: Selection) -> PagedLayer | None:
    """The cache's layer, made a paged one in place if need be. None for one that is more than plain storage."""
    layer = plain_layer(cache, index)
    if isinstance(layer, PagedLayer):
        if layer.selection is not selection:
            layer._drop_pages()
            layer.selection = selection
        return layer
    if (kind := _PAGED_KINDS.get(type(layer))) is None:
        return None
    paged = cache.layers[index] = object.__new__(PagedRollingLayer if _may_roll(layer) else kind)
    own = {"selection": selection, "is_sliding": layer.is_sliding, "stock_kind": type(layer)}
    for name, value in {**vars(layer), **own}.items():
        setattr(paged, name, value)
    return paged


def _window(module: Any) -> int | None:
    """Some modules hold their window, some only their config does, and some configs name one for other layers."""
    layer_type, own = _layer_type(module), getattr(module, "sliding_window", None)
    if own and getattr(module, "is_sliding", True):
        return own
    if layer_type and "sliding" not in layer_type:
        return None
    return getattr(getattr(module, "config", None), "sliding_window", None)  # the cache goes by this


def _layer_type(module: Any) -> str:
    layer_types = getattr(getattr(module, "config", None), "layer_types", None) or ()
    index = getattr(module, "layer_idx", None)
    return layer_types[index] if index is not None and index < len(layer_types) else ""
