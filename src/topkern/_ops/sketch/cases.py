"""Cases for `sketch_update`, `sketch_topk`, `sparse_gqa` and the whole step. Caches are made as for Quest."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from topkern._core.checks import FP8
from topkern._fp8 import narrow
from topkern._ops.quest import cases as quest
from topkern._ops.quest import reference as paged_reference
from topkern._ops.quest.cases import VERIFIED_REQUESTS, PagedBatch, paged_inputs
from topkern._ops.sketch import reference
from topkern._ops.sketch.api import new_sketch, sketch_topk, sketch_update
from topkern._ops.sketch.decode_api import _sketch_decode
from topkern._ops.sketch.gqa_api import sparse_gqa
from topkern._ops.sketch.layout import SketchLayout
from topkern._testing import case
from topkern._testing.case import Case, Inputs, Sampler, WrongResult, require_equal, spread_out, within
from topkern._testing.made_up import Tuning, most_tokens, with_table_of
from topkern._testing.outline import Outline

STALE = 0xFF  # what a sketch holds before an update: its levels read as NaN
PAGES_AT_ONCE = 256


def sketch_of(k_cache: Tensor) -> Tensor:
    """The sketch of a cache whose unused tokens hold NaN."""
    sketch = new_sketch(k_cache)
    layout = SketchLayout(k_cache.shape[1], k_cache.shape[3])
    for first in range(0, 0 if k_cache.is_meta else len(k_cache), PAGES_AT_ONCE):
        keys = k_cache[first : first + PAGES_AT_ONCE].float().transpose(1, 2)
        used = ~keys[..., 0].isnan()
        sketch[first : first + len(keys)] = layout.encode(keys, used).masked_fill(~used[..., :1], STALE)
    return sketch


def sketched_inputs(sample: Sampler, layout: PagedBatch) -> Inputs:
    """The tensors that `_sketch_decode` takes, with the sketch up to date."""
    inputs = paged_inputs(sample, layout)
    del inputs["summaries"]
    sketch = sketch_of(inputs["k_cache"])
    return inputs | {"sketch": sketch.transpose(0, 1).contiguous().transpose(0, 1) if layout.heads_first else sketch}


def estimated_keys(sketch: Tensor, page_size: int, d: int) -> Tensor:
    """[pages, page_size, h_kv, d]."""
    layout = SketchLayout(page_size, d)
    return torch.cat([layout.decode(part.contiguous()) for part in sketch.split(PAGES_AT_ONCE)]).transpose(1, 2)


def _require_fresh(inputs: Inputs, new_lens: int | Tensor | None) -> list[int]:
    """Judge the sketch of each page that holds a new token, and return those pages."""
    sketch, k_cache = inputs["sketch"], inputs["k_cache"]
    touched = dict(paged_reference.touched_keys(k_cache, inputs["block_table"], inputs["seq_lens"], new_lens))
    for page, keys in touched.items():
        got = estimated_keys(sketch[page : page + 1], k_cache.shape[1], k_cache.shape[3])[0, : len(keys)]
        require_equal(f"the sketch of page {page}", got.double(), reference.estimate(keys))
    return list(touched)


def verify_update(inputs: Inputs, result: Any) -> float:
    written = _require_fresh(inputs, inputs.get("new_lens"))
    others = inputs["sketch"][sorted(set(range(len(inputs["sketch"]))).difference(written))]
    return require_equal("the sketch of a page with no new token", others, torch.full_like(others, STALE))


def verify_topk(inputs: Inputs, result: Any) -> float:
    """The error is how far a token that was left out scores above one that was taken, in units of the slack."""
    q, table, page_size = inputs["q"], inputs["block_table"], inputs["page_size"]
    rule = {name: inputs[name] for name in ("topk", "first_tokens", "recent_tokens") if name in inputs}
    worst = 0.0
    for i in range(len(q))[spread_out(len(q), VERIFIED_REQUESTS)]:
        # Only this request's pages are decoded, so they are numbered anew, in its table's order.
        exists = (table[i] >= 0) & (table[i] < len(inputs["sketch"]))
        pages = table[i][exists].long()
        keys = estimated_keys(inputs["sketch"][pages], page_size, q.shape[2])
        own_table = torch.where(exists, exists.cumsum(0) - 1, -1)
        own, ranked = reference.ranking(q[i], keys, own_table, inputs["seq_lens"][i], **rule)
        slots = pages[own // page_size] * page_size + own % page_size
        slack = _slack(q[i], keys)[:, own // page_size]
        for head, got in enumerate(result[i]):
            worst = max(worst, _misranking(got, slots, ranked[head], slack[head]))
    return within("the ranking", worst, 1.0)


def _slack(q: Tensor, keys: Tensor) -> Tensor:
    """[h_kv, pages]: about five deviations of a score whose `q * (high - low)` is rounded to 8 bits."""
    spans = (keys.amax(1).float() - keys.amin(1).float()).nan_to_num(0.0)
    largest = (q.float().nan_to_num(0.0).abs().unflatten(0, (keys.shape[2], -1)).amax(1) * spans).amax(2)
    return (largest.T * q.shape[1] ** 0.5 / 127).clamp_min(1e-30)


def _misranking(got: Tensor, slots: Tensor, scores: Tensor, slack: Tensor) -> float:
    taken = torch.isin(slots, got)
    count = min(int((scores > -torch.inf).sum()), len(got))
    require_equal("indices, as slots of the request in order,", got[:count].long(), slots[taken])
    require_equal("the padding of indices", got[count:], torch.full_like(got[count:], -1))
    if (scores[~taken] == torch.inf).any() or (scores[taken] == -torch.inf).any():
        raise WrongResult("indices lacks a token that is always kept, or has one that never is")
    if not (taken.any() and (scores[~taken] > -torch.inf).any()):
        return 0.0
    best_left, worst_taken = scores.masked_fill(taken, -torch.inf), scores.masked_fill(~taken, torch.inf)
    edge = scores.topk(count).values[-1]  # the true cut; a mistake is as large as its distance from it
    return 0.0 if edge.isinf() else max((torch.maximum(best_left - edge, edge - worst_taken) / slack).max().item(), 0.0)


def verify_gqa(inputs: Inputs, result: Any) -> float:
    rows = spread_out(len(inputs["q"]), VERIFIED_REQUESTS)
    given = {name: x for name, x in inputs.items() if name != "out"}
    want = paged_reference.sparse_gqa(**given | {name: inputs[name][rows] for name in ("q", "indices")})
    return case.verify_attention((result[0][rows], result[1][rows]), want, inputs["q"].dtype)


def verify_decode(inputs: Inputs, result: Any) -> float:
    _require_fresh(inputs, new_lens=1)
    verify_topk(inputs | {"page_size": inputs["k_cache"].shape[1]}, result[2])
    attending = {name: x for name, x in inputs.items() if name not in ("sketch", "block_table", "seq_lens", "topk")}
    return verify_gqa(attending | {"indices": result[2]}, result)


def update(name: str, layout: PagedBatch, new_lens: int | list[int] | None, fp8: bool = False) -> Case:
    def inputs(sample: Sampler) -> Inputs:
        made = paged_inputs(sample, layout)
        keys = narrow(made["k_cache"], FP8) if fp8 else made["k_cache"]
        new = sample.tensor(new_lens, layout.index_dtype) if isinstance(new_lens, list) else new_lens
        paging = {name: made[name] for name in ("block_table", "seq_lens")}
        return {"k_cache": keys, "sketch": new_sketch(keys).fill_(STALE), **paging, "new_lens": new}

    return Case(f"sketch-update-{name}", sketch_update, inputs, verify_update)


def topk(name: str, layout: PagedBatch, **options: Any) -> Case:
    def inputs(sample: Sampler) -> Inputs:
        made = sketched_inputs(sample, layout._replace(d_v=1))
        kept = {name: made[name] for name in ("q", "sketch", "block_table", "seq_lens")}
        return kept | {"page_size": layout.page_size} | options

    return Case(f"sketch-topk-{name}", sketch_topk, inputs, verify_topk)


def gqa(
    name: str, layout: PagedBatch, n: int, fp8: bool = False, shared: bool = False, sink: bool = False, **options: Any
) -> Case:
    """Each request has one query, which lists `n` of its own tokens. If ragged, some slots are outside the cache."""

    def inputs(sample: Sampler) -> Inputs:
        made, b, page_size = paged_inputs(sample, layout), len(layout.lengths), layout.page_size
        table, lengths = made["block_table"].long(), made["seq_lens"][:, None]
        positions = (sample.uniform(b, (1 if shared else layout.h_kv) * n) * lengths).long()
        slots = table.gather(1, positions // page_size) * page_size + positions % page_size
        if layout.ragged:
            outside = torch.where(positions % 2 == 0, -1 - positions % 3, len(made["k_cache"]) * page_size + positions)
            slots = torch.where((sample.uniform(*slots.shape) < 0.2) | (lengths == 0), outside, slots)
        given = {name: made[name] for name in ("q", "k_cache", "v_cache")} | options
        if fp8:
            given |= {name: narrow(4 * made[name], FP8) for name in ("k_cache", "v_cache")}
            given |= {"k_scale": 0.3, "v_scale": sample.tensor([0.7], torch.float32)}
        given |= {"sink": sample.normal(layout.h_kv * layout.group, std=3)} if sink else {}
        return given | {"indices": slots.view(b, 1 if shared else layout.h_kv, n).to(layout.index_dtype)}

    return Case(f"gqa-{name}", sparse_gqa, inputs, verify_gqa)


def decode(name: str, layout: PagedBatch, budget: int) -> Case:
    return Case(name, _sketch_decode, lambda sample: sketched_inputs(sample, layout) | {"topk": budget}, verify_decode)


def benchmark(label: str, b: int, h_kv: int, length: int, budget: int) -> Case:
    layout = PagedBatch([length] * b, h_kv, 32 // h_kv, 128, 128, page_size=32, padding=0, ragged=False)
    sketch_bytes = length // 32 * SketchLayout(32, 128).nbytes
    flops, nbytes = 2 * b * 32 * 128 * (length + 2 * budget), b * h_kv * (sketch_bytes + 4 * 128 * budget)
    return replace(decode(f"{label}-bf16", layout, budget), flops=flops, nbytes=nbytes)


def checks() -> list[Case]:
    ragged = PagedBatch([700, 0, 37], page_size=32)
    views = PagedBatch([500, 90], group=3, dtype=torch.float32, index_dtype=torch.int64, heads_first=True)
    odd = PagedBatch([1500], h_kv=1, group=1, d=80, d_v=96, page_size=48, dtype=torch.float16)
    single = PagedBatch([300], h_kv=1, group=40, d=32, page_size=1)
    large = PagedBatch([600], h_kv=1, d=256, d_v=256, page_size=128)
    return [
        update("all", ragged._replace(lengths=[100, 0, 37]), None),
        update("one-token", odd, 1),
        update("ragged", views, [40, 0]),
        update("fp8", large._replace(page_size=7, lengths=[30]), 9, fp8=True),
        topk("ragged", ragged, topk=128),
        topk("views", views, topk=70, first_tokens=0, recent_tokens=0),
        topk("odd-sizes", odd, topk=333, first_tokens=3),
        topk("large-group", single, topk=50),
        topk("large-heads", large, topk=200),
        topk("wide-table", PagedBatch([3000], h_kv=1, d=32, page_size=32, padding=4096), topk=256),
        gqa("ragged", ragged, 200, sink=True),
        gqa("views", views, 96, shared=True, softmax_scale=-0.2),
        gqa("odd-sizes", odd, 601, sink=True),
        gqa("large-group", single, 50),
        gqa("large-heads", large, 320),
        gqa("fp8", ragged, 130, fp8=True),
        decode("sketch-decode-ragged", ragged, 100),
    ]


def benchmarks(full: bool) -> list[Case]:
    return [benchmark(f"KS{i}", *sizes) for i, sizes in enumerate(quest.FULL_STEPS if full else quest.SMALL_STEPS, 1)]


def compiled() -> list[Case]:
    step = PagedBatch([32768] * 16, 8, d=128, d_v=128, page_size=32, padding=0, ragged=False)
    parts = update("full", step, 1), topk("full", step, topk=2048), gqa("full-fp8", step, 2048, fp8=True)
    return [benchmarks(full=True)[1], *parts]


def _made_up_update(outline: Outline, ragged: bool) -> Case:
    layout, fp8 = quest.layout_like(outline, ragged), outline.problem.dtype == FP8
    layout = layout._replace(dtype=torch.bfloat16) if fp8 else layout
    return with_table_of(outline, update("tuned", layout, quest.new_lens_like(outline, layout), fp8))


def _made_up_topk(outline: Outline, ragged: bool) -> Case:
    rule = {name: outline.arguments[name] for name in ("topk", "first_tokens", "recent_tokens")}
    return with_table_of(outline, topk("tuned", quest.layout_like(outline, ragged), **rule))


def _made_up_gqa(outline: Outline, ragged: bool) -> Case:
    problem = outline.problem
    tokens = min(problem.pool * problem.page_size, most_tokens(outline, problem.h_kv * (problem.d + problem.d_v)))
    sizes = problem.h_kv, problem.group, problem.d, problem.d_v, problem.page_size, problem.dtype
    layout = PagedBatch([max(tokens // problem.t, 1)] * problem.t, *sizes, padding=0, ragged=ragged)
    return gqa("tuned", layout, problem.n, problem.cache_dtype == FP8, problem.shares_list, sink=True)


TUNING = {
    "sketch_update": Tuning(_made_up_update, ("b", "width", "new_tokens"), quest.UPDATE_AXES, ("pool",)),
    "sketch_topk": Tuning(_made_up_topk, ("b", "width"), {"q": "batch", **quest.TABLE_AXES}, ("pool",)),
    "sparse_gqa": Tuning(_made_up_gqa, ("t", "n"), {"q": "batch", "indices": "batch _ length"}, ("pool",)),
}
