"""Tuning the Quest operations."""

from typing import Any

from topkern._core.tuning import Outline, Tuning
from topkern._ops.quest import cases
from topkern._testing.case import Case
from topkern._testing.trials import lengths_for, most_tokens, with_table_of


def layout_like(outline: Outline, ragged: bool) -> cases.Layout:
    problem = outline.problem
    group, d_v = getattr(problem, "group", 1), getattr(problem, "d_v", 1)
    tokens = min(problem.pool * problem.page_size, most_tokens(outline, problem.h_kv * (problem.d + d_v)))
    lengths = lengths_for(problem.b, problem.capacity, tokens, ragged)
    return cases.Layout(
        lengths, problem.h_kv, group, problem.d, d_v, problem.page_size, problem.dtype, padding=0, ragged=ragged
    )


def _rule(outline: Outline) -> dict[str, Any]:
    """The spread keeps its default, with which the case's scores are exact."""
    return {name: outline.arguments[name] for name in ("budget", "first_pages", "recent_pages")}


def new_lens_like(outline: Outline, layout: cases.Layout) -> int | list[int] | None:
    new_lens = outline.arguments["new_lens"]
    return new_lens if new_lens is None or isinstance(new_lens, int) else [(n + 1) // 2 for n in layout.lengths]


def _update(outline: Outline, ragged: bool) -> Case:
    layout = layout_like(outline, ragged)
    return with_table_of(outline, cases._update("tuned", layout, new_lens_like(outline, layout)))


def _select(outline: Outline, ragged: bool) -> Case:
    return with_table_of(outline, cases._select("tuned", layout_like(outline, ragged), **_rule(outline)))


def _decode(outline: Outline, ragged: bool) -> Case:
    case = cases._decode("quest-decode-tuned", layout_like(outline, ragged), sink=True, **_rule(outline))
    return with_table_of(outline, case)


_TABLE = {"block_table": "bp", "seq_lens": "b"}
_IGNORED = ("pool", "spread", "softmax_scale")

TUNING = {
    "quest_update": Tuning(_update, ("b", "width", "new_tokens"), {**_TABLE, "new_lens": "b"}, _IGNORED),
    "quest_select": Tuning(_select, ("b", "width"), {"q": "b", **_TABLE}, _IGNORED),
    "quest_decode": Tuning(_decode, ("b", "width"), {"q": "b", **_TABLE}, _IGNORED),
}
