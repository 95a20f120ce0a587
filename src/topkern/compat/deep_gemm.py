"""DeepGEMM's indexer logits: `logit[i, j] = k_scale[j] * sum over heads of weights[i, h] * relu(q[i, h] . k[j])`."""

from typing import Any

import torch
from torch import Tensor

from topkern._core.checks import FP8, INDICES, check_dtype, check_int, check_tensor, dtype_name
from topkern._core.device import describe_device
from topkern._core.dispatch import UnsupportedError
from topkern._ops.dsa.api import _dsa_decode_logits, _dsa_prefill_logits
from topkern.compat._arguments import check_rank

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
]

# Our operations' argument names, and the peer's for the same things.
_PREFILL_NAMES = {
    "k": "kv[0]",
    "k_scale": "kv[1]",
    "starts": "cu_seq_len_k_start",
    "ends": "cu_seq_len_k_end",
    "columns": "max_seqlen_k",
    "clean": "clean_logits",
}
_PAGED_NAMES = {
    "index_cache": "kv_cache",
    "seq_lens": "context_lens",
    "columns": "max_context_len",
    "clean": "clean_logits",
}


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """The logits of a prefill.

    Args:
        q: FP8 [m, h, d].
        kv: FP8 keys [n, d] and their scales [n].
        weights: [m, h], with q's scale folded in.
        cu_seq_len_k_start, cu_seq_len_k_end: [m]. Query i sees the keys `start[i] <= j < end[i]`.
        clean_logits: whether the other columns are -inf. If not, they are undefined.
        max_seqlen_k: if above 0, the number of columns, of which the first is each query's first key.

    Returns:
        FP32 [m, n] or [m, max_seqlen_k], a view of rows that are a multiple of 1024 bytes apart.
    """
    return _prefill(q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, max_seqlen_k, clean_logits, torch.float32)


def fp8_fp4_mqa_logits(
    q: tuple[Tensor, None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
    schedule_meta: Tensor | None = None,
    *,
    clean_logits: bool | None = None,
) -> Tensor:
    """As `fp8_mqa_logits`. q is `(FP8 values, None)`, and `schedule_meta` is not read.

    By default the logits are cleaned only if `max_seqlen_k` is 0, which suits the callers of both releases.
    """
    check_int("max_seqlen_k", max_seqlen_k)
    values, clean = _fp8_values(q), bool(max_seqlen_k == 0) if clean_logits is None else clean_logits
    return _prefill(values, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, max_seqlen_k, clean, logits_dtype)


def get_num_sms() -> int:
    """The processors of the current GPU, or a small number where there is none."""
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    return describe_device(device).processors


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """int32 zeros [num_sms + 1, 2], for engines that copy the schedule. Our kernels never read it."""
    check_tensor("context_lens", context_lens)
    check_dtype("context_lens", context_lens, INDICES)
    if context_lens.dim() not in (1, 2):
        raise ValueError(f"context_lens must have shape [b] or [b, next_n], got {list(context_lens.shape)}")
    check_int("block_kv", block_kv, 1)
    check_int("num_sms", num_sms, 1)
    _refuse_indices(indices)
    return context_lens.new_zeros((num_sms + 1, 2), dtype=torch.int32)


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """The logits of a decode step.

    Args:
        q: FP8 [b, next_n, h, d].
        kv_cache: uint8 [blocks, block_kv, 1, d + 4]. A block holds all its keys, then an FP32 scale for each.
        weights: [b * next_n, h], with q's scale folded in.
        context_lens: [b, next_n]; or [b], and then query j sees the first `context_lens - (next_n - 1 - j)` tokens.
        block_table: [b, n]. The tokens of a block out of range score -inf.
        schedule_meta: never read.
        max_context_len: the number of columns.
        clean_logits: whether the columns from a query's length on are -inf. If not, they are undefined.
        indices: must be None.

    Returns:
        FP32 [b * next_n, max_context_len], a view of rows that are a multiple of 1024 bytes apart.
    """
    _refuse_indices(indices)
    return _paged(q, kv_cache, weights, context_lens, block_table, max_context_len, clean_logits, torch.float32)


def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
    *,
    clean_logits: bool = False,
) -> Tensor:
    """As `fp8_paged_mqa_logits`. q is `(FP8 values, None)`."""
    _refuse_indices(indices)
    values = _fp8_values(q)
    return _paged(values, kv_cache, weights, context_lens, block_table, max_context_len, clean_logits, logits_dtype)


def _prefill(
    q: Tensor, kv: Any, weights: Tensor, starts: Tensor, ends: Tensor, max_seqlen_k: int, clean: bool,
    dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    k, k_scale = _pair("kv", kv)
    _check_fp8("q", q)
    check_rank("kv[0]", k, "n d")
    check_int("max_seqlen_k", max_seqlen_k)
    shifted, columns = (True, max_seqlen_k) if max_seqlen_k > 0 else (False, k.shape[0])
    options = {"columns": columns, "shifted": shifted, "clean": clean, "logits_dtype": dtype}
    return _dsa_prefill_logits(q, k, k_scale, weights, starts, ends, **options, names=_PREFILL_NAMES)


def _paged(
    q: Tensor, kv_cache: Tensor, weights: Tensor, lengths: Tensor, block_table: Tensor, columns: int, clean: bool,
    dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    _check_fp8("q", q)
    check_rank("q", q, "b next_n h d")
    check_rank("kv_cache", kv_cache, "blocks block_kv 1 d+4")
    check_tensor("weights", weights)
    b, next_n, heads, d = q.shape
    if kv_cache.shape[2:] != (1, d + 4):
        wanted = f"[blocks, block_kv, 1, {d + 4}] to go with q"
        raise ValueError(f"kv_cache must have shape {wanted}, got {list(kv_cache.shape)}")
    if weights.shape != (b * next_n, heads):
        raise ValueError(f"weights must have shape [{b * next_n}, {heads}] to go with q, got {list(weights.shape)}")
    inputs = q, kv_cache.select(2, 0), weights.view(b, next_n, heads), block_table, lengths
    return _dsa_decode_logits(*inputs, columns=columns, clean=clean, logits_dtype=dtype, names=_PAGED_NAMES)


def _pair(name: str, pair: Any) -> tuple[Any, Any]:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(f"{name} must be a pair (values, scales), got {type(pair).__name__}")
    return pair[0], pair[1]


def _fp8_values(q: Any) -> Tensor:
    values, scales = _pair("q", q)
    if scales is not None:
        raise UnsupportedError("q must be (FP8 values, None): block scales in q[1], as FP4 has, are not served")
    return values


def _check_fp8(name: str, x: Any) -> None:
    check_tensor(name, x)
    if x.dtype != FP8:
        raise TypeError(f"{name} must be float8_e4m3fn (FP4 is not served), got {dtype_name(x.dtype)}")


def _refuse_indices(indices: Any) -> None:
    if indices is not None:
        raise UnsupportedError("indices must be None: Blackwell's variable-length batches are not served")
