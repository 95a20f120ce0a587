"""The indexer's scores themselves, for `compat.deep_gemm`. They come from the kernels that the top-k uses."""

from typing import NamedTuple

import torch
from torch import Tensor

from topkern._core.checks import check_contiguous, check_range, dtype_name
from topkern._core.operation import Operation
from topkern._fp8 import descale_of
from topkern._ops.dsa.api import DECODE_KERNELS, PREFILL_KERNELS
from topkern._ops.dsa.arguments import Fields, audit_decode, audit_prefill, check_decode, check_prefill
from topkern._ops.dsa.problem import IndexerProblem, Operands, decode_operands, prefill_operands
from topkern._ops.topk.api import MOST_COLUMNS

_DTYPES = {dtype_name(dtype): dtype for dtype in (torch.float32, torch.bfloat16)}


class PrefillLogitsArgs(NamedTuple):
    q: Tensor
    k: Tensor
    k_scale: Tensor | None
    weights: Tensor
    starts: Tensor
    ends: Tensor
    columns: int
    shifted: bool
    clean: bool
    logits_dtype: str
    logits: Tensor

    def operands(self) -> Operands:
        return prefill_operands(self, self.logits)


class DecodeLogitsArgs(NamedTuple):
    q: Tensor
    index_cache: Tensor
    weights: Tensor
    block_table: Tensor
    seq_lens: Tensor
    columns: int
    clean: bool
    logits_dtype: str
    logits: Tensor

    def operands(self) -> Operands:
        return decode_operands(self, self.logits)


def _logits(args: PrefillLogitsArgs | DecodeLogitsArgs, fields: Fields) -> IndexerProblem:
    check_range("columns", args.columns, 0, MOST_COLUMNS)
    if args.logits_dtype not in _DTYPES:
        raise TypeError(f"logits_dtype must be {' or '.join(_DTYPES)}, got {args.logits_dtype}")
    check_contiguous("logits", args.logits)
    return IndexerProblem(columns=args.columns, clean=args.clean, logits_dtype=_DTYPES[args.logits_dtype], **fields)


def _describe_prefill(args: PrefillLogitsArgs) -> IndexerProblem:
    return _logits(args, {**check_prefill(args), "shifted": args.shifted})


def _describe_decode(args: DecodeLogitsArgs) -> IndexerProblem:
    return _logits(args, check_decode(args))


_PREFILL = Operation(
    "_dsa_prefill_logits", PrefillLogitsArgs, _describe_prefill, results=("logits",), kernels=PREFILL_KERNELS,
    audit=audit_prefill,
)  # fmt: skip
_DECODE = Operation(
    "_dsa_decode_logits", DecodeLogitsArgs, _describe_decode, results=("logits",), kernels=DECODE_KERNELS,
    audit=audit_decode,
)  # fmt: skip


def _name_of(logits_dtype: torch.dtype) -> str:
    if not isinstance(logits_dtype, torch.dtype):
        raise TypeError(f"logits_dtype must be a torch.dtype, got {type(logits_dtype).__name__}")
    return dtype_name(logits_dtype)


def _dsa_prefill_logits(
    q: Tensor, k: Tensor, k_scale: Tensor | None, weights: Tensor, starts: Tensor, ends: Tensor, *, columns: int,
    shifted: bool = False, clean: bool = False, logits_dtype: torch.dtype = torch.float32,
) -> Tensor:  # fmt: skip
    """The scores that `dsa_prefill_topk` ranks, as a view [t, columns] of padded rows.

    Column 0 is key 0, or if `shifted` the query's first key. Outside a query's bounds a column is -inf if `clean`, and
    otherwise undefined.
    """
    done = _PREFILL(
        q, k, descale_of(k, k_scale), weights, starts, ends, columns, shifted, clean, _name_of(logits_dtype), None
    )
    return done.logits.narrow(1, 0, done.columns)


def _dsa_decode_logits(
    q: Tensor, index_cache: Tensor, weights: Tensor, block_table: Tensor, seq_lens: Tensor, *, columns: int,
    clean: bool = False, logits_dtype: torch.dtype = torch.float32,
) -> Tensor:  # fmt: skip
    """The scores that `dsa_decode_topk` ranks, as a view [b * s_q, columns]. A page out of range scores -inf."""
    done = _DECODE(q, index_cache, weights, block_table, seq_lens, columns, clean, _name_of(logits_dtype), None)
    return done.logits.narrow(1, 0, done.columns)
