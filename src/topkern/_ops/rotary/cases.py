"""Cases for `_rotary`. Its roundings are prescribed, so its results are exact."""

from typing import Any

import torch

from topkern._ops.rotary import reference
from topkern._ops.rotary.api import _rotary
from topkern._testing.case import Case, Inputs, Sampler, require_equal


def _case(name: str, dtype: torch.dtype, d: int, r: int, rows: int, step: int = 1) -> Case:
    def inputs(sample: Sampler) -> Inputs:
        q, k = sample.normal(3, 5, 6, d * step, dtype=dtype)[..., ::step].split([4, 2], 2)
        angles = sample.normal(rows, 5, r, std=3)
        return {"q": q, "k": k, "cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}

    return Case(f"rotary-{name}", _rotary, inputs, _verify)


def _verify(inputs: Inputs, result: Any) -> float:
    wanted = {name: reference.rotated(inputs[name], inputs["cos"], inputs["sin"]) for name in "qk"}
    return max(require_equal(name, got, want) for got, (name, want) in zip(result, wanted.items(), strict=True))


def checks() -> list[Case]:
    return [
        _case("bf16", torch.bfloat16, 64, 64, rows=3),
        _case("partial-fp16", torch.float16, 75, 38, rows=1),
        _case("strided-fp32", torch.float32, 24, 24, rows=1, step=2),
    ]
