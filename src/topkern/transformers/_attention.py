"""What the replacements of attention share: reading transformers' masks, and falling back on its own function."""

import inspect
import sys
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from topkern._core.checks import FLOATS, dtype_name
from topkern.transformers._pages import holds
from topkern.transformers._replacement import NewForward, is_stock

CACHE_NAMES = ("cache", "past_key_values")  # versions of transformers differ
MASKED_BELOW = -1e4  # what an additive mask holds at most for a hidden token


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
    """Makes one module call a function that is registered with `AttentionInterface`, through a view of its config.

    The model's config is untouched, so masks and all other layers stay transformers' own. A subclass writes
    `serve_step`, which gets the call's arguments by name, and the name of the cache among them, if there is one.
    """

    serve_step: Any

    def __init__(self, module: Any, implementation: str) -> None:
        super().__init__(module)
        self.config, self.parameters = module.config, list(inspect.signature(type(module).forward).parameters)[1:]
        module.config = View(module.config, _attn_implementation=implementation)

    def serve(self, *args: Any, **kwargs: Any) -> Any:
        if args:
            kwargs = dict(zip(self.parameters, args, strict=False), **kwargs)
        return self.serve_step(kwargs, next((name for name in CACHE_NAMES if name in kwargs), ""))

    def why_idle(self) -> str | None:
        return super().why_idle() or why_other_attention(self.module, self.config)

    def remove(self) -> None:
        super().remove()
        self.module.config = self.config


def why_other_attention(module: Any, config: Any) -> str | None:
    """Why the kernels cannot stand in for the attention function that the config names."""
    if (name := config._attn_implementation) in ("flex_attention", "paged|eager"):
        return 'its attn_implementation is not served; load the model with "sdpa"'
    if not is_stock(ALL_ATTENTION_FUNCTIONS.get(name) or _eager_attention(module)):
        return f"the function of its attn_implementation, {name}, is not transformers' own"
    return None


def _eager_attention(module: Any) -> Any:
    return sys.modules[type(module).__module__].eager_attention_forward


def stock_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, kwargs: dict[str, Any]) -> Any:
    config = module.config.viewed
    stock = ALL_ATTENTION_FUNCTIONS.get_interface(config._attn_implementation, _eager_attention(module))
    # FlashAttention's function looks its own name up in the module's config.
    return stock(View(module, config=config), query, key, value, mask, **kwargs)


def why_unusual(module: Any, dtype: torch.dtype, mask: Any, columns: int, kwargs: dict[str, Any]) -> str | None:
    """What about this call, rather than the module, is beyond the kernels."""
    if dtype not in FLOATS:
        return f"the kernels do not take {dtype_name(dtype)}"
    if kwargs.get("dropout") or kwargs.get("softcap") or (kwargs.get("sliding_window") or columns) < columns:
        return "attention has dropout, a soft cap or a sliding window"
    if kwargs.get("output_attentions", module.config.viewed.output_attentions):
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


def only_hides(mask: Tensor | None, may_sync: bool = False) -> bool:
    if mask is None or not mask.is_floating_point():
        return True
    return holds(((mask == 0) | (mask <= MASKED_BELOW)).all(), "topkern: the attention mask adds a bias", may_sync)


def live_columns(mask: Tensor | None) -> Tensor | None:
    """Which columns the last query sees, [b or 1, columns], from the masks of FlashAttention (2-D), SDPA or eager."""
    if mask is None:
        return None
    return shown(mask[:, 0, -1] if mask.dim() == 4 else mask)


def shown(mask: Tensor) -> Tensor:
    return mask == 0 if mask.is_floating_point() else mask.bool()
