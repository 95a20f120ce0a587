"""Cases for the indexer.

Small whole numbers make every sum exact in every kernel, so a score is rounded once, by its key's scale, and the
choice has one right value. With random reals, keys within a rounding error of the cut may go either way.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from topkern._core.checks import FP8
from topkern._core.launch import cdiv
from topkern._ops.cache.formats.views import field_views, typed
from topkern._ops.cache.index_format import index_format
from topkern._ops.dsa import api, reference
from topkern._ops.topk.reference import topk_indices
from topkern._testing import case
from topkern._testing.case import Case, Inputs, Sampler, WrongResult, relative_error, require_equal, spread_out, within
from topkern._testing.made_up import Tuning, lengths_for, most_tokens, with_table_of
from topkern._testing.outline import Outline

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
JUDGED_ROWS, JUDGED_PRODUCTS = 64, 1 << 24
LIMIT = 1e-3  # of the logits' relative L2 error; Hopper's FP8 products reach 1.5e-4
CUT_LIMIT = 2e-3  # how far a key that is left out may lie above a chosen one, in root mean squares of the row


@dataclass(frozen=True, kw_only=True)
class IndexerWorkload:
    """What prefill and decode cases share."""

    heads: int = 64
    d: int = 128
    dtype: torch.dtype = FP8
    exact: bool = True
    hostile: bool = False  # bounds and pages out of range, and NaN keys
    index_dtype: torch.dtype = torch.int32

    def values(self, sample: Sampler, *shape: int) -> Tensor:
        return sample.integers(-2, 3, *shape).to(self.dtype) if self.exact else sample.normal(*shape, dtype=self.dtype)

    def queries(self, sample: Sampler, *shape: int) -> Inputs:
        shape = (*shape, self.heads)
        weights = sample.integers(-3, 4, *shape).float() if self.exact else sample.normal(*shape)
        return {"q": self.values(sample, *shape, self.d), "weights": weights}

    def inputs(self, sample: Sampler) -> Inputs:
        raise NotImplementedError

    def wanted(self, inputs: Inputs) -> Iterator[tuple[int, Tensor, Tensor]]:
        """For some rows of the result: the row, its FP64 logits, and each position's index or slot."""
        raise NotImplementedError

    def cost(self, topk: int) -> dict[str, Any]:
        raise NotImplementedError

    def choosing(self, name: str, topk: int, scratch_bytes: int = api.SCRATCH_BYTES) -> Case:
        def verify(inputs: Inputs, result: Any) -> float:
            judge = _require_best if self.exact else _distance_from_best
            return max(judge(result.flatten(0, -2)[row], *rest) for row, *rest in self.wanted(inputs))

        options = {"topk": topk, "scratch_bytes": scratch_bytes}
        function = api.dsa_prefill_topk if isinstance(self, Prefill) else api.dsa_decode_topk
        return Case(name, function, lambda sample: self.inputs(sample) | options, verify, **self.cost(topk))

    def scoring(self, name: str, columns: int, clean: bool = True, **options: Any) -> Case:
        def verify(inputs: Inputs, result: Any) -> float:
            errors = []
            for row, logits, _ in self.wanted(inputs):
                first = max(int(inputs["starts"][row]), 0) if options.get("shifted") else 0
                want = torch.nn.functional.pad(logits[first:], (0, columns), value=-torch.inf)[:columns]
                got = result[row] if clean else result[row].masked_fill(want == -torch.inf, -torch.inf)
                finite = want.isfinite() & (not self.exact)
                require_equal("logits", got[~finite], want[~finite].float().to(got.dtype))
                errors.append(within("logits", relative_error(got[finite], want[finite]), LIMIT))
            return max(errors)

        options |= {"columns": columns, "clean": clean}
        function = api._dsa_prefill_logits if isinstance(self, Prefill) else api._dsa_decode_logits
        return Case(name, function, lambda sample: self.inputs(sample) | options, verify, fp8=self.dtype == FP8)


@dataclass(frozen=True, kw_only=True)
class Prefill(IndexerWorkload):
    """The last `t` queries over `n` keys, unless it is hostile."""

    t: int
    n: int

    def inputs(self, sample: Sampler) -> Inputs:
        t, n = self.t, self.n
        k, k_scale = self.values(sample, n, self.d), sample.uniform(n) + 0.5 if self.dtype == FP8 else None
        ends = torch.arange(n - t + 1, n + 1, dtype=self.index_dtype, device=sample.device)
        starts = torch.zeros_like(ends)
        if self.hostile:
            k[5::37, self.d // 2] = torch.nan
            starts = sample.integers(-n // 8, n // 2 + 1, t, dtype=self.index_dtype)
            ends = sample.integers(n // 2, n + n // 4 + 1, t, dtype=self.index_dtype)
            ends[2::7] = starts[2::7] - 1
        return self.queries(sample, t) | {"k": k, "k_scale": k_scale, "starts": starts, "ends": ends}

    def wanted(self, inputs: Inputs) -> Iterator[tuple[int, Tensor, Tensor]]:
        positions = torch.arange(self.n, device=inputs["k"].device)
        for row in range(self.t)[spread_out(self.t, _judged(self.n * self.heads))]:
            q, weights, starts, ends = (inputs[name][row : row + 1] for name in ("q", "weights", "starts", "ends"))
            logits = reference.prefill_logits(q, inputs["k"], inputs.get("k_scale"), weights, starts, ends)
            yield row, logits[0], positions

    def cost(self, topk: int) -> dict[str, Any]:
        pairs, row_bytes = self.t * self.n - self.t * (self.t - 1) // 2, self.d * self.dtype.itemsize + 4
        nbytes = (self.t * self.heads + self.n) * row_bytes + 4 * self.t * topk
        return {"flops": 2 * pairs * self.heads * self.d, "nbytes": nbytes, "fp8": self.dtype == FP8}


@dataclass(frozen=True, kw_only=True)
class Decode(IndexerWorkload):
    lengths: Sequence[int]
    s_q: int = 1
    page_size: int = 64
    page_padding: int = 0  # elements
    bytes_as: torch.dtype = torch.uint8  # a packed cache's dtype
    causal: bool = True  # otherwise each query has a length of its own

    def cache(self, sample: Sampler, pages: int) -> Tensor:
        packed, page_size = self.dtype == FP8, self.page_size
        width = self.d + 4 * packed
        pool = sample.tensor(255, torch.uint8) if packed else sample.tensor(torch.nan, self.dtype)
        cache = pool.repeat(pages, page_size * width + self.page_padding)[:, : page_size * width]
        cache = cache.unflatten(1, (page_size, width))
        step = max((1 << 24) // (page_size * width), 1)
        for first in range(1, pages, step):  # page 0 stays NaN
            keys = self.values(sample, min(step, pages - first), page_size, self.d)
            if self.hostile:
                keys[::3, page_size // 2, 0] = torch.nan
            if packed:
                codes, scales, _ = field_views(index_format(self.d), cache[first : first + step])
                codes.copy_(keys.view(torch.uint8))
                scales.copy_(typed(sample.uniform(len(keys), page_size, 1) + 0.5, torch.uint8))
            else:
                cache[first : first + step] = keys
        return cache.view(self.bytes_as) if packed else cache

    def inputs(self, sample: Sampler) -> Inputs:
        b, width = len(self.lengths), cdiv(max(self.lengths), self.page_size)
        table = sample.permutation(b * width, self.index_dtype).view(b, width) + 1
        lengths = sample.tensor(self.lengths, self.index_dtype)
        if self.hostile:
            table[0, 1::5], table[-1, 2::5] = -1, b * width + 1
            lengths = torch.where(lengths == max(self.lengths), width * self.page_size + 1, lengths)
        if not self.causal:
            lengths = lengths[:, None] - sample.integers(0, 70, b, self.s_q, dtype=self.index_dtype)
        given = {"index_cache": self.cache(sample, b * width + 1), "block_table": table, "seq_lens": lengths}
        return self.queries(sample, b, self.s_q) | given

    def wanted(self, inputs: Inputs) -> Iterator[tuple[int, Tensor, Tensor]]:
        b, cache = len(self.lengths), inputs["index_cache"]
        products = inputs["block_table"].shape[1] * self.page_size * (self.heads * self.s_q + 4 * self.d)
        for i in range(b)[spread_out(b, _judged(products))]:
            q, weights, table, length = (inputs[name][i] for name in ("q", "weights", "block_table", "seq_lens"))
            slots = reference.slots_of(table, len(cache), self.page_size)
            for j, logits in enumerate(reference.decode_logits(q, cache, weights, table, length)):
                yield i * self.s_q + j, logits, slots

    def cost(self, topk: int) -> dict[str, Any]:
        tokens, rows = sum(self.lengths), len(self.lengths) * self.s_q
        nbytes = (tokens + rows * self.heads) * (self.d * self.dtype.itemsize + 4) + 4 * rows * topk
        return {"flops": 2 * tokens * self.s_q * self.heads * self.d, "nbytes": nbytes, "fp8": self.dtype == FP8}


def _judged(products: int) -> int:
    """How many rows or requests the FP64 reference can afford."""
    return min(max(JUDGED_PRODUCTS // max(products, 1), 4), JUDGED_ROWS)


def _require_best(got: Tensor, logits: Tensor, names: Tensor) -> float:
    best = topk_indices(logits.float()[None], len(got))[0]
    return require_equal("indices", got, torch.where(best < 0, -1, names[best]))


def _distance_from_best(got: Tensor, logits: Tensor, names: Tensor) -> float:
    eligible = logits > -torch.inf
    chosen, count = torch.isin(names, got) & eligible, min(len(got), int(eligible.sum()))
    if chosen.sum() != count:
        raise WrongResult(f"indices names {int(chosen.sum())} of a query's keys, not {count}")
    require_equal("indices", got, torch.nn.functional.pad(names[chosen], (0, len(got) - count), value=-1))
    if count in (0, eligible.sum()):
        return 0.0
    excess = (logits[eligible & ~chosen].max() - logits[chosen].min()) / logits[eligible].square().mean().sqrt()
    return within("the cut", max(excess.item(), 0.0), CUT_LIMIT)


def checks() -> list[Case]:
    prefill, decode = Prefill(t=7, n=300, hostile=True), Decode(lengths=(330, 0, 65), hostile=True)
    prefills = {
        "fp8": prefill,
        "fp8-reals": Prefill(t=4, n=500, heads=32, exact=False),
        "fp8-odd": replace(prefill, t=5, n=130, heads=5, index_dtype=torch.int64),
        "bf16": replace(prefill, t=3, heads=96, dtype=BF16),
        "fp32": replace(prefill, t=3, n=100, heads=40, d=24, dtype=FP32),
    }
    decodes = {
        "fp8": decode,
        "fp8-reals": Decode(lengths=(400,), s_q=2, heads=32, page_size=128, page_padding=48, exact=False),
        "fp8-speculative": replace(decode, lengths=(190, 3), s_q=5, heads=40, index_dtype=torch.int64),
        "fp8-own-lengths": replace(decode, s_q=3, causal=False),
        "fp8-odd": replace(decode, lengths=(150, 40), heads=3, d=42, page_size=7, page_padding=1),
        "fp16": replace(decode, lengths=(150, 1), s_q=2, heads=12, d=64, page_size=16, dtype=FP16),
    }
    # Each program takes more tiles than its ring has stages.
    long = Decode(lengths=(3200, 2900), heads=32), Decode(lengths=(32768,) * 7 + (20011,), heads=32)
    return [
        *(shape.choosing(f"indexer-prefill-{name}", 48) for name, shape in prefills.items()),
        *(shape.choosing(f"indexer-decode-{name}", 48) for name, shape in decodes.items()),
        case.sized_by_device(*(shape.choosing("indexer-decode-many-tiles-fp8", 48) for shape in long)),
        prefill.scoring("indexer-prefill-logits-fp8", 300),
        prefill.scoring("indexer-prefill-logits-fp8-shifted", 100, shifted=True, logits_dtype=BF16),
        replace(decode, s_q=2, causal=False).scoring("indexer-decode-logits-fp8", 290),
    ]


def benchmarks(full: bool) -> list[Case]:
    queries, keys, requests, topk = (4096, 32768, 64, 2048) if full else (32, 2048, 4, 256)
    prefill, decode = Prefill(t=queries, n=keys, exact=False), Decode(lengths=(keys,) * requests, exact=False)
    return [prefill.choosing("IX1-fp8", topk), decode.choosing("IX2-fp8", topk)]


def compiled() -> list[Case]:
    """The logits come from the functions that the benchmarks compile."""
    return [
        *benchmarks(full=True),
        Prefill(t=4096, n=32768).scoring("indexer-prefill-scores-fp8", 32768),
        Decode(lengths=(32768,) * 64).scoring("indexer-decode-scores-fp8", 32768),
    ]


def _made_up(outline: Outline, ragged: bool) -> Case:
    """Ragged cases are exact; typical ones have random reals, which is what the top-k meets."""
    problem = outline.problem
    exact = ragged or problem.logits_dtype != torch.float32
    alike = {"heads": problem.heads, "d": problem.d, "dtype": problem.dtype, "exact": exact, "hostile": ragged}
    shape: IndexerWorkload = Prefill(**alike, t=problem.s_q, n=problem.n)
    if problem.paged:
        tokens = min(problem.pages * problem.page_size, most_tokens(outline, problem.d))
        to_alignment = -problem.page_size * (problem.d + 4) % 16
        shape = Decode(
            **alike, lengths=lengths_for(problem.requests, problem.n, tokens, ragged), s_q=problem.s_q,
            page_size=problem.page_size, bytes_as=outline.arguments["index_cache"].dtype, causal=problem.causal,
            page_padding=(to_alignment if problem.pages_aligned else to_alignment + 4) if problem.packed else 0,
        )  # fmt: skip
    if problem.topk is not None:
        made = shape.choosing("indexer-tuned", problem.topk, problem.scratch_bytes)
    else:
        options = {"logits_dtype": problem.logits_dtype} | ({} if problem.paged else {"shifted": problem.shifted})
        made = shape.scoring("indexer-tuned", problem.columns, problem.clean, **options)
    return with_table_of(outline, made) if problem.paged else made


_PREFILL = {"q": "batch", "k": "length", "k_scale": "length", "weights": "batch", "starts": "batch", "ends": "batch"}
_DECODE = {"q": "batch", "weights": "batch", "block_table": "batch pages", "seq_lens": "batch"}

TUNING = {
    "dsa_prefill_topk": Tuning(_made_up, ("s_q", "n"), _PREFILL),
    "dsa_decode_topk": Tuning(_made_up, ("requests", "n"), _DECODE, ("pages",)),
    "_dsa_prefill_logits": Tuning(_made_up, ("s_q", "n", "columns"), _PREFILL),
    "_dsa_decode_logits": Tuning(_made_up, ("requests", "n", "columns"), _DECODE, ("pages",)),
}
