"""How a family makes up calls for the tuner. Their caches follow a call's capacity without growing with it.

A family's `cases.py` has `TUNING`: a `Tuning` for each operation by name. One that has none takes its defaults.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from topkern._testing.case import Case, Inputs, Sampler
from topkern._testing.outline import Outline

CACHE_ELEMENTS = {"cuda": 1 << 29, "cpu": 1 << 23}


class Tuning(NamedTuple):
    case: Callable[[Outline, bool], Case]  # made-up inputs of the same sizes: typical ones, or if True ragged ones
    bucketed: tuple[str, ...]  # fields or properties of the Problem; of a tuple, its first element
    axes: Mapping[str, str]  # the arguments' dimensions that vary: "batch", "length", and "pages" for a length in pages
    ignored: tuple[str, ...] = ()  # fields that do not bear on the choice

    @property
    def batched(self) -> list[str]:
        """The arguments that have a batch: the queries or the hidden states, then the small ones that go with them."""
        return [name for name, axes in self.axes.items() if "batch" in axes]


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
