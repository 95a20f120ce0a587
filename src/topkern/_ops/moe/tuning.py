"""Tuning `fused_moe` and `fp8_linear`."""

from topkern._core.tuning import Outline, Tuning
from topkern._ops.moe.cases import Layer, Linear
from topkern._ops.moe.problem import BY_TOKEN
from topkern._testing.case import Case

_AS_IN_THE_CALL = (
    "tokens", "experts", "hidden", "inter", "top_k", "x_dtype", "w_dtype", "up_first", "shuffled", "blocked",
    "per_expert",
)  # fmt: skip


def _layer(outline: Outline, ragged: bool) -> Case:
    """Typical routing is uniform over the local experts, since a call does not tell how many others there are."""
    sizes = {name: getattr(outline.problem, name) for name in _AS_IN_THE_CALL}
    return Layer(**sizes, hostile=ragged, swiglu_limit=2.0 if outline.problem.clamped else None).named("moe-tuned")


def _linear(outline: Outline, ragged: bool) -> Case:
    problem = outline.problem
    shape = Linear(problem.leading, problem.n, problem.k, problem.x_dtype, problem.has_bias, problem.w_dtype)
    return shape.named("linear-tuned")


TUNING = {
    "fused_moe": Tuning(_layer, ("tokens",), dict.fromkeys(BY_TOKEN, "b"), ignored=("whole_rows",)),
    "fp8_linear": Tuning(_linear, ("tokens",), {"x": "b."}, ignored=("leading",)),
}
