"""`sparse_mla_prefill` and `mla_decode`."""

from functools import partial
from typing import Any, Literal, NamedTuple, overload

from torch import Tensor

from topkern._core.checks import FLOATS, FP8, INDICES, Namer, Shapes, check_dtype, check_range
from topkern._core.operation import Operation
from topkern._core.signature import Scale
from topkern._fp8 import descale_of, require_scale
from topkern._ops.audits import audit_block_table, audit_indices
from topkern._ops.mla.problem import MlaProblem, Operands, operands_of

MOST_KEYS = 2**30  # positions are int32 in the kernels, with room to run ahead

_GLUON = "gluon_narrow", "gluon_wide", "gluon_wide_fp8", "gluon_decoding"
KERNELS = *_GLUON, "triton_attend", "cpu_attend", "torch_attend"
attention = partial(Operation, kernels=KERNELS, buffers=("out", "lse"), varying=("softmax_scale",))


class PrefillArgs(NamedTuple):
    q: Tensor
    kv: Tensor
    indices: Tensor
    topk_lens: Tensor | None
    sink: Tensor | None
    q_scale: Scale
    kv_scale: Scale
    softmax_scale: float
    d_v: int
    return_max_logits: bool
    out: Tensor
    lse: Tensor
    max_logits: Tensor
    base2: bool = False  # this and `empty_is_inf` serve the shims: see `MlaArgs`
    empty_is_inf: bool = False

    def operands(self) -> Operands:
        return operands_of(self, self.kv, self.indices, self.topk_lens, self.max_logits)


class DecodeArgs(NamedTuple):
    q: Tensor
    kv_cache: Tensor
    block_table: Tensor
    seq_lens: Tensor
    sink: Tensor | None
    q_scale: Scale
    kv_scale: Scale
    softmax_scale: float
    d_v: int
    causal: bool
    out: Tensor
    lse: Tensor
    base2: bool = False  # this and `empty_is_inf` serve the shims: see `MlaArgs`
    empty_is_inf: bool = False
    batch_invariant: bool = False  # for vLLM's shim: a traced call cannot enter `batch_invariant()`

    def operands(self) -> Operands:
        return operands_of(self, self.kv_cache, self.block_table, self.seq_lens)


def check_rows(args: Any, shapes: Shapes, kv_name: str, kv: Tensor | None) -> dict[str, Any]:
    """Check what every operation has: the pair of dtypes, the scales, d_v and the sink. Returns their fields.

    `kv` is None for a packed cache, which goes with any q.
    """
    q, name = args.q, shapes.name
    require_scale(name("q_scale"), args.q_scale, "q", q)
    if kv is not None:
        check_dtype(name(kv_name), kv, (FP8,) if q.dtype == FP8 else (q.dtype, FP8), "to go with q")
        require_scale(name("kv_scale"), args.kv_scale, name(kv_name), kv)
    if not 1 <= args.d_v <= shapes["d_qk"]:
        raise ValueError(f"{name('d_v')} must be between 1 and d_qk = {shapes['d_qk']}, got {args.d_v}")
    shapes.check("sink", args.sink, "h", FLOATS[-1:])
    return {
        "queries": tuple(q.shape[:-2]),
        "heads": shapes["h"],
        "d_qk": shapes["d_qk"],
        "d_v": args.d_v,
        "q_dtype": q.dtype,
        "kv_dtype": FP8 if kv is None else kv.dtype,
        "has_sink": args.sink is not None,
    }


def _describe_prefill(args: PrefillArgs, shapes: Shapes) -> MlaProblem:
    shapes.check("q", args.q, "t h d_qk", (*FLOATS, FP8))
    shapes.check("kv", args.kv, "n d_qk", (*FLOATS, FP8))
    shapes.check("indices", args.indices, "t topk", INDICES)
    shapes.check("topk_lens", args.topk_lens, "t", INDICES)
    check_range("the number of rows of kv", shapes["n"], 0)
    check_range("the width of indices", shapes["topk"], 0, MOST_KEYS)
    return MlaProblem(
        **check_rows(args, shapes, "kv", args.kv),
        dense=False,
        capacity=shapes["topk"],
        pages=shapes["n"],
        page_size=1,
        has_lengths=args.topk_lens is not None,
        max_logits=args.return_max_logits,
    )


def _describe_decode(args: DecodeArgs, shapes: Shapes) -> MlaProblem:
    shapes.check("q", args.q, "b s_q h d_qk", (*FLOATS, FP8))
    shapes.check("kv_cache", args.kv_cache, "pages page_size d_qk", (*FLOATS, FP8))
    shapes.check("block_table", args.block_table, "b max_pages", INDICES)
    shapes.check("seq_lens", args.seq_lens, "b", INDICES)
    check_range(f"the number of pages of {shapes.name('kv_cache')}", shapes["pages"], 0)
    check_range(f"the page size of {shapes.name('kv_cache')}", shapes["page_size"], 1)
    capacity = shapes["max_pages"] * shapes["page_size"]
    check_range("the number of tokens that a row of block_table holds", capacity, 0, MOST_KEYS)
    return MlaProblem(
        **check_rows(args, shapes, "kv_cache", args.kv_cache),
        dense=True,
        capacity=capacity,
        pages=shapes["pages"],
        page_size=shapes["page_size"],
        causal=args.causal and shapes["s_q"] > 1,
        has_lengths=True,
        batch_invariant=args.batch_invariant,
    )


def _audit_prefill(args: PrefillArgs, name: Namer) -> None:
    audit_indices("indices", args.indices, len(args.kv), name("topk_lens"), args.topk_lens)


def _audit_decode(args: DecodeArgs, name: Namer) -> None:
    audit_block_table(args.block_table, args.seq_lens, args.kv_cache, name)


PREFILL = attention(
    "sparse_mla_prefill", PrefillArgs, _describe_prefill, buffers=("out", "lse", "max_logits"), audit=_audit_prefill
)
DECODE = attention("mla_decode", DecodeArgs, _describe_decode, audit=_audit_decode)


@overload
def sparse_mla_prefill(
    q: Tensor, kv: Tensor, indices: Tensor, *, softmax_scale: float, d_v: int = ..., q_scale: Scale = ...,
    kv_scale: Scale = ..., sink: Tensor | None = ..., topk_lens: Tensor | None = ..., out: Tensor | None = ...,
    return_max_logits: Literal[False] = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip


@overload
def sparse_mla_prefill(
    q: Tensor, kv: Tensor, indices: Tensor, *, softmax_scale: float, d_v: int = ..., q_scale: Scale = ...,
    kv_scale: Scale = ..., sink: Tensor | None = ..., topk_lens: Tensor | None = ..., out: Tensor | None = ...,
    return_max_logits: Literal[True],
) -> tuple[Tensor, Tensor, Tensor]: ...  # fmt: skip


def sparse_mla_prefill(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    *,
    softmax_scale: float,
    d_v: int = 512,
    q_scale: Scale = None,
    kv_scale: Scale = None,
    sink: Tensor | None = None,
    topk_lens: Tensor | None = None,
    out: Tensor | None = None,
    return_max_logits: bool = False,
) -> tuple[Any, ...]:
    """Attend each query to its own list of rows. A row is the key, and its first `d_v` columns are the value.

    Args:
        q: [t, h, d_qk], a float or FP8.
        kv: [n, d_qk], in q's dtype or FP8.
        indices: [t, topk]. An index outside [0, n) is skipped; a repeated one counts each time.
        softmax_scale: multiplies every logit.
        d_v: the width of a value.
        q_scale: the descale of an FP8 q.
        kv_scale: the descale of an FP8 kv.
        sink: FP32 [h], one more logit for each head, whose value is zero.
        topk_lens: [t]. Query i uses only its first `topk_lens[i]` indices.
        out: [t, h, d_v], written in place.
        return_max_logits: also return each head's largest logit, FP32 [t, h].

    Returns:
        out [t, h, d_v] in q's dtype (BF16 for FP8), and FP32 lse [t, h]: a natural log that leaves the sink out.
        A query with no valid key gets 0 and -inf.
    """
    q_scale, kv_scale = descale_of(q, q_scale), descale_of(kv, kv_scale)
    done = PREFILL.run(q, kv, indices, topk_lens, sink, q_scale, kv_scale, softmax_scale, d_v, return_max_logits, out)
    return (done.out, done.lse, done.max_logits) if return_max_logits else (done.out, done.lse)


def mla_decode(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    softmax_scale: float,
    d_v: int = 512,
    causal: bool = True,
    q_scale: Scale = None,
    kv_scale: Scale = None,
    sink: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attend each request's new queries to all of its tokens in a paged cache.

    Args:
        q: [b, s_q, h, d_qk], a float or FP8.
        kv_cache: [pages, page_size, d_qk], in q's dtype or FP8.
        block_table: [b, max_pages]. A page outside the cache is skipped.
        seq_lens: [b], counting the s_q new tokens.
        softmax_scale: multiplies every logit.
        d_v: the width of a value.
        causal: query j sees only the first `seq_lens - (s_q - 1 - j)` tokens. Those past the end of the table are
            left out, so drafts may run over it.
        q_scale: the descale of an FP8 q.
        kv_scale: the descale of an FP8 cache.
        sink: FP32 [h], one more logit for each head, whose value is zero.
        out: [b, s_q, h, d_v], written in place.

    Returns:
        out [b, s_q, h, d_v] and lse [b, s_q, h], as `sparse_mla_prefill` does.
    """
    q_scale, kv_scale = descale_of(q, q_scale), descale_of(kv_cache, kv_scale)
    done = DECODE.run(q, kv_cache, block_table, seq_lens, sink, q_scale, kv_scale, softmax_scale, d_v, causal, out)
    return done.out, done.lse
