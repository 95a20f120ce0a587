"""All that a model's attention layer does between its projections and `quest_decode`, as one private operation."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from topkern._core.checks import FLOATS, INDICES, Shapes, check_contiguous, check_dtype
from topkern._core.operation import Operation
from topkern._core.problem import Outputs
from topkern._ops.quest.api import PagedProblem, check_paging


class AppendArgs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    cos: Tensor | None
    sin: Tensor | None
    k_cache: Tensor
    v_cache: Tensor
    summaries: Tensor
    block_table: Tensor
    seq_lens: Tensor
    places: Tensor | None
    rotated_q: Tensor


@dataclass(frozen=True, kw_only=True)
class AppendProblem(PagedProblem):
    h_q: int

    def outputs(self) -> Outputs:
        return {"rotated_q": ((self.b, self.h_q, self.d), self.dtype)}


def _describe(args: AppendArgs) -> AppendProblem:
    shapes, dtype = Shapes(), args.q.dtype
    check_dtype("q", args.q, FLOATS)
    shapes.check("k_cache", args.k_cache, "pages page_size h_kv d", (dtype,))
    shapes.check("v_cache", args.v_cache, "pages page_size h_kv d_v", (dtype,))
    paging, d = check_paging(args, shapes, dtype), shapes["d"]
    shapes.bind("h_kv*d", shapes["h_kv"] * d, "k_cache")
    shapes.bind("h_kv*d_v", shapes["h_kv"] * shapes["d_v"], "v_cache")
    for name, width in (("q", "h_q*d"), ("k", "h_kv*d"), ("v", "h_kv*d_v")):
        shapes.check(name, getattr(args, name), f"b 1 {width}", (dtype,))
    if shapes["h_q*d"] == 0 or shapes["h_q*d"] % shapes["h_kv*d"] != 0:
        raise ValueError(f"q's width must be a positive multiple of k's {shapes['h_kv*d']}, got {shapes['h_q*d']}")
    if (args.cos is None) != (args.sin is None):
        raise ValueError("cos and sin must be given together")
    if args.cos is not None:
        for name in ("cos", "sin"):
            shapes.check(name, getattr(args, name), "rows 1 r", (dtype,))
        if (shapes["rows"] != 1 and shapes["rows"] != shapes["b"]) or shapes["r"] > d or shapes["r"] % 2 != 0:
            raise ValueError(f"cos must be [b or 1, 1, r] with r even and at most {d}, got {list(args.cos.shape)}")
    shapes.check("places", args.places, "b", INDICES)
    check_contiguous("rotated_q", args.rotated_q)
    return AppendProblem(**paging, h_q=shapes["h_q*d"] // d)


_APPEND = Operation(
    "_quest_append",
    AppendArgs,
    _describe,
    updates=("k_cache", "v_cache", "summaries"),
    results=("rotated_q",),
    kernels=("cpu_append", "torch_append"),
    tunable=False,
)


def _quest_append(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor | None, sin: Tensor | None, k_cache: Tensor, v_cache: Tensor,
    summaries: Tensor, block_table: Tensor, seq_lens: Tensor, places: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Rotate one token's queries and keys, cache it, and summarise its request's last page. Returns q, [b, h_q, d].

    `q`, `k` and `v` are [b, 1, heads * size]. The first r channels of a head become
    `x * cos + rotate_half(x) * sin`, with each product and the sum rounded to the dtype, as in transformers.
    `seq_lens` counts the token, which goes to `places` in its request: by default, to the last. A place outside the
    table, or a page outside the cache, is skipped. No two requests may write to one page.
    """
    return _APPEND(q, k, v, cos, sin, k_cache, v_cache, summaries, block_table, seq_lens, places, None).rotated_q
