"""GPU and CPU kernels for serving sparse, long-context language models."""

from topkern import _startup  # noqa: F401
from topkern._core.dispatch import Explanation, UnsupportedError
from topkern._core.settings import batch_invariant, use_backend
from topkern._explain import explain
from topkern._ops.cache.api import dsa_cache_append, dsa_cache_gather, mla_cache_append, mla_cache_gather
from topkern._ops.dsa.api import dsa_decode_topk, dsa_prefill_topk
from topkern._ops.merge.api import merge_attention
from topkern._ops.mla.api import mla_decode, sparse_mla_prefill
from topkern._ops.mla.sparse_api import sparse_mla_decode
from topkern._ops.moe.api import fp8_linear, fused_moe
from topkern._ops.quantize.api import quantize_fp8
from topkern._ops.quest.api import quest_decode, quest_select, quest_update
from topkern._ops.route.api import moe_route
from topkern._ops.sketch.api import new_sketch, sketch_topk, sketch_update
from topkern._ops.sketch.gqa_api import sparse_gqa
from topkern._ops.topk.api import topk_indices
from topkern._tuning.session import autotune
from topkern._tuning.store import load_tuning
from topkern._tuning.warming import warmup

__version__ = "0.1.0"

__all__ = [
    "Explanation",
    "UnsupportedError",
    "autotune",
    "batch_invariant",
    "dsa_cache_append",
    "dsa_cache_gather",
    "dsa_decode_topk",
    "dsa_prefill_topk",
    "explain",
    "fp8_linear",
    "fused_moe",
    "load_tuning",
    "merge_attention",
    "mla_cache_append",
    "mla_cache_gather",
    "mla_decode",
    "moe_route",
    "new_sketch",
    "quantize_fp8",
    "quest_decode",
    "quest_select",
    "quest_update",
    "sketch_topk",
    "sketch_update",
    "sparse_gqa",
    "sparse_mla_decode",
    "sparse_mla_prefill",
    "topk_indices",
    "use_backend",
    "warmup",
]
