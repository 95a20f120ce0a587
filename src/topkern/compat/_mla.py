"""What the three builds of FlashMLA share: their layouts, their statistics and their scheduler metadata."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from topkern._core.checks import FP8, INDICES, Names, check_device, check_dtype, check_int, check_tensor
from topkern._core.device import describe_device
from topkern._core.launch import cdiv
from topkern._core.memory import check_written, share_memory, write_back
from topkern._core.operation import Operation
from topkern._core.settings import scoped
from topkern._core.signature import Scale
from topkern._fp8 import descale_of
from topkern._ops.cache.formats import FORMATS
from topkern._ops.mla.api import DECODE, PREFILL
from topkern._ops.mla.sparse_api import SPARSE_DECODE
from topkern.compat._arguments import check_rank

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
    check_rank("cache_seqlens", cache_seqlens, "b")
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
    q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float, d_v: int, attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None, *, base2: bool = False, empty_is_inf: bool = True, q_scale: Scale = None,
    kv_scale: Scale = None, out: Tensor | None = None, max_logits: Tensor | None = None, lse: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """(out, max_logits, lse) of sparse prefill."""
    check_rank("q", q, "s_q h_q d_qk")
    check_rank("kv", kv, "s_kv h_kv d_qk")
    check_rank("indices", indices, "s_q h_kv topk")
    (s_q, _, d_qk), (_, h_kv, width) = q.shape, kv.shape
    if width != d_qk:
        raise ValueError(f"kv must have shape [s_kv, h_kv, {d_qk}] to go with q, got {list(kv.shape)}")
    if indices.shape[:2] != (s_q, h_kv):
        wanted = f"[{s_q}, {h_kv}, topk] to go with q and kv"
        raise ValueError(f"indices must have shape {wanted}, got {list(indices.shape)}")
    done = _over_heads(PREFILL, "kv", h_kv)(
        q, kv=_heads(kv, 1, h_kv), indices=_heads(indices, 1, h_kv), topk_lens=topk_length, sink=attn_sink,
        q_scale=descale_of(q, q_scale), kv_scale=descale_of(kv, kv_scale), softmax_scale=sm_scale, d_v=d_v,
        return_max_logits=True, out=out, lse=lse, max_logits=max_logits, base2=base2, empty_is_inf=empty_is_inf,
        names=PREFILL_NAMES,
    )  # fmt: skip
    return done.out, done.max_logits, done.lse


def decode(
    q: Tensor, k_cache: Tensor, block_table: Any, cache_seqlens: Any, head_dim_v: int,
    softmax_scale: float | None, causal: bool, descale_q: Scale = None, descale_k: Scale = None, *,
    is_fp8_kvcache: bool = False, indices: Tensor | None = None, attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None, extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None, extra_topk_length: Tensor | None = None, out: Tensor | None = None,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """(out, lse) of dense or sparse decode. The dtypes, the cache's width and `indices` choose; no flag does."""
    check_rank("q", q, "b s_q h_q d")
    check_rank("k_cache", k_cache, "blocks page_size h_k width")
    _check_tenth_argument(descale_q, is_fp8_kvcache)
    cache_format = _format_of(q, k_cache, indices)
    if cache_format is None:
        _check_descales(q, k_cache, descale_q, descale_k)
    q_scale, kv_scale = descale_of(q, descale_q), None if cache_format else descale_of(k_cache, descale_k)
    scale, h_k = max(q.shape[3], 1) ** -0.5 if softmax_scale is None else softmax_scale, k_cache.shape[2]
    if indices is None:
        for name, x in (
            ("extra_k_cache", extra_k_cache), ("extra_indices_in_kvcache", extra_indices_in_kvcache),
            ("topk_length", topk_length), ("extra_topk_length", extra_topk_length),
        ):  # fmt: skip
            if x is not None:
                raise ValueError(f"{name} belongs to sparse attention, so it needs indices, got indices=None")
        done = _over_heads(DECODE, "k_cache", h_k)(
            q, kv_cache=_heads(k_cache, 2, h_k), block_table=block_table, seq_lens=cache_seqlens, sink=attn_sink,
            q_scale=q_scale, kv_scale=kv_scale, softmax_scale=scale, d_v=head_dim_v, causal=causal, out=out,
            empty_is_inf=True, batch_invariant=batch_invariant, names=DECODE_NAMES,
        )  # fmt: skip
        return done.out, done.lse.transpose(1, 2)
    if causal:
        raise ValueError("causal must be False with indices, which alone say what each query sees, got True")
    if extra_k_cache is not None:
        check_rank("extra_k_cache", extra_k_cache, "blocks page_size h_k width")
        if extra_k_cache.shape[2:] != k_cache.shape[2:]:
            wanted = f"[blocks, page_size, {h_k}, {k_cache.shape[3]}] like k_cache"
            raise ValueError(f"extra_k_cache must have shape {wanted}, got {list(extra_k_cache.shape)}")
        extra_k_cache = _heads(extra_k_cache, 2, h_k)
    done = _over_heads(SPARSE_DECODE, "k_cache", h_k)(
        q, kv_cache=_heads(k_cache, 2, h_k), indices=indices, topk_lens=topk_length, sink=attn_sink, q_scale=q_scale,
        kv_scale=kv_scale, extra_cache=extra_k_cache, extra_indices=extra_indices_in_kvcache,
        extra_topk_lens=extra_topk_length, softmax_scale=scale, cache_format=cache_format, d_v=head_dim_v, out=out,
        empty_is_inf=True, batch_invariant=batch_invariant, names=DECODE_NAMES,
    )  # fmt: skip
    return done.out, done.lse.transpose(1, 2)


class _Heads(NamedTuple):
    """An argument that differs between KV heads."""

    views: tuple[Tensor, ...]


def _heads(x: Tensor, axis: int, count: int) -> Any:
    return x.select(axis, 0) if count == 1 else _Heads(x.unbind(axis))


def _over_heads(operation: Operation[Any], kv_name: str, count: int) -> Callable[..., Any]:
    return operation.run if count == 1 else functools.partial(_head_by_head, operation, kv_name, count)


def _head_by_head(operation: Operation[Any], kv_name: str, count: int, q: Tensor, names: Names, **named: Any) -> Any:
    """Each KV head is attended to by its own run of query heads."""
    axis, heads, sink = q.dim() - 2, q.shape[-2], named["sink"]
    if count == 0 or heads % count != 0:
        raise ValueError(f"q must have a multiple of the {count} heads of {kv_name}, got {heads}")
    if sink is not None:
        check_rank("attn_sink", sink, "h_q")
        if sink.shape[0] != heads:
            raise ValueError(f"attn_sink must have shape [{heads}], got {list(sink.shape)}")
    given = {name: x for name in operation.results if (x := named.pop(name, None)) is not None}
    views, group, parts = {name: x.views for name, x in named.items() if type(x) is _Heads}, heads // count, []
    for i in range(count):
        own = {name: x[i] for name, x in views.items()}
        if sink is not None:
            own["sink"] = sink.narrow(0, i * group, group)
        parts.append(operation.run(q.narrow(axis, i * group, group), **{**named, **own}, names=names))
    joined = {name: torch.cat([getattr(part, name) for part in parts], axis) for name in operation.results}
    _check_buffers(given, joined)
    return parts[0]._replace(**{name: _fill(given[name], x) if name in given else x for name, x in joined.items()})


def _fill(given: Tensor, x: Tensor) -> Tensor:
    """Copy `x` into the caller's buffer, except under `explain`, where it was never computed."""
    if torch.compiler.is_compiling():
        return given.copy_(x)
    if not scoped().compile_only:
        write_back(given, x)
    return given


def _check_buffers(given: dict[str, Any], results: dict[str, Tensor]) -> None:
    """As an operation checks what it writes."""
    for name, x in given.items():
        check_tensor(name, x)
        check_device(name, x, "q", results[name].device)
        check_dtype(name, x, (results[name].dtype,))
        if x.shape != results[name].shape:
            raise ValueError(f"{name} must have shape {list(results[name].shape)}, got {list(x.shape)}")
    if torch.compiler.is_compiling():  # a traced tensor has no address
        return
    for name, x in given.items():
        check_written(name, x)
    for (first, a), (second, b) in itertools.combinations(given.items(), 2):
        if type(a) is Tensor and not a.is_meta and share_memory(a, b):
            raise ValueError(f"{first} and {second} are both written, so they must not share memory")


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


def prefill_floats(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`prefill`, for a function that has no argument for the scale of an FP8 input."""
    for name, x in (("q", q), ("kv", kv)):
        if isinstance(x, Tensor) and x.dtype == FP8:
            raise TypeError(
                f"{name} must be bfloat16, float16 or float32, got float8_e4m3fn, whose scale this function has no "
                "argument for; compat.sglang.sparse_mla_q8kv8_prefill_fwd takes q_scale and kv_scale"
            )
    return prefill(q, kv, *args, **options)
