"""Cases for `_quest_append`. Its roundings are prescribed, so its results are exact."""

from typing import Any

import torch

from topkern._core.case import Case, Inputs, Sampler, require_equal
from topkern._ops.quest import reference
from topkern._ops.quest.append_api import _quest_append


def _caches(device: torch.device, dtype: torch.dtype, page_size: int, h_kv: int, d: int, d_v: int) -> Inputs:
    """The same at every call, so that the judge knows what they held."""
    shapes = {"k_cache": (page_size, h_kv, d), "v_cache": (page_size, h_kv, d_v), "summaries": (2, h_kv, d)}
    sample = Sampler(device)
    return {name: sample.normal(12, *shape, dtype=dtype) for name, shape in shapes.items()}


def append(
    name: str, dtype: torch.dtype, page_size: int, h_kv: int, group: int, d: int, d_v: int, *, rotary: int | None,
    placed: bool = False,
) -> Case:  # fmt: skip
    """Six requests of two pages. One is empty, one too long, and two have a page outside the cache."""

    def inputs(sample: Sampler) -> Inputs:
        widths = [h_kv * group * d, h_kv * d, h_kv * d_v]
        q, k, v = sample.normal(6, 1, sum(widths), dtype=dtype).split(widths, 2)
        angles = sample.normal(1 if placed else 6, 1, rotary or 0, std=3)
        cos, sin = (None, None) if rotary is None else (angles.cos().to(dtype), angles.sin().to(dtype))
        table = sample.permutation(12).view(6, 2)
        table[4:, 1] = sample.tensor([-1, 12])
        lengths = sample.tensor([1, page_size + 1, 0, 9 * page_size, 2 * page_size, 2 * page_size], torch.int64)
        places = sample.tensor([2 * page_size - 1, page_size, -1, 2 * page_size, 0, page_size]) if placed else None
        return {
            "q": q, "k": k, "v": v, "cos": cos, "sin": sin, **_caches(sample.device, dtype, page_size, h_kv, d, d_v),
            "block_table": table, "seq_lens": lengths, "places": places,
        }  # fmt: skip

    def verify(inputs: Inputs, result: Any) -> float:
        want = _caches(result.device, dtype, page_size, h_kv, d, d_v)
        require_equal("q", result, reference.append(**inputs | want))
        return max(require_equal(key, inputs[key], x) for key, x in want.items())

    return Case(f"quest-append-{name}", _quest_append, inputs, verify)


def checks() -> list[Case]:
    return [
        append("bf16", torch.bfloat16, 16, 2, 3, 64, 64, rotary=64),
        append("partial-rotary", torch.float16, 5, 1, 2, 75, 40, rotary=38, placed=True),
        append("fp32", torch.float32, 1, 3, 1, 24, 24, rotary=24),
        append("no-rotary", torch.bfloat16, 16, 2, 1, 32, 32, rotary=None),
    ]
