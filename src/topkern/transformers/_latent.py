"""Multi-head latent attention, dense (MLA) and sparse (DSA), with absorbed weights over one latent cache.

A served module keeps its own forward. With `expand_kv` as the identity, `attention` gets the latent as its key and the
rotary key as its value. It moves `kv_b_proj` from the cache's side to the query's and the output's.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

import topkern
from topkern._core.checks import FLOATS, FP8
from topkern.transformers import _attention, _fp8_linear, _replacement
from topkern.transformers._attention import NewAttention, live_columns, shown, stock_attention
from topkern.transformers._indexer import ROTATIONS, Indexer, counts_tokens
from topkern.transformers._packed import dequantise, why_not_scaled
from topkern.transformers._replacement import Options, is_differentiated, is_stock, why_not_plain
from topkern.transformers._rows import append_latents, as_slots, live_pages, storage_layer, whole_pages

# "flash" in the name spares a DSA layer from turning its indices into a [tokens, columns] mask.
IMPLEMENTATION = "topkern_flash_mla"
SERVED_CLASSES = frozenset(
    f"{family}Attention" for family in ("DeepseekV2", "DeepseekV3", "DeepseekV32", "Glm4MoeLite", "GlmMoeDsa")
)


def concerns(module: nn.Module) -> bool:
    return hasattr(module, "kv_lora_rank") and _attention.is_attention(module)


def why_not(module: Any, options: Options) -> str | None:
    kind = type(module)
    if kind.__name__ not in SERVED_CLASSES or not kind.__module__.startswith("transformers.models."):
        return f"{kind.__name__} is not one of the latent attention classes that topkern serves"
    reason = _attention.why_other_attention(module, module.config) or _why_other_code(module)
    return reason or _why_not_absorbed(module.kv_b_proj) or why_not_plain(module)


def install(module: nn.Module, options: Options) -> "Latent":
    return Latent(module)


class Latent(NewAttention):
    def __init__(self, module: Any) -> None:
        super().__init__(module, _attn_implementation=IMPLEMENTATION)
        self.absorbed = Absorbed()
        self.description = f"absorbed MLA, {module.kv_lora_rank + module.qk_rope_head_dim} cached values a token"
        self.indexer = None if getattr(module, "indexer", None) is None else Indexer(module.indexer)
        if hasattr(module, "indexer"):
            chooser = "its indexer" if self.indexer else "an earlier indexer"
            self.description += f", over the {module.config.index_topk} tokens that {chooser} picks"
        module.expand_kv = _keep_latent

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """A step that is left to transformers still needs a `Step`, for a cache that holds expanded keys."""
        return self.stock(*args, **kwargs) if self._why_no_step() else self.serve(*args, **kwargs)

    def serve_step(self, kwargs: dict[str, Any], name: str) -> Any:
        if name not in kwargs or "attention_mask" not in kwargs:
            return self.stock(**kwargs)
        step = Step(self.module, kwargs[name], kwargs["hidden_states"], kwargs, self.absorbed)
        return self.stock(**{**kwargs, name: step, "topkern_step": step})

    def why_idle(self) -> str | None:
        return self._why_no_step() or _why_not_absorbed(self.module.kv_b_proj)

    def remove(self) -> None:
        super().remove()
        if self.indexer is not None:
            self.indexer.remove()
        if self.module.expand_kv is _keep_latent:
            del self.module.expand_kv

    def _why_no_step(self) -> str | None:
        return super().why_idle() or _why_other_code(self.module)


class Absorbed:
    """`kv_b_proj`'s present weights, as floats.

    FP8 ones are decoded at each step, except on a CPU, where comparing them with a copy is a hundred times quicker.
    No cheaper sign is safe: a write through `.data` leaves a tensor's address and version as they were, and the replay
    of a CUDA graph checks nothing.
    """

    def __init__(self) -> None:
        self.decoded: Tensor | None = None
        self.sources: tuple[Tensor, ...] = ()

    def weight(self, projection: Any, dtype: torch.dtype) -> Tensor:
        codes = projection.weight
        if codes.dtype != FP8:
            return codes.to(dtype)
        if not codes.is_cpu or torch.compiler.is_compiling():
            return dequantise(codes, projection.weight_scale_inv, dtype)
        sources = _words(codes), _words(projection.weight_scale_inv)
        if self.decoded is None or self.decoded.dtype != dtype or not all(map(torch.equal, sources, self.sources)):
            self.decoded = dequantise(codes, projection.weight_scale_inv, dtype)
            self.sources = tuple(source.clone() for source in sources)
        return self.decoded


class Step:
    """One call of a module. It stands in for the cache, and so reaches the indexer too."""

    def __init__(self, module: Any, cache: Any, hidden: Tensor, kwargs: dict[str, Any], absorbed: Absorbed) -> None:
        self.module, self.cache, self.tokens, self.absorbed = module, cache, hidden.shape[1], absorbed
        self.mask: Any = kwargs.get("attention_mask")
        self.layer: Any = None if cache is None else storage_layer(cache, module.layer_idx)
        self.rows: Tensor | None = None  # [b, capacity, rank + rope], once `update` has stored the new ones
        self.expanded = self.layer is not None and _holds_expanded_keys(self.layer, module.kv_lora_rank)
        self.served = False
        if _attention.needs_gradient(module, self.layer, hidden, kwargs):
            return
        reason = self._why_not(hidden.dtype, kwargs)
        self.served = reason is None
        if reason is not None:
            _attention.warn_unserved(f"leaves latent attention to transformers, since {reason}")

    def update(self, latent: Tensor, rotary: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """`Cache.update`."""
        if self.cache is None:
            return latent, rotary
        self.served = self.served and not is_differentiated(latent, rotary)  # through a hook, say
        if self.served:
            self.rows = append_latents(self.layer, latent, rotary)
            columns = self.layer.get_mask_sizes(0)[0]
            both, rank = self.rows[:, None, :columns], latent.shape[3]
            return both[..., :rank], both[..., rank:]
        if self.expanded:
            latent, rotary = type(self.module).expand_kv(self.module, latent, rotary)
        return self.cache.update(latent, rotary, *args, **kwargs)

    def _why_not(self, dtype: torch.dtype, kwargs: dict[str, Any]) -> str | None:
        module, mask, is_sparse = self.module, self.mask, hasattr(self.module, "indexer")
        if self.cache is not None and self.layer is None:
            return "this cache is offloaded, quantised or of a custom class"
        if self.expanded:
            return "this cache already holds expanded keys"
        if reason := _why_not_absorbed(module.kv_b_proj):
            return reason
        if module.training and module.attention_dropout:
            return "attention has dropout"
        if is_sparse and mask.dim() == 1:
            return "the batch is packed into one row"
        if (is_sparse and counts_tokens(mask)) or (not is_sparse and self.tokens > 1):
            mask = None  # nothing to check in the first, and the model's own function reads the second
        columns = self.tokens if self.layer is None else self.layer.get_mask_sizes(self.tokens)[0]
        if (reason := _attention.why_unusual(module, dtype, mask, columns, kwargs)) is not None:
            return reason
        return None if _attention.only_hides(mask, may_sync=self.tokens > 1) else "the attention mask adds a bias"


def attention(
    module: Any, query: Tensor, latent: Tensor, rotary: Tensor, mask: Any, **kwargs: Any
) -> tuple[Tensor, Any]:
    """`query` is [b, h, tokens, nope + rope], and the result [b, tokens, h, d_v]."""
    step, indices = kwargs.pop("topkern_step", None), kwargs.pop("indices", None)
    _, heads, tokens, _ = query.shape
    # A dense prefill takes under a third of the arithmetic when it is expanded.
    if step is None or not step.served or (indices is None and tokens > 1) or is_differentiated(query):
        if (latent.shape[1], latent.shape[3], rotary.shape[3]) == (1, module.kv_lora_rank, module.qk_rope_head_dim):
            latent, rotary = type(module).expand_kv(module, latent, rotary)
        if indices is not None:
            mask = _selection_mask(mask, indices, latent.shape[2], query.dtype)
        return stock_attention(module, query, latent, rotary, mask, kwargs)

    rows = torch.cat([latent, rotary], 3)[:, 0] if step.rows is None else step.rows
    nope, rank = module.qk_nope_head_dim, module.kv_lora_rank
    weight = step.absorbed.weight(module.kv_b_proj, query.dtype).view(heads, -1, rank)
    absorbed = torch.einsum("bhtn,hnr->bthr", query[..., :nope], weight[:, :nope])
    q = torch.cat([absorbed, query[..., nope:].transpose(1, 2)], 3).to(rows.dtype)
    options = {"softmax_scale": kwargs["scaling"], "d_v": rank}
    if indices is None:
        out, _ = topkern.mla_decode(q, *_pages(rows, mask, step), **options)
    else:
        slots = _slots(rows, mask, indices, module.config.index_topk)
        if tokens == 1:
            out, _ = topkern.sparse_mla_decode(q, whole_pages(rows)[0], slots, **options)
        else:
            out, _ = topkern.sparse_mla_prefill(q.flatten(0, 1), rows.flatten(0, 1), slots.flatten(0, 1), **options)
    return torch.einsum("bthr,hvr->bthv", out.view(*q.shape[:3], rank).to(weight.dtype), weight[:, nope:]), None


AttentionInterface.register(IMPLEMENTATION, attention)


def _why_not_absorbed(projection: Any) -> str | None:
    if type(projection) is not nn.Linear and not _fp8_linear.is_known(projection):
        return f"kv_b_proj is a {type(projection).__name__}, not a plain linear layer"
    if reason := _replacement.why_wrapped(projection):
        return f"kv_b_proj {reason}"
    weight: Any = projection._parameters.get("weight")
    if type(weight) not in (nn.Parameter, Tensor) or projection.bias is not None:
        return "kv_b_proj has packed or sharded weights, or a bias"
    if type(projection) is nn.Linear and weight.dtype in FLOATS:
        return None
    reason = why_not_scaled(projection, weight, projection._parameters.get("weight_scale_inv"))
    return reason and f"kv_b_proj cannot be absorbed: {reason}"


def _why_other_code(module: Any) -> str | None:
    """Code that topkern does not know must get the real cache, and not a `Step`."""
    if vars(module).get("expand_kv", _keep_latent) is not _keep_latent or not is_stock(type(module).expand_kv):
        return "other code has replaced its expand_kv"
    if (indexer := module._modules.get("indexer")) is None:
        return None
    reason = (
        _replacement.why_replaced(indexer) if type(indexer).__name__ in ROTATIONS else f"is a {type(indexer).__name__}"
    )
    return reason and f"its indexer {reason}"


def _holds_expanded_keys(layer: Any, rank: int) -> bool:
    """transformers 5.17 caches a key and a value for each head of a DSA model."""
    return layer.is_initialized and layer.keys.dim() == 4 and (layer.keys.shape[1], layer.keys.shape[3]) != (1, rank)


def _words(tensor: Tensor) -> Tensor:
    """Its bits, in the widest integers that hold them."""
    bits = tensor.detach().reshape(-1).view(torch.uint8)
    return bits if len(bits) % 8 or bits.storage_offset() % 8 else bits.view(torch.int64)


def _keep_latent(latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
    return latent, rotary


def _pages(rows: Tensor, mask: Tensor | None, step: Step) -> tuple[Tensor, Tensor, Tensor]:
    """The cache, block table and lengths of a dense one-token step."""
    if (live := live_columns(mask)) is not None:
        return live_pages(rows, live)
    lens = rows.new_zeros(len(rows), dtype=torch.int32) + (1 if step.layer is None else step.layer.get_seq_length())
    return *whole_pages(rows), lens


def _slots(rows: Tensor, mask: Tensor | None, columns: Tensor, topk: int) -> Tensor:
    """The chosen columns in the flattened rows, -1 for padding, and `topk` wide so that plans outlast a step."""
    if mask is not None:  # transformers 5.17 fills a short row with hidden columns
        columns = torch.where(shown(mask[:, 0].take_along_dim(columns.clamp(min=0).long(), 2)), columns, -1)
    slots = as_slots(columns, rows).int()
    return nn.functional.pad(slots, (0, max(topk - slots.shape[2], 0)), value=-1)


def _selection_mask(mask: Tensor | None, columns: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """An additive mask that shows only the chosen columns."""
    chosen = columns.new_zeros(*columns.shape[:2], width + 1, dtype=torch.bool)
    chosen = chosen.scatter_(2, columns.long() + 1, True)[:, None, :, 1:]
    if mask is not None and mask.is_floating_point():
        return torch.where(chosen, mask, torch.finfo(mask.dtype).min)
    hidden = ~chosen if mask is None else ~(chosen & mask)
    return hidden.to(dtype) * torch.finfo(dtype).min
