"""What a model's attention layer does with one token before it attends, as one private operation."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from topkern._core.checks import FLOATS, Shapes, check_dtype, check_range
from topkern._core.operation import Operation
from topkern._core.problem import Outputs
from topkern._ops.quest.api import MOST_TOKENS, PagedProblem, check_paging
from topkern._ops.rotary.api import check_angles


class AppendTokenArgs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    cos: Tensor | None
    sin: Tensor | None
    k_cache: Tensor
    v_cache: Tensor
    block_table: Tensor
    seq_lens: Tensor
    rotated: Tensor


@dataclass(frozen=True, kw_only=True)
class AppendTokenProblem(PagedProblem):
    group: int  # query heads for each KV head
    d_v: int

    def outputs(self) -> Outputs:
        return {"rotated": ((self.b, self.h_kv * self.group, self.d), self.dtype)}


def _describe(args: AppendTokenArgs, shapes: Shapes) -> AppendTokenProblem:
    dtype = args.q.dtype
    check_dtype("q", args.q, FLOATS)
    shapes.check("k_cache", args.k_cache, "pages page_size h_kv d", (dtype,))
    shapes.check("v_cache", args.v_cache, "pages page_size h_kv d_v", (dtype,))
    paging = check_paging(args, shapes, dtype)
    check_range("d_v", shapes["d_v"], 1, MOST_TOKENS)
    shapes.bind("t", 1, "a step of one token")
    shapes.bind("h_kv*d", shapes["h_kv"] * shapes["d"], "k_cache")
    shapes.bind("h_kv*d_v", shapes["h_kv"] * shapes["d_v"], "v_cache")
    for name, width in (("q", "h_q*d"), ("k", "h_kv*d"), ("v", "h_kv*d_v")):
        shapes.check(name, getattr(args, name), f"b t {width}", (dtype,))
    if shapes["h_q*d"] == 0 or shapes["h_q*d"] % shapes["h_kv*d"] != 0:
        raise ValueError(f"q's width must be a positive multiple of k's {shapes['h_kv*d']}, got {shapes['h_q*d']}")
    if args.cos is not None and args.sin is not None:
        check_angles(args.cos, args.sin, shapes, dtype)
    elif args.cos is not None or args.sin is not None:
        raise ValueError("cos and sin must be given together")
    return AppendTokenProblem(**paging, d_v=shapes["d_v"], group=shapes["h_q*d"] // shapes["h_kv*d"])


_APPEND = Operation(
    "_append_token",
    AppendTokenArgs,
    _describe,
    updates=("k_cache", "v_cache", "seq_lens"),
    results=("rotated",),
    kernels=("cpu_append_token", "torch_append_token"),
)


def _append_token(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor | None, sin: Tensor | None, k_cache: Tensor, v_cache: Tensor,
    block_table: Tensor, seq_lens: Tensor,
) -> Tensor:  # fmt: skip
    """Rotate one token's queries and keys, and append it to each request. Returns the queries, [b, h_q, d].

    `q`, `k` and `v` are [b, 1, heads * size]. `cos` and `sin` are as for `_rotary`, or None.
    `seq_lens` is clamped and raised by one in place. A token for which the table has no room, or names a page outside
    the cache, is dropped. No other request may use the page that a token goes to.
    """
    return _APPEND.run(q, k, v, cos, sin, k_cache, v_cache, block_table, seq_lens).rotated
