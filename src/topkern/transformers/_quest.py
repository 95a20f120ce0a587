"""Quest decoding in multi-head and grouped-query attention.

A served module runs its own forward, but with the cache's layer in place of the cache. That is passed on to
`attention`, which so gets the new keys alone and stores them itself. The module finds `attention` through a view of
its config. The model's config is untouched, so masks, dense steps and all other layers stay transformers' own.
On a CPU, a step without gradients takes the shorter forward of `_short.py`.
"""

import numbers
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, Cache

from topkern._core.checks import check_range
from topkern.transformers import _short
from topkern.transformers._attention import View, is_attention, live_columns, only_hides, stock_attention, why_unusual
from topkern.transformers._cache import paged_layer
from topkern.transformers._pages import LEAST_BUDGET, PAGE_SIZE
from topkern.transformers._replacement import NewForward, Options

IMPLEMENTATION = "topkern_quest"

# Those whose forward does nothing with the cache but update it, and hands the result straight to attention.
# `_short.py` repeats what else they do.
SERVED_CLASSES = frozenset(
    f"{family}Attention"
    for family in (
        *("Llama", "SmolLM3", "Mistral", "Mixtral", "Phi3", "Gemma3"),
        *("Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe", "Granite", "GraniteMoe", "GraniteMoeShared"),
    )
)


def check_budget(name: str, budget: object) -> int:
    if isinstance(budget, bool) or not isinstance(budget, numbers.Integral):
        raise TypeError(f"{name} must be an int, a number of tokens; got {type(budget).__name__}")
    check_range(name, int(budget), LEAST_BUDGET)
    return int(budget)


concerns = is_attention


def why_not(module: nn.Module, options: Options) -> str | None:
    config, kind = getattr(module, "config", None), type(module)
    if hasattr(module, "kv_lora_rank"):
        return "latent attention (MLA) has no keys per head to summarise"
    if not getattr(module, "is_causal", True) or not getattr(config, "is_causal", True):
        return "attention that is not causal has no decode step"
    if window := _window(module):
        return f"a sliding window already limits it to {window} tokens"
    if getattr(module, "attn_logit_softcapping", None):
        return "quest_decode has no soft-capping of logits"
    if getattr(module, "sinks", None) is not None:
        return "attention sinks are not served"
    if kind.__name__ not in SERVED_CLASSES or not kind.__module__.startswith("transformers.models."):
        return f"{kind.__name__} is not one of the attention classes that topkern serves"
    if getattr(config, "_attn_implementation", None) in ("flex_attention", "paged|eager"):
        return 'its attn_implementation is not served; load the model with "sdpa"'
    if any(weight.dtype == torch.float64 for weight in module.parameters()):
        return "quest_decode does not take float64"
    return "quest_budget is None" if options.quest_budget is None else None


def install(module: nn.Module, options: Options) -> "Quest":
    assert options.quest_budget is not None
    return Quest(module, options.quest_budget)


class Quest(NewForward):
    def __init__(self, module: Any, budget: int) -> None:
        super().__init__(module)
        self.budget, self.config = budget, module.config
        self.description = f"Quest decoding, {budget} tokens in pages of {PAGE_SIZE}"
        module.config = View(module.config, _attn_implementation=IMPLEMENTATION)

    def remove(self, module: nn.Module) -> None:
        super().remove(module)
        module.config = self.config

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        module, name = self.module, "cache" if "cache" in kwargs else "past_key_values"  # versions differ
        if not isinstance(cache := kwargs.get(name), Cache) or (module.training and torch.is_grad_enabled()):
            return self.stock(*args, **kwargs)
        if (layer := paged_layer(cache, module.layer_idx)) is None:
            _warn_dense("this cache is offloaded, quantised or of a custom class")
            return self.stock(*args, **kwargs)
        is_own = not args and self.displaced is None and not torch.compiler.is_compiling()
        if is_own and _short.serves(module, kwargs.get("hidden_states"), kwargs.get("position_embeddings")):
            del kwargs[name]
            return _short.forward(module, layer, self.budget, attention, **kwargs)
        return self.stock(*args, **{**kwargs, name: None, "topkern_layer": layer, "topkern_budget": self.budget})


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
    columns, _ = layer.get_mask_sizes(tokens)
    unusual = why_unusual(module, query.dtype, attention_mask, columns, kwargs)
    if tokens == 1:
        if unusual is None and only_hides(attention_mask):
            pages = layer.append(key, value, live_columns(attention_mask))
            return pages.attend(query[:, :, 0].detach(), topkern_budget, kwargs.get("scaling"))[:, None], None
        _warn_dense(unusual or "the attention mask adds a bias")
    keys, values = layer.update(key, value)
    result = stock_attention(module, query, keys, values, attention_mask, kwargs)
    if unusual is None:
        layer.after_dense_step(live_columns(attention_mask))
    return result


AttentionInterface.register(IMPLEMENTATION, attention)


def _window(module: Any) -> int | None:
    """Some modules hold their window, some only their config does, and some configs name one for other layers."""
    config = getattr(module, "config", None)
    if hasattr(module, "sliding_window"):
        return module.sliding_window
    layer_types, index = getattr(config, "layer_types", None), getattr(module, "layer_idx", None)
    if layer_types and index is not None and layer_types[index] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None)


def _warn_dense(reason: str) -> None:
    if not torch.compiler.is_compiling():
        warnings.warn(f"topkern decodes densely, since {reason}", stacklevel=1)
