"""Cases for `quest_update`, `quest_select`, `quest_decode` and `_append_token`.

Queries and keys are multiples of 1/64, so FP32 holds every page score exactly and the choice has one right answer.
The rotation's roundings are prescribed, so what `_append_token` stores is exact too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from topkern._ops.quest import reference
from topkern._ops.quest.api import quest_decode, quest_select, quest_update, ranking_queries
from topkern._ops.quest.append_api import _append_token
from topkern._testing.case import Case, Inputs, Sampler, require_equal, spread_out, verify_attention
from topkern._testing.made_up import Tuning, lengths_for, most_tokens, with_table_of
from topkern._testing.outline import Outline

VERIFIED_REQUESTS = 4
STALE = 7.0  # what summaries hold before an update
# The benchmarks' requests, KV heads, length and budget, at full size and for a CPU.
FULL_STEPS = (1, 32, 32768, 2048), (1, 8, 131072, 2048), (16, 8, 32768, 2048)
SMALL_STEPS = (1, 32, 2048, 256), (1, 8, 8192, 256), (4, 8, 2048, 256)


class PagedBatch(NamedTuple):
    lengths: Sequence[int]
    h_kv: int = 2
    group: int = 4
    d: int = 64
    d_v: int = 64
    page_size: int = 16
    dtype: torch.dtype = torch.bfloat16
    index_dtype: torch.dtype = torch.int32
    padding: int = 2  # table entries beyond the longest request
    ragged: bool = True  # lengths vary with the seed, and unused memory holds NaN and wild pages
    heads_first: bool = False  # the caches are views of [h_kv, tokens, d] buffers


def on_a_grid(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.mul_(64).round_().div_(64).to(dtype)


def paged_inputs(sample: Sampler, layout: PagedBatch) -> Inputs:
    """The tensors that `quest_decode` takes, with summaries up to date."""
    b, page_size, h_kv, dtype = len(layout.lengths), layout.page_size, layout.h_kv, layout.dtype
    used = -(-max(layout.lengths, default=0) // page_size)
    pool = b * used + layout.ragged
    table = sample.permutation(pool, layout.index_dtype)[: b * used].view(b, used)
    lengths = sample.tensor(layout.lengths, layout.index_dtype)
    k = on_a_grid(sample.normal(pool, page_size, h_kv, layout.d), dtype)
    v = sample.normal(pool, page_size, h_kv, layout.d_v, dtype=dtype)
    if layout.ragged:
        lengths -= (lengths * sample.uniform(b) / 4).to(layout.index_dtype)
        unused = torch.ones(pool, page_size, 1, 1, dtype=torch.bool, device=sample.device)
        token = torch.arange(used * page_size, device=sample.device).view(used, page_size, 1, 1)
        unused[table] = token >= lengths.view(b, 1, 1, 1, 1)
        corners = [k.masked_fill(unused, torch.inf).amin(1), k.masked_fill(unused, -torch.inf).amax(1)]
        summaries = torch.stack(corners, 1).masked_fill(unused[:, :1], torch.nan)
        k, v = k.masked_fill(unused, torch.nan), v.masked_fill(unused, torch.nan)
    else:
        summaries = torch.stack([k.amin(1), k.amax(1)], 1)
    if layout.heads_first:
        k, v, summaries = (x.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3) for x in (k, v, summaries))
    wild = sample.integers(-pool, 2 * pool, b, layout.padding, dtype=layout.index_dtype)
    q = on_a_grid(sample.normal(b, h_kv * layout.group, layout.d), dtype)
    table = torch.cat([table, wild], 1)
    return {"q": q, "k_cache": k, "v_cache": v, "summaries": summaries, "block_table": table, "seq_lens": lengths}


def for_select(inputs: Inputs) -> Inputs:
    """The arguments of `quest_select` that match those of `quest_decode`."""
    kept = {name: x for name, x in inputs.items() if name not in ("k_cache", "v_cache", "softmax_scale", "sink", "out")}
    q = ranking_queries(inputs["q"], inputs.get("softmax_scale"))
    return kept | {"q": q, "page_size": inputs["k_cache"].shape[1]}


def for_update(inputs: Inputs) -> Inputs:
    """The arguments of `quest_update`, with stale summaries."""
    kept = {name: inputs[name] for name in ("k_cache", "block_table", "seq_lens")}
    return {**kept, "summaries": torch.full_like(inputs["summaries"], STALE)}


def verify_update(inputs: Inputs, result: Any) -> float:
    return require_equal("summaries", inputs["summaries"], reference.quest_update(**inputs | for_update(inputs)))


def verify_select(inputs: Inputs, result: Any) -> float:
    return require_equal("positions", result, reference.quest_select(**inputs))


def verify_decode(inputs: Inputs, result: Any) -> float:
    rows = spread_out(len(inputs["q"]), VERIFIED_REQUESTS)
    q, table, lengths = (inputs[name][rows] for name in ("q", "block_table", "seq_lens"))
    positions = reference.quest_select(**for_select(inputs | {"q": q, "block_table": table, "seq_lens": lengths}))
    options = inputs.get("softmax_scale"), inputs.get("sink")
    want = reference.attend(q, inputs["k_cache"], inputs["v_cache"], table, lengths, positions, *options)
    return verify_attention((result[0][rows], result[1][rows]), want, q.dtype)


def _update(name: str, layout: PagedBatch, new_lens: int | list[int] | None) -> Case:
    def inputs(sample: Sampler) -> Inputs:
        new = sample.tensor(new_lens, layout.index_dtype) if isinstance(new_lens, list) else new_lens
        return {**for_update(paged_inputs(sample, layout)), "new_lens": new}

    return Case(f"quest-update-{name}", quest_update, inputs, verify_update)


def _select(name: str, layout: PagedBatch, **options: Any) -> Case:
    def inputs(sample: Sampler) -> Inputs:
        return for_select(paged_inputs(sample, layout)) | options

    return Case(f"quest-select-{name}", quest_select, inputs, verify_select)


def _decode(name: str, layout: PagedBatch, sink: bool = False, flops: int = 0, nbytes: int = 0, **options: Any) -> Case:
    def inputs(sample: Sampler) -> Inputs:
        heads = layout.h_kv * layout.group
        return paged_inputs(sample, layout) | options | ({"sink": sample.normal(heads, std=3)} if sink else {})

    return Case(name, quest_decode, inputs, verify_decode, flops, nbytes)


def _token(name: str, dtype: torch.dtype, page_size: int, h_kv: int, group: int, d: int, d_v: int, rotary: int) -> Case:
    """One request is empty and one is full. Two name a page outside the cache for their token."""
    requests, width = 6, 6

    def written(device: torch.device) -> Inputs:
        """The tensors that the call writes, alike each time, so that the judge knows what they held."""
        sample, last = Sampler(device), (width - 1) * page_size
        shapes = {"k_cache": (page_size, h_kv, d), "v_cache": (page_size, h_kv, d_v)}
        caches = {key: sample.normal(requests * width, *shape, dtype=dtype) for key, shape in shapes.items()}
        return caches | {"seq_lens": sample.tensor([last - 1, page_size, -3, 99 * page_size, last, last])}

    def inputs(sample: Sampler) -> Inputs:
        widths = [h_kv * group * d, h_kv * d, h_kv * d_v]
        q, k, v = sample.normal(requests, 1, sum(widths), dtype=dtype).split(widths, 2)
        angles = sample.normal(requests if rotary == d else 1, 1, rotary, std=3)
        cos, sin = (angles.cos().to(dtype), angles.sin().to(dtype)) if rotary else (None, None)
        table = sample.permutation(requests * width).view(requests, width)
        table[-2:, -1] = sample.tensor([-1, requests * width])
        token = {"q": q, "k": k, "v": v, "cos": cos, "sin": sin, "block_table": table}
        return token | written(sample.device)

    def verify(inputs: Inputs, result: Any) -> float:
        want = written(result.device)
        q = reference.append(**{key: inputs[key] for key in ("q", "k", "v", "cos", "sin", "block_table")}, **want)
        for key, x in want.items():
            require_equal(key, inputs[key], x)
        return require_equal("the queries", result, q)

    return Case(f"append-token-{name}", _append_token, inputs, verify)


def benchmark(label: str, b: int, h_kv: int, length: int, budget: int) -> Case:
    layout = PagedBatch([length] * b, h_kv, 32 // h_kv, 128, 128, padding=0, ragged=False)
    rows = 2 * (length // layout.page_size + budget)  # two summaries a page, and the chosen keys and values
    flops, nbytes = 2 * b * 32 * 128 * rows, 2 * b * h_kv * 128 * rows
    return _decode(f"{label}-bf16", layout, flops=flops, nbytes=nbytes, budget=budget)


def checks() -> list[Case]:
    ragged = PagedBatch([700, 0, 37])
    views = PagedBatch([500, 90], group=3, dtype=torch.float32, index_dtype=torch.int64, heads_first=True)
    odd = PagedBatch([1500], h_kv=1, group=1, d=80, d_v=96, page_size=48, dtype=torch.float16)
    wide = PagedBatch([3000], h_kv=1, d=32, d_v=32, padding=65536)
    return [
        _update("all", ragged._replace(lengths=[100, 0, 37]), None),
        _update("one-token", odd, 1),
        _update("ragged", views, [40, 0]),
        _select("ragged", ragged, budget=128),
        _select("views", views, budget=70, first_pages=0, recent_pages=0, spread=1),
        _select("wide-table", wide, budget=256),
        _decode("quest-decode-ragged", ragged, sink=True, budget=200),
        _decode("quest-decode-views", views, budget=96, softmax_scale=-0.2),
        _decode("quest-decode-odd-sizes", odd, sink=True, budget=600, first_pages=0),
        _decode("quest-decode-wide-table", wide, budget=512),
        _decode("quest-decode-large-group", PagedBatch([300], h_kv=1, group=40, page_size=1), budget=50),
        _decode("quest-decode-large-heads", PagedBatch([600], h_kv=1, d=256, d_v=256, page_size=64), budget=320),
        _decode("quest-decode-dense", PagedBatch([300], h_kv=1), budget=4096),
        _token("bf16", torch.bfloat16, 16, 2, 3, 64, 64, rotary=64),
        _token("partial-rotary", torch.float16, 5, 1, 2, 75, 40, rotary=38),
        _token("no-rotary", torch.float32, 1, 3, 1, 24, 24, rotary=0),
    ]


def benchmarks(full: bool) -> list[Case]:
    return [benchmark(f"Q{i}", *sizes) for i, sizes in enumerate(FULL_STEPS if full else SMALL_STEPS, 1)]


def compiled() -> list[Case]:
    step = PagedBatch([32768] * 16, 8, d=128, d_v=128, padding=0, ragged=False)
    return [*benchmarks(full=True)[1:], _update("full", step, 1), _select("full", step, budget=2048)]


def layout_like(outline: Outline, ragged: bool) -> PagedBatch:
    problem = outline.problem
    group, d_v = getattr(problem, "group", 1), getattr(problem, "d_v", 1)
    tokens = min(problem.pool * problem.page_size, most_tokens(outline, problem.h_kv * (problem.d + d_v)))
    lengths = lengths_for(problem.b, problem.capacity, tokens, ragged)
    return PagedBatch(
        lengths, problem.h_kv, group, problem.d, d_v, problem.page_size, problem.dtype, padding=0, ragged=ragged
    )


def new_lens_like(outline: Outline, layout: PagedBatch) -> int | list[int] | None:
    new_lens = outline.arguments["new_lens"]
    return new_lens if new_lens is None or isinstance(new_lens, int) else [(n + 1) // 2 for n in layout.lengths]


def _made_up(outline: Outline, ragged: bool) -> Case:
    """The spread keeps its default, with which the case's scores are exact."""
    layout = layout_like(outline, ragged)
    if outline.operation == "quest_update":
        return with_table_of(outline, _update("tuned", layout, new_lens_like(outline, layout)))
    rule = {name: outline.arguments[name] for name in ("budget", "first_pages", "recent_pages")}
    if outline.operation == "quest_select":
        return with_table_of(outline, _select("tuned", layout, **rule))
    return with_table_of(outline, _decode("quest-decode-tuned", layout, sink=True, **rule))


TABLE_AXES = {"block_table": "batch pages", "seq_lens": "batch"}
UPDATE_AXES = {**TABLE_AXES, "new_lens": "batch"}
_IGNORED = ("pool", "spread")

TUNING = {
    "quest_update": Tuning(_made_up, ("b", "width", "new_tokens"), UPDATE_AXES, _IGNORED),
    "quest_select": Tuning(_made_up, ("b", "width"), {"q": "batch", **TABLE_AXES}, _IGNORED),
    "quest_decode": Tuning(_made_up, ("b", "width"), {"q": "batch", **TABLE_AXES}, _IGNORED),
}
