"""Cases for `_rms_norm`."""

from typing import Any

import torch

from topkern._ops.norm import reference
from topkern._ops.norm.api import _rms_norm
from topkern._testing.case import Case, Inputs, Sampler, within, worst_row_error

LIMITS = {torch.float32: 1e-6, torch.float16: 6e-4, torch.bfloat16: 5e-3}  # of the worst row, after two roundings


def _case(name: str, shape: tuple[int, ...], dtype: torch.dtype, transposed: bool = False) -> Case:
    def inputs(sample: Sampler) -> Inputs:
        x = sample.normal(*shape, dtype=dtype, std=0.02)
        x = x.transpose(0, -1).contiguous().transpose(0, -1) if transposed else x
        return {"x": x, "weight": sample.normal(shape[-1], dtype=dtype), "eps": 1e-4}

    return Case(f"norm-{name}", _rms_norm, inputs, _verify)


def _verify(inputs: Inputs, result: Any) -> float:
    return within("out's worst row", worst_row_error(result, reference.rms_norm(**inputs)), LIMITS[result.dtype])


def checks() -> list[Case]:
    return [
        _case("bf16", (2, 3, 1024), torch.bfloat16),
        _case("odd-fp16", (5, 131), torch.float16),
        _case("transposed-fp32", (2, 3, 4, 70), torch.float32, transposed=True),
    ]
