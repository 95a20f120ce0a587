"""Tuning the MLA operations."""

from dataclasses import replace
from typing import Any

from topkern._core.tuning import Outline, Tuning
from topkern._ops.mla.cases import Decode, Prefill, SparseDecode
from topkern._ops.mla.problem import MlaProblem
from topkern._testing.case import Case, Inputs, Sampler
from topkern._testing.trials import lengths_for, most_tokens, with_table_of


def _heads(problem: MlaProblem, ragged: bool) -> dict[str, Any]:
    shared = {name: getattr(problem, name) for name in ("heads", "q_dtype", "kv_dtype", "d_qk", "d_v")}
    return {**shared, "sink": problem.has_sink, "hostile": ragged}


def _prefill(outline: Outline, ragged: bool) -> Case:
    problem = outline.problem
    rows = max(min(problem.pages, most_tokens(outline, problem.d_qk)), 2)
    return Prefill(
        **_heads(problem, ragged), queries=problem.groups, topk=problem.capacity, rows=rows,
        lengths=problem.has_lengths, max_logits=problem.max_logits,
    ).named("prefill-tuned")  # fmt: skip


def _decode(outline: Outline, ragged: bool) -> Case:
    problem = outline.problem
    tokens = min(problem.pages * problem.page_size, most_tokens(outline, problem.d_qk))
    shape = Decode(
        **_heads(problem, ragged), lengths=lengths_for(problem.groups, problem.capacity, tokens, ragged),
        s_q=problem.queries[1], page_size=problem.page_size, causal=problem.causal,
    )  # fmt: skip
    return with_table_of(outline, shape.named("decode-tuned"))


def _sparse_decode(outline: Outline, ragged: bool) -> Case:
    problem, (batch, s_q) = outline.problem, outline.problem.queries
    tokens = min(problem.pages * problem.page_size, most_tokens(outline, problem.d_qk))
    lengths = [name for name in ("topk_lens", "extra_topk_lens") if outline.arguments[name] is not None]
    shape = SparseDecode(
        **_heads(problem, ragged), batch=batch, s_q=s_q, topk=problem.capacity, context=max(tokens // batch, 2),
        page_size=problem.page_size, cache_format=problem.cache_format, lengths=bool(lengths),
        extra_topk=problem.extra_capacity,
    )  # fmt: skip

    def inputs(sample: Sampler) -> Inputs:
        """Past its length a list names slot 0, which holds NaN. Where the call gives no length, -1 stands there."""
        made = shape.inputs(sample)
        for name, listed in (("topk_lens", "indices"), ("extra_topk_lens", "extra_indices")):
            if name in made and name not in lengths:
                made[listed] = made[listed].masked_fill(made[listed] == 0, -1)
        return made

    return replace(shape.named("sparse-decode-tuned"), inputs=inputs)


_LISTS = dict.fromkeys(("q", "indices", "topk_lens", "extra_indices", "extra_topk_lens"), "b")
_SIZES, _POOL = ("queries", "capacity"), ("pages",)

TUNING = {
    "sparse_mla_prefill": Tuning(_prefill, _SIZES, {"q": "b", "kv": "l", "indices": "b", "topk_lens": "b"}, _POOL),
    "mla_decode": Tuning(_decode, _SIZES, {"q": "b", "block_table": "bp", "seq_lens": "b"}, _POOL),
    "sparse_mla_decode": Tuning(_sparse_decode, _SIZES, _LISTS, _POOL),
}
