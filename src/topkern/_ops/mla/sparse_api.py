"""`sparse_mla_decode`."""

from typing import Any, NamedTuple

from torch import Tensor

from topkern._core.checks import FLOATS, FP8, INDICES, Shapes, check_dtype, check_range
from topkern._core.operation import Operation
from topkern._core.signature import Scale
from topkern._fp8 import descale_of
from topkern._ops.audits import audit_indices
from topkern._ops.cache.formats import BYTES, Format, check_format
from topkern._ops.mla.api import KERNELS, MOST_KEYS, check_rows
from topkern._ops.mla.problem import MlaProblem, Operands, operands_of


class SparseDecodeArgs(NamedTuple):
    q: Tensor
    kv_cache: Tensor
    indices: Tensor
    topk_lens: Tensor | None
    sink: Tensor | None
    q_scale: Scale
    kv_scale: Scale
    extra_cache: Tensor | None
    extra_indices: Tensor | None
    extra_topk_lens: Tensor | None
    softmax_scale: float
    cache_format: str | None
    d_v: int
    out: Tensor | None
    lse: Tensor | None = None
    base2: bool = False  # this and `empty_is_inf` serve the shims: see `MlaArgs`
    empty_is_inf: bool = False

    def operands(self) -> Operands:
        extra = self.extra_cache, self.extra_indices, self.extra_topk_lens
        return operands_of(self, self.kv_cache, self.indices, self.topk_lens, extra=extra)


def _check_source(shapes: Shapes, packing: Format | None, names: tuple[str, str, str], args: SparseDecodeArgs) -> None:
    """Check a cache with its indices and their lengths."""
    cache, indices, lengths = [getattr(args, name) for name in names]
    if packing is None:
        shapes.check(names[0], cache, f"{names[0]}_pages {names[0]}_page_size d_qk", (*FLOATS, FP8))
    check_range(f"the page size of {names[0]}", cache.shape[1], 1)
    check_range(f"the number of slots of {names[0]}", cache.shape[0] * cache.shape[1], 0)
    shapes.check(names[1], indices, "b s_q " + names[1].replace("indices", "topk"), INDICES)
    check_range(f"the width of {names[1]}", indices.shape[2], 0, MOST_KEYS // 2)
    if lengths is not None:
        shapes.check(names[2], lengths, "b" if lengths.dim() < 2 else "b s_q", INDICES)


def _describe(args: SparseDecodeArgs) -> MlaProblem:
    shapes = Shapes()
    shapes.check("q", args.q, "b s_q h d_qk", (*FLOATS, FP8))
    packing = check_format("kv_cache", args.kv_cache, args.cache_format)
    if packing is not None and shapes["d_qk"] != packing.width:
        wanted = f"[b, s_q, h, {packing.width}] for cache_format '{packing.name}'"
        raise ValueError(f"q must have shape {wanted}, got {list(args.q.shape)}")
    _check_source(shapes, packing, ("kv_cache", "indices", "topk_lens"), args)
    if args.extra_cache is not None and args.extra_indices is not None:
        check_format("extra_cache", args.extra_cache, args.cache_format)
        check_dtype("extra_cache", args.extra_cache, BYTES if packing else (args.kv_cache.dtype,), "like kv_cache")
        _check_source(shapes, packing, ("extra_cache", "extra_indices", "extra_topk_lens"), args)
    elif args.extra_cache is not None:
        raise ValueError("extra_indices is required with extra_cache, got None")
    elif args.extra_indices is not None or args.extra_topk_lens is not None:
        raise ValueError("extra_cache is required with extra_indices or extra_topk_lens, got None")
    return MlaProblem(
        **check_rows(args, shapes, "kv_cache", None if packing else args.kv_cache),
        dense=False,
        capacity=shapes["topk"],
        pages=args.kv_cache.shape[0],
        page_size=args.kv_cache.shape[1],
        has_lengths=args.topk_lens is not None,
        cache_format=args.cache_format,
        extra_capacity=None if args.extra_indices is None else shapes["extra_topk"],
    )


def _audit(args: SparseDecodeArgs) -> None:
    audit_indices("indices", args.indices, args.kv_cache.shape[:2].numel(), "topk_lens", args.topk_lens)
    if args.extra_cache is not None and args.extra_indices is not None:
        slots = args.extra_cache.shape[:2].numel()
        audit_indices("extra_indices", args.extra_indices, slots, "extra_topk_lens", args.extra_topk_lens)


SPARSE_DECODE = Operation(
    "sparse_mla_decode",
    SparseDecodeArgs,
    _describe,
    results=("out", "lse"),
    varying=("softmax_scale",),
    kernels=KERNELS,
    audit=_audit,
)


def sparse_mla_decode(
    q: Tensor,
    kv_cache: Tensor,
    indices: Tensor,
    *,
    softmax_scale: float,
    cache_format: str | None = None,
    d_v: int = 512,
    q_scale: Scale = None,
    kv_scale: Scale = None,
    sink: Tensor | None = None,
    topk_lens: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_topk_lens: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attend each query to its own list of slots in a paged cache, plain or packed.

    Args:
        q: [b, s_q, h, d_qk], a float or FP8.
        kv_cache: [pages, page_size, d_qk] in q's dtype or FP8; with a format, [pages, page_size, bytes a token].
        indices: [b, s_q, topk] slots, each page * page_size + offset. One outside the cache is skipped.
        softmax_scale: multiplies every logit.
        cache_format: None, "dsv32" or "dsv4".
        d_v: the width of a value.
        q_scale: the descale of an FP8 q.
        kv_scale: the descale of a plain FP8 cache, and of the extra one. A packed cache holds its own scales.
        sink: FP32 [h], one more logit for each head, whose value is zero.
        topk_lens: [b] or [b, s_q]. A query uses only that many of its indices.
        extra_cache: a second cache of the same format, with its own page size, whose keys join the same softmax.
        extra_indices: [b, s_q, extra_topk] slots of `extra_cache`.
        extra_topk_lens: as `topk_lens`, for `extra_indices`.
        out: [b, s_q, h, d_v], written in place.

    Returns:
        out [b, s_q, h, d_v] and lse [b, s_q, h], as `sparse_mla_prefill` does.
    """
    kv_scale = descale_of(kv_cache if cache_format is None else None, kv_scale)
    args = SparseDecodeArgs(
        q, kv_cache, indices, topk_lens, sink, descale_of(q, q_scale), kv_scale, extra_cache, extra_indices,
        extra_topk_lens, softmax_scale, cache_format, d_v, out,
    )  # fmt: skip
    done: Any = SPARSE_DECODE(*args)
    return done.out, done.lse
