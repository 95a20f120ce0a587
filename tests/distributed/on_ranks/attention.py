import itertools
import math

import pytest
import torch

import topkern
from on_ranks.common import WAYS, backends, joining, same_everywhere, strided
from support.backends import same_bits
from topkern._core.checks import FLOATS, FP8
from topkern._ops.merge import reference
from topkern._testing.case import verify_attention
from topkern.compat.deep_gemm import fp8_mqa_logits, fp8_paged_mqa_logits
from topkern.distributed import merge_across_ranks, topk_across_ranks


def parts(size, shape, dtype):
    """Some are empty and hold NaN, and some rows are empty on every rank."""
    outs, lses = torch.randn(size, *shape).to(dtype), 3 * torch.randn(size, *shape[:-1])
    empty = (torch.rand(lses.shape) < 0.3) | (torch.rand(shape[:-1]) < 0.1)
    return outs.masked_fill(empty[..., None], torch.nan), lses.masked_fill(empty, -torch.inf)


def with_sink(out, lse, sink):
    return out * (lse - sink.double()).sigmoid().nan_to_num()[..., None], lse


def check_merging_equals_one_ranks(rank, size):
    for shape, dtype in zip([(2, 3, 5, 64), (7, 33), (1, 1, 3)], FLOATS, strict=True):
        outs, lses = parts(size, shape, dtype)
        sink, results = torch.randn(shape[-2]), []
        for way in WAYS:
            with joining(way):
                assert same_bits(merge_across_ranks(outs[rank], lses[rank]), topkern.merge_attention(outs, lses))
                results.append(merge_across_ranks(strided(outs[rank]), strided(lses[rank]), sink=strided(sink)))
                assert same_bits(merge_across_ranks(outs[rank], lses[rank], sink=sink, check=False), results[-1])
        assert same_bits(*results) and all(x.is_contiguous() for result in results for x in result)
        assert all(same_everywhere(x) for x in results[0])
        verify_attention(results[0], with_sink(*reference.merge_attention(outs, lses), sink), dtype)


def check_the_sink_counts_once(rank, size):
    """Keys with values 1 and 3 on the first and last rank. The second query sees none."""
    out = torch.full((2, 3, 16), {0: 1.0, size - 1: 3.0}.get(rank, torch.nan))
    lse = torch.tensor([0 if rank in (0, size - 1) else -torch.inf, -torch.inf])[:, None].expand(2, 3)
    for way in WAYS:
        for backend in backends(size):
            with backend, joining(way):
                merged, logs = merge_across_ranks(out, lse, sink=torch.tensor([0, -torch.inf, torch.inf]))
            assert torch.allclose(merged, torch.tensor([[4 / 3, 2, 0], [0, 0, 0]])[..., None].expand(2, 3, 16))
            assert torch.allclose(logs, torch.tensor([[math.log(2)] * 3, [-torch.inf] * 3]))


def check_merging_no_rows_or_one(rank, size):
    for shape in ((0, 3, 8), (3, 0, 8)):
        out, lse = merge_across_ranks(torch.ones(shape), torch.ones(shape[:2]), sink=torch.ones(shape[1]))
        assert out.shape == shape and lse.shape == shape[:2]
    out, lse = merge_across_ranks(torch.full((8,), float(rank)), torch.zeros(()))
    assert out.tolist() == pytest.approx([(size - 1) / 2] * 8) and lse.tolist() == pytest.approx(math.log(size))


HEADS, INDEX_HEADS, TOPK, PAGE = 3, 4, 24, 16


def repeating(n):
    """Indexer keys that recur, so that scores tie across ranks."""
    return torch.randn(n // 8, 128)[torch.randint(n // 8, (n,))]


def check_sparse_prefill_over_a_split_context(rank, size):
    """Two requests, packed. Queries go a chunk at a time, which bounds the scores that are held."""
    n, chunk = 150, 16
    ends = torch.cat([torch.arange(0, 60, 3), torch.arange(61, 151, 4)])
    starts, t = torch.where(ends > 60, 60, 0), len(ends)
    index_q, weights = torch.randn(t, INDEX_HEADS, 128).to(FP8), torch.randn(t, INDEX_HEADS)
    k, k_scale = topkern.quantize_fp8(repeating(n))
    q, kv, sink = torch.randn(t, HEADS, 48), torch.randn(n, 48), torch.randn(HEADS)
    chosen = topkern.dsa_prefill_topk(index_q, k, k_scale[:, 0], weights, starts, ends, topk=TOPK)
    whole = topkern.sparse_mla_prefill(q, kv, chosen, softmax_scale=0.2, d_v=32, sink=sink)

    for way, run in zip(WAYS, (1, 70), strict=True):  # runs of 70 tokens leave a fourth rank none
        positions = (torch.arange(n) // run % size == rank).nonzero()[:, 0]
        keys = k.view(torch.uint8)[positions].view(FP8), k_scale[positions, 0]
        low, high = torch.searchsorted(positions, starts), torch.searchsorted(positions, ends)
        for first in range(0, t, chunk):
            at = slice(first, first + chunk)
            with joining(way):
                scores = fp8_mqa_logits(index_q[at], keys, weights[at], low[at], high[at], clean_logits=False)
                picked = topk_across_ranks(scores, TOPK, positions=positions, starts=low[at], ends=high[at])
                part = topkern.sparse_mla_prefill(
                    q[at], kv[positions], picked.columns, softmax_scale=0.2, d_v=32, topk_lens=picked.counts
                )
                merged = merge_across_ranks(*part, sink=sink)
            assert torch.equal(picked.positions, chosen[at])
            verify_attention(merged, [x[at].double() for x in whole], torch.float32)


def check_sparse_decode_over_split_pages(rank, size):
    """Two new tokens a request, over packed caches whose pages are dealt out in turn."""
    seq_lens, pages, s_q = torch.tensor([12 * PAGE, 2, 0, 5 * PAGE + 1]), 12, 2
    b, n = len(seq_lens), pages * PAGE
    kv_cache, index_cache = (torch.empty(b * pages, PAGE, width, dtype=torch.uint8) for width in (656, 132))
    topkern.mla_cache_append(torch.randn(b * n, 576), kv_cache, torch.arange(b * n), cache_format="dsv32")
    topkern.dsa_cache_append(repeating(b * n), index_cache, torch.arange(b * n))
    table = torch.randperm(b * pages).view(b, pages)
    index_q, weights = torch.randn(b, s_q, INDEX_HEADS, 128).to(FP8), torch.randn(b, s_q, INDEX_HEADS)
    q, sink = torch.randn(b, s_q, HEADS, 576), torch.randn(HEADS)
    options = {"softmax_scale": 0.05, "cache_format": "dsv32"}
    chosen = topkern.dsa_decode_topk(index_q, index_cache, weights, table, seq_lens, topk=TOPK)
    whole = topkern.sparse_mla_decode(q, kv_cache, chosen, sink=sink, **options)

    def slots_of(columns, table):
        page = table.gather(1, columns.view(b, -1).clamp_min(0).long() // PAGE).view(b, s_q, -1)
        return (page * PAGE + columns.view(b, s_q, -1) % PAGE).masked_fill(columns.view(b, s_q, -1) < 0, -1)

    kept = table[:, rank::size]
    kv_cache, index_cache = kv_cache[kept.flatten()], index_cache[kept.flatten()]
    my_table = torch.arange(kept.numel()).view(kept.shape)
    positions = torch.arange(n).view(pages, PAGE)[rank::size].flatten()
    ends = torch.searchsorted(positions, seq_lens[:, None] - torch.arange(s_q - 1, -1, -1))
    for way, check in itertools.product(WAYS, (True, False)):
        with joining(way):
            scores = fp8_paged_mqa_logits(
                index_q, index_cache[:, :, None], weights.flatten(0, 1), ends, my_table, None, len(positions)
            )
            picked = topk_across_ranks(scores, TOPK, positions=positions, ends=ends.flatten(), check=check)
            slots, counts = slots_of(picked.columns, my_table), picked.counts.view(b, s_q)
            part = topkern.sparse_mla_decode(q, kv_cache, slots, topk_lens=counts, **options)
            merged = merge_across_ranks(*part, sink=sink, check=check)
        assert torch.equal(slots_of(picked.positions, table), chosen.long())
        verify_attention(merged, [x.double() for x in whole], torch.float32)
