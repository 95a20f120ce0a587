"""`sparse_mla_decode`."""

from typing import NamedTuple

from torch import Tensor

from topkern._core.checks import FLOATS, FP8, INDICES, Namer, Shapes, check_dtype, check_range
from topkern._core.signature import Scale
from topkern._fp8 import descale_of
from topkern._ops.audits import audit_indices
from topkern._ops.cache.formats import Format, check_format
from topkern._ops.mla.api import MOST_KEYS, attention, check_rows
from topkern._ops.mla.problem import MlaProblem, Operands, operands_of

_EXTRA = "extra_cache", "extra_indices", "extra_topk_lens"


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
    out: Tensor
    lse: Tensor
    base2: bool = False  # this and `empty_is_inf` serve the shims: see `MlaArgs`
    empty_is_inf: bool = False
    batch_invariant: bool = False  # as in `DecodeArgs`

    def operands(self) -> Operands:
        return operands_of(
            self, self.kv_cache, self.indices, self.topk_lens, extra_kv=self.extra_cache,
            extra_table=self.extra_indices, extra_lengths=self.extra_topk_lens,
        )  # fmt: skip


def _check_source(args: SparseDecodeArgs, shapes: Shapes, cache: str, indices: str, lengths: str) -> Format | None:
    """Check the cache, the indices and the lengths that have these names."""
    rows, lists, counts = [getattr(args, field) for field in (cache, indices, lengths)]
    cache, width = shapes.name(cache), indices.replace("indices", "topk")
    if (packing := check_format(cache, rows, args.cache_format)) is None:
        shapes.check(cache, rows, f"{cache}_pages {cache}_page_size d_qk", (*FLOATS, FP8))
    elif shapes["d_qk"] != packing.width:
        wanted = f"[b, s_q, h, {packing.width}] for {shapes.name('cache_format')} '{packing.name}'"
        raise ValueError(f"q must have shape {wanted}, got {list(args.q.shape)}")
    check_range(f"the page size of {cache}", rows.shape[1], 1)
    check_range(f"the number of slots of {cache}", rows.shape[0] * rows.shape[1], 0)
    shapes.check(indices, lists, f"b s_q {width}", INDICES)
    check_range(f"the width of {shapes.name(indices)}", shapes[width], 0, MOST_KEYS // 2)
    if counts is not None:
        shapes.check(lengths, counts, "b" if counts.dim() < 2 else "b s_q", INDICES)
    return packing


def _describe(args: SparseDecodeArgs, shapes: Shapes) -> MlaProblem:
    shapes.check("q", args.q, "b s_q h d_qk", (*FLOATS, FP8))
    packing = _check_source(args, shapes, "kv_cache", "indices", "topk_lens")
    extra_cache, extra_indices, extra_lengths = [shapes.name(field) for field in _EXTRA]
    if args.extra_cache is not None and args.extra_indices is not None:
        _check_source(args, shapes, *_EXTRA)
        if packing is None:
            check_dtype(extra_cache, args.extra_cache, (args.kv_cache.dtype,), f"like {shapes.name('kv_cache')}")
    elif args.extra_cache is not None:
        raise ValueError(f"{extra_indices} is required with {extra_cache}, got None")
    elif args.extra_indices is not None or args.extra_topk_lens is not None:
        raise ValueError(f"{extra_cache} is required with {extra_indices} or {extra_lengths}, got None")
    return MlaProblem(
        **check_rows(args, shapes, "kv_cache", None if packing else args.kv_cache),
        dense=False,
        capacity=shapes["topk"],
        pages=args.kv_cache.shape[0],
        page_size=args.kv_cache.shape[1],
        has_lengths=args.topk_lens is not None,
        cache_format=args.cache_format,
        extra_capacity=None if args.extra_indices is None else shapes["extra_topk"],
        batch_invariant=args.batch_invariant,
    )


def _audit(args: SparseDecodeArgs, name: Namer) -> None:
    audit_indices("indices", args.indices, args.kv_cache.shape[:2].numel(), name("topk_lens"), args.topk_lens)
    if args.extra_cache is not None and args.extra_indices is not None:
        slots = args.extra_cache.shape[:2].numel()
        audit_indices(name("extra_indices"), args.extra_indices, slots, name("extra_topk_lens"), args.extra_topk_lens)


SPARSE_DECODE = attention("sparse_mla_decode", SparseDecodeArgs, _describe, audit=_audit)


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
    done = SPARSE_DECODE.run(
        q, kv_cache, indices, topk_lens, sink, descale_of(q, q_scale), kv_scale, extra_cache, extra_indices,
        extra_topk_lens, softmax_scale, cache_format, d_v, out,
    )  # fmt: skip
    return done.out, done.lse
