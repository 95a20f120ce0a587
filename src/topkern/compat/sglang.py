"""SGLang's FP8 sparse prefill, its Quest, and its build of FlashMLA (`sgl_kernel.flash_mla`, with 1.0.1's options).

Arguments mean what they do in `compat.flash_mla`.
"""

from torch import Tensor

from topkern._core.signature import Scale
from topkern.compat import _mla
from topkern.compat._arguments import flag
from topkern.compat._mla import FlashMLASchedMeta, get_mla_metadata
from topkern.compat._quest import QuestAlgorithm

__all__ = [
    "FlashMLASchedMeta",
    "QuestAlgorithm",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
    "sparse_mla_q8kv8_prefill_fwd",
]

_BYTES_OF_FORMAT = {"V32": 656, "V4": 584}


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
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    kv_format: str | None = None,
    *,
    use_legacy: bool = True,
    heads_per_group: int = 0,
) -> tuple[Tensor, Tensor]:
    """Dense or sparse decode: out, and lse as a natural log.

    An FP8 q and cache need the descales, and 16-bit ones ignore them. `kv_format` may be "V32" or "V4";
    `use_legacy` and `heads_per_group` are served only at their defaults.
    """
    if kv_format is not None:
        if kv_format not in _BYTES_OF_FORMAT:
            raise ValueError(f"kv_format must be None, 'V32' or 'V4'; {kv_format!r} is not served")
        if isinstance(k_cache, Tensor) and k_cache.shape[-1:] != (_BYTES_OF_FORMAT[kv_format],):
            wanted = f"{_BYTES_OF_FORMAT[kv_format]} bytes a token for kv_format '{kv_format}'"
            raise ValueError(f"k_cache must hold {wanted}, got shape {list(k_cache.shape)}")
    if not flag("use_legacy", use_legacy):
        raise ValueError("use_legacy must be True; False asks for DeepSeek-V4.1's cache formats, which are not served")
    if heads_per_group:
        raise ValueError(f"heads_per_group must be 0, as token-packed queries are not served, got {heads_per_group}")
    return _mla.decode(
        q, k_cache, block_table, cache_seqlens, head_dim_v, softmax_scale, causal, descale_q=descale_q,
        descale_k=descale_k, is_fp8_kvcache=is_fp8_kvcache, indices=indices, attn_sink=attn_sink,
        extra_k_cache=extra_k_cache, extra_indices_in_kvcache=extra_indices_in_kvcache, topk_length=topk_length,
        extra_topk_length=extra_topk_length,
    )  # fmt: skip


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    use_legacy: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sparse prefill: (out, max_logits, lse). Both statistics are in base 2, or natural logs without `use_legacy`."""
    return _mla.prefill_floats(
        q, kv, indices, sm_scale, d_v, attn_sink, topk_length, base2=flag("use_legacy", use_legacy)
    )


def sparse_mla_q8kv8_prefill_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    q_scale: Scale,
    kv_scale: Scale,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    out: Tensor | None = None,
    max_logits: Tensor | None = None,
    lse: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sparse prefill of an FP8 q over FP8 rows: BF16 out, then max_logits and lse as natural logs.

    A scale is a number or a one-element tensor. Given buffers are filled and returned.
    """
    if lse is not None and lse is max_logits:  # under torch.compile, no later check sees this
        raise ValueError("max_logits and lse are both written, so they must not share memory")
    return _mla.prefill(
        q, kv, indices, sm_scale, d_v, attn_sink, topk_length, q_scale=q_scale, kv_scale=kv_scale, out=out,
        max_logits=max_logits, lse=lse,
    )  # fmt: skip
