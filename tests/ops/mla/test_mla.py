"""The edges of both operations, on every kernel. "The base case" is q = 0 over two live rows filled with 1 and 3."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.backends import DEVICE, assert_all, backend_fixture, needs_gpu, same_bits
from topkern import batch_invariant, merge_attention, mla_decode, sparse_mla_prefill, use_backend
from topkern._core.checks import FP8
from topkern._ops.mla.cases import Decode, Prefill
from topkern._testing.case import Sampler

backend = backend_fixture("torch", "cpu", "triton", "gluon")

BF16 = torch.bfloat16
each_dtype = pytest.mark.parametrize("dtype", [BF16, FP8], ids=["bf16", "fp8"])
narrow_and_wide = pytest.mark.parametrize("heads", [8, 40])
UNIT = {"softmax_scale": 1.0, "q_scale": 1.0, "kv_scale": 1.0}


def poisoned(*shape, dtype):
    """Every byte 0xFF, which is NaN."""
    return torch.full((*shape[:-1], shape[-1] * dtype.itemsize), 255, dtype=torch.uint8).view(dtype)


def base_rows(dtype):
    kv = poisoned(8, 576, dtype=dtype)
    kv[5], kv[6] = 1, 3
    return kv


def zeros(*shape, dtype):
    return torch.zeros(*shape, 576).to(dtype)


@each_dtype
@pytest.mark.parametrize(("heads", "topk"), [(1, 3), (8, 200), (12, 3), (20, 200), (96, 3), (96, 200)])
def test_any_size_skips_invalid_indices(dtype, heads, topk):
    indices = torch.full((1, topk), -1)
    indices[0, 0], indices[0, -1] = 5, 6
    out, lse = sparse_mla_prefill(zeros(1, heads, dtype=dtype), base_rows(dtype), indices, **UNIT)
    assert (out.dtype, out.shape, lse.dtype, lse.shape) == (BF16, (1, heads, 512), torch.float32, (1, heads))
    assert_all(out, 2)
    assert_all(lse, math.log(2))


@each_dtype
@narrow_and_wide
def test_unused_memory_never_matters(dtype, heads):
    q, kv = zeros(1, heads, dtype=dtype), base_rows(dtype)
    out, _ = sparse_mla_prefill(q, kv, torch.tensor([[5, 6, 0, 1]]), topk_lens=torch.tensor([2]), **UNIT)
    assert_all(out, 2)
    cache = poisoned(3, 64, 576, dtype=dtype)
    cache[2, 0], cache[2, 1] = 1, 3
    out, lse = mla_decode(q[None], cache, torch.tensor([[2, 0]]), torch.tensor([2]), **UNIT)
    assert_all(out, 2)
    assert_all(lse, math.log(2))


@narrow_and_wide
def test_a_repeated_index_counts_each_time(heads):
    out, lse = sparse_mla_prefill(zeros(1, heads, dtype=BF16), base_rows(BF16), torch.tensor([[5, 6, 6, 6]]), **UNIT)
    assert_all(out, 2.5)
    assert_all(lse, math.log(4))


@each_dtype
@narrow_and_wide
@pytest.mark.parametrize(("rows", "topk"), [(8, 4), (8, 0), (0, 4)])
def test_a_query_with_no_key_is_written_too(dtype, heads, rows, topk):
    q, kv, sink = zeros(2, heads, dtype=dtype), poisoned(rows, 576, dtype=dtype), torch.full((heads,), -torch.inf)
    out = torch.full((2, heads, 512), torch.nan, dtype=BF16)
    result = sparse_mla_prefill(q, kv, torch.full((2, topk), -1), sink=sink, out=out, return_max_logits=True, **UNIT)
    assert result[0] is out
    assert not out.any() and result[1].isneginf().all() and result[2].isneginf().all()
    table, lengths = torch.zeros(2, topk, dtype=torch.int32), torch.tensor([0, -5])
    out, lse = mla_decode(q[:, None], kv[:, None], table, lengths, out=out.fill_(torch.nan)[:, None], **UNIT)
    assert not out.any() and lse.isneginf().all()


def test_no_queries_give_empty_tensors():
    out, lse = sparse_mla_prefill(
        zeros(0, 16, dtype=BF16), base_rows(BF16), torch.zeros(0, 4, dtype=torch.int32), **UNIT
    )
    assert (out.shape, lse.shape) == ((0, 16, 512), (0, 16))


@narrow_and_wide
@pytest.mark.parametrize("topk", [2, 600], ids=["whole", "split"])
@pytest.mark.parametrize(("sink", "want"), [(0, 4 / 3), (-math.inf, 2), (math.inf, 0)])
def test_the_sink_counts_once_and_stays_out_of_the_lse(heads, topk, sink, want):
    indices = torch.full((1, topk), -1)
    indices[0, 0], indices[0, -1] = 5, 6
    sinks = torch.full((heads,), float(sink))
    out, lse = sparse_mla_prefill(zeros(1, heads, dtype=BF16), base_rows(BF16), indices, sink=sinks, **UNIT)
    assert_all(out, want)
    assert_all(lse, math.log(2))


@pytest.mark.parametrize("heads", [2, 40])
def test_causal_queries_see_one_token_more_each(heads):
    cache = torch.tensor([1.0, 3.0, 8.0])[None, :, None].expand(1, 3, 576).to(BF16)
    q, table = zeros(2, 3, heads, dtype=BF16), torch.zeros(2, 1, dtype=torch.int32)
    out, lse = mla_decode(q, cache, table, torch.tensor([3, 2]), **UNIT)
    assert out[:, :, -1, -1].tolist() == [[1, 2, 4], [0, 1, 2]]
    assert lse[:, :, 0].exp().flatten().tolist() == pytest.approx([1, 2, 3, 0, 1, 2])


@pytest.mark.parametrize(("heads", "page_size"), [(2, 64), (40, 64), (2, 4)])
def test_drafts_past_the_table_take_no_key_from_the_tokens_before_them(heads, page_size):
    cache = torch.ones(1, page_size, 576, dtype=BF16)
    cache[0, -1] = page_size + 1
    lengths = torch.tensor([page_size + 1, page_size + 2, 2**40])
    out, lse = mla_decode(zeros(3, 3, heads, dtype=BF16), cache, torch.zeros(3, 1, dtype=torch.int32), lengths, **UNIT)
    assert out[:, :, -1, -1].tolist() == [[1, 2, 2], [2, 2, 2], [2, 2, 2]]
    assert lse[:, :, 0].exp().flatten().tolist() == pytest.approx([page_size - 1] + [page_size] * 8, rel=1e-5)


@pytest.mark.parametrize(
    ("heads", "q_dtype", "dtype"), [(2, BF16, BF16), (40, BF16, BF16), (2, FP8, FP8), (40, FP8, FP8), (2, BF16, FP8)],
    ids=str,
)  # fmt: skip
def test_a_bad_draft_harms_only_the_queries_that_see_it(heads, q_dtype, dtype):
    cache = torch.full((3, 64, 576), 2.0)
    cache[1, 0, 3::50], cache[2, 5, 300] = torch.nan, torch.nan if dtype == FP8 else torch.inf
    table, lengths = torch.tensor([[0, 1], [2, 0]], dtype=torch.int32), torch.tensor([66, 6])
    out, lse = mla_decode(zeros(2, 3, heads, dtype=q_dtype), cache.to(dtype), table, lengths, **UNIT)
    sees_it = torch.tensor([[False, True, True], [False, False, True]])
    assert (out[~sees_it] == 2).all() and lse[~sees_it].isfinite().all() and out[sees_it].isnan().all()


@narrow_and_wide
@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 4000), (BF16, 4096), (FP8, 448)], ids=str)
@pytest.mark.parametrize("topk", [130, 600], ids=["whole", "split"])
def test_a_huge_logit_takes_all_the_weight(dtype, size, heads, topk):
    """Each head has another logit of about 1e8, so that FP32 rounds them in every way."""
    kv, q = torch.tensor([-size, size / 2, size])[:, None].repeat(1, 576), torch.full((1, heads, 576), float(size))
    q[0].masked_fill_(torch.arange(576) < 7 * torch.arange(heads)[:, None], 0)
    indices, scale = torch.zeros(1, topk, dtype=torch.int32), 1.7e8 / (576 * size**2)
    indices[0, 70], indices[0, -1] = 1, 2
    out, lse = sparse_mla_prefill(q.to(dtype), kv.to(dtype), indices, **UNIT | {"softmax_scale": scale})
    assert ((out.float() / size - 1).abs() <= torch.finfo(out.dtype).eps).all()
    torch.testing.assert_close(lse, q.sum(2) * size * scale, rtol=1e-2 if dtype == FP8 else 1e-5, atol=0)


@narrow_and_wide
def test_fp8_keeps_small_probabilities(heads):
    kv = torch.ones(2, 576)
    kv[0], kv[1, -1] = 0, -7
    q = torch.zeros(1, heads, 576)
    q[..., -1] = 1
    with batch_invariant():  # unsplit, so that every small weight stands beside the large one
        out, _ = sparse_mla_prefill(q.to(FP8), kv.to(FP8), torch.arange(2048).clamp_max(1)[None], **UNIT)
    assert (out.float() - 0.651).abs().max() <= 0.01


@narrow_and_wide
@pytest.mark.parametrize(("keys", "value"), [(4096, 1.375), pytest.param(131072, 1, marks=needs_gpu)])
def test_fp8_sums_lose_nothing(heads, keys, value):
    """One FP8 accumulator would give 1.234 for the first, and 0.125 for the second."""
    cache, table = torch.full((1, 64, 512), value).to(FP8), torch.zeros(1, 2048, dtype=torch.int32)
    with batch_invariant():
        out, _ = mla_decode(zeros(1, 1, heads, dtype=FP8)[..., :512], cache, table, torch.tensor([keys]), **UNIT)
    assert (out.float() - value).abs().max() <= 0.01


@narrow_and_wide
def test_a_scale_gives_the_same_bits_in_every_form(heads):
    inputs = Prefill(queries=1, heads=heads, topk=70, q_dtype=FP8).inputs(Sampler(DEVICE))
    forms = [
        float,
        np.float32,
        np.float64,
        torch.tensor,
        lambda x: torch.tensor([x], dtype=torch.float64, device="cpu"),
    ]
    results = [sparse_mla_prefill(**inputs | {"q_scale": form(0.03), "kv_scale": form(0.011)}) for form in forms]
    assert all(same_bits(result, results[0]) for result in results)


def test_scales_beside_16_bit_tensors_are_ignored():
    inputs = Prefill(queries=1, heads=8, topk=70).inputs(Sampler(DEVICE))
    ignored = {"q_scale": math.nan, "kv_scale": torch.full((4,), 3.0)}
    assert same_bits(sparse_mla_prefill(**inputs, **ignored), sparse_mla_prefill(**inputs))


@each_dtype
@narrow_and_wide
@pytest.mark.parametrize("factor", [0, -1, 10])
def test_any_softmax_scale(dtype, heads, factor):
    case = Prefill(queries=2, heads=heads, topk=100, q_dtype=dtype, hostile=True, max_logits=True).named("")
    inputs = case.inputs(Sampler(DEVICE))
    inputs["softmax_scale"] *= factor
    if factor == 10:  # keep the logits' spread, and with it the limits
        inputs["q"] = (inputs["q"].float() / 8).to(dtype)
    assert case.verify(inputs, sparse_mla_prefill(**inputs)) < 2.5e-2


@each_dtype
@narrow_and_wide
def test_strided_tensors_give_the_packed_bits(dtype, heads):
    sample = Sampler(DEVICE)
    pool = poisoned(4, 2, 64, 576, dtype=dtype)
    pool[:, 1] = sample.normal(4, 64, 576, dtype=dtype)
    q = sample.normal(2, heads + 3, 2, 583, dtype=dtype).transpose(1, 2)[:, :1, 1:-2, 7:]
    table, lengths = sample.integers(0, 4, 6, 2).T[:, ::2], sample.tensor([150, 0, 70, 0])[::2]
    options = UNIT | {"softmax_scale": 0.05, "sink": sample.normal(heads, 2)[:, 0]}
    packed = {name: x.contiguous() if name == "sink" else x for name, x in options.items()}
    around = torch.full((2, 1, 2 * heads, 515), 7, dtype=BF16)
    got = mla_decode(q, pool[:, 1], table, lengths, out=around[:, :, ::2, 3:], **options)
    assert same_bits(got, mla_decode(*(x.contiguous() for x in (q, pool[:, 1], table, lengths)), **packed))
    assert (around[:, :, 1::2] == 7).all() and (around[..., :3] == 7).all()
    got = sparse_mla_prefill(q[:, 0], pool[:, 1, 5], table, **options)
    assert same_bits(got, sparse_mla_prefill(*(x.contiguous() for x in (q[:, 0], pool[:, 1, 5], table)), **packed))


def test_out_may_lie_over_q():
    inputs = Prefill(queries=3, heads=8, topk=70).inputs(Sampler(DEVICE))
    want = sparse_mla_prefill(**inputs)
    assert same_bits(sparse_mla_prefill(**inputs, out=inputs["q"].view(-1)[-3 * 8 * 512 :].view(3, 8, 512)), want)


@each_dtype
@narrow_and_wide
def test_offsets_beyond_32_bits(dtype, heads):
    kv = torch.empty(3_800_000, 576, dtype=dtype)  # on a CPU, only the row that is written is real
    kv[-1] = 5
    q, last = zeros(1, heads, dtype=dtype), len(kv) - 1
    assert_all(sparse_mla_prefill(q, kv, torch.tensor([[last]], dtype=torch.int32), **UNIT)[0], 5)
    kv[-64] = 3
    table = torch.tensor([[last // 64]], dtype=torch.int32)
    assert_all(mla_decode(q[None], kv.view(-1, 64, 576), table, torch.tensor([1]), **UNIT)[0], 3)


@each_dtype
@narrow_and_wide
def test_a_request_has_the_same_bits_in_any_batch(dtype, heads):
    lengths = (1, 0, 64, 700, *range(2, 31))
    inputs = Decode(lengths=lengths, heads=heads, q_dtype=dtype).inputs(Sampler(DEVICE))
    alone = {name: inputs[name][3:4] for name in ("q", "seq_lens")}
    alone["block_table"] = torch.nn.functional.pad(inputs["block_table"][3:4], (0, 90))
    with batch_invariant():
        out, lse = mla_decode(**inputs)
        assert same_bits(mla_decode(**inputs | alone), (out[3:4], lse[3:4]))


@narrow_and_wide
def test_a_nan_query_harms_only_itself_and_calls_repeat(heads):
    inputs = Prefill(queries=3, heads=heads, topk=130).inputs(Sampler(DEVICE))
    clean, _ = sparse_mla_prefill(**inputs)
    inputs["q"][1] = torch.nan
    out, _ = sparse_mla_prefill(**inputs)
    assert out[1].isnan().all() and same_bits(out[::2], clean[::2])


def test_halves_merge_into_the_whole():
    case = Prefill(queries=2, heads=8, topk=128, q_dtype=torch.float16).named("")
    inputs = case.inputs(Sampler(DEVICE))
    parts = [sparse_mla_prefill(**inputs | {"indices": half}) for half in inputs["indices"].chunk(2, 1)]
    outs, lses = (torch.stack(x) for x in zip(*parts, strict=True))
    with use_backend("torch"):
        assert case.verify(inputs, merge_attention(outs, lses)) < 5e-4


@needs_gpu
@each_dtype
@narrow_and_wide
def test_a_graph_follows_new_lengths(dtype, heads):
    case = Decode(lengths=(200, 3000), heads=heads, q_dtype=dtype).named("")
    inputs = case.inputs(Sampler(DEVICE))
    lengths, graph = inputs["seq_lens"].clone(), torch.cuda.CUDAGraph()
    inputs["seq_lens"].fill_(64)
    mla_decode(**inputs)
    with torch.cuda.graph(graph):
        result = mla_decode(**inputs)
    inputs["seq_lens"].copy_(lengths)
    graph.replay()
    assert case.verify(inputs, result) < 2.5e-2


@settings(max_examples=10)
@given(data=st.data())
def test_random_calls_match_the_reference(backend, data):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    dtypes = [(BF16, BF16), (FP8, FP8), (torch.float16, torch.float16)]
    sizes = [(576, 512), (512, 512)]
    if backend != "gluon":
        dtypes += [(BF16, FP8), (torch.float32, torch.float32), (torch.float32, FP8)]
        sizes += [(100, 40), (64, 64)]
    (q_dtype, kv_dtype), (d_qk, d_v) = pick(*dtypes), pick(*sizes)
    common = {
        "heads": pick(1, 7, 17, 33), "q_dtype": q_dtype, "kv_dtype": kv_dtype, "d_qk": d_qk, "d_v": d_v,
        "sink": pick(False, True), "strided": pick(False, True), "index_dtype": pick(torch.int32, torch.int64),
    }  # fmt: skip
    lengths = (*data.draw(st.lists(st.integers(0, 330), max_size=3)), 100)
    shape = pick(
        Prefill(queries=len(lengths), topk=lengths[0] + 1, lengths=pick(False, True), hostile=True, **common),
        Decode(lengths=lengths, s_q=pick(1, 2, 3), page_size=pick(1, 5, 32, 64, 192), hostile=True, **common),
    )
    assert shape.named("").run(DEVICE, seed=sum(lengths)) < 2.5e-2
