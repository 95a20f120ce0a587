"""DeepSeek-V4's attention: one softmax over a window of tokens and over compressed entries, on `sparse_mla_decode`.

A layer sees no entries, all the complete ones, or those that its indexer picks. The projections, the pooling, the norms
and RoPE stay the model's own code, and the cache keeps its own layers, so any step can be left to transformers.
"""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

import topkern
from topkern.transformers._attention import CACHE_NAMES, only_hides, shown, warn_unserved
from topkern.transformers._cache import needs_gradient
from topkern.transformers._entries import compress
from topkern.transformers._pages import holds
from topkern.transformers._replacement import NewForward, Options, why_hooked, why_not_plain, why_wrapped
from topkern.transformers._rows import first_slots


def concerns(module: nn.Module) -> bool:
    return type(module).__name__ == "DeepseekV4Attention"


def why_not(module: Any, options: Options) -> str | None:
    if not type(module).__module__.startswith("transformers.models."):
        return "it is not transformers' own DeepseekV4Attention"
    return _why_other_code(module) or why_not_plain(module)


def install(module: nn.Module, options: Options) -> "Compressed":
    return Compressed(module)


class Compressed(NewForward):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.parameters = list(inspect.signature(type(module).forward).parameters)[1:]
        self.description = f"sparse MLA over a window of {module.sliding_window} tokens"
        if module.compressor is not None:
            indexer = getattr(module.compressor, "indexer", None)
            which = "all entries" if indexer is None else f"the {indexer.index_topk} entries that its indexer picks"
            self.description += f" and {which}, one for each {module.compressor.compress_rate} tokens"

    def why_idle(self) -> str | None:
        return super().why_idle() or _why_other_code(self.module)

    def serve(self, *args: Any, **kwargs: Any) -> Any:
        kwargs = dict(zip(self.parameters, args, strict=False), **kwargs)
        module, hidden, masks = self.module, kwargs["hidden_states"], kwargs["attention_mask"]
        cache = next((kwargs[name] for name in CACHE_NAMES if name in kwargs), None)
        if _needs_gradient(module, cache, hidden, kwargs):
            return self.stock(**kwargs)
        # transformers 5.17 has the window's mask alone. Later versions add a running count of live tokens.
        mask, counts = (
            (masks["sliding_attention"], masks.get("compression")) if isinstance(masks, dict) else (masks, None)
        )
        reason = _why_unusual(module, mask, kwargs)
        if reason is None and (columns := _window_columns(mask, module.sliding_window)) is not None:
            cache = DynamicCache(config=module.config) if cache is None else cache
            angles = kwargs["position_embeddings"][module.rope_layer_type]
            return _attend(module, hidden, angles, kwargs["position_ids"], mask, columns, counts, cache), None
        reason = reason or "the attention mask shows more than a window"
        warn_unserved(f"leaves compressed attention to transformers, since {reason}")
        return self.stock(**kwargs)


def _attend(
    module: Any, hidden: Tensor, angles: tuple[Tensor, Tensor], position_ids: Tensor, mask: Tensor, columns: Tensor,
    counts: Tensor | None, cache: Any,
) -> Tensor:  # fmt: skip
    rotate, (cos, sin) = sys.modules[type(module).__module__].apply_rotary_pos_emb, angles
    q_residual = module.q_a_norm(module.q_a_proj(hidden))
    q = module.q_b_proj(q_residual).unflatten(2, (-1, module.head_dim))
    q = rotate(module.q_b_norm(q.transpose(1, 2)), cos, sin).transpose(1, 2)
    kv = rotate(module.kv_norm(module.kv_proj(hidden))[:, None], cos, sin)
    window = cache.update(kv, kv, module.layer_idx)[0][:, 0]
    extra: dict[str, Any] = {}
    if window.shape[1] != mask.shape[3]:
        raise ValueError(
            f"the attention mask has {mask.shape[3]} columns, but the cache gives {window.shape[1]} tokens"
        )
    if module.compressor is not None:
        entries, chosen, lengths = compress(module, hidden, q_residual, position_ids, counts, cache)
        window = window.to(entries.dtype)  # they differ under autocast
        extra = {
            "extra_cache": _as_pages(entries),
            "extra_indices": _slots(chosen, entries),
            "extra_topk_lens": lengths,
        }
    out, _ = topkern.sparse_mla_decode(
        q.to(window.dtype), _as_pages(window), _slots(columns, window), softmax_scale=module.scaling,
        d_v=module.head_dim, sink=module.sinks.float(), **extra,
    )  # fmt: skip
    out = rotate(out.to(q.dtype), cos, -sin, unsqueeze_dim=2)  # a value is its key, so it carries RoPE too
    groups = out.reshape(*hidden.shape[:2], module.config.o_groups, -1)
    return module.o_b_proj(module.o_a_proj(groups).flatten(2))


def _as_pages(rows: Tensor) -> Tensor:
    return rows.reshape(-1, 1, rows.shape[2])


def _slots(columns: Tensor, rows: Tensor) -> Tensor:
    """Each request's columns, [b or 1, tokens, n], as slots of its flattened rows. -1 stays."""
    return torch.where(columns < 0, -1, columns + first_slots(rows)[..., None])


def _window_columns(mask: Tensor, size: int) -> Tensor | None:
    """int32 [b or 1, tokens, size]: the columns that each query sees, and -1. None if some span more than `size`."""
    visible, width = shown(mask[:, 0]), mask.shape[3]
    columns = visible.byte().argmax(2, keepdim=True) + torch.arange(size, device=mask.device)
    listed = visible.gather(2, columns.clamp_max(width - 1)) & (columns < width)
    complaint = "topkern: the attention mask shows more than a window"
    if width > size and not holds(listed.sum() == visible.sum(), complaint, may_sync=True):
        return None
    return torch.where(listed, columns, -1).int()


def _needs_gradient(module: Any, cache: Any, hidden: Tensor, kwargs: dict[str, Any]) -> bool:
    """A hook on a frozen projection may bring one in, when it is too late to take the step out of the cache."""
    layer = None if cache is None or len(cache.layers) <= module.layer_idx else cache.layers[module.layer_idx]
    if needs_gradient(module, layer, hidden, kwargs):
        return True
    return torch.is_grad_enabled() and any(why_hooked(part) for part in module.modules() if part is not module)


def _why_unusual(module: Any, mask: Any, kwargs: dict[str, Any]) -> str | None:
    """What about this call, rather than the module, is beyond the kernels."""
    if module.training and module.attention_dropout:
        return "attention has dropout"
    if kwargs.get("output_attentions", module.config.output_attentions):
        return "attention weights were asked for"
    tokens = kwargs["hidden_states"].shape[1]
    if not isinstance(mask, Tensor) or not mask.is_floating_point() or mask.shape[1:-1] != (1, tokens):
        return "the attention mask is not one additive row a query"
    return None if only_hides(mask, may_sync=tokens > 1) else "the attention mask adds a bias"


def _why_other_code(module: Any) -> str | None:
    if module.config._attn_implementation not in (None, "eager"):
        return 'its attn_implementation is not served; load the model with "eager"'
    if module.sinks.dtype == torch.float64:
        return "the kernels do not take float64"
    part = module
    for name in ("compressor", "indexer", "scorer"):  # each holds the next, and none is called as a module
        if (part := getattr(part, name, None)) is None:
            return None
        if not type(part).__module__.startswith("transformers.models."):
            return f"its {name} is a {type(part).__name__}"
        if reason := why_wrapped(part):
            return f"its {name} {reason}"
    return None
