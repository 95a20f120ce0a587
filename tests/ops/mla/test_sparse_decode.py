"""What `sparse_mla_decode` adds to the shared core: packed rows, slots and a second cache."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.backends import DEVICE, assert_all, backend_fixture, same_bits
from topkern import batch_invariant, mla_cache_append, sparse_mla_decode, use_backend
from topkern._core.checks import FP8
from topkern._ops.mla.cases import SparseDecode
from topkern._testing.case import Sampler

backend = backend_fixture("torch", "cpu", "triton", "gluon")

BF16 = torch.bfloat16
WIDTH, TOKEN_BYTES = {None: 576, "dsv32": 576, "dsv4": 512}, {None: 1152, "dsv32": 656, "dsv4": 584}
each_format = pytest.mark.parametrize("cache_format", WIDTH)
each_packing = pytest.mark.parametrize("cache_format", ["dsv32", "dsv4"])


def as_bytes(values, dtype):
    return torch.tensor(values, dtype=torch.float32).to(dtype).view(torch.uint8)


def unused_cache(cache_format, pages, page_size):
    """Every byte 0xFF, which is NaN."""
    cache = torch.full((pages, page_size, TOKEN_BYTES[cache_format]), 255, dtype=torch.uint8)
    return cache if cache_format else cache.view(BF16)


def write(cache, cache_format, slot, value, scales=None):
    """One token whose stored values all equal `value`, laid out by hand."""
    page_size = cache.shape[1]
    page, offset = cache[slot // page_size].view(-1), slot % page_size
    tail = as_bytes([value] * 64, BF16)
    if cache_format is None:
        page[576 * offset : 576 * (offset + 1)] = value
    elif cache_format == "dsv32":
        parts = [as_bytes([value] * 512, FP8), as_bytes(scales or [1] * 4, torch.float32), tail]
        page[656 * offset : 656 * (offset + 1)] = torch.cat(parts)
    else:
        page[576 * offset : 576 * (offset + 1)] = torch.cat([as_bytes([value] * 448, FP8), tail])
        exponents = [127 + round(math.log2(scale)) for scale in scales or [1] * 7]
        page[576 * page_size + 8 * offset :][:7] = torch.tensor(exponents, dtype=torch.uint8)


def attend(cache, cache_format, indices, heads=8, **options):
    """With q = 0, the mean of the listed rows."""
    q = torch.zeros(1, 1, heads, WIDTH[cache_format], dtype=BF16)
    return sparse_mla_decode(q, cache, torch.tensor([[indices]]), softmax_scale=1, cache_format=cache_format, **options)


@each_format
@pytest.mark.parametrize("heads", [1, 20, 96])
def test_unused_memory_never_matters(cache_format, heads):
    cache = unused_cache(cache_format, 3, 3)
    write(cache, cache_format, 5, 1), write(cache, cache_format, 6, 3)
    out, lse = attend(cache, cache_format, [5, -1, 9, 6, 0], heads, topk_lens=torch.tensor([4]))
    assert_all(out, 2)
    assert_all(lse, math.log(2))


@each_format
@pytest.mark.parametrize("padding", [0, 600], ids=["whole", "split"])
def test_two_caches_and_the_sink_share_one_softmax(cache_format, padding):
    cache, extra = unused_cache(cache_format, 2, 4), unused_cache(cache_format, 5, 2)
    write(cache, cache_format, 5, 1), write(extra, cache_format, 9, 3)  # slot 9 is beyond the first cache
    out, lse = attend(
        cache, cache_format, [5, 9] + [-1] * padding, sink=torch.zeros(8), extra_cache=extra,
        extra_indices=torch.tensor([[[10, 9, 5]]]), extra_topk_lens=torch.tensor([2]),
    )  # fmt: skip
    assert_all(out, 4 / 3)
    assert_all(lse, math.log(2))


@each_format
@pytest.mark.parametrize("pages", [0, 1])
def test_either_cache_may_give_no_key(cache_format, pages):
    nothing, one = unused_cache(cache_format, pages, 4), unused_cache(cache_format, 1, 4)
    write(one, cache_format, 2, 3)
    none_listed, listed = torch.tensor([0]), torch.tensor([[[2]]])
    out, _ = attend(nothing, cache_format, [2], topk_lens=none_listed, extra_cache=one, extra_indices=listed)
    assert_all(out, 3)
    assert_all(attend(one, cache_format, [2], extra_cache=nothing, extra_indices=listed[..., :0])[0], 3)
    out, lse = attend(nothing, cache_format, [-1], out=out.fill_(torch.nan), extra_cache=one, extra_indices=listed + 2)
    assert not out.any() and lse.isneginf().all()


@pytest.mark.parametrize(
    ("cache_format", "scales", "group"),
    [("dsv32", [0.3, 1, 2, 5], 128), ("dsv4", [2.0**-100, 0.25, 1, 2, 64, 2.0**20, 2.0**100], 64)],
)
@pytest.mark.parametrize("heads", [8, 40])
def test_any_scale_is_read_as_it_is(cache_format, scales, group, heads):
    cache = unused_cache(cache_format, 1, 2)
    write(cache, cache_format, 1, 1, scales)
    want = torch.tensor([*scales, 1]).repeat_interleave(group)[:512].to(BF16)
    assert torch.equal(attend(cache, cache_format, [1], heads)[0], want.expand(1, 1, heads, 512))


@each_packing
def test_fp16_s_largest_values_can_be_packed_for_an_fp16_q(cache_format):
    cache, kv = unused_cache(cache_format, 1, 2), torch.ones(1, WIDTH[cache_format], dtype=torch.float16)
    kv[0, 7], kv[0, -1] = 63500, -65504
    with use_backend("torch"):
        mla_cache_append(kv, cache, torch.tensor([1]), cache_format=cache_format)
    q = torch.zeros(1, 1, 8, kv.shape[1], dtype=torch.float16)
    out, lse = sparse_mla_decode(q, cache, torch.tensor([[[1]]]), softmax_scale=1, cache_format=cache_format)
    assert ((out / kv[0, :512] - 1).abs() <= 2**-4).all() and lse.abs().max() < 1e-5


@each_packing
def test_offsets_beyond_32_bits(cache_format):
    cache = torch.empty(60_000, 64, TOKEN_BYTES[cache_format], dtype=torch.uint8)  # on a CPU, one page is real
    last = 60_000 * 64 - 1
    write(cache, cache_format, last, 5)
    assert_all(attend(cache, cache_format, [last])[0], 5)
    listed = torch.tensor([[[last]]], dtype=torch.int32)
    assert_all(attend(cache[:1], cache_format, [-1], extra_cache=cache, extra_indices=listed)[0], 5)


@each_packing
@pytest.mark.parametrize(("start", "gap", "dtype"), [(0, 576, FP8), (4, 4, torch.int8), (1, 3, torch.uint8)])
def test_a_cache_may_start_and_step_anywhere(cache_format, start, gap, dtype):
    shape = SparseDecode(batch=1, heads=4, topk=20, context=40, page_size=8, d_qk=WIDTH[cache_format])
    inputs = replace(shape, cache_format=cache_format).inputs(Sampler(DEVICE))
    cache = inputs["kv_cache"]
    pool = torch.full((len(cache), start + cache[0].numel() + gap), 255, dtype=torch.uint8)
    moved = pool[:, start:-gap].unflatten(1, cache.shape[1:]).copy_(cache).view(dtype)
    assert same_bits(sparse_mla_decode(**inputs | {"kv_cache": moved}), sparse_mla_decode(**inputs))


def test_a_request_has_the_same_bits_in_any_batch():
    inputs = SparseDecode(batch=5, heads=8, topk=290, cache_format="dsv32", lengths=True).inputs(Sampler(DEVICE))
    alone = {name: inputs[name][3:4] for name in ("q", "indices", "topk_lens")}
    with batch_invariant():
        out, lse = sparse_mla_decode(**inputs)
        assert same_bits(sparse_mla_decode(**inputs | alone), (out[3:4], lse[3:4]))


@settings(max_examples=10)
@given(data=st.data())
def test_random_calls_match_the_reference(backend, data):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    cache_format = pick("dsv4", "dsv32", None)
    dtypes = [(BF16, FP8), (torch.float16, FP8)] + ([(BF16, BF16), (FP8, FP8)] if cache_format is None else [])
    q_dtype, kv_dtype = pick(*dtypes, *([] if backend == "gluon" else [(torch.float32, FP8)]))
    sink = q_dtype != torch.float16 and pick(False, True)  # beside few keys it leaves results below FP16's range
    shape = SparseDecode(
        batch=pick(1, 3), s_q=pick(1, 2), heads=pick(1, 7, 17, 65), topk=data.draw(st.integers(1, 150)),
        page_size=pick(1, 5, 64), cache_format=cache_format, d_qk=WIDTH[cache_format], d_v=512, q_dtype=q_dtype,
        kv_dtype=kv_dtype, sink=sink, lengths=pick(False, True), extra_topk=pick(None, 3, 70),
        strided=pick(False, True), index_dtype=pick(torch.int32, torch.int64), hostile=True,
    )  # fmt: skip
    assert shape.named("").run(DEVICE, seed=shape.topk) < 2.5e-2
