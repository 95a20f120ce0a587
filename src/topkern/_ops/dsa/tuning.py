"""Tuning the indexer. Ragged cases are exact; typical ones have random reals, which is what the top-k meets."""

from typing import Any

import torch

from topkern._core.tuning import Outline, Tuning
from topkern._ops.dsa.cases import Decode, Indexer, Prefill
from topkern._testing.case import Case
from topkern._testing.trials import lengths_for, most_tokens, with_table_of


def _common(outline: Outline, ragged: bool) -> dict[str, Any]:
    problem = outline.problem
    exact = ragged or problem.logits_dtype != torch.float32
    return {"heads": problem.heads, "d": problem.d, "dtype": problem.dtype, "exact": exact, "hostile": ragged}


def _case(shape: Indexer, outline: Outline, **options: Any) -> Case:
    problem = outline.problem
    if problem.topk is not None:
        return shape.choosing("indexer-tuned", problem.topk, problem.scratch_bytes)
    return shape.scoring("indexer-tuned", problem.columns, problem.clean, logits_dtype=problem.logits_dtype, **options)


def _prefill(outline: Outline, ragged: bool) -> Case:
    problem = outline.problem
    return _case(Prefill(**_common(outline, ragged), t=problem.s_q, n=problem.n), outline, shifted=problem.shifted)


def _decode(outline: Outline, ragged: bool) -> Case:
    problem = outline.problem
    tokens = min(problem.pages * problem.page_size, most_tokens(outline, problem.d))
    to_alignment = -problem.page_size * (problem.d + 4) % 16
    shape = Decode(
        **_common(outline, ragged), lengths=lengths_for(problem.requests, problem.n, tokens, ragged), s_q=problem.s_q,
        page_size=problem.page_size, bytes_as=outline.arguments["index_cache"].dtype, causal=problem.causal,
        page_padding=(to_alignment if problem.pages_aligned else to_alignment + 4) if problem.packed else 0,
    )  # fmt: skip
    return with_table_of(outline, _case(shape, outline))


_PREFILL = {"q": "b", "k": "l", "k_scale": "l", "weights": "b", "starts": "b", "ends": "b"}
_DECODE = {"q": "b", "weights": "b", "block_table": "bp", "seq_lens": "b"}

TUNING = {
    "dsa_prefill_topk": Tuning(_prefill, ("s_q", "n"), _PREFILL),
    "dsa_decode_topk": Tuning(_decode, ("requests", "n"), _DECODE, ("pages",)),
    "_dsa_prefill_logits": Tuning(_prefill, ("s_q", "n", "columns"), _PREFILL),
    "_dsa_decode_logits": Tuning(_decode, ("requests", "n", "columns"), _DECODE, ("pages",)),
}
