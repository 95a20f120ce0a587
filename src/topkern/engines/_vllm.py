"""What is replaced in vLLM. Where its order or names differ from a shim's, an adapter has vLLM's."""

from typing import Any

import torch
from torch import Tensor

from topkern.compat import deep_gemm, flash_mla, vllm
from topkern.engines._takeover import Redirect


def flash_mla_with_kvcache(
    q: Tensor, k_cache: Tensor, block_table: Any, cache_seqlens: Any, head_dim_v: int, tile_scheduler_metadata: Any,
    num_splits: Any = None, softmax_scale: float | None = None, causal: bool = False, is_fp8_kvcache: bool = False,
    indices: Any = None, attn_sink: Any = None, extra_k_cache: Any = None, extra_indices_in_kvcache: Any = None,
    topk_length: Any = None, extra_topk_length: Any = None, out: Any = None, enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return vllm.flash_mla_with_kvcache(
        q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits, softmax_scale, causal,
        is_fp8_kvcache=is_fp8_kvcache, indices=indices, attn_sink=attn_sink, extra_k_cache=extra_k_cache,
        extra_indices_in_kvcache=extra_indices_in_kvcache, topk_length=topk_length,
        extra_topk_length=extra_topk_length, out=out, enable_batch_invariant=enable_batch_invariant,
    )  # fmt: skip


def fp8_fp4_mqa_logits(
    q: Any, kv: Any, weights: Tensor, cu_seqlen_ks: Tensor, cu_seqlen_ke: Tensor, max_seqlen_k: int,
    logits_dtype: torch.dtype = torch.float32,
) -> Tensor:  # fmt: skip
    return deep_gemm.fp8_fp4_mqa_logits(q, kv, weights, cu_seqlen_ks, cu_seqlen_ke, max_seqlen_k, logits_dtype)


def fp8_fp4_paged_mqa_logits(
    q: Any, kv_cache: Tensor, weights: Tensor, context_lens: Tensor, block_tables: Tensor, schedule_metadata: Tensor,
    max_model_len: int, logits_dtype: torch.dtype = torch.float32, indices: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return deep_gemm.fp8_fp4_paged_mqa_logits(
        q, kv_cache, weights, context_lens, block_tables, schedule_metadata, max_model_len, logits_dtype, indices
    )


_FLASH_MLA, _UNBUILT = "vllm.v1.attention.ops.flashmla", "_raise_flashmla_unavailable"
ROUTES = [
    Redirect(_FLASH_MLA, flash_mla.get_mla_metadata, _UNBUILT),
    Redirect(_FLASH_MLA, flash_mla_with_kvcache, _UNBUILT),
    Redirect(_FLASH_MLA, vllm.flash_mla_sparse_fwd, _UNBUILT),
    Redirect(_FLASH_MLA, vllm.get_mla_metadata_dense_fp8),
    Redirect(_FLASH_MLA, vllm.flash_mla_with_kvcache_fp8),
    Redirect("vllm.utils.deep_gemm", fp8_fp4_mqa_logits),
    Redirect("vllm.utils.deep_gemm", fp8_fp4_paged_mqa_logits),
]
