"""Tuning `quantize_fp8`."""

from topkern._core.tuning import Outline, Tuning
from topkern._ops.quantize import cases
from topkern._testing.case import Case
from topkern._testing.trials import most_tokens

JUDGE_S_ROOM = 16  # the FP64 judge takes many times the tensor's memory


def _case(outline: Outline, ragged: bool) -> Case:
    """A large tensor loses some of its outer extent: a part of it that fills the device has the same best tile."""
    problem, room = outline.problem, most_tokens(outline, JUDGE_S_ROOM)
    shape: list[int] = []
    for size in reversed(problem.shape):
        shape.insert(0, min(size, room))
        room //= shape[0]
    return cases.case("quantize-tuned", tuple(shape), problem.block, problem.dtype, problem.pow2_scales)


TUNING = {"quantize_fp8": Tuning(_case, ("rows", "cols"), {"x": "b."}, ignored=("shape",))}
