"""All that a model's attention layer does with one token between its projections, as one private operation."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from topkern._core.checks import FLOATS, Shapes, check_contiguous, check_dtype, check_range
from topkern._core.operation import Operation
from topkern._core.problem import Outputs
from topkern._ops.quest.api import INT64_MAX, MOST_TOKENS, DecodeProblem, check_paging
from topkern._ops.rotary.api import check_angles

FIRST_PAGES, RECENT_PAGES, SPREAD = 1, 2, 0.5  # `quest_decode`'s defaults


class StepArgs(NamedTuple):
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
    budget: int
    softmax_scale: float
    out: Tensor


@dataclass(frozen=True, kw_only=True)
class StepProblem(DecodeProblem):
    def outputs(self) -> Outputs:
        return {"out": ((self.b, 1, self.h_kv * self.group * self.d_v), self.dtype)}


def _describe(args: StepArgs) -> StepProblem:
    shapes, dtype = Shapes(), args.q.dtype
    check_dtype("q", args.q, FLOATS)
    shapes.check("k_cache", args.k_cache, "pages page_size h_kv d", (dtype,))
    shapes.check("v_cache", args.v_cache, "pages page_size h_kv d_v", (dtype,))
    check_range("the last dimension of v_cache", shapes["d_v"], 1)
    paging = check_paging(args, shapes, dtype)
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
    check_range("budget", args.budget, (FIRST_PAGES + RECENT_PAGES - 1) * shapes["page_size"] + 1, INT64_MAX)
    check_contiguous("out", args.out)
    return StepProblem(
        **paging, group=shapes["h_q*d"] // shapes["h_kv*d"], d_v=shapes["d_v"], softmax_scale=args.softmax_scale,
        keep=min((args.budget - 1) // shapes["page_size"] + 1, MOST_TOKENS), first_pages=FIRST_PAGES,
        recent_pages=RECENT_PAGES, spread=SPREAD,
    )  # fmt: skip


_STEP = Operation(
    "_quest_step",
    StepArgs,
    _describe,
    updates=("k_cache", "v_cache", "summaries", "seq_lens"),
    results=("out",),
    kernels=("cpu_step", "torch_step"),
    tunable=False,
)


def _quest_step(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor | None, sin: Tensor | None, k_cache: Tensor, v_cache: Tensor,
    summaries: Tensor, block_table: Tensor, seq_lens: Tensor, budget: int, softmax_scale: float,
) -> Tensor:  # fmt: skip
    """Rotate one token's queries and keys, append it to each request, and run `quest_update` and `quest_decode`.

    `q`, `k`, `v` and the result are [b, 1, heads * size]. `cos` and `sin` are as for `_rotary`, or None.
    `seq_lens` is clamped and raised by one in place. A token for which the table has no room, or names a page outside
    the cache, is dropped. No other request may use the page that a token goes to.
    """
    return _STEP(q, k, v, cos, sin, k_cache, v_cache, summaries, block_table, seq_lens, budget, softmax_scale, None).out
