"""`dsa_prefill_topk` and `dsa_decode_topk`."""

from typing import NamedTuple

from torch import Tensor

from topkern._core.checks import check_contiguous, check_range
from topkern._core.operation import Operation
from topkern._fp8 import descale_of
from topkern._ops.dsa.arguments import Fields, audit_decode, audit_prefill, check_decode, check_prefill
from topkern._ops.dsa.problem import IndexerProblem, Operands, decode_operands, least_scratch, prefill_operands
from topkern._ops.topk.api import MOST_COLUMNS

SCRATCH_BYTES = 448 << 20
PREFILL_KERNELS = ("gluon_prefill", "triton_indexer", "cpu_indexer", "torch_indexer")
DECODE_KERNELS = ("gluon_decode", "triton_indexer", "cpu_indexer", "torch_indexer")


class PrefillArgs(NamedTuple):
    q: Tensor
    k: Tensor
    k_scale: Tensor | None
    weights: Tensor
    starts: Tensor
    ends: Tensor
    topk: int
    scratch_bytes: int
    indices: Tensor

    def operands(self) -> Operands:
        return prefill_operands(self, self.indices)


class DecodeArgs(NamedTuple):
    q: Tensor
    index_cache: Tensor
    weights: Tensor
    block_table: Tensor
    seq_lens: Tensor
    topk: int
    scratch_bytes: int
    indices: Tensor

    def operands(self) -> Operands:
        return decode_operands(self, self.indices)


def _selection(args: PrefillArgs | DecodeArgs, fields: Fields) -> IndexerProblem:
    check_range("topk", args.topk, 0, MOST_COLUMNS)
    check_contiguous("indices", args.indices)
    least = least_scratch(min(args.topk, fields["n"]), fields["heads"], fields["d"])
    if args.scratch_bytes < least:
        raise ValueError(f"scratch_bytes must be at least {least} to serve one query, got {args.scratch_bytes}")
    return IndexerProblem(topk=args.topk, scratch_bytes=args.scratch_bytes, **fields)


def _describe_prefill(args: PrefillArgs) -> IndexerProblem:
    return _selection(args, check_prefill(args))


def _describe_decode(args: DecodeArgs) -> IndexerProblem:
    return _selection(args, check_decode(args))


_PREFILL = Operation(
    "dsa_prefill_topk", PrefillArgs, _describe_prefill, results=("indices",), kernels=PREFILL_KERNELS,
    audit=audit_prefill,
)  # fmt: skip
_DECODE = Operation(
    "dsa_decode_topk", DecodeArgs, _describe_decode, results=("indices",), kernels=DECODE_KERNELS, audit=audit_decode
)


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
    return _PREFILL(q, k, descale_of(k, k_scale), weights, starts, ends, topk, scratch_bytes, None).indices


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
    return _DECODE(q, index_cache, weights, block_table, seq_lens, topk, scratch_bytes, None).indices
