"""What the replacements of attention share: transformers' masks and caches, and its own function to fall back on."""

import inspect
import sys
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from topkern._core import unstable
from topkern._core.checks import FLOATS, dtype_name
from topkern.transformers._replacement import NewForward, is_differentiated, is_stock, setting

CACHE_NAMES = ("cache", "past_key_values")  # versions of transformers differ
EAGER = "eager_attention_forward"
MASKED_BELOW = -1e4  # what an additive mask holds at most for a hidden token
GROWTH = 1.25  # of a full cache. Doubling would waste up to half of what is often most of a GPU's memory
LEAST_SPARE_TOKENS = 256


def is_attention(module: nn.Module) -> bool:
    """Attention, but not a wrapper around it."""
    return [part for part in module.modules() if type(part).__name__.endswith("Attention")] == [module]


class View:
    """An object as it is at any moment, but for some attributes."""

    def __init__(self, viewed: Any, **differences: Any) -> None:
        self.viewed = viewed
        for name, value in differences.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if name == "viewed" or name.startswith("__"):  # copy and pickle probe an empty instance
            raise AttributeError(name)
        return getattr(self.viewed, name)


class NewAttention(NewForward):
    """Gives one module a view of its config, which may name a function that is registered with `AttentionInterface`.

    The model's config is untouched, so masks and all other layers stay transformers' own. A subclass writes
    `serve_step`, which gets the call's arguments by name, and the name that the cache would have among them.
    """

    serve_step: Any

    def __init__(self, module: Any, **differences: str) -> None:
        super().__init__(module)
        self.config, self.parameters = module.config, list(inspect.signature(type(module).forward).parameters)[1:]
        module.config = View(module.config, **differences)

    def serve(self, *args: Any, **kwargs: Any) -> Any:
        if args:
            kwargs = dict(zip(self.parameters, args, strict=False), **kwargs)
        return self.serve_step(kwargs, "cache" if "cache" in kwargs else "past_key_values")

    def why_idle(self) -> str | None:
        return super().why_idle() or why_other_attention(self.module, self.config)

    def remove(self) -> None:
        super().remove()
        self.module.config = self.config


def why_other_attention(module: Any, config: Any) -> str | None:
    """Why the kernels cannot stand in for the attention function that the config names."""
    if (name := setting(config, "_attn_implementation")) in ("flex_attention", "paged|eager"):
        return 'its attn_implementation is not served; load the model with "sdpa"'
    if not is_stock(ALL_ATTENTION_FUNCTIONS.get(name) or own_function(module, EAGER)):
        return f"the function of its attn_implementation, {name}, is not transformers' own"
    return None


def own_function(module: nn.Module, name: str) -> Any:
    """The function that this name now stands for in the module's source file."""
    return getattr(sys.modules[type(module).__module__], name)


def stock_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, kwargs: dict[str, Any]) -> Any:
    config = module.config.viewed
    stock = ALL_ATTENTION_FUNCTIONS.get_interface(setting(config, "_attn_implementation"), own_function(module, EAGER))
    # FlashAttention's function looks its own name up in the module's config.
    return stock(View(module, config=config), query, key, value, mask, **kwargs)


def why_unusual(module: Any, dtype: torch.dtype, mask: Any, columns: int, kwargs: dict[str, Any]) -> str | None:
    """What about this call, rather than the module, is beyond the kernels."""
    if dtype not in FLOATS:
        return f"the kernels do not take {dtype_name(dtype)}"
    if kwargs.get("dropout") or kwargs.get("softcap") or (kwargs.get("sliding_window") or columns) < columns:
        return "attention has dropout, a soft cap or a sliding window"
    if kwargs.get("output_attentions", setting(module.config.viewed, "output_attentions")):
        return "attention weights were asked for"
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.shape[-1] != columns or (mask.dim() == 4 and mask.shape[1] != 1):
        return "the attention mask is not one row a request"
    return None


def warn_unserved(text: str) -> None:
    """Of a step that is left to transformers. A warning would break torch.compile's graph."""
    if not torch.compiler.is_compiling():
        warnings.warn(f"topkern {text}", stacklevel=1)


def holds(condition: Tensor, complaint: str, may_sync: bool = False) -> bool:
    """A condition's value where it may be read. Elsewhere it is taken as true, and the device asserts it."""
    if not torch.compiler.is_compiling():
        is_captured = condition.is_cuda and torch.cuda.is_current_stream_capturing()
        if condition.is_cpu or (may_sync and not is_captured):
            return bool(condition)
    unstable.assert_on_device(condition, f"topkern: {complaint}")
    return True


def only_hides(mask: Tensor | None, may_sync: bool = False) -> bool:
    if mask is None or not mask.is_floating_point():
        return True
    return holds(((mask == 0) | (mask <= MASKED_BELOW)).all(), "the attention mask adds a bias", may_sync)


def live_columns(mask: Tensor | None) -> Tensor | None:
    """Which columns the last query sees, [b or 1, columns], from the masks of FlashAttention (2-D), SDPA or eager."""
    if mask is None:
        return None
    return shown(mask[:, 0, -1] if mask.dim() == 4 else mask)


def shown(mask: Tensor) -> Tensor:
    return mask == 0 if mask.is_floating_point() else mask.bool()


def room_for(tokens: int) -> int:
    """The capacity that a full dynamic cache grows to."""
    return max(int(tokens * GROWTH), tokens + LEAST_SPARE_TOKENS)


def check_static_room(layer: Any, start: Any, tokens: int, new: Tensor) -> None:
    """Only where the length can be read without a sync."""
    if new.is_cpu and not torch.compiler.is_compiling() and (length := int(start) + tokens) > layer.max_cache_len:
        raise ValueError(f"the static cache holds {layer.max_cache_len} tokens, got {length}")


def plain_layer(cache: Cache, index: int) -> Any:
    """The cache's layer, or None if the cache does more in `update` than hand tokens to it."""
    if cache.offloading or type(cache).update is not Cache.update:
        return None
    while cache.layer_class_to_replicate is not None and len(cache.layers) <= index:
        cache.layers.append(cache.layer_class_to_replicate())
    return cache.layers[index]


def needs_gradient(module: nn.Module, layer: Any, hidden: Tensor, kwargs: dict[str, Any]) -> bool:
    """Whether a step does: for the module's weights, its inputs, or what the cache's layer already holds."""
    if not torch.is_grad_enabled():
        return is_differentiated()
    return is_differentiated(hidden, module, *kwargs.values(), *(() if layer is None else vars(layer).values()))
