"""Tuning the sketch's operations and `sparse_gqa`."""

from topkern._core.checks import FP8
from topkern._core.tuning import Outline, Tuning
from topkern._ops.quest.cases import Layout
from topkern._ops.quest.tuning import layout_like, new_lens_like
from topkern._ops.sketch import cases
from topkern._testing.case import Case
from topkern._testing.trials import most_tokens, with_table_of


def _update(outline: Outline, ragged: bool) -> Case:
    layout, fp8 = layout_like(outline, ragged), outline.problem.dtype == FP8
    layout = layout._replace(dtype=Layout._field_defaults["dtype"]) if fp8 else layout
    return with_table_of(outline, cases.update("tuned", layout, new_lens_like(outline, layout), fp8))


def _topk(outline: Outline, ragged: bool) -> Case:
    rule = {name: outline.arguments[name] for name in ("topk", "first_tokens", "recent_tokens")}
    return with_table_of(outline, cases.topk("tuned", layout_like(outline, ragged), **rule))


def _gqa(outline: Outline, ragged: bool) -> Case:
    problem = outline.problem
    tokens = min(problem.pool * problem.page_size, most_tokens(outline, problem.h_kv * (problem.d + problem.d_v)))
    sizes = problem.h_kv, problem.group, problem.d, problem.d_v, problem.page_size, problem.dtype
    layout = Layout([max(tokens // problem.t, 1)] * problem.t, *sizes, padding=0, ragged=ragged)
    return cases.gqa("tuned", layout, problem.n, problem.cache_dtype == FP8, problem.shares_list, sink=True)


_TABLE = {"block_table": "bp", "seq_lens": "b"}

TUNING = {
    "sketch_update": Tuning(_update, ("b", "width", "new_tokens"), {**_TABLE, "new_lens": "b"}, ("pool",)),
    "sketch_topk": Tuning(_topk, ("b", "width"), {"q": "b", **_TABLE}, ("pool",)),
    "sparse_gqa": Tuning(_gqa, ("t", "n"), {"q": "b", "indices": "b.l"}, ("pool", "softmax_scale")),
}
