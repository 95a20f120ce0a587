"""What the three builds of FlashMLA share: their layouts, their statistics and their scheduler metadata."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from topkern._core.checks import FP8, INDICES, check_dense, check_dtype, check_int
from topkern._core.device import describe_device
from topkern._core.launch import cdiv
from topkern._core.memory import check_written, write_back
from topkern._core.settings import scoped
from topkern._core.signature import Scale
from topkern._fp8 import descale_of
from topkern._ops.cache.formats import FORMATS
from topkern._ops.mla.api import DECODE, PREFILL, DecodeArgs, PrefillArgs
from topkern._ops.mla.sparse_api import SPARSE_DECODE, SparseDecodeArgs
from topkern.compat._arguments import check_tensor, under_names

FORMAT_OF_WIDTH = {FORMATS[name].token_bytes: name for name in ("dsv32", "dsv4")}
HEADS_OF_A_PART = 64  # query rows that one part of FlashMLA's schedule takes

# Our operations' argument names, and the peers' for the same things.
PREFILL_NAMES = {"softmax_scale": "sm_scale", "sink": "attn_sink", "topk_lens": "topk_length"}
DECODE_NAMES = {
    "kv_cache": "k_cache",
    "seq_lens": "cache_seqlens",
    "d_v": "head_dim_v",
    "q_scale": "descale_q",
    "kv_scale": "descale_k",
    "sink": "attn_sink",
    "topk_lens": "topk_length",
    "extra_cache": "extra_k_cache",
    "extra_indices": "extra_indices_in_kvcache",
    "extra_topk_lens": "extra_topk_length",
    "cache_format": "the format",
}


@dataclasses.dataclass
class FlashMLASchedMeta:
    """FlashMLA's schedule. Our kernels divide the work on the device at each call, so it is never read or filled."""

    have_initialized: bool = False
    config: Any = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


class UnpairedDescale(ValueError, AssertionError):
    """One descale without the other. The peers assert, so callers may catch either kind of error."""


def get_mla_metadata(
    cache_seqlens: Tensor | None = None,
    num_q_tokens_per_head_k: int | None = None,
    num_heads_k: int | None = None,
    num_heads_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
) -> tuple[Any, Tensor | None]:
    """int32 zeros [parts, 8] and [b + 1], or `(FlashMLASchedMeta(), None)` without `cache_seqlens`. Neither is read."""
    if cache_seqlens is None:
        return FlashMLASchedMeta(), None
    return schedule(cache_seqlens, num_q_tokens_per_head_k, num_heads_k)


def schedule(cache_seqlens: Any, num_q_tokens_per_head_k: Any, num_heads_k: Any) -> tuple[Tensor, Tensor]:
    """Zeros in the shapes of FlashMLA's schedule, for engines that copy and slice it."""
    check_tensor("cache_seqlens", cache_seqlens, "b")
    check_dtype("cache_seqlens", cache_seqlens, INDICES)
    check_int("num_q_tokens_per_head_k", num_q_tokens_per_head_k)
    check_int("num_heads_k", num_heads_k, 1)
    tiles = num_heads_k * max(cdiv(num_q_tokens_per_head_k, HEADS_OF_A_PART), 1)
    parts = max(_processors(cache_seqlens.device) // tiles, 1)
    zeros = cache_seqlens.new_zeros
    return zeros(parts, 8, dtype=torch.int32), zeros(cache_seqlens.shape[0] + 1, dtype=torch.int32)


def _processors(device: torch.device) -> int:
    return describe_device(device).processors


# As `torch.compiler.assume_constant_result` does, which would take seconds to import the compiler.
vars(_processors)["_dynamo_marked_constant"] = True


def prefill(
    q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float, d_v: int, attn_sink: Tensor | None,
    topk_length: Tensor | None, *, base2: bool = False, empty_is_inf: bool = True, q_scale: Scale = None,
    kv_scale: Scale = None, out: Tensor | None = None, max_logits: Tensor | None = None, lse: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """(out, max_logits, lse) of sparse prefill."""
    check_tensor("q", q, "s_q h_q d_qk")
    check_tensor("kv", kv, "s_kv h_kv d_qk")
    check_tensor("indices", indices, "s_q h_kv topk")
    if kv.shape[2] != q.shape[2]:
        raise ValueError(f"kv must have shape [s_kv, h_kv, {q.shape[2]}] to go with q, got {list(kv.shape)}")
    if indices.shape[:2] != (q.shape[0], kv.shape[1]):
        wanted = f"[{q.shape[0]}, {kv.shape[1]}, topk] to go with q and kv"
        raise ValueError(f"indices must have shape {wanted}, got {list(indices.shape)}")
    q_scale, kv_scale = descale_of(q, q_scale), descale_of(kv, kv_scale)

    def attend(head: int, q: Tensor, sink: Any, out: Any, max_logits: Any, lse: Any) -> tuple[Tensor, ...]:
        args = PrefillArgs(
            q=q, kv=kv.select(1, head), indices=indices.select(1, head), topk_lens=topk_length, sink=sink,
            q_scale=q_scale, kv_scale=kv_scale, softmax_scale=sm_scale, d_v=d_v, return_max_logits=True, out=out,
            lse=lse, max_logits=max_logits, base2=base2, empty_is_inf=empty_is_inf,
        )  # fmt: skip
        done: Any = PREFILL(*args)
        return done.out, done.max_logits, done.lse

    results = {"out": out, "max_logits": max_logits, "lse": lse}
    return under_names(PREFILL_NAMES, _each_kv_head, attend, q, "kv", kv.shape[1], attn_sink, results)


def decode(
    q: Tensor, k_cache: Tensor, block_table: Any, cache_seqlens: Any, head_dim_v: int,
    softmax_scale: float | None, causal: bool, *, descale_q: Scale = None, descale_k: Scale = None,
    is_fp8_kvcache: bool = False, indices: Tensor | None = None, attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None, extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None, extra_topk_length: Tensor | None = None, out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """(out, lse) of dense or sparse decode. The dtypes, the cache's width and `indices` choose; no flag does."""
    check_tensor("q", q, "b s_q h_q d")
    check_tensor("k_cache", k_cache, "blocks page_size h_k width")
    _check_tenth_argument(descale_q, is_fp8_kvcache)
    cache_format = _format_of(q, k_cache, indices)
    if cache_format is None:
        _check_descales(q, k_cache, descale_q, descale_k)
    q_scale, kv_scale = descale_of(q, descale_q), None if cache_format else descale_of(k_cache, descale_k)
    scale = max(q.shape[3], 1) ** -0.5 if softmax_scale is None else softmax_scale
    if indices is None:
        for name, x in (
            ("extra_k_cache", extra_k_cache), ("extra_indices_in_kvcache", extra_indices_in_kvcache),
            ("topk_length", topk_length), ("extra_topk_length", extra_topk_length),
        ):  # fmt: skip
            if x is not None:
                raise ValueError(f"{name} belongs to sparse attention, so it needs indices, got indices=None")
    elif causal:
        raise ValueError("causal must be False with indices, which alone say what each query sees, got True")
    if extra_k_cache is not None:
        check_tensor("extra_k_cache", extra_k_cache, "blocks page_size h_k width")
        if extra_k_cache.shape[2:] != k_cache.shape[2:]:
            wanted = f"[blocks, page_size, {k_cache.shape[2]}, {k_cache.shape[3]}] like k_cache"
            raise ValueError(f"extra_k_cache must have shape {wanted}, got {list(extra_k_cache.shape)}")

    def attend(head: int, q: Tensor, sink: Any, out: Any, lse: Any) -> tuple[Tensor, ...]:
        cache = k_cache.select(2, head)
        if indices is None:
            dense = DecodeArgs(
                q=q, kv_cache=cache, block_table=block_table, seq_lens=cache_seqlens, sink=sink, q_scale=q_scale,
                kv_scale=kv_scale, softmax_scale=scale, d_v=head_dim_v, causal=causal, out=out, lse=lse,
                empty_is_inf=True,
            )  # fmt: skip
            done: Any = DECODE(*dense)
        else:
            extra = None if extra_k_cache is None else extra_k_cache.select(2, head)
            sparse = SparseDecodeArgs(
                q=q, kv_cache=cache, indices=indices, topk_lens=topk_length, sink=sink, q_scale=q_scale,
                kv_scale=kv_scale, extra_cache=extra, extra_indices=extra_indices_in_kvcache,
                extra_topk_lens=extra_topk_length, softmax_scale=scale, cache_format=cache_format, d_v=head_dim_v,
                out=out, lse=lse, empty_is_inf=True,
            )  # fmt: skip
            done = SPARSE_DECODE(*sparse)
        return done.out, done.lse

    results = {"out": out, "lse": None}
    out, lse = under_names(DECODE_NAMES, _each_kv_head, attend, q, "k_cache", k_cache.shape[2], attn_sink, results)
    return out, lse.transpose(1, 2)


def _each_kv_head(
    attend: Callable[..., Any], q: Tensor, kv_name: str, kv_heads: int, sink: Tensor | None,
    results: dict[str, Tensor | None],
) -> tuple[Tensor, ...]:  # fmt: skip
    """Each KV head is a view of the cache, attended to by its own run of query heads."""
    if kv_heads == 1:
        return attend(0, q, sink, *results.values())
    axis, heads = q.dim() - 2, q.shape[-2]
    if kv_heads == 0 or heads % kv_heads != 0:
        raise ValueError(f"q must have a multiple of the {kv_heads} heads of {kv_name}, got {heads}")
    if sink is not None:
        check_tensor("attn_sink", sink, "h_q")
        if sink.shape[0] != heads:
            raise ValueError(f"attn_sink must have shape [{heads}], got {list(sink.shape)}")
    group, parts = heads // kv_heads, []
    for head in range(kv_heads):
        own_sink = None if sink is None else sink.narrow(0, head * group, group)
        parts.append(attend(head, q.narrow(axis, head * group, group), own_sink, *[None] * len(results)))
    joined = [torch.cat(pieces, axis) for pieces in zip(*parts, strict=True)]
    for (name, given), x in zip(results.items(), joined, strict=True):
        if given is not None:
            _check_buffer(name, given, x)
    return tuple(x if given is None else _fill(given, x) for given, x in zip(results.values(), joined, strict=True))


def _fill(given: Tensor, x: Tensor) -> Tensor:
    """As a kernel would: not under `explain`, where `x` was never computed."""
    if torch.compiler.is_compiling():
        return given.copy_(x)
    if not scoped().compile_only:
        write_back(given, x)
    return given


def _check_buffer(name: str, given: Any, like: Tensor) -> None:
    if not isinstance(given, Tensor) or given.dtype != like.dtype:
        raise TypeError(f"{name} must be a {like.dtype} tensor, got {getattr(given, 'dtype', type(given).__name__)}")
    if given.shape != like.shape or given.device != like.device:
        wanted = f"{list(like.shape)} on {like.device}"
        raise ValueError(f"{name} must have shape {wanted}, got {list(given.shape)} on {given.device}")
    if not torch.compiler.is_compiling():
        check_written(name, given)


def _check_tenth_argument(descale_q: Any, is_fp8_kvcache: Any) -> None:
    """Refuse a call in another build's order, which would pass unnoticed since these arguments are often ignored."""
    hint = "; the 10th argument is is_fp8_kvcache in compat.flash_mla, and descale_q in compat.vllm and compat.sglang"
    if isinstance(descale_q, (bool, np.bool_)):
        raise TypeError(f"descale_q must be a number or a tensor, got bool{hint}")
    if is_fp8_kvcache is not None and not isinstance(is_fp8_kvcache, (bool, np.bool_)):
        raise TypeError(f"is_fp8_kvcache must be a bool, got {type(is_fp8_kvcache).__name__}{hint}")


def _format_of(q: Tensor, k_cache: Tensor, indices: Tensor | None) -> str | None:
    """A cache's packed format, or None for plain rows. Like the peers, a shim has only the width to go by."""
    width = k_cache.shape[3]
    if width == q.shape[3] and k_cache.is_floating_point():
        return None
    if k_cache.element_size() != 1:
        wanted = f"[blocks, page_size, h_k, {q.shape[3]}] to go with q"
        raise ValueError(f"k_cache must hold floats and have shape {wanted}, got {list(k_cache.shape)}")
    if width not in FORMAT_OF_WIDTH:
        raise ValueError(
            f"k_cache must hold 656 bytes a token (DeepSeek-V3.2), 584 (DeepSeek-V4) or {q.shape[3]} floats as q does; "
            f"the {width}-byte format is not served"
        )
    if indices is None:
        raise ValueError(f"indices is required because k_cache has the {width}-byte format of sparse decode, got None")
    return FORMAT_OF_WIDTH[width]


def _check_descales(q: Tensor, k_cache: Tensor, descale_q: Scale, descale_k: Scale) -> None:
    if q.dtype != FP8 and k_cache.dtype == FP8:  # no peer takes this pair, and it needs only descale_k
        return
    if (descale_q is None) != (descale_k is None):
        missing = "descale_q" if descale_q is None else "descale_k"
        raise UnpairedDescale(f"descale_q and descale_k must be both None or both given, got {missing}=None")
    if q.dtype == FP8 and descale_q is None:
        raise ValueError(
            "descale_q and descale_k are required because q is FP8, got None; compat.vllm and compat.sglang take them"
        )


def refuse_fp8(**tensors: Any) -> None:
    """Refuse FP8 inputs in a function that has no argument for their scale."""
    for name, x in tensors.items():
        if isinstance(x, Tensor) and x.dtype == FP8:
            raise TypeError(
                f"{name} must be bfloat16, float16 or float32, got float8_e4m3fn, whose scale this function has no "
                "argument for; compat.sglang.sparse_mla_q8kv8_prefill_fwd takes q_scale and kv_scale"
            )


def check_distinct(**buffers: Any) -> None:
    """Refuse results that share memory. Those that interleave, as two columns of one buffer do, are let through."""
    given = [(name, x) for name, x in buffers.items() if isinstance(x, Tensor) and x.numel() > 0]
    for name, x in given:
        check_dense(name, x)
    for (first, a), (second, b) in itertools.combinations(given, 2):
        shared = a is b
        if not shared and not torch.compiler.is_compiling() and type(a) is Tensor and not a.is_meta:
            gap = b.data_ptr() - a.data_ptr()
            shared = gap == 0 or (a.is_contiguous() and b.is_contiguous() and -b.nbytes < gap < a.nbytes)
        if shared:
            raise ValueError(f"{first} and {second} are both written, so they must not share memory")
