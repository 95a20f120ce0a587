"""Sizes for the tuner's made-up caches, which follow a call's capacity without growing with it."""

from dataclasses import replace

import torch

from topkern._core.tuning import Outline
from topkern._testing.case import Case, Inputs, Sampler

CACHE_ELEMENTS = {"cuda": 1 << 29, "cpu": 1 << 23}


def most_tokens(outline: Outline, token_elements: int) -> int:
    return max(CACHE_ELEMENTS.get(outline.device.type, CACHE_ELEMENTS["cpu"]) // max(token_elements, 1), 1)


def lengths_for(requests: int, capacity: int, tokens: int, ragged: bool) -> tuple[int, ...]:
    """An equal share of `tokens` for each request, as far as its table goes; if ragged, uneven parts of that."""
    full = max(min(capacity, tokens // requests), 1)
    if not ragged:
        return (full,) * requests
    return tuple((max(full - 1, 1), full // 3, 0, 1, full)[i % 5] for i in range(requests))


def with_table_of(outline: Outline, case: Case) -> Case:
    """Pad or cut the case's block table to the width of the call's."""

    def inputs(sample: Sampler) -> Inputs:
        made = case.inputs(sample)
        missing = outline.arguments["block_table"].shape[1] - made["block_table"].shape[1]
        return made | {"block_table": torch.nn.functional.pad(made["block_table"], (0, missing), value=-1)}

    return replace(case, inputs=inputs)
