"""Cases for the MLA operations."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from topkern._core.checks import FP8
from topkern._core.launch import cdiv
from topkern._fp8 import narrow
from topkern._ops.cache.formats import FORMATS
from topkern._ops.cache.formats.views import field_views
from topkern._ops.mla import reference
from topkern._ops.mla.api import mla_decode, sparse_mla_prefill
from topkern._ops.mla.sparse_api import sparse_mla_decode
from topkern._testing.case import Case, Inputs, Sampler, sized_by_device, verify_attention
from topkern._testing.made_up import Tuning, lengths_for, most_tokens, with_table_of
from topkern._testing.outline import Outline

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
JUDGED_GROUPS = 16  # the FP64 reference of a whole benchmark would take minutes
VARIANTS = {"bf16": BF16, "fp8": FP8}


@dataclass(frozen=True, kw_only=True)
class MlaWorkload:
    """What prefill and decode cases share. Logits have a spread of 2."""

    heads: int
    q_dtype: torch.dtype = BF16
    kv_dtype: torch.dtype | None = None  # q's, if not given
    d_qk: int = 576
    d_v: int = 512
    sink: bool = False
    hostile: bool = False  # invalid indices, NaN in all unused memory, scales on the device
    strided: bool = False
    index_dtype: torch.dtype = torch.int32

    @property
    def stored(self) -> torch.dtype:
        return self.kv_dtype or self.q_dtype

    def common_inputs(self, sample: Sampler, queries: tuple[int, ...], kv: Tensor, kv_name: str) -> Inputs:
        inputs: Inputs = {"softmax_scale": self.d_qk**-0.5, "d_v": self.d_v}
        q = sample.normal(*queries, self.heads, self.d_qk, std=2)
        for name, scale_name, x, dtype, scale in (
            ("q", "q_scale", q, self.q_dtype, 12 / 448),
            (kv_name, "kv_scale", kv, self.stored, 6 / 448),
        ):
            if dtype == FP8:
                x, inputs[scale_name] = x.div_(scale), sample.tensor([scale], FP32) if self.hostile else scale
            inputs[name] = _inside_a_pool(narrow(x, dtype)) if self.strided else narrow(x, dtype)
        if self.sink:
            inputs["sink"] = sample.normal(self.heads, std=2) + 5
        return inputs

    def draw_indices(self, sample: Sampler, queries: int, topk: int, rows: int, shared: bool = False) -> Tensor:
        if topk > rows or sample.device.type == "meta":
            return sample.integers(0, rows, queries, topk, dtype=self.index_dtype)
        if shared:  # a window that slides along one shuffle of the rows, in an order of its own
            starts = torch.arange(queries, device=sample.device)[:, None] * (topk // 10)
            window = (starts + sample.uniform(queries, topk).argsort(1)) % rows
            return sample.permutation(rows, self.index_dtype)[window]
        sizes = [min(256, queries - first) for first in range(0, queries, 256)]
        return torch.cat([sample.uniform(n, rows).topk(topk).indices for n in sizes]).to(self.index_dtype)

    def case(self, name: str, function: Any, inputs: Any, queries: int, keys: int, kv_rows: int, listed: int) -> Case:
        """`keys` counts pairs of a query and a key; `kv_rows` and `listed` count rows and indices read once."""
        head_bytes = self.d_qk * self.q_dtype.itemsize + self.d_v * max(self.q_dtype.itemsize, 2) + 4
        nbytes = queries * self.heads * head_bytes + kv_rows * self.d_qk * self.stored.itemsize + 4 * listed
        flops = 2 * keys * self.heads * (self.d_qk + self.d_v)
        return Case(name, function, inputs, _verify, flops, nbytes, fp8=self.q_dtype == FP8)


def _inside_a_pool(x: Tensor) -> Tensor:
    """The same values as one layer of two, with longer rows, and NaN all around."""
    pool = x.new_full((len(x), 2, *x.shape[1:-1], x.shape[-1] + 16), torch.nan)
    return pool[:, 1, ..., 16:].copy_(x)


def _with_garbage(sample: Sampler, indices: Tensor, wrong: Tensor, limit: int) -> Tensor:
    widest = torch.iinfo(indices.dtype)
    beyond_32_bits = 2**32 + 1 if indices.dtype == torch.int64 else -1
    garbage = sample.tensor([-1, -7, limit, widest.max, widest.min, beyond_32_bits], indices.dtype)
    return torch.where(wrong, garbage[sample.integers(0, len(garbage), *indices.shape)], indices)


@dataclass(frozen=True, kw_only=True)
class Prefill(MlaWorkload):
    queries: int
    topk: int
    rows: int = 600
    lengths: bool = False
    max_logits: bool = False
    neighbours_share: bool = False  # each query replaces a tenth of the rows of the one before it

    def inputs(self, sample: Sampler) -> Inputs:
        kv, options = sample.normal(self.rows, self.d_qk), {}
        indices = self.draw_indices(sample, self.queries, self.topk, self.rows, self.neighbours_share)
        if self.hostile:
            kv[0] = torch.nan
            rate = sample.tensor([0.0, 0.3, 1.0, 0.97], FP32).repeat(self.queries)[: self.queries, None]
            indices = _with_garbage(sample, indices.clamp_min(1), sample.uniform(*indices.shape) < rate, self.rows)
        if self.lengths:
            lengths = sample.integers(0, self.topk + 1, self.queries, dtype=self.index_dtype)
            lengths[:1], lengths[4:5], lengths[5:6] = self.topk + 9, 0, -3
            indices = indices * (torch.arange(self.topk, device=sample.device) < lengths[:, None])
            options["topk_lens"] = lengths
        if self.strided:
            indices = indices.repeat(1, 2)[:, : self.topk]
        flags = {"return_max_logits": True} if self.max_logits else {}
        return {**self.common_inputs(sample, (self.queries,), kv, "kv"), "indices": indices, **options, **flags}

    def named(self, name: str) -> Case:
        pairs = self.queries * self.topk
        return self.case(name, sparse_mla_prefill, self.inputs, self.queries, pairs, min(self.rows, pairs), pairs)


@dataclass(frozen=True, kw_only=True)
class Decode(MlaWorkload):
    lengths: tuple[int, ...]
    s_q: int = 1
    page_size: int = 64
    causal: bool = True

    def inputs(self, sample: Sampler) -> Inputs:
        lengths = sample.tensor(self.lengths, self.index_dtype)
        if self.hostile:  # another seed moves the lengths too, as a replayed graph must bear
            lengths = lengths[sample.permutation(len(lengths))]
        counts = [cdiv(length, self.page_size) for length in self.lengths]
        pages, width = sum(counts) + 1, max(counts) + self.hostile
        column = torch.arange(width, device=sample.device)
        needed = (lengths[:, None] + self.page_size - 1) // self.page_size
        order = sample.permutation(pages - 1, self.index_dtype) + 1  # no request uses page 0
        used = column < needed
        table = order[(needed.cumsum(0) - needed + column).clamp_max(pages - 2)] * used
        kv = sample.normal(pages, self.page_size, self.d_qk)
        if self.hostile:
            filled = table.new_zeros(pages, 1, 1)
            filled[table.long(), 0, 0] = lengths[:, None] - column.to(table) * self.page_size
            kv.masked_fill_(torch.arange(self.page_size, device=sample.device)[:, None] >= filled, torch.nan)
            table = _with_garbage(sample, table, sample.uniform(*table.shape) < torch.where(used, 0.1, 0.5), pages)
        inputs = self.common_inputs(sample, (len(lengths), self.s_q), kv, "kv_cache")
        return {**inputs, "block_table": table, "seq_lens": lengths, "causal": self.causal}

    def named(self, name: str) -> Case:
        tokens, queries = sum(self.lengths), len(self.lengths) * self.s_q
        return self.case(name, mla_decode, self.inputs, queries, tokens * self.s_q, tokens, tokens // self.page_size)


@dataclass(frozen=True, kw_only=True)
class SparseDecode(MlaWorkload):
    """A packed cache has powers of two for scales, as engines write it, so that its values are exact in BF16."""

    batch: int
    topk: int
    s_q: int = 1
    context: int = 300  # slots of each request
    page_size: int = 64
    cache_format: str | None = None
    lengths: bool = False
    extra_topk: int | None = None

    @property
    def stored(self) -> torch.dtype:
        return FP8 if self.cache_format else super().stored

    def inputs(self, sample: Sampler) -> Inputs:
        inputs = self._source(sample, self.topk, self.page_size, self.s_q)
        if self.extra_topk is not None:
            extra = self._source(sample, self.extra_topk, 6, 1)
            inputs |= {"extra_cache": extra["kv_cache"], "extra_indices": extra["indices"]}
            inputs |= {"extra_topk_lens": extra["topk_lens"][:, 0]} if self.lengths else {}
        return inputs

    def _source(self, sample: Sampler, topk: int, page_size: int, lengths_each: int) -> Inputs:
        pages = cdiv(self.batch * self.context, page_size)
        kv = sample.normal(1 if self.cache_format else pages, page_size, self.d_qk)
        indices = self.draw_indices(sample, self.batch * self.s_q, topk, self.context).unflatten(0, (-1, self.s_q))
        indices += torch.arange(self.batch, device=sample.device, dtype=indices.dtype)[:, None, None] * self.context
        options = {}
        if self.hostile:
            kv[0, 0] = torch.nan
            wrong = sample.uniform(*indices.shape) < sample.uniform(self.batch, self.s_q, 1) * 0.8
            indices = _with_garbage(sample, indices.clamp_min(1), wrong, pages * page_size)
        if self.lengths:
            lengths = sample.integers(0, topk + 9, self.batch, lengths_each, dtype=self.index_dtype)
            indices = indices * (torch.arange(topk, device=sample.device) < lengths[..., None])
            options["topk_lens"] = lengths
        inputs = self.common_inputs(sample, (self.batch, self.s_q), kv, "kv_cache")
        if self.cache_format:
            del inputs["kv_scale"]
            inputs |= {"kv_cache": self._packed(sample, pages, page_size), "cache_format": self.cache_format}
        return {**inputs, "indices": indices, **options}

    def _packed(self, sample: Sampler, pages: int, page_size: int) -> Tensor:
        packing = FORMATS[self.cache_format or ""]
        page_bytes = page_size * packing.token_bytes
        pool = sample.tensor(255, torch.uint8).repeat(pages, page_bytes + 64 * self.strided)
        cache = pool[:, :page_bytes].unflatten(1, (page_size, -1))
        for first in range(0, pages, 4096):  # in pieces, as the FP32 values are four times the cache
            codes, scales, tail = field_views(packing, cache[first : first + 4096])
            exponents = sample.integers(120, 124, len(codes), page_size, packing.codes // packing.group)
            real = (exponents - 127).float().exp2()
            values = sample.normal(*real.shape, packing.group) / real[..., None]
            codes.copy_(narrow(values, FP8).flatten(2).view(torch.uint8))
            scales.copy_(exponents if packing.exponent_scales else real.view(torch.uint8))
            tail.copy_(sample.normal(*real.shape[:2], packing.tail, dtype=BF16).view(torch.uint8))
        if self.hostile:
            for field in field_views(packing, cache):
                field[0, 0] = 255
        return cache

    def named(self, name: str) -> Case:
        pairs = self.batch * self.s_q * (self.topk + (self.extra_topk or 0))
        case = self.case(name, sparse_mla_decode, self.inputs, self.batch * self.s_q, pairs, pairs, pairs)
        beyond_codes = FORMATS[self.cache_format].token_bytes - self.d_qk if self.cache_format else 0
        return replace(case, nbytes=case.nbytes + pairs * beyond_codes)


def _verify(inputs: Inputs, result: Any) -> float:
    some = slice(None, None, cdiv(len(inputs["q"]), JUDGED_GROUPS) | 1)
    per_group = ("q", "indices", "topk_lens", "extra_indices", "extra_topk_lens", "block_table", "seq_lens")
    given = {name: x[some] if name in per_group else x for name, x in inputs.items() if name != "return_max_logits"}
    name = "sparse_mla_prefill" if "kv" in inputs else "sparse_mla_decode" if "indices" in inputs else "mla_decode"
    return verify_attention(tuple(x[some] for x in result), getattr(reference, name)(**given), inputs["q"].dtype)


AnyWorkload = Prefill | Decode | SparseDecode


def checks() -> list[Case]:
    shapes: dict[str, AnyWorkload] = {}
    for variant, dtype in VARIANTS.items():
        hostile: dict[str, Any] = {"q_dtype": dtype, "hostile": True}
        variants: dict[str, AnyWorkload] = {
            "prefill-wide": Prefill(queries=8, heads=64, topk=128, q_dtype=dtype),
            "prefill-narrow": Prefill(queries=3, heads=16, topk=192, q_dtype=dtype),
            "prefill-wide-options": Prefill(
                queries=6, heads=96, topk=200, sink=True, lengths=True, max_logits=True, strided=True, **hostile
            ),
            "prefill-narrow-options": Prefill(
                queries=6, heads=12, topk=150, d_qk=512, sink=True, lengths=True, index_dtype=torch.int64, **hostile
            ),
            "prefill-wide-split": Prefill(queries=2, heads=40, topk=700, d_qk=512, max_logits=True, **hostile),
            "prefill-narrow-split": Prefill(queries=1, heads=5, topk=700, sink=True, max_logits=True, **hostile),
            "decode-wide": Decode(lengths=(130, 0, 700, 1, 65), heads=24, s_q=3, sink=True, **hostile),
            "decode-wide-small-pages": Decode(
                lengths=(150, 160), heads=64, page_size=7, d_qk=512, index_dtype=torch.int64, strided=True, **hostile
            ),
            "decode-narrow": Decode(lengths=(900, 0, 64, 1, 3, 200), heads=16, strided=True, **hostile),
            "decode-narrow-causal": Decode(lengths=(1, 129, 330), heads=10, s_q=3, page_size=16, sink=True, **hostile),
        }
        shapes |= {f"{name}-{variant}": shape for name, shape in variants.items()}
    shapes |= {
        "prefill-wide-fp16": Prefill(queries=2, heads=64, topk=130, q_dtype=FP16, hostile=True),
        "prefill-mixed": Prefill(queries=4, heads=20, topk=100, kv_dtype=FP8, hostile=True),
        "prefill-odd-sizes": Prefill(queries=4, heads=3, topk=70, d_qk=75, d_v=33, q_dtype=FP32, hostile=True),
        "decode-fp16-not-causal": Decode(lengths=(300, 5), heads=4, s_q=2, causal=False, page_size=128, q_dtype=FP16),
        "decode-mixed": Decode(lengths=(70, 300), heads=8, s_q=2, q_dtype=FP16, kv_dtype=FP8, hostile=True),
        "decode-fp32": Decode(lengths=(40, 0, 90), heads=2, s_q=2, page_size=1, d_qk=96, d_v=96, q_dtype=FP32),
    }
    v4 = SparseDecode(batch=3, s_q=2, topk=70, heads=12, d_qk=512, cache_format="dsv4", hostile=True)
    options: dict[str, Any] = {"sink": True, "lengths": True, "extra_topk": 90, "strided": True}
    shapes |= {
        "sparse-decode-dsv32": replace(v4, batch=2, s_q=1, topk=400, heads=64, d_qk=576, cache_format="dsv32"),
        "sparse-decode-dsv32-options": replace(v4, d_qk=576, cache_format="dsv32", q_dtype=FP16, **options),
        "sparse-decode-dsv4-options": replace(v4, heads=70, batch=2, page_size=5, **options),
        "sparse-decode-plain-bf16": replace(v4, cache_format=None, heads=40, index_dtype=torch.int64, **options),
        "sparse-decode-plain-fp8": replace(v4, cache_format=None, d_qk=576, q_dtype=FP8, **options),
    }
    many = Prefill(queries=2, heads=40, topk=100, lengths=True, hostile=True)
    stored = {"bf16": many, "fp8": replace(many, q_dtype=FP8), "mixed": replace(many, kv_dtype=FP8)}
    cases = [shape.named(name) for name, shape in shapes.items()]
    for variant, shape in stored.items():
        name = f"prefill-many-tiles-{variant}"
        cases.append(sized_by_device(shape.named(name), replace(shape, queries=500).named(name)))
    return cases


def _benchmark_shapes(full: bool) -> dict[str, AnyWorkload]:
    queries, rows = (4096, 32768) if full else (8, 4096)
    batch, length = (128, 4096) if full else (4, 1024)
    sparse = Prefill(queries=queries, heads=128, topk=2048, rows=rows)
    ragged = tuple(16 * length if i % 16 == 0 else length // 16 for i in range(max(batch // 2, 16)))
    shapes: dict[str, AnyWorkload] = {
        "SP1": sparse,
        "SP2": replace(sparse, heads=64),
        "SP3": replace(sparse, heads=16),
        "SP4": replace(sparse, heads=64, d_qk=512, topk=512, sink=True),
        "SP5": replace(sparse, rows=4 * rows),
        "SP6": replace(sparse, heads=16, neighbours_share=True),
        "DD1": Decode(lengths=(length,) * batch, heads=16),
        "DD2": Decode(lengths=(length,) * batch, heads=128),
        "DD3": Decode(lengths=(2 * length,) * (batch // 2), heads=128, s_q=2),
        "DD4": Decode(lengths=(16 * length,), heads=16),
        "DD5": Decode(lengths=ragged, heads=16),
    }
    named: dict[str, AnyWorkload] = {}
    for label, shape in shapes.items():
        for variant, dtype in VARIANTS.items():
            named[f"{label}-{variant}"] = typed = replace(shape, q_dtype=dtype)
            if label == "SP2" and isinstance(typed, Prefill):
                named[f"{label}-{variant}-max-logits"] = replace(typed, max_logits=True)
    packed = SparseDecode(batch=batch // 2, heads=128, topk=2048, context=rows, cache_format="dsv32")
    return named | {
        "SD1-fp8": replace(packed, batch=batch, s_q=2),
        "SD2-fp8": packed,
        "SD3-fp8": replace(packed, heads=16),
        "SD4-fp8": replace(packed, heads=16, batch=1),
    }


def benchmarks(full: bool) -> list[Case]:
    return [shape.named(name) for name, shape in _benchmark_shapes(full).items()]


def compiled() -> list[Case]:
    shapes = _benchmark_shapes(full=True)
    names = ("SP1-bf16", "SP2-fp8-max-logits", "SP3-bf16", "SP3-fp8", "DD1-bf16", "DD2-bf16", "DD3-fp8", "DD4-fp8")
    v4 = SparseDecode(batch=64, heads=16, topk=512, d_qk=512, cache_format="dsv4", extra_topk=128, lengths=True)
    more = [shapes["SD2-fp8"].named("sparse-decode-dsv32-full"), v4.named("sparse-decode-dsv4-full")]
    return [shapes[name].named(name) for name in names] + more


def _made_up(outline: Outline, ragged: bool) -> Case:
    problem = outline.problem
    alike = {name: getattr(problem, name) for name in ("heads", "q_dtype", "kv_dtype", "d_qk", "d_v")}
    alike |= {"sink": problem.has_sink, "hostile": ragged}
    tokens = min(problem.pages * problem.page_size, most_tokens(outline, problem.d_qk))
    if outline.operation == "sparse_mla_prefill":
        alike |= {"lengths": problem.has_lengths, "max_logits": problem.max_logits, "rows": max(tokens, 2)}
        return Prefill(**alike, queries=problem.groups, topk=problem.capacity).named("prefill-tuned")
    alike |= {"s_q": problem.queries[1], "page_size": problem.page_size}
    if problem.dense:
        lengths = lengths_for(problem.groups, problem.capacity, tokens, ragged)
        return with_table_of(outline, Decode(**alike, lengths=lengths, causal=problem.causal).named("decode-tuned"))
    return _made_up_sparse_decode(outline, tokens, alike)


def _made_up_sparse_decode(outline: Outline, tokens: int, alike: dict[str, Any]) -> Case:
    problem, batch = outline.problem, outline.problem.queries[0]
    lengths = [name for name in ("topk_lens", "extra_topk_lens") if outline.arguments[name] is not None]
    shape = SparseDecode(
        **alike, batch=batch, topk=problem.capacity, context=max(tokens // batch, 2), cache_format=problem.cache_format,
        lengths=bool(lengths), extra_topk=problem.extra_capacity,
    )  # fmt: skip

    def inputs(sample: Sampler) -> Inputs:
        """Past its length a list names slot 0, which holds NaN. Where the call gives no length, -1 stands there."""
        made = shape.inputs(sample)
        for name, listed in (("topk_lens", "indices"), ("extra_topk_lens", "extra_indices")):
            if name in made and name not in lengths:
                made[listed] = made[listed].masked_fill(made[listed] == 0, -1)
        return made

    return replace(shape.named("sparse-decode-tuned"), inputs=inputs)


_LISTS = dict.fromkeys(("q", "indices", "topk_lens"), "batch")
_EXTRA_LISTS = dict.fromkeys(("extra_indices", "extra_topk_lens"), "batch")
_SIZES, _POOL = ("queries", "capacity"), ("pages",)

TUNING = {
    "sparse_mla_prefill": Tuning(_made_up, _SIZES, _LISTS | {"kv": "length"}, _POOL),
    "mla_decode": Tuning(_made_up, _SIZES, {"q": "batch", "block_table": "batch pages", "seq_lens": "batch"}, _POOL),
    "sparse_mla_decode": Tuning(_made_up, _SIZES, _LISTS | _EXTRA_LISTS, _POOL),
}
