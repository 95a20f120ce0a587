"""Cases for `topk_indices`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from topkern._ops.topk import reference
from topkern._ops.topk.api import topk_indices
from topkern._testing.case import Case, Inputs, Sampler, require_equal, spread_out
from topkern._testing.made_up import Tuning
from topkern._testing.outline import Outline

VERIFIED_ROWS = 32


def _columns(sample: Sampler, n: int) -> Tensor:
    return torch.arange(n, device=sample.device)


# FP32 [rows, n] scores that trouble a search by counting, or a sample.
DISTRIBUTIONS: dict[str, Callable[[Sampler, int, int], Tensor]] = {
    "normal": lambda s, rows, n: s.normal(rows, n),
    "crowded": lambda s, rows, n: s.normal(rows, n) + 100,
    "equal": lambda s, rows, n: s.normal(rows, 1).repeat(1, n),
    "one-bit-steps": lambda s, rows, n: 1 + s.integers(0, n + 1, rows, n) * 2.0**-23,
    "denormal": lambda s, rows, n: s.normal(rows, n) * 1e-42,
    "signed-zeros": lambda s, rows, n: s.normal(rows, n, std=0.15).round(),
    "infinite": lambda s, rows, n: s.normal(rows, n, std=2).round() * 1e38 + s.normal(rows, n),
    "any-bits": lambda s, rows, n: s.integers(-(2**31), 2**31, rows, n).view(torch.float32),
    "half-nan": lambda s, rows, n: s.normal(rows, n).log(),
    "mostly-masked": lambda s, rows, n: (s.normal(rows, n) - 2).relu().log(),
    "all-masked": lambda s, rows, n: s.normal(rows, n).fill_(-torch.inf),
    "heavy-tailed": lambda s, rows, n: s.normal(rows, n) / s.normal(rows, n),
    "ascending": lambda s, rows, n: s.uniform(rows, n) + _columns(s, n),
    "comb": lambda s, rows, n: s.normal(rows, n) + 9 * (_columns(s, n) // 8 % 2),
}


def _verify(inputs: Inputs, result: Any) -> float:
    rows = spread_out(len(result), VERIFIED_ROWS)
    some: Inputs = {name: x[rows] if isinstance(x, Tensor) else x for name, x in inputs.items()}
    return require_equal("indices", result[rows], reference.topk_indices(**some))


def _check(
    name: str, n: int, k: int, kinds: Sequence[str], dtype: torch.dtype = torch.float32,
    bounds: torch.dtype | None = None, transposed: bool = False,
) -> Case:  # fmt: skip
    def inputs(sample: Sampler) -> Inputs:
        scores = torch.cat([DISTRIBUTIONS[kind](sample, 1, n) for kind in kinds]).to(dtype)
        given = {"scores": scores.T.contiguous().T if transposed else scores, "k": k}
        if bounds is not None:
            given["starts"] = sample.integers(-n // 8, n // 4, len(kinds), dtype=bounds)
            given["ends"] = sample.integers(n // 2, n + n // 4, len(kinds), dtype=bounds)
        return given

    return Case(f"topk-{name}", topk_indices, inputs, _verify)


def _causal(name: str, rows: int, n: int, k: int) -> Case:
    """The last `rows` queries of a prefill."""

    def inputs(sample: Sampler) -> Inputs:
        ends = torch.arange(n - rows + 1, n + 1, dtype=torch.int32, device=sample.device)
        return {"scores": sample.normal(rows, n), "k": k, "starts": torch.zeros_like(ends), "ends": ends}

    return Case(name, topk_indices, inputs, _verify, nbytes=4 * (rows * n - rows * (rows - 1) // 2 + rows * k))


def checks() -> list[Case]:
    return [
        _check("short-rows", 1500, 100, list(DISTRIBUTIONS)),
        _check("long-rows", 33000, 512, ["normal", "crowded", "equal", "half-nan"], bounds=torch.int32),
        _check("odd-bf16", 4099, 333, ["normal", "infinite"], torch.bfloat16, bounds=torch.int64),
        _check("transposed-fp16", 700, 64, ["normal", "crowded", "signed-zeros"], torch.float16, transposed=True),
        _check("k-above-n", 50, 300, ["normal", "half-nan"]),
        _check("large-k", 33000, 9000, ["crowded"]),
    ]


def benchmarks(full: bool) -> list[Case]:
    return [_causal("TK1-fp32", 4096, 32768, 2048) if full else _causal("TK1-fp32", 128, 8192, 512)]


def compiled() -> list[Case]:
    return [*benchmarks(full=True), _causal("topk-resident", 64, 32768, 2048)]


def _made_up(outline: Outline, ragged: bool) -> Case:
    rows, n = outline.problem.rows, outline.problem.n

    def inputs(sample: Sampler) -> Inputs:
        scores, starts = sample.normal(rows, n), torch.zeros(rows, dtype=torch.int32, device=sample.device)
        ends = starts + n
        if ragged:
            for row, distribution in zip(reversed(range(rows)), DISTRIBUTIONS.values(), strict=False):
                scores[row] = distribution(sample, 1, n)[0]
            starts, ends = sample.integers(0, n // 4 + 1, rows), sample.integers(n // 2, n + 1, rows)
        return {"scores": scores, "k": outline.problem.k, "starts": starts, "ends": ends}

    return Case("topk-tuned", topk_indices, inputs, _verify)


TUNING = {
    "topk_indices": Tuning(_made_up, ("rows", "n"), {"scores": "batch length", "starts": "batch", "ends": "batch"})
}
