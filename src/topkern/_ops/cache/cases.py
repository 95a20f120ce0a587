"""Cases for the cache operations. Every result has one right value."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from topkern._core.checks import FP8
from topkern._core.launch import cdiv
from topkern._ops.cache import reference
from topkern._ops.cache.api import dsa_cache_append, dsa_cache_gather, mla_cache_append, mla_cache_gather
from topkern._ops.cache.formats import FORMATS
from topkern._ops.cache.formats.layout import Format
from topkern._ops.cache.formats.views import field_views, pack_rows
from topkern._ops.cache.index_format import index_format
from topkern._testing.case import Case, Inputs, Sampler, WrongResult, require_equal
from topkern._testing.made_up import Tuning, most_tokens
from topkern._testing.outline import Outline

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
UNUSED = 255  # the byte that fills unused memory: NaN in every float format


@dataclass(frozen=True, kw_only=True)
class CacheWorkload:
    tokens: int = 21
    width: int = 576  # unless `packing` says
    pages: int = 7
    page_size: int = 5
    packing: Format | None = None
    dtype: torch.dtype = BF16  # of the rows outside the cache
    stored: torch.dtype | None = None  # the cache's, if not BF16 or uint8
    hostile: bool = False  # slots out of range and repeated; zeros, infinities and NaN among the values
    page_padding: int = 0  # elements
    index_dtype: torch.dtype = torch.int32
    indexer: bool = False  # the cache is the indexer's, not MLA's

    def rows(self, sample: Sampler, count: int) -> Tensor:
        """Magnitudes vary along a row, so that each group needs its own scale."""
        width = self.packing.width if self.packing else self.width
        sizes = sample.integers(-6, 7, count, -(-width // 64)).float().exp2().repeat_interleave(64, 1)[:, :width]
        rows = sample.normal(count, width) * sizes
        if self.hostile:
            rows[::5, :128], rows[1::5, 1::97], rows[2::5, 2::89] = 0, -math.inf, math.nan
        return rows.to(self.dtype)

    def empty_cache(self, sample: Sampler) -> Tensor:
        dtype = self.stored or (torch.uint8 if self.packing else BF16)
        width = self.packing.token_bytes if self.packing else self.width
        page = self.page_size * width
        shape = self.pages, (page + self.page_padding) * dtype.itemsize
        pool = torch.full(shape, UNUSED, dtype=torch.uint8, device=sample.device).view(dtype)
        return pool[:, :page].unflatten(1, (self.page_size, width))

    def full_cache(self, sample: Sampler) -> Tensor:
        cache, rows = self.empty_cache(sample), self.rows(sample, self.pages * self.page_size)
        if self.packing is None:
            return cache.copy_(rows.view(cache.shape))
        for field, stored in zip(field_views(self.packing, cache), pack_rows(self.packing, rows), strict=True):
            field.copy_(stored.view(field.shape))
        return cache

    def slots(self, sample: Sampler) -> Tensor:
        capacity = self.pages * self.page_size
        if self.hostile:
            return sample.integers(-capacity // 8, capacity + capacity // 8, self.tokens, dtype=self.index_dtype)
        return sample.permutation(max(capacity, self.tokens), self.index_dtype)[: self.tokens] % capacity

    def options(self, sample: Sampler) -> Inputs:
        if self.packing is not None:
            return {} if self.indexer else {"cache_format": self.packing.name}
        return {"kv_scale": sample.tensor([0.3], FP32) if self.hostile else 0.3} if self.stored == FP8 else {}

    def append(self, name: str) -> Case:
        rows, cache = ("k", "index_cache") if self.indexer else ("kv", "kv_cache")

        def inputs(sample: Sampler) -> Inputs:
            given = {rows: self.rows(sample, self.tokens), cache: self.empty_cache(sample), "slots": self.slots(sample)}
            return given | self.options(sample)

        function = dsa_cache_append if self.indexer else mla_cache_append
        return Case(name, function, inputs, lambda x, _: self.verify_append(x[rows], x[cache], x))

    def gather(self, name: str) -> Case:
        cache, options = ("index_cache", {}) if self.indexer else ("kv_cache", {"dtype": self.dtype})

        def inputs(sample: Sampler) -> Inputs:
            return {cache: self.full_cache(sample), "slots": self.slots(sample)} | options | self.options(sample)

        def verify(inputs: Inputs, result: Any) -> float:
            want = reference.read(inputs[cache], inputs["slots"], self.packing, _scale(inputs))
            if self.indexer:
                return require_equal("k times k_scale", result[0].double() * result[1][:, None], want)
            return require_equal("kv", result, want.float().to(self.dtype))

        return Case(name, dsa_cache_gather if self.indexer else mla_cache_gather, inputs, verify)

    def verify_append(self, rows: Tensor, cache: Tensor, inputs: Inputs) -> float:
        capacity, scale = self.pages * self.page_size, _scale(inputs)
        written, writers = reference.last_writers(inputs["slots"], capacity)
        want = reference.stored_values(rows[writers], cache.dtype, self.packing, scale)
        require_equal("the cache", reference.read(cache, written, self.packing, scale), want)
        others = torch.ones(capacity, dtype=torch.bool, device=cache.device).index_fill_(0, written, False)
        fields = field_views(self.packing, cache) if self.packing else [cache.contiguous().view(torch.uint8)]
        if any((field[others.view(cache.shape[:2])] != UNUSED).any() for field in fields):
            raise WrongResult("a slot that no row names was written")
        return 0.0


def _scale(inputs: Inputs) -> float:
    return torch.as_tensor(inputs.get("kv_scale", 1.0)).float().item()


def checks() -> list[Case]:
    rows = {
        "bf16": CacheWorkload(hostile=True, page_padding=576),
        "wide-fp16-from-fp32": CacheWorkload(width=1100, dtype=FP32, stored=FP16, index_dtype=torch.int64),
        "fp8": CacheWorkload(stored=FP8, hostile=True),
        **{name: CacheWorkload(packing=x, page_size=4, hostile=True) for name, x in FORMATS.items()},
        **{f"{name}-odd-pages": CacheWorkload(packing=x, dtype=FP16, page_padding=3) for name, x in FORMATS.items()},
    }
    keys = {
        "fp8": CacheWorkload(indexer=True, packing=index_format(128), tokens=40, page_size=64, pages=2, hostile=True),
        "odd-width": CacheWorkload(indexer=True, packing=index_format(42), dtype=FP32),
        "bf16": CacheWorkload(indexer=True, width=128, hostile=True, index_dtype=torch.int64),
    }
    return [
        *(shape.append(f"append-{name}") for name, shape in rows.items()),
        *(shape.gather(f"gather-{name}") for name, shape in rows.items()),
        *(shape.append(f"index-append-{name}") for name, shape in keys.items()),
        *(shape.gather(f"index-gather-{name}") for name, shape in keys.items()),
    ]


def compiled() -> list[Case]:
    full = functools.partial(CacheWorkload, tokens=4096, pages=4096, page_size=64)
    return [
        full(packing=FORMATS["dsv32"]).append("append-dsv32-prefill"),
        full(packing=FORMATS["dsv4"]).gather("gather-dsv4-prefill"),
        full(packing=index_format(128), indexer=True).append("index-append-prefill"),
        full(packing=index_format(128), indexer=True).gather("index-gather-prefill"),
    ]


def _made_up(outline: Outline, ragged: bool) -> Case:
    """The cache has room for twice the rows, where the call's own has that much."""
    problem = outline.problem
    slots = min(2 * problem.tokens, most_tokens(outline, 8 * problem.width))
    page_size = min(problem.page_size, max(slots, 256))
    shape = CacheWorkload(
        tokens=problem.tokens, width=problem.width, pages=min(cdiv(slots, page_size), problem.pages),
        page_size=page_size, packing=problem.packing, dtype=FP32 if problem.dtype == FP8 else problem.dtype,
        stored=problem.cache_dtype, hostile=ragged, indexer="index_cache" in outline.arguments,
    )  # fmt: skip
    return shape.append("tuned") if outline.operation.endswith("append") else shape.gather("tuned")


TUNING = {
    "mla_cache_append": Tuning(_made_up, ("tokens",), {"kv": "batch", "slots": "batch"}, ("pages",)),
    "mla_cache_gather": Tuning(_made_up, ("tokens",), {"slots": "batch"}, ("pages",)),
    "dsa_cache_append": Tuning(_made_up, ("tokens",), {"k": "batch", "slots": "batch"}, ("pages",)),
    "dsa_cache_gather": Tuning(_made_up, ("tokens",), {"slots": "batch"}, ("pages",)),
}
