from tuning.bump.api import bump

from topkern._testing.case import Case, require_equal
from topkern._testing.made_up import Tuning


def _case(outline, ragged):
    def inputs(sample):
        x = sample.integers(0, 9, outline.problem.rows, outline.problem.columns).float()
        x[0, 0] = float("nan") if ragged else 0
        return {"x": x, "bias": sample.integers(0, 9, outline.problem.columns).float()}

    return Case("bump", bump, inputs, lambda inputs, out: require_equal("out", out, 2 * inputs["x"]))


TUNING = {"bump": Tuning(_case, ("rows",), {"x": "batch"})}
