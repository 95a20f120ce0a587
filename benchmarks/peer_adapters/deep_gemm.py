"""The indexer as SGLang 1.0.1 runs it: DeepGEMM's logits, then SGLang's exact top-k."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from peer_adapters import sglang
from topkern._core.checks import FP8, INT32_MAX
from topkern._measure.peers import Rival
from topkern._testing.case import Case, Inputs

NAME = "DeepGEMM"
FILES = (sglang.ARCHIVE,)
BUILD = sglang.BUILD
PAGE_SIZE = 64


def prepare(case: Case, inputs: Inputs, bundle: Path) -> Rival:
    q = inputs["q"]
    if q.dtype != FP8 or q.shape[-2] not in (32, 64) or q.shape[-1] not in (32, 64, 128):
        raise ValueError("DeepGEMM's logits take an FP8 q with 32 or 64 heads of size 32, 64 or 128")
    adapt = {"dsa_prefill_topk": _prefill, "dsa_decode_topk": _decode}[case.operation.name]
    call, in_our_order = adapt(inputs, sglang.load(bundle, "deep_gemm"), sglang.load(bundle, sglang.TOPK))
    return Rival(call, lambda chosen: case.verify(inputs, in_our_order(chosen)))


Adapted = tuple[Callable[[], Tensor], Callable[[Tensor], Tensor]]


def _ordered(chosen: Tensor, positions: Tensor) -> Tensor:
    """The peer's choice comes in no order."""
    return chosen.gather(-1, positions.masked_fill(chosen < 0, INT32_MAX).argsort(-1))


def _prefill(inputs: Inputs, logits: Any, topk: Any) -> Adapted:
    q, keys = inputs["q"].contiguous(), (inputs["k"].contiguous(), inputs["k_scale"].float().contiguous())
    weights = inputs["weights"].float().contiguous()
    starts = inputs["starts"].clamp(0, len(keys[0])).int()
    ends = inputs["ends"].clamp(0, len(keys[0])).int().maximum(starts)
    lens = ends - starts

    def call() -> Tensor:
        scores = logits.fp8_mqa_logits(q, keys, weights, starts, ends, clean_logits=False)
        chosen = lens.new_empty(len(q), inputs["topk"])
        topk.topk_transform_ragged_v2(scores, lens, out_offsets=starts, out_indices=chosen, row_starts=starts)
        return chosen

    return call, lambda chosen: _ordered(chosen, chosen)


def _decode(inputs: Inputs, logits: Any, topk: Any) -> Adapted:
    q, cache, table = inputs["q"].contiguous(), inputs["index_cache"], inputs["block_table"].int().contiguous()
    (b, s_q, heads, _), capacity = q.shape, table.shape[1] * PAGE_SIZE
    if cache.shape[1] != PAGE_SIZE or s_q > 2:
        raise ValueError("DeepGEMM's paged logits take pages of 64 tokens, and one or two queries a request")
    weights = inputs["weights"].float().reshape(b * s_q, heads).contiguous()
    unseen = torch.arange(s_q - 1, -1, -1, device=q.device)
    lens = (inputs["seq_lens"].clamp(0, capacity)[:, None] - unseen).clamp_min(0).int()
    pages, row_lens, row_tables = cache.unsqueeze(2), lens.flatten(), table.repeat_interleave(s_q, 0)
    schedule = logits.get_paged_mqa_logits_metadata(lens, PAGE_SIZE, logits.get_num_sms())
    plan = topk.plan_topk_v2(row_lens)

    def call() -> Tensor:
        scores = logits.fp8_paged_mqa_logits(q, pages, weights, lens, table, schedule, capacity, clean_logits=False)
        slots = lens.new_empty(b * s_q, inputs["topk"])
        topk.topk_transform_paged_v2(scores, row_lens, row_tables, slots, PAGE_SIZE, plan)
        return slots

    def in_our_order(slots: Tensor) -> Tensor:
        rows = []
        for row, listed in zip(slots, row_tables, strict=True):
            column = (row[:, None] // PAGE_SIZE == listed).byte().argmax(1)
            rows.append(_ordered(row, column * PAGE_SIZE + row % PAGE_SIZE))
        return torch.stack(rows).unflatten(0, (b, s_q))

    return call, in_our_order
