"""Sparse decoding in multi-head and grouped-query attention.

A served module runs its own forward, but with the cache's layer in place of the cache. That is passed on to
`attention`, which so gets the new keys alone and stores them itself. On a CPU, a step without gradients takes
the shorter forward of `_short.py`.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, Cache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer

from topkern.transformers import _attention, _short
from topkern.transformers._attention import NewAttention, live_columns, only_hides, stock_attention, warn_unserved
from topkern.transformers._paged_layers import PagedDynamicLayer, PagedLayer, PagedWindowLayer
from topkern.transformers._plain_attention import why_not_plain_attention
from topkern.transformers._replacement import Options, is_differentiated
from topkern.transformers._selection import SELECTIONS, Selector
from topkern.transformers._static_layers import PagedRollingLayer, PagedStaticLayer

IMPLEMENTATION = "topkern_quest"
SHORT_PROMPT = 256  # tokens. Making pages would add several percent to such a prefill, so the next step makes them
_PAGED_KINDS: dict[type, Any] = {
    DynamicLayer: PagedDynamicLayer,
    DynamicSlidingWindowLayer: PagedWindowLayer,
    StaticLayer: PagedStaticLayer,
    StaticSlidingWindowLayer: PagedStaticLayer,
}

concerns = _attention.is_attention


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
    if reason := _attention.why_other_attention(module, config):
        return reason
    if any(weight.dtype == torch.float64 for weight in module.parameters()):
        return "the kernels do not take float64"
    return "quest_budget is None" if options.quest_budget is None else None


def install(module: nn.Module, options: Options) -> "Quest":
    assert options.quest_budget is not None
    return Quest(module, options.quest_budget, SELECTIONS[options.selection])


class Quest(NewAttention):
    def __init__(self, module: Any, budget: int, selection: Selector) -> None:
        super().__init__(module, _attn_implementation=IMPLEMENTATION)
        self.budget, self.selection, self.window = budget, selection, _window(module)
        self.description = selection.description.format(budget)
        if self.window:
            self.description += f", until its window of {self.window} is full"

    def serve_step(self, kwargs: dict[str, Any], name: str) -> Any:
        module, cache, hidden = self.module, kwargs.get(name), kwargs.get(self.parameters[0])
        if not isinstance(cache, Cache) or (layer := self._layer_for_step(cache, hidden, kwargs)) is None:
            return self.stock(**kwargs)
        if getattr(layer, "loan", None):
            layer.take_edits()
        del kwargs[name]
        if _short.serves(module, hidden, kwargs.get("position_embeddings")):
            result = _short.forward(module, layer, self.budget, attention, **kwargs)
        else:
            result = self.stock(**kwargs, **{name: None}, topkern_step=(layer, self.budget))
        if getattr(layer, "loan", None):
            layer.show_changes()
        return result

    def _layer_for_step(self, cache: Cache, hidden: Any, kwargs: dict[str, Any]) -> Any:
        """The cache's layer, made a paged one in place if need be. None if the step is left to transformers."""
        layer, tokens = _attention.plain_layer(cache, self.module.layer_idx), hidden.shape[1]
        if _attention.needs_gradient(self.module, layer, hidden, kwargs):
            if isinstance(layer, PagedLayer):
                layer.become_stock()
            return None
        is_windowed = layer is not None and (self.window or getattr(layer, "is_sliding", False))
        if is_windowed and not _fits_window(layer, tokens, self.window):
            return None
        if type(layer) in _PAGED_KINDS:
            if layer.is_initialized or isinstance(layer, StaticLayer) or not 1 < tokens <= SHORT_PROMPT:
                layer = cache.layers[self.module.layer_idx] = _as_paged(layer, self.selection)
        elif not isinstance(layer, PagedLayer):
            warn_unserved("decodes densely, since this cache is offloaded, quantised or of a custom class")
            return None
        elif type(layer.selection) is not type(self.selection):
            layer._drop_pages()
            layer.selection = self.selection
        return layer


def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    """`query` is [b, h_q, new tokens, d], and the result [b, new tokens, h_q, d_v]."""
    (layer, budget), tokens = kwargs.pop("topkern_step", (None, 0)), query.shape[2]
    if isinstance(layer, PagedLayer) and is_differentiated(query, key, value):  # through a hook, say
        layer = layer.become_stock()
    if not isinstance(layer, PagedLayer):
        keys, values = (key, value) if layer is None else layer.update(key, value)
        return stock_attention(module, query, keys, values, mask, kwargs)
    unusual = _attention.why_unusual(module, query.dtype, mask, layer.get_mask_sizes(tokens)[0], kwargs)
    if tokens == 1:
        if unusual is None and only_hides(mask):
            pages = layer.append(key, value, live_columns(mask))
            sink = None if kwargs.get("s_aux") is None else kwargs["s_aux"].detach().float()
            out = pages.attend(query[:, :, 0].detach(), layer.most_columns(), budget, kwargs.get("scaling"), sink)
            return out[:, None], None
        warn_unserved(f"decodes densely, since {unusual or 'the attention mask adds a bias'}")
    result = stock_attention(module, query, *layer.update(key, value), mask, kwargs)
    if unusual is None and isinstance(layer, PagedStaticLayer):
        layer.after_dense_step(live_columns(mask), budget)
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


def _as_paged(layer: Any, selection: Selector) -> PagedLayer:
    paged = object.__new__(PagedRollingLayer if _may_roll(layer) else _PAGED_KINDS[type(layer)])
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
