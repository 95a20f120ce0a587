"""What all replacements of attention need of transformers' caches."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from topkern.transformers._replacement import is_differentiated, is_transformed

GROWTH = 1.25  # doubling would waste up to half of what is often most of a GPU's memory
LEAST_SPARE_TOKENS = 256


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
        return is_transformed()
    return is_differentiated(hidden, module, *kwargs.values(), *(() if layer is None else vars(layer).values()))
