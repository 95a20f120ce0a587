"""Cases for the two operations behind SGLang's `QuestAlgorithm`. Values lie on a grid, so scores are exact."""

from typing import Any

import torch

from topkern._core.checks import FP8
from topkern._ops.sglang_quest import reference
from topkern._ops.sglang_quest.api import _quest_pooled_bounds, _quest_pooled_scores
from topkern._testing.case import Case, Inputs, Sampler, require_equal


def _stale_pool(device: torch.device, pages: int, h_kv: int, d: int) -> Inputs:
    low, high = (torch.full((pages, h_kv, d), value, device=device) for value in (7.0, 9.0))
    return {"page_k_min": low, "page_k_max": high, "page_valid": torch.zeros(pages, dtype=torch.bool, device=device)}


def _bounds(name: str, width: int, page_size: int, h_kv: int, d: int, dtype: torch.dtype) -> Case:
    def inputs(sample: Sampler) -> Inputs:
        pages, capacity = 4 * width, width * page_size
        starts = (sample.permutation(pages + 2)[:pages].view(4, width, 1) - 1) * page_size  # up to two are out of range
        table = starts + torch.arange(page_size, dtype=torch.int32, device=sample.device)
        if page_size > 3:  # slots out of range, and one far from its page's others
            table[:, :, 1:4] = sample.tensor([-1, pages * page_size, 5])
        each = {
            "reqs": [2, 0, 4, -1, 3, 1],
            "seq_lens": [capacity + 9, 2 * page_size + 1, capacity, capacity, capacity, capacity],
            "start_page": [-1, 1, 0, 0, 2, 1],
            "end_page": [width + 3, width, width, width, 2, 3],
        }
        return {
            "k_buffer": sample.normal(pages * page_size, h_kv + 1, d, dtype=dtype)[:, 1:],
            "req_to_token": table.flatten(1),
            **{key: sample.tensor(values, torch.int64) for key, values in each.items()},
            "page_size": page_size,
            **_stale_pool(sample.device, pages, h_kv, d),
        }

    def verify(inputs: Inputs, result: Any) -> float:
        want = _stale_pool(inputs["k_buffer"].device, 4 * width, h_kv, d)
        reference.pooled_bounds(**inputs | want)
        return max(require_equal(key, inputs[key], x) for key, x in want.items())

    return Case(f"quest-pooled-bounds-{name}", _quest_pooled_bounds, inputs, verify)


def _scores(name: str, b: int, width: int, h_kv: int, d: int, dtype: torch.dtype) -> Case:
    def inputs(sample: Sampler) -> Inputs:
        pages = b * width
        low, span = (sample.integers(least, 64, pages, h_kv, d) / 32 for least in (-64, 0))
        valid = sample.uniform(pages) < 0.8
        return {
            "queries": (sample.integers(-64, 64, b, h_kv, d) / 32).to(dtype),
            "page_k_min": low.masked_fill(~valid[:, None, None], torch.nan),
            "page_k_max": low + span,
            "page_valid": valid,
            "phys_pages": sample.integers(-3, pages + 3, b, width + 1)[:, 1:],
        }

    def verify(inputs: Inputs, result: Any) -> float:
        return require_equal("scores", result, reference.pooled_scores(**inputs))

    return Case(f"quest-pooled-scores-{name}", _quest_pooled_scores, inputs, verify)


def checks() -> list[Case]:
    return [
        _bounds("odd-sizes", 4, 20, 2, 24, torch.bfloat16),
        _bounds("fp8", 3, 1, 1, 160, FP8),
        _scores("odd-sizes", 3, 21, 3, 72, torch.bfloat16),
    ]


def compiled() -> list[Case]:
    return [_bounds("full", 2048, 16, 8, 128, torch.bfloat16), _scores("full", 16, 2048, 8, 128, torch.bfloat16)]
