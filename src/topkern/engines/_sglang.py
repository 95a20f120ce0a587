"""What is replaced in SGLang. Its indexer asks a function which logits kernel to call."""

from collections.abc import Callable

from torch import Tensor

from topkern.compat import deep_gemm, sglang
from topkern.engines._takeover import Redirect


def resolve_fp8_mqa_logits_fn() -> Callable[..., Tensor]:
    return deep_gemm.fp8_mqa_logits


def resolve_fp8_paged_mqa_logits_fn() -> Callable[..., Tensor]:
    return deep_gemm.fp8_paged_mqa_logits


_KERNELS, _INDEXER = "sglang.kernels.ops.attention", "sglang.srt.layers.attention.dsa.utils"
ROUTES = [
    Redirect(f"{_KERNELS}.flash_mla_interface", sglang.get_mla_metadata),
    Redirect(f"{_KERNELS}.flash_mla_interface", sglang.flash_mla_with_kvcache),
    Redirect(f"{_KERNELS}.flash_mla_interface", sglang.flash_mla_sparse_fwd),
    Redirect(f"{_KERNELS}.sparse_mla_q8kv8_prefill_sm90", sglang.sparse_mla_q8kv8_prefill_fwd),
    Redirect(_INDEXER, resolve_fp8_mqa_logits_fn),
    Redirect(_INDEXER, resolve_fp8_paged_mqa_logits_fn),
]
