"""FlashMLA's interface, as of April 2026. Statistics are natural logs, and a query with no key gets an lse of +inf."""

from typing import Any

from torch import Tensor

from topkern.compat import _mla
from topkern.compat._mla import FlashMLASchedMeta

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """An empty schedule, whatever the arguments."""
    return FlashMLASchedMeta(), None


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
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Decode over a paged cache: dense, or sparse if `indices` is given.

    Args:
        q: [b, s_q, h_q, d], a float. For FP8, `compat.vllm` and `compat.sglang` take descales.
        k_cache: [blocks, page_size, h_k, d] in q's dtype or, with `indices`, 656 or 584 bytes a token.
        block_table, cache_seqlens: [b, n] and [b]. Not read if `indices` is given.
        head_dim_v: a value is this many leading channels of its key.
        tile_scheduler_metadata, num_splits: never read, so any build's will do.
        softmax_scale: `d ** -0.5` by default.
        causal: query i sees the keys up to `cache_seqlens - s_q + i`. Dense only.
        is_fp8_kvcache: not needed, as the cache's dtype and width say so.
        indices: [b, s_q, topk], each `block * page_size + offset`. One out of range is skipped.
        attn_sink: FP32 [h_q].
        extra_k_cache, extra_indices_in_kvcache: more keys for the same softmax.
        topk_length, extra_topk_length: [b], how many of a request's indices count.

    Returns:
        out [b, s_q, h_q, head_dim_v] and FP32 lse [b, h_q, s_q].
    """
    return _mla.decode(
        q, k_cache, block_table, cache_seqlens, head_dim_v, softmax_scale, causal, is_fp8_kvcache=is_fp8_kvcache,
        indices=indices, attn_sink=attn_sink, extra_k_cache=extra_k_cache, topk_length=topk_length,
        extra_indices_in_kvcache=extra_indices_in_kvcache, extra_topk_length=extra_topk_length,
    )  # fmt: skip


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sparse prefill.

    Args:
        q, kv: [s_q, h_q, d_qk] and [s_kv, h_kv, d_qk], floats.
        indices: [s_q, h_kv, topk]. One outside [0, s_kv) is skipped.
        sm_scale: multiplies every logit.
        d_v: a value is this many leading channels of its key.
        attn_sink: FP32 [h_q]. It scales `out` and leaves the statistics alone.
        topk_length: [s_q], how many of a query's indices count.

    Returns:
        out [s_q, h_q, d_v], and FP32 max_logits and lse [s_q, h_q].
    """
    return _mla.prefill_floats(q, kv, indices, sm_scale, d_v, attn_sink, topk_length)
