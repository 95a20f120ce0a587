"""`sparse_gqa`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from topkern._core.checks import FLOATS, FP8, INDICES, Namer, Shapes, check_dtype, check_range
from topkern._core.operation import Operation
from topkern._core.problem import Outputs, Problem
from topkern._core.signature import Scale
from topkern._fp8 import descale_of, require_scale
from topkern._ops.audits import audit_indices
from topkern._ops.quest.api import MOST_TOKENS, group_size
from topkern._ops.sketch.api import check_keys


class GqaArgs(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    indices: Tensor
    softmax_scale: float | None
    k_scale: Scale
    v_scale: Scale
    sink: Tensor | None
    out: Tensor
    lse: Tensor


@dataclass(frozen=True, kw_only=True)
class GqaProblem(Problem):
    t: int
    n: int  # slots in a list
    shares_list: bool  # several KV heads read one
    pool: int  # pages in the cache
    page_size: int
    h_kv: int
    group: int  # query heads for each KV head
    d: int
    d_v: int
    dtype: torch.dtype
    cache_dtype: torch.dtype

    def outputs(self) -> Outputs:
        heads = self.t, self.h_kv * self.group
        return {"out": ((*heads, self.d_v), self.dtype), "lse": (heads, torch.float32)}


def check_attention(args: Any, shapes: Shapes, batch: str) -> dict[str, Any]:
    """Check all but the lists and the descales, and return the fields of a GqaProblem that follow from that."""
    check_dtype("q", args.q, FLOATS)
    check_dtype("k_cache", args.k_cache, (args.q.dtype, FP8), "(like q, or FP8)")
    check_keys(args.k_cache, shapes)
    check_dtype("v_cache", args.v_cache, (args.k_cache.dtype,), "like k_cache")
    shapes.check("v_cache", args.v_cache, "pages page_size h_kv d_v", (args.k_cache.dtype,))
    check_range("the last dimension of v_cache", shapes["d_v"], 1)
    shapes.check("q", args.q, f"{batch} h_q d", FLOATS)
    group = group_size(shapes["h_q"], shapes["h_kv"], "k_cache")
    shapes.check("sink", args.sink, "h_q", (torch.float32,))
    return {size: shapes[size] for size in ("page_size", "h_kv", "d", "d_v")} | {
        "t": shapes[batch], "pool": shapes["pages"], "group": group, "dtype": args.q.dtype,
        "cache_dtype": args.k_cache.dtype,
    }  # fmt: skip


def _describe(args: GqaArgs, shapes: Shapes) -> GqaProblem:
    fields = check_attention(args, shapes, "t")
    shapes.check("indices", args.indices, "t lists n", INDICES)
    if shapes["lists"] != 1 and shapes["lists"] != shapes["h_kv"]:
        wanted = f"[t, h_kv, n] with h_kv = {shapes['h_kv']} as in k_cache, or [t, 1, n]"
        raise ValueError(f"indices must have shape {wanted}, got {list(args.indices.shape)}")
    check_range("the last dimension of indices", shapes["n"], 0, MOST_TOKENS)
    require_scale("k_scale", args.k_scale, "k_cache", args.k_cache)
    require_scale("v_scale", args.v_scale, "v_cache", args.v_cache)
    return GqaProblem(**fields, n=shapes["n"], shares_list=shapes["lists"] != shapes["h_kv"])


def _audit(args: GqaArgs, name: Namer) -> None:
    audit_indices(name("indices"), args.indices, len(args.k_cache) * args.k_cache.shape[1])


_GQA = Operation(
    "sparse_gqa",
    GqaArgs,
    _describe,
    buffers=("out",),
    results=("lse",),
    varying=("softmax_scale",),
    kernels=("triton_gqa", "cpu_gqa", "torch_gqa"),
    audit=_audit,
)


def sparse_gqa(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    indices: Tensor,
    *,
    softmax_scale: float | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    sink: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Exact grouped-query attention over listed tokens, for decode, prefill and windows alike.

    Args:
        q: [t, h_q, d].
        k_cache: [pages, page_size, h_kv, d], in the dtype of `q` or in FP8.
        v_cache: [pages, page_size, h_kv, d_v] in the dtype of `k_cache`.
        indices: [t, h_kv, n], or [t, 1, n] for all heads: slots, `page * page_size + offset`, in any order. One that
            is outside the cache is skipped, and one that is listed twice counts twice.
        softmax_scale: `d ** -0.5` by default.
        k_scale, v_scale: the descales of FP8 caches.
        sink: FP32 [h_q], one more logit for each head, whose value is zero.
        out: [t, h_q, d_v], written in place.

    Returns:
        out [t, h_q, d_v] and FP32 lse [t, h_q], a natural log that leaves the sink out. With no token they are 0
        and -inf.
    """
    descales = descale_of(k_cache, k_scale), descale_of(v_cache, v_scale)
    done = _GQA.run(q, k_cache, v_cache, indices, softmax_scale, *descales, sink, out)
    return done.out, done.lse
