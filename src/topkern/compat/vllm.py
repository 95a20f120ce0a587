"""vLLM's FlashMLA wrapper: the positional order of October 2025, with the options and the functions of 0.35.

Arguments mean what they do in `compat.flash_mla`.
"""

from torch import Tensor

from topkern._core.signature import Scale
from topkern.compat import _mla
from topkern.compat._arguments import flag
from topkern.compat._mla import FlashMLASchedMeta, get_mla_metadata

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_sparse_prefill",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_fp8",
    "get_mla_metadata",
    "get_mla_metadata_dense_fp8",
    "is_flashmla_dense_supported",
    "is_flashmla_sparse_supported",
    "is_flashmla_supported",
]


def is_flashmla_supported() -> tuple[bool, str | None]:
    """`(True, None)` on every device."""
    return True, None


is_flashmla_dense_supported = is_flashmla_sparse_supported = is_flashmla_supported


def get_mla_metadata_dense_fp8(
    cache_seqlens: Tensor, num_q_tokens_per_head_k: int, num_heads_k: int
) -> tuple[Tensor, Tensor]:
    """int32 zeros [parts, 8] and [b + 1], which no kernel reads."""
    return _mla.schedule(cache_seqlens, num_q_tokens_per_head_k, num_heads_k)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Scale = None,
    descale_k: Scale = None,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    *,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Dense or sparse decode: (out, lse). An FP8 q and cache need the descales, and 16-bit ones ignore them."""
    return _mla.decode(
        q, k_cache, block_table, cache_seqlens, head_dim_v, softmax_scale, causal, descale_q=descale_q,
        descale_k=descale_k, is_fp8_kvcache=is_fp8_kvcache, indices=indices, attn_sink=attn_sink,
        extra_k_cache=extra_k_cache, extra_indices_in_kvcache=extra_indices_in_kvcache, topk_length=topk_length,
        extra_topk_length=extra_topk_length, out=out,
        batch_invariant=flag("enable_batch_invariant", enable_batch_invariant),
    )  # fmt: skip


def flash_mla_with_kvcache_fp8(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: Tensor,
    num_splits: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Scale = None,
    descale_k: Scale = None,
) -> tuple[Tensor, Tensor]:
    """Dense decode of an FP8 q over an FP8 cache: BF16 out, and lse."""
    return _mla.decode(q, k_cache, block_table, cache_seqlens, head_dim_v, softmax_scale, causal, descale_q, descale_k)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sparse prefill: (out, max_logits, lse), with natural logs. A given `out` is filled and returned."""
    return _mla.prefill_floats(q, kv, indices, sm_scale, d_v, attn_sink, topk_length, out=out)


def flash_mla_sparse_prefill(
    q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float, d_v: int = 512
) -> tuple[Tensor, Tensor, Tensor]:
    """Sparse prefill as of October 2025: statistics in base 2, and an lse of -inf for a query with no key."""
    return _mla.prefill_floats(q, kv, indices, sm_scale, d_v, base2=True, empty_is_inf=False)
