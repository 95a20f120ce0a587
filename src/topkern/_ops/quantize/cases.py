"""Cases for `quantize_fp8`."""

import math
from typing import Any

import torch

from topkern._fp8 import FP8_MAX
from topkern._ops.quantize import reference
from topkern._ops.quantize.api import quantize_fp8
from topkern._testing.case import Case, Inputs, Sampler, require_equal, within
from topkern._testing.made_up import Tuning, most_tokens
from topkern._testing.outline import TOKENS, Outline

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def verify(inputs: Inputs, result: Any) -> float:
    """Each code must be the nearest to its value, give or take FP32's rounding before it."""
    (x_fp8, scales), x, block = result, inputs["x"], inputs["block"]
    want = reference.scales(x, block, inputs["pow2_scales"])
    error = within("the worst scale", _largest((scales / want - 1).abs()), 2e-7)
    exact = (x.double() / reference.spread(want, x.shape, block)).clamp(-FP8_MAX, FP8_MAX)
    require_equal("the NaNs of x_fp8", x_fp8.float().isnan(), ~x.isfinite())
    step = (size := exact.abs().clamp_min(2**-6)) / size.frexp().mantissa / 16
    within("the worst code, in steps,", _largest(((x_fp8.double() - exact) / step).abs().nan_to_num(0)), 0.5 + 1e-5)
    return error


def _largest(errors: torch.Tensor) -> float:
    return errors.max().item() if errors.numel() else 0.0


def case(
    name: str, shape: tuple[int, ...], block: tuple[int, int] | None, dtype: torch.dtype = BF16, pow2: bool = False,
    hostile: bool = False,
) -> Case:  # fmt: skip
    def inputs(sample: Sampler) -> Inputs:
        x = (sample.normal(*shape) * sample.normal(*shape).exp()).to(dtype)
        if hostile:
            x[..., 0, :], x[..., 1, 1], x[..., -1, -1] = 0, torch.nan, -torch.inf
            x = x.transpose(0, -1).contiguous().transpose(0, -1)
        return {"x": x, "block": block, "pow2_scales": pow2}

    return Case(name, quantize_fp8, inputs, verify, nbytes=math.prod(shape) * (dtype.itemsize + 1))


def checks() -> list[Case]:
    return [
        case("quantize-activations", (19, 256), (1, 128)),
        case("quantize-weights", (2, 130, 200), (128, 128), FP16),
        case("quantize-hostile", (2, 3, 7, 50), (3, 20), FP32, pow2=True, hostile=True),
        case("quantize-large-blocks", (2, 140, 150), (130, 200)),
        case("quantize-one-scale", (3, 3000), None, pow2=True),
    ]


def benchmarks(full: bool) -> list[Case]:
    return [case("QZ1-bf16", (8192 if full else 32, 7168), (1, 128))]


def compiled() -> list[Case]:
    return [*benchmarks(full=True), case("quantize-full-weights", (32, 4096, 7168), (128, 128))]


JUDGE_MEMORY_FACTOR = 16  # the FP64 judge takes many times the tensor's memory


def _made_up(outline: Outline, ragged: bool) -> Case:
    """A large tensor loses some of its outer extent: a part of it that fills the device has the same best tile."""
    problem, room = outline.problem, most_tokens(outline, JUDGE_MEMORY_FACTOR)
    shape: list[int] = []
    for size in reversed(problem.shape):
        shape.insert(0, min(size, room))
        room //= shape[0]
    return case("quantize-tuned", tuple(shape), problem.block, problem.dtype, problem.pow2_scales)


TUNING = {"quantize_fp8": Tuning(_made_up, ("rows", "cols"), {"x": TOKENS}, ignored=("shape",))}
