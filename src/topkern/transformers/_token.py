"""A one-token step of a Quest layer on a CPU, where each PyTorch operator costs as much as real work.

It does what the forward of every served class does, and calls the same submodules. All between the projections is one
operation. Submodules are taken from `_modules`, since nn.Module's `__getattr__` is slow.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from topkern._core import settings
from topkern._core.processor import why_not_vectors
from topkern.transformers._attention import live_columns, only_hides, why_unusual


def step(module: Any, layer: Any, budget: int, kwargs: dict[str, Any]) -> Tensor | None:
    """The layer's output. None, with nothing done, if the call is one for the module's own forward."""
    hidden, mask = kwargs.get("hidden_states"), kwargs.get("attention_mask")
    if hidden is None or not hidden.is_cpu or hidden.shape[1] != 1 or not _is_plain(module):
        return None
    cos, sin = kwargs["position_embeddings"] if vars(module).get("use_rope", True) else (None, None)
    columns = 0 if mask is None else layer.get_mask_sizes(1)[0]
    if why_unusual(module, hidden.dtype, mask, columns, kwargs) or not only_hides(mask):
        return None
    live = live_columns(mask)
    if (cos is not None and cos.dtype != hidden.dtype) or not layer.takes_token(hidden, live):
        return None
    out = layer.pages.step(*_project(module, hidden), cos, sin, budget, module.scaling)
    layer.count_token()
    return module._modules["o_proj"](out)


def _is_plain(module: Any) -> bool:
    if module.training or torch.is_autocast_enabled("cpu"):
        return False
    kind = type(module)
    rotary = sys.modules[kind.__module__].apply_rotary_pos_emb
    return _are_stock(kind.forward, rotary) and _runs_cpu_kernels(*settings.fingerprint())


@functools.lru_cache(maxsize=64)
def _are_stock(*functions: Any) -> bool:
    """Whether no other library has put its own in their place."""
    return all(function.__module__.startswith(("transformers.", "kernels.")) for function in functions)


@functools.lru_cache(maxsize=64)
def _runs_cpu_kernels(*fingerprint: Any) -> bool:
    return settings.current().backend in (None, "cpu") and why_not_vectors() is None


def _project(module: Any, hidden: Tensor) -> tuple[Tensor, ...]:
    """q, k and v, each [b, 1, heads * d]."""
    parts, d = module._modules, module.head_dim
    if "qkv_proj" in parts:
        qkv, width = parts["qkv_proj"](hidden), module.num_key_value_heads * d
        return qkv.split([qkv.shape[2] - 2 * width, width, width], 2)
    q, k, v = parts["q_proj"](hidden), parts["k_proj"](hidden), parts["v_proj"](hidden)
    if "q_norm" in parts:
        heads = (len(q), -1, 1, d) if type(module).__name__.startswith("Gemma") else (len(q), 1, -1, d)
        q, k = parts["q_norm"](q.view(heads)).reshape(q.shape), parts["k_norm"](k.view(heads)).reshape(k.shape)
    return q, k, v
