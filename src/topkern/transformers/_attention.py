"""What the replacements of attention share: reading transformers' masks, and falling back on its own function."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from topkern._core.checks import FLOATS, dtype_name
from topkern.transformers._pages import holds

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


def stock_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, kwargs: dict[str, Any]) -> Any:
    config, eager = module.config.viewed, sys.modules[type(module).__module__].eager_attention_forward
    stock = ALL_ATTENTION_FUNCTIONS.get_interface(config._attn_implementation, eager)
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
