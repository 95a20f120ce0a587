"""A named call with its inputs, its cost and its judge. Tests, `bench` and `check` all run these.

Each family's `cases.py` has the first of these, and the others where it needs them:

    checks() -> list[Case]                small, with every edge; every kernel that takes one must pass it
    benchmarks(full: bool) -> list[Case]  the named shapes; with full=False, the same names at sizes for a CPU
    compiled() -> list[Case]              full-size calls that between them reach every default tactic
    TUNING                                how the tuner makes up a call: see `made_up.py`
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from topkern._core.operation import OPERATIONS, Operation
from topkern._fp8 import narrow

Inputs = dict[str, Any]


class WrongResult(AssertionError):
    """A kernel's result is further from the reference than its limit allows."""


class Sampler:
    """Seeded random tensors from a generator of its own. On the meta device it makes shapes alone."""

    def __init__(self, device: torch.device | str, seed: int = 0) -> None:
        self.device = torch.device(device)
        self.generator = None if self.device.type == "meta" else torch.Generator(self.device).manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32, std: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self.generator, device=self.device, dtype=torch.float32)
        return narrow(values.mul_(std), dtype)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device, dtype=torch.float32)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator, device=self.device, dtype=dtype)

    def permutation(self, n: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.randperm(n, generator=self.generator, device=self.device, dtype=dtype)

    def tensor(self, values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)


@dataclass(frozen=True)
class Case:
    name: str  # a benchmark's is its label, then its variant: "SP1-fp8"
    function: Callable[..., Any]  # the public function
    inputs: Callable[[Sampler], Inputs]  # keyword arguments; another seed gives other values in the same layout
    verify: Callable[[Inputs, Any], float]  # (inputs after the call, result) -> error; raises WrongResult
    flops: int = 0
    nbytes: int = 0  # the compulsory traffic
    fp8: bool = False  # whether the FP8 matrix rate is the ceiling for its FLOPs

    @property
    def operation(self) -> Operation[Any]:
        return OPERATIONS[self.function.__name__]

    def run(self, device: torch.device | str, seed: int = 0) -> float:
        inputs = self.inputs(Sampler(device, seed))
        return self.verify(inputs, self.function(**inputs))


def sized_by_device(small: Case, large: Case) -> Case:
    """`large` on a GPU, where only much work makes a program take several tiles, and otherwise `small`."""

    def pick(device: torch.device) -> Case:
        return large if device.type == "cuda" else small

    def verify(inputs: Inputs, result: Any) -> float:
        return pick(next(x for x in inputs.values() if isinstance(x, Tensor)).device).verify(inputs, result)

    return replace(small, inputs=lambda sample: pick(sample.device).inputs(sample), verify=verify)


def within(what: str, error: float, limit: float) -> float:
    if not error <= limit:
        raise WrongResult(f"{what} is off by {error:.3g}; the limit is {limit:.3g}")
    return error


def relative_error(got: Tensor, want: Tensor) -> float:
    """Relative L2 distance. Where all of `want` is zero, `got` must be too."""
    return ((got.double() - want).norm() / want.norm().clamp_min(1e-300)).item()


def worst_row_error(got: Tensor, want: Tensor) -> float:
    errors = (got.double() - want).norm(dim=-1) / want.norm(dim=-1).clamp_min(1e-300)
    return errors.max().item() if errors.numel() else 0.0


def largest_gap(got: Tensor, want: Tensor) -> float:
    """The largest absolute difference. Infinities must agree."""
    gaps = torch.where(got == want, 0, got.double() - want).abs()
    return gaps.max().item() if gaps.numel() else 0.0


# By the narrowest dtype that enters a product: relative L2 of out, the same for its worst row, and the gap in lse.
ATTENTION_LIMITS = {
    torch.float32: (2e-5, 4e-5, 1e-4),
    torch.float16: (5e-4, 8e-4, 1e-4),
    torch.bfloat16: (4e-3, 6e-3, 1e-4),
    torch.float8_e4m3fn: (2.5e-2, 6e-2, 3e-2),
}


def verify_attention(got: tuple[Tensor, ...], want: tuple[Tensor, ...], dtype: torch.dtype) -> float:
    """Judge (out, lse, ...) against the reference's, and return out's relative error."""
    whole, row, statistic = ATTENTION_LIMITS[dtype]
    for name, a, b in zip(("lse", "max_logits"), got[1:], want[1:], strict=False):
        within(name, largest_gap(a, b), statistic)
    within("out's worst row", worst_row_error(got[0], want[0]), row)
    return within("out", relative_error(got[0], want[0]), whole)


def require_equal(what: str, got: Tensor, want: Tensor) -> float:
    """For results that have one right value. NaN equals NaN."""
    if got.shape != want.shape:
        raise WrongResult(f"{what} has shape {list(got.shape)}, not {list(want.shape)}")
    wrong = ((got != want) & ~(got.isnan() & want.isnan())).nonzero()
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise WrongResult(
            f"{what} differs in {len(wrong)} places; the first is {got[at].item()}, not {want[at].item()}"
        )
    return 0.0


def spread_out(rows: int, most: int) -> slice:
    """At most `most` evenly spaced rows, the last among them."""
    step = max(-(-rows // most), 1)
    return slice((rows - 1) % step, None, step)
