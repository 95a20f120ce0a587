"""Tuning `merge_attention`."""

from topkern._core.tuning import Outline, Tuning
from topkern._ops.merge import cases
from topkern._testing.case import Case


def _case(outline: Outline, ragged: bool) -> Case:
    """Some parts are always empty."""
    return cases._case("tuned", *outline.arguments["outs"])


TUNING = {"merge_attention": Tuning(_case, ("parts", "rows"), {"outs": ".b.", "lses": ".b"}, ignored=("heads",))}
