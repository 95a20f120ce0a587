"""`mla_cache_append`, `mla_cache_gather`, `dsa_cache_append` and `dsa_cache_gather`."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from topkern._core.checks import FLOATS, FP8, INDICES, Namer, Shapes, check_dtype, check_range
from topkern._core.operation import Operation
from topkern._core.problem import Outputs, Problem
from topkern._core.signature import Scale
from topkern._fp8 import descale_of, require_scale
from topkern._ops.audits import audit_indices
from topkern._ops.cache.formats import BYTES, check_format
from topkern._ops.cache.formats.layout import Format
from topkern._ops.cache.index_format import check_index_cache


class AppendArgs(NamedTuple):
    kv: Tensor
    kv_cache: Tensor
    slots: Tensor
    cache_format: str | None
    kv_scale: Scale

    def operands(self) -> tuple[Tensor, Tensor, Tensor, Any]:
        return self.kv, self.kv_cache, self.slots, self.kv_scale


class IndexAppendArgs(NamedTuple):
    k: Tensor
    index_cache: Tensor
    slots: Tensor

    def operands(self) -> tuple[Tensor, Tensor, Tensor, Any]:
        return self.k, self.index_cache, self.slots, None


class GatherArgs(NamedTuple):
    kv_cache: Tensor
    slots: Tensor
    cache_format: str | None
    kv_scale: Scale
    dtype: torch.dtype
    kv: Tensor

    def operands(self) -> tuple[Tensor, Tensor, Any, Tensor, Tensor | None]:
        return self.kv_cache, self.slots, self.kv_scale, self.kv, None


class IndexGatherArgs(NamedTuple):
    index_cache: Tensor
    slots: Tensor
    k: Tensor
    k_scale: Tensor

    def operands(self) -> tuple[Tensor, Tensor, Any, Tensor, Tensor | None]:
        return self.index_cache, self.slots, None, self.k, self.k_scale


@dataclass(frozen=True, kw_only=True)
class CacheProblem(Problem):
    tokens: int
    width: int  # values in a row
    pages: int
    page_size: int
    dtype: torch.dtype  # of the rows outside the cache
    cache_dtype: torch.dtype
    packing: Format | None

    @property
    def capacity(self) -> int:
        return self.pages * self.page_size

    @property
    def step_rows(self) -> int:
        """How many rows a PyTorch kernel converts at once, which bounds its scratch."""
        return max((1 << 20) // self.width, 1)


@dataclass(frozen=True, kw_only=True)
class GatherProblem(CacheProblem):
    def outputs(self) -> Outputs:
        return {"kv": ((self.tokens, self.width), self.dtype)}


@dataclass(frozen=True, kw_only=True)
class IndexGatherProblem(CacheProblem):
    def outputs(self) -> Outputs:
        return {"k": ((self.tokens, self.width), self.dtype), "k_scale": ((self.tokens,), torch.float32)}


def _check_kv_cache(shapes: Shapes, args: AppendArgs | GatherArgs) -> Format | None:
    packing = check_format("kv_cache", args.kv_cache, args.cache_format)
    if packing is None:
        shapes.check("kv_cache", args.kv_cache, "pages page_size d_qk", (*FLOATS, FP8))
        check_range("the last dimension of kv_cache", shapes["d_qk"], 1)
        require_scale("kv_scale", args.kv_scale, "kv_cache", args.kv_cache)
    else:
        shapes.bind("d_qk", packing.width, f"cache_format '{packing.name}'")
    return packing


def _fields(shapes: Shapes, slots: Tensor, cache: Tensor, packing: Format | None) -> dict[str, Any]:
    """Check the slots, and return all of a CacheProblem but `width` and `dtype`."""
    shapes.check("slots", slots, "t", INDICES)
    sizes = {"tokens": shapes["t"], "pages": cache.shape[0], "page_size": cache.shape[1]}
    return {**sizes, "cache_dtype": cache.dtype, "packing": packing}


def _describe_append(args: AppendArgs, shapes: Shapes) -> CacheProblem:
    packing = _check_kv_cache(shapes, args)
    shapes.check("kv", args.kv, "t d_qk", FLOATS)
    return CacheProblem(
        **_fields(shapes, args.slots, args.kv_cache, packing), width=shapes["d_qk"], dtype=args.kv.dtype
    )


def _describe_index_append(args: IndexAppendArgs, shapes: Shapes) -> CacheProblem:
    shapes.check("k", args.k, "t d", FLOATS)
    check_range("the last dimension of k", shapes["d"], 1)
    packing = check_index_cache("index_cache", args.index_cache, shapes["d"], "k")
    return CacheProblem(**_fields(shapes, args.slots, args.index_cache, packing), width=shapes["d"], dtype=args.k.dtype)


def _describe_gather(args: GatherArgs, shapes: Shapes) -> GatherProblem:
    fields = _fields(shapes, args.slots, args.kv_cache, _check_kv_cache(shapes, args))
    check_dtype("dtype", args.dtype, FLOATS)
    return GatherProblem(**fields, width=shapes["d_qk"], dtype=args.dtype)


def _describe_index_gather(args: IndexGatherArgs, shapes: Shapes) -> IndexGatherProblem:
    shapes.check("index_cache", cache := args.index_cache, "pages page_size width", (*BYTES, *FLOATS))
    scale_bytes = 4 if cache.dtype in BYTES else 0
    check_range("the last dimension of index_cache", shapes["width"], scale_bytes + 1)
    packing = check_index_cache("index_cache", cache, d := shapes["width"] - scale_bytes, "its keys")
    dtype = FP8 if packing else cache.dtype
    return IndexGatherProblem(**_fields(shapes, args.slots, cache, packing), width=d, dtype=dtype)


def _audit(args: Any, name: Namer) -> None:
    cache = args.kv_cache if isinstance(args, (AppendArgs, GatherArgs)) else args.index_cache
    audit_indices(name("slots"), args.slots, cache.shape[0] * cache.shape[1])


_writer = partial(Operation, kernels=("triton_append", "cpu_append", "torch_append"), audit=_audit)
_reader = partial(Operation, kernels=("triton_gather", "cpu_gather", "torch_gather"), audit=_audit)
_APPEND = _writer("mla_cache_append", AppendArgs, _describe_append, updates=("kv_cache",))
_INDEX_APPEND = _writer("dsa_cache_append", IndexAppendArgs, _describe_index_append, updates=("index_cache",))
_GATHER = _reader("mla_cache_gather", GatherArgs, _describe_gather, results=("kv",))
_INDEX_GATHER = _reader("dsa_cache_gather", IndexGatherArgs, _describe_index_gather, results=("k", "k_scale"))


def _scale_of(kv_cache: Tensor, cache_format: str | None, kv_scale: Scale) -> Scale:
    """The checked descale of a plain FP8 cache. A packed cache holds its own, even when its bytes are typed as FP8."""
    return descale_of(kv_cache if cache_format is None else None, kv_scale)


def mla_cache_append(
    kv: Tensor, kv_cache: Tensor, slots: Tensor, *, cache_format: str | None = None, kv_scale: Scale = None
) -> None:
    """Write rows into a paged cache, quantising them if it is FP8 or packed.

    Values round to the nearest code, and an infinity, which e4m3 lacks, becomes NaN. A packed row's scales are the
    least powers of two that fit its finite values, and a value within FP16's range is never rounded out of it.

    Args:
        kv: [t, d_qk].
        kv_cache: [pages, page_size, d_qk] floats or FP8; with `cache_format`, [pages, page_size, bytes a token].
        slots: [t], each `page * page_size + offset`. One out of range, such as -1, is skipped. Of the rows that
            name one slot, the last is stored.
        cache_format: None, "dsv32" or "dsv4".
        kv_scale: the descale of a plain FP8 cache, which stores `kv / kv_scale`, saturated at 448.
    """
    _APPEND.run(kv, kv_cache, slots, cache_format, _scale_of(kv_cache, cache_format, kv_scale))


def mla_cache_gather(
    kv_cache: Tensor, slots: Tensor, *, cache_format: str | None = None, kv_scale: Scale = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:  # fmt: skip
    """Read rows of a paged cache as real values. The arguments are those of `mla_cache_append`.

    Returns:
        [t, d_qk] in `dtype`. A slot out of range, such as -1, gives zeros.
    """
    scale = _scale_of(kv_cache, cache_format, kv_scale)
    return _GATHER.run(kv_cache, slots, cache_format, scale, dtype).kv


def dsa_cache_append(k: Tensor, index_cache: Tensor, slots: Tensor) -> None:
    """Write the indexer's keys into its paged cache.

    Args:
        k: [t, d]; d is 128 in DeepSeek's and GLM's models.
        index_cache: uint8 [pages, page_size, d + 4], which holds each key as e4m3 with one FP32 scale; or plain
            floats [pages, page_size, d].
        slots: [t], as in `mla_cache_append`.
    """
    _INDEX_APPEND.run(k, index_cache, slots)


def dsa_cache_gather(index_cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Read the indexer's keys as they are stored, so that a chunked prefill can give them to `dsa_prefill_topk`.

    The arguments are those of `dsa_cache_append`.

    Returns:
        k [t, d] and FP32 k_scale [t]: e4m3 codes with their descales or, from a cache of floats, its values with
        ones. A slot out of range, such as -1, gives zeros in both.
    """
    done = _INDEX_GATHER.run(index_cache, slots)
    return done.k, done.k_scale
