"""DeepSeek-V4's attention: one softmax over a window of tokens and over compressed entries, on `sparse_mla_decode`.

A layer sees no entries, all the complete ones, or those that its indexer picks. The projections, the pooling, the norms
and RoPE stay the model's own code, and the cache keeps its own layers, so any step can be left to transformers.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

import topkern
from topkern.transformers import _attention
from topkern.transformers._attention import NewAttention, View, holds, own_function, shown, warn_unserved
from topkern.transformers._indexer import among_first
from topkern.transformers._replacement import Options, why_hooked, why_not_plain, why_wrapped
from topkern.transformers._rows import append_entries, as_slots


def concerns(module: nn.Module) -> bool:
    return type(module).__name__ == "DeepseekV4Attention"


def why_not(module: Any, options: Options) -> str | None:
    if not type(module).__module__.startswith("transformers.models."):
        return "it is not transformers' own DeepseekV4Attention"
    return _why_other_code(module) or why_not_plain(module)


def install(module: nn.Module, options: Options) -> "Compressed":
    return Compressed(module)


class Compressed(NewAttention):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.description = f"sparse MLA over a window of {module.sliding_window} tokens"
        if module.compressor is not None:
            indexer = getattr(module.compressor, "indexer", None)
            which = "all entries" if indexer is None else f"the {indexer.index_topk} entries that its indexer picks"
            self.description += f" and {which}, one for each {module.compressor.compress_rate} tokens"

    def why_idle(self) -> str | None:
        return _why_other_code(self.module) or super().why_idle()

    def serve_step(self, kwargs: dict[str, Any], name: str) -> Any:
        module, cache, hidden, masks = self.module, kwargs.get(name), kwargs["hidden_states"], kwargs["attention_mask"]
        if _needs_gradient(module, cache, hidden, kwargs):
            return self.stock(**kwargs)
        # transformers 5.17 has the window's mask alone. Later versions add a running count of live tokens.
        mask, counts = (
            (masks["sliding_attention"], masks.get("compression")) if isinstance(masks, dict) else (masks, None)
        )
        reason = _why_unusual(module, mask, kwargs)
        if reason is None and (columns := _window_columns(mask, module.sliding_window)) is not None:
            cache = DynamicCache(config=self.config) if cache is None else cache
            angles = kwargs["position_embeddings"][module.rope_layer_type]
            return _attend(module, hidden, angles, kwargs["position_ids"], mask, columns, counts, cache), None
        reason = reason or "the attention mask shows more than a window"
        warn_unserved(f"leaves compressed attention to transformers, since {reason}")
        return self.stock(**kwargs)


def _attend(
    module: Any, hidden: Tensor, angles: tuple[Tensor, Tensor], position_ids: Tensor, mask: Tensor, columns: Tensor,
    counts: Tensor | None, cache: Any,
) -> Tensor:  # fmt: skip
    rotate, (cos, sin) = own_function(module, "apply_rotary_pos_emb"), angles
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
        entries, chosen, lengths = _compress(module, hidden, q_residual, position_ids, counts, cache)
        window = window.to(entries.dtype)  # they differ under autocast
        extra.update(extra_cache=_as_pages(entries), extra_indices=as_slots(chosen, entries), extra_topk_lens=lengths)
    out, _ = topkern.sparse_mla_decode(
        q.to(window.dtype), _as_pages(window), as_slots(columns, window), softmax_scale=module.scaling,
        d_v=module.head_dim, sink=module.sinks.float(), **extra,
    )  # fmt: skip
    out = rotate(out.to(q.dtype), cos, -sin, unsqueeze_dim=2)  # a value is its key, so it carries RoPE too
    groups = out.reshape(*hidden.shape[:2], module.config.o_groups, -1)
    return module.o_b_proj(module.o_a_proj(groups).flatten(2))


class _Store:
    """Stands in for the cache, and in transformers 5.17 for its layer, before the compressor and the indexer.

    It stores their entries in preallocated rows and hands none back. So they score and mask nothing, and no step copies
    or reads all entries.
    """

    def __init__(self, cache: Any, index: int) -> None:
        self.cache, self.layer = cache, cache.layers[index]
        self.layers = {index: View(self.layer, update_compressor_states=self._append)}
        self.entries: dict[str, Tensor] = {}  # [b, capacity, d], of the "compressor" and of the "indexer"

    def get_compression_tail(self, *args: Any, **kwargs: Any) -> Any:
        return self.cache.get_compression_tail(*args, **kwargs)

    def update_compressed_states(
        self,
        new: Tensor,
        index: int,
        counts: Tensor,
        tokens: int,
        group_size: int,
        name: str = "indexer",
        **kwargs: Any,
    ) -> Tensor:
        """The cache writes in place if it has room: for all its columns, since padding differs between requests."""
        rows = None
        if type(self.layer).__name__ == "DynamicSlidingWindowCompressedLayer" and not self.cache.offloading:
            held = self.layer.compressed_states
            missing = -((1 - counts.shape[1]) // group_size) - (held[name].shape[1] if name in held else 0)
            rows = append_entries(self.layer, held, name, new.new_zeros(len(new), max(missing, 0), new.shape[2]))
        stored = self.cache.update_compressed_states(new, index, counts, tokens, group_size, name, **kwargs)
        self.entries[name] = stored if rows is None else rows
        return new[:, :0]

    def _append(self, name: str, new: Tensor) -> Tensor:
        self.entries[name] = append_entries(self.layer, self.layer.compressed_kv, name, new)
        self.layer.entry_count[name] += new.shape[1]
        return new[:, :0]


def _compress(
    attention: Any, hidden: Tensor, q_residual: Tensor, position_ids: Tensor, counts: Tensor | None, cache: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Add a step to the cache. Returns all entries [b, capacity, d], a list of them for each query, and its length."""
    compressor, store, queries = attention.compressor, _Store(cache, attention.layer_idx), []

    def keep_queries(q: Tensor, keys: Tensor, hidden: Tensor) -> Tensor:
        queries.append(q)
        return q.new_empty(*q.shape[:2], 0)

    if (indexer := getattr(compressor, "indexer", None)) is not None:
        unscored = functools.partial(type(indexer).forward, View(indexer, scorer=keep_queries))
    rest = (store, attention.layer_idx) if counts is None else (counts, store)
    view = compressor if indexer is None else View(compressor, indexer=unscored)
    type(compressor).forward(view, hidden, q_residual, position_ids, *rest)

    entries, (batch, tokens, _) = store.entries["compressor"], hidden.shape
    if counts is not None:
        counts = counts[:, -tokens - 1 :]
        complete = counts[:, 1:] * (counts.diff() > 0) // compressor.compress_rate
    else:  # transformers 5.17 pools padding too, and masks no entry from a lone query that has no indexer
        stored = store.layer.entry_count["compressor"]
        complete = ((position_ids + 1) // compressor.compress_rate).clamp_max(stored)
        complete = complete.clamp_min(stored) if tokens == 1 and indexer is None else complete
    complete = complete.expand(batch, tokens)
    if indexer is None:
        every = torch.arange(entries.shape[1], dtype=torch.int32, device=hidden.device)
        return entries, every.expand(1, tokens, -1), complete
    scorer, keys = indexer.scorer, store.entries["indexer"]
    weights = scorer.weights_proj(hidden).float() * (scorer.weights_scaling * scorer.softmax_scale)
    chosen = among_first(queries[0].to(keys.dtype), keys, weights, complete, indexer.index_topk)
    return entries, chosen, complete.clamp_max(indexer.index_topk)


def _as_pages(rows: Tensor) -> Tensor:
    return rows.reshape(-1, 1, rows.shape[2])


def _window_columns(mask: Tensor, size: int) -> Tensor | None:
    """int32 [b or 1, tokens, size]: the columns that each query sees, and -1. None if some span more than `size`."""
    visible, width = shown(mask[:, 0]), mask.shape[3]
    columns = visible.byte().argmax(2, keepdim=True) + torch.arange(size, device=mask.device)
    listed = visible.gather(2, columns.clamp_max(width - 1)) & (columns < width)
    complaint = "the attention mask shows more than a window"
    if width > size and not holds(listed.sum() == visible.sum(), complaint, may_sync=True):
        return None
    return torch.where(listed, columns, -1).int()


def _needs_gradient(module: Any, cache: Any, hidden: Tensor, kwargs: dict[str, Any]) -> bool:
    """A hook on a frozen projection may bring one in, when it is too late to take the step out of the cache."""
    layer = None if cache is None or len(cache.layers) <= module.layer_idx else cache.layers[module.layer_idx]
    if _attention.needs_gradient(module, layer, hidden, kwargs):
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
    return None if _attention.only_hides(mask, may_sync=tokens > 1) else "the attention mask adds a bias"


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
