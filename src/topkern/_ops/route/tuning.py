"""Tuning `moe_route`."""

from topkern._core.tuning import Outline, Tuning
from topkern._ops.route import cases
from topkern._testing.case import Case


def _case(outline: Outline, ragged: bool) -> Case:
    """Every token costs the same, so nothing is ragged."""
    options = dict(outline.arguments)
    logits, bias, replay = (options.pop(name) for name in ("logits", "bias", "replay"))
    tokens, experts = logits.shape
    return cases.case(
        "route-tuned", tokens, experts, logits.dtype, biased=bias is not None, replayed=replay is not None, **options
    )


TUNING = {"moe_route": Tuning(_case, ("tokens",), {"logits": "b", "replay": "b"})}
