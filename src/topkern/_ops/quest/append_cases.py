"""Cases for `_append_token`. The rotation's roundings are prescribed, so what it stores is exact."""

from typing import Any

import torch

from topkern._ops.quest import reference
from topkern._ops.quest.append_api import _append_token
from topkern._testing.case import Case, Inputs, Sampler, require_equal

REQUESTS, WIDTH = 6, 6


def _case(name: str, dtype: torch.dtype, page_size: int, h_kv: int, group: int, d: int, d_v: int, rotary: int) -> Case:
    """One request is empty and one is full. Two name a page outside the cache for their token."""

    def written(device: torch.device) -> Inputs:
        """The tensors that the call writes, alike each time, so that the judge knows what they held."""
        sample, last = Sampler(device), (WIDTH - 1) * page_size
        shapes = {"k_cache": (page_size, h_kv, d), "v_cache": (page_size, h_kv, d_v)}
        caches = {key: sample.normal(REQUESTS * WIDTH, *shape, dtype=dtype) for key, shape in shapes.items()}
        return caches | {"seq_lens": sample.tensor([last - 1, page_size, -3, 99 * page_size, last, last])}

    def inputs(sample: Sampler) -> Inputs:
        widths = [h_kv * group * d, h_kv * d, h_kv * d_v]
        q, k, v = sample.normal(REQUESTS, 1, sum(widths), dtype=dtype).split(widths, 2)
        angles = sample.normal(REQUESTS if rotary == d else 1, 1, rotary, std=3)
        cos, sin = (angles.cos().to(dtype), angles.sin().to(dtype)) if rotary else (None, None)
        table = sample.permutation(REQUESTS * WIDTH).view(REQUESTS, WIDTH)
        table[-2:, -1] = sample.tensor([-1, REQUESTS * WIDTH])
        token = {"q": q, "k": k, "v": v, "cos": cos, "sin": sin, "block_table": table}
        return token | written(sample.device)

    def verify(inputs: Inputs, result: Any) -> float:
        want = written(result.device)
        q = reference.append(**{key: inputs[key] for key in ("q", "k", "v", "cos", "sin", "block_table")}, **want)
        for key, x in want.items():
            require_equal(key, inputs[key], x)
        return require_equal("the queries", result, q)

    return Case(f"append-token-{name}", _append_token, inputs, verify)


def checks() -> list[Case]:
    return [
        _case("bf16", torch.bfloat16, 16, 2, 3, 64, 64, rotary=64),
        _case("partial-rotary", torch.float16, 5, 1, 2, 75, 40, rotary=38),
        _case("no-rotary", torch.float32, 1, 3, 1, 24, 24, rotary=0),
    ]
