"""`dsa_prefill_topk` and `dsa_decode_topk`, and for `compat.deep_gemm` the scores that the same kernels rank."""

from functools import partial
from typing import Any

from torch import Tensor

from topkern._core.operation import Operation
from topkern._fp8 import descale_of
from topkern._ops.dsa import arguments
from topkern._ops.dsa.arguments import DecodeArgs, PrefillArgs, describe_logits, describe_topk

SCRATCH_BYTES = 448 << 20

_SHARED = "triton_indexer", "cpu_indexer", "torch_indexer"
_prefill: Any = partial(Operation, kernels=("gluon_prefill", *_SHARED), audit=arguments.audit_prefill)
_decode: Any = partial(Operation, kernels=("gluon_decode", *_SHARED), audit=arguments.audit_decode)
_PREFILL = _prefill("dsa_prefill_topk", PrefillArgs, describe_topk, results=("indices",))
_DECODE = _decode("dsa_decode_topk", DecodeArgs, describe_topk, results=("indices",))
_PREFILL_LOGITS = _prefill("_dsa_prefill_logits", PrefillArgs, describe_logits, results=("logits",))
_DECODE_LOGITS = _decode("_dsa_decode_logits", DecodeArgs, describe_logits, results=("logits",))


def dsa_prefill_topk(
    q: Tensor, k: Tensor, k_scale: Tensor | None, weights: Tensor, starts: Tensor, ends: Tensor, *, topk: int,
    scratch_bytes: int = SCRATCH_BYTES,
) -> Tensor:  # fmt: skip
    """Each query's `topk` best keys, by `k_scale[j] * sum over heads of weights[i, h] * relu(q[i, h] . k[j])`.

    The choice is exact for the FP32 scores. Ties go to the lower key, and NaN and -inf are never chosen.

    Args:
        q: [t, h, d], FP8 or floats.
        k: [n, d], in q's dtype.
        k_scale: [n] or [n, 1], the descales of an FP8 k. Beside floats it is ignored, and may be None.
        weights: [t, h], with q's descale folded in.
        starts, ends: [t]. Query i chooses among the keys `starts[i] <= j < ends[i]`. Both are clamped to [0, n].
        scratch_bytes: the most memory that the call takes beside its result, which does not depend on it.

    Returns:
        int32 [t, topk] for `sparse_mla_prefill`: rows of k, ascending, padded at the end with -1.
    """
    return _PREFILL.run(q, k, descale_of(k, k_scale), weights, starts, ends, topk, scratch_bytes).indices


def dsa_decode_topk(
    q: Tensor, index_cache: Tensor, weights: Tensor, block_table: Tensor, seq_lens: Tensor, *, topk: int,
    scratch_bytes: int = SCRATCH_BYTES,
) -> Tensor:  # fmt: skip
    """As `dsa_prefill_topk`, over the paged cache that `dsa_cache_append` writes.

    Args:
        q: [b, s_q, h, d], FP8 or floats.
        index_cache: uint8 [pages, page_size, d + 4] for an FP8 q, and otherwise [pages, page_size, d] in q's dtype.
        weights: [b, s_q, h], with q's descale folded in.
        block_table: [b, max_pages]. The tokens of a page out of range are never chosen.
        seq_lens: [b], the s_q new tokens included. Query j sees the first `seq_lens - (s_q - 1 - j)` tokens, as
            far as the table holds them. Or [b, s_q]: how many each query sees.
        scratch_bytes: the most memory that the call takes beside its result, which does not depend on it.

    Returns:
        int32 [b, s_q, topk] for `sparse_mla_decode`: slots (`page * page_size + offset`) in the order of the tokens'
        positions, padded at the end with -1.
    """
    return _DECODE.run(q, index_cache, weights, block_table, seq_lens, topk, scratch_bytes).indices


def _dsa_prefill_logits(q: Tensor, k: Tensor, k_scale: Tensor | None, *args: Any, **named: Any) -> Tensor:
    """The scores that `dsa_prefill_topk` ranks, as a view [t, columns] of padded rows. It takes a PrefillArgs' fields.

    Column 0 is key 0, or if `shifted` the query's first key. Outside a query's bounds a column is -inf if `clean`, and
    otherwise undefined.
    """
    done = _PREFILL_LOGITS.run(q, k, descale_of(k, k_scale), *args, **named)
    return done.logits.narrow(1, 0, done.columns)


def _dsa_decode_logits(*args: Any, **named: Any) -> Tensor:
    """The scores that `dsa_decode_topk` ranks, as a view [b * s_q, columns]. A page out of range scores -inf."""
    done = _DECODE_LOGITS.run(*args, **named)
    return done.logits.narrow(1, 0, done.columns)
