"""Cases for `merge_attention`."""

from typing import Any

import torch

from topkern._ops.merge import reference
from topkern._ops.merge.api import merge_attention
from topkern._testing.case import Case, Inputs, Sampler, verify_attention
from topkern._testing.made_up import Tuning
from topkern._testing.outline import Outline


def _case(name: str, shape: tuple[int, ...], dtype: torch.dtype, transposed: bool = False) -> Case:
    def inputs(sample: Sampler) -> Inputs:
        outs, lses = sample.normal(*shape, dtype=dtype), sample.normal(*shape[:-1], std=3)
        empty = sample.uniform(*shape[:-1]) < 0.3
        outs, lses = outs.masked_fill(empty[..., None], torch.nan), lses.masked_fill(empty, -torch.inf)
        if transposed:
            outs, lses = (x.transpose(0, -1).contiguous().transpose(0, -1) for x in (outs, lses))
        return {"outs": outs, "lses": lses}

    return Case(f"merge-{name}", merge_attention, inputs, _verify)


def _verify(inputs: Inputs, result: Any) -> float:
    return verify_attention(result, reference.merge_attention(**inputs), inputs["outs"].dtype)


def checks() -> list[Case]:
    return [
        _case("two-parts", (2, 3, 4, 512), torch.bfloat16),
        _case("many-parts", (37, 5, 80), torch.float16),
        _case("transposed", (3, 2, 3, 24), torch.float32, transposed=True),
        _case("one-head", (4, 16), torch.float32),
        _case("no-parts", (0, 3, 16), torch.bfloat16),
    ]


def compiled() -> list[Case]:
    return [_case("full", (8, 64, 128, 512), torch.bfloat16)]


def _made_up(outline: Outline, ragged: bool) -> Case:
    """Some parts are always empty."""
    outs = outline.arguments["outs"]
    return _case("tuned", outs.shape, outs.dtype)


TUNING = {
    "merge_attention": Tuning(
        _made_up, ("parts", "rows"), {"outs": "parts batch ... d_v", "lses": "parts batch"}, ignored=("heads",)
    )
}
