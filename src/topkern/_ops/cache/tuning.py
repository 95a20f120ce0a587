"""Tuning the cache operations."""

from topkern._core.checks import FP8
from topkern._core.launch import cdiv
from topkern._core.tuning import Outline, Tuning
from topkern._ops.cache.cases import FP32, Shape
from topkern._testing.trials import most_tokens


def _shape(outline: Outline, ragged: bool) -> Shape:
    """The cache has room for twice the rows, where the call's own has that much."""
    problem = outline.problem
    slots = min(2 * problem.tokens, most_tokens(outline, 8 * problem.width))
    page_size = min(problem.page_size, max(slots, 256))
    return Shape(
        tokens=problem.tokens, width=problem.width, pages=min(cdiv(slots, page_size), problem.pages),
        page_size=page_size, packing=problem.packing, dtype=FP32 if problem.dtype == FP8 else problem.dtype,
        stored=problem.cache_dtype, hostile=ragged,
    )  # fmt: skip


_SIZES, _POOL = ("tokens",), ("pages",)

TUNING = {
    "mla_cache_append": Tuning(lambda *call: _shape(*call).append("tuned"), _SIZES, {"kv": "b", "slots": "b"}, _POOL),
    "mla_cache_gather": Tuning(lambda *call: _shape(*call).gather("tuned"), _SIZES, {"slots": "b"}, _POOL),
    "dsa_cache_gather": Tuning(lambda *call: _shape(*call).index_gather("tuned"), _SIZES, {"slots": "b"}, _POOL),
    "dsa_cache_append": Tuning(
        lambda *call: _shape(*call).index_append("tuned"), _SIZES, {"k": "b", "slots": "b"}, _POOL
    ),
}
