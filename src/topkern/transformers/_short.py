"""A shorter forward for Quest layers on a CPU, where each PyTorch operator costs as much as real work.

It does what the forward of each class in `CLASSES` does, and calls the same submodules. For most one-token steps,
all between the projections is two operations. Submodules are taken from `_modules`, since nn.Module's
`__getattr__` is slow.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from topkern._core import settings
from topkern._core.backends import CPU, backend_of
from topkern._core.checks import FLOATS
from topkern._core.processor import why_not_vectors
from topkern._ops.rotary.api import _rotary
from topkern.transformers._attention import live_columns, only_hides, own_function, why_unusual
from topkern.transformers._replacement import is_stock

CLASSES = frozenset(
    f"{family}Attention"
    for family in (
        *("Llama", "SmolLM3", "Mistral", "Ministral", "Mixtral", "Phi3", "Gemma3"),
        *("Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe", "Granite", "GraniteMoe", "GraniteMoeShared"),
    )
)


def serves(module: Any, hidden: Tensor | None, angles: tuple[Tensor, Tensor] | None) -> bool:
    if torch.compiler.is_compiling() or hidden is None or angles is None or type(module).__name__ not in CLASSES:
        return False
    if not hidden.is_cpu or hidden.dtype not in FLOATS or angles[0].dtype != hidden.dtype:
        return False
    if module.training or torch.is_autocast_enabled("cpu") or torch.is_grad_enabled():
        return False
    return is_stock(own_function(module, "apply_rotary_pos_emb")) and _runs_cpu_kernels(*settings.fingerprint())


def forward(
    module: Any, layer: Any, budget: int, attention: Callable[..., Any], hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor], attention_mask: Any = None, **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """`attention` is the function that the module's own forward would call."""
    (q, k, v), (batch, tokens, _) = _project(module, hidden_states), hidden_states.shape
    cos, sin = position_embeddings if vars(module).get("use_rope", True) else (None, None)
    if tokens == 1 and _is_plain_token(module, layer, hidden_states, attention_mask, kwargs):
        q = layer.pages.rotate_and_append(q, k, v, cos, sin)
        layer.count(1)
        out, weights = layer.pages.attend(q, layer.most_columns(), budget, module.scaling), None
    else:
        q, k, v = (x.view(batch, tokens, -1, module.head_dim) for x in (q, k, v))
        if cos is not None and sin is not None:
            q, k = _rotary(q, k, cos, sin)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        options = {"dropout": 0.0, "scaling": module.scaling, **kwargs}
        out, weights = attention(module, q, k, v, attention_mask, topkern_step=(layer, budget), **options)
    return module._modules["o_proj"](out.reshape(batch, tokens, -1)), weights


def _is_plain_token(module: Any, layer: Any, hidden: Tensor, mask: Any, kwargs: dict[str, Any]) -> bool:
    columns = 0 if mask is None else layer.get_mask_sizes(1)[0]
    if why_unusual(module, hidden.dtype, mask, columns, kwargs) or not only_hides(mask):
        return False
    return layer.takes_token(hidden, live_columns(mask))


@functools.lru_cache(maxsize=64)
def _runs_cpu_kernels(*fingerprint: Any) -> bool:
    now = settings.current()
    is_avoided = any(backend_of(name) is CPU for name in now.avoided)
    return now.backend in (None, CPU.name) and not is_avoided and why_not_vectors() is None


def _project(module: Any, hidden: Tensor) -> tuple[Tensor, ...]:
    """q, k and v, each [b, t, heads * d]."""
    parts, d = module._modules, module.head_dim
    if "qkv_proj" in parts:
        qkv, width = parts["qkv_proj"](hidden), module.num_key_value_heads * d
        return qkv.split([qkv.shape[2] - 2 * width, width, width], 2)
    q, k, v = parts["q_proj"](hidden), parts["k_proj"](hidden), parts["v_proj"](hidden)
    if "q_norm" in parts:
        q, k = (_normalise(module, parts[name], x) for name, x in (("q_norm", q), ("k_norm", k)))
    return q, k, v


def _normalise(module: Any, norm: Any, x: Tensor) -> Tensor:
    """Hooks on the norm see the shape that the module's own forward gives it."""
    heads = x.unflatten(2, (-1, module.head_dim))
    if type(module).__name__.startswith("Gemma"):
        return norm(heads.transpose(1, 2)).transpose(1, 2).flatten(2)
    return norm(heads).flatten(2)
