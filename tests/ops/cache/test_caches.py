"""The cache operations on every back end. tests/ops/test_every_kernel.py has their seeded cases."""

import dataclasses
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.backends import DEVICE, backend_fixture, running_on, same_bits
from topkern import dsa_cache_append, dsa_cache_gather, mla_cache_append, mla_cache_gather
from topkern._core.checks import FP8
from topkern._ops.cache import api, triton_append
from topkern._ops.cache.addresses import row_tactics
from topkern._ops.cache.cases import CacheWorkload
from topkern._ops.cache.formats import FORMATS
from topkern._ops.cache.formats.layout import Format
from topkern._ops.cache.index_format import index_format
from topkern._testing.case import Sampler
from topkern._testing.targets import TARGETS

backend = backend_fixture("torch", "cpu", "triton")

SHAPES = {
    "bf16": CacheWorkload(),
    "fp8": CacheWorkload(stored=FP8),
    **{name: CacheWorkload(packing=x) for name, x in FORMATS.items()},
}
each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


def unused(*shape):
    return torch.full(shape, 255, dtype=torch.uint8)


def raw(x):
    return x.contiguous().view(torch.uint8)


def cache_and_options(shape):
    sample = Sampler(DEVICE)
    return shape.empty_cache(sample), shape.options(sample)


def test_the_bytes_of_dsv32():
    cache, row = unused(2, 3, 656), torch.tensor([448.0, 7, -56, 0]).repeat_interleave(128)
    mla_cache_append(torch.cat([row, torch.arange(64)])[None], cache, torch.tensor([4]), cache_format="dsv32")
    token = cache[1, 1]
    assert token[:512].view(FP8).float()[::128].tolist() == [448, 448, -448, 0]
    assert token[512:524].view(torch.float32).tolist() == [1, 2**-6, 2**-3]
    assert token[528:].view(torch.bfloat16).tolist() == list(range(64))
    assert (cache.flatten(0, 1)[[0, 1, 2, 3, 5]] == 255).all()


def test_the_bytes_of_dsv4_in_a_page_rounded_up():
    pool, row = unused(2, 37440), 448 * 2.0 ** torch.arange(7).repeat_interleave(64)
    cache = pool[:, : 64 * 584].view(2, 64, 584)
    mla_cache_append(torch.cat([row, torch.arange(64)])[None], cache, torch.tensor([67]), cache_format="dsv4")
    data, scales = pool[1, 3 * 576 : 4 * 576], pool[1, 64 * 576 + 3 * 8 :][:7]
    assert (data[:448].view(FP8).float() == 448).all()
    assert data[448:].view(torch.bfloat16).tolist() == list(range(64))
    assert scales.tolist() == list(range(127, 134))
    data[:], scales[:] = 255, 255
    assert (pool == 255).all()


def test_the_bytes_of_the_index_cache():
    cache = unused(2, 64, 132)
    dsa_cache_append(torch.full((1, 128), -3.0), cache, torch.tensor([66]))
    codes, scale = cache[1].flatten()[256:384], cache[1].flatten()[8192 + 8 :][:4]
    assert (codes.view(FP8).float() == -384).all() and scale.view(torch.float32).item() == 2**-7
    codes[:], scale[:] = 255, 255
    assert (cache == 255).all()


@pytest.mark.parametrize(("packing", "code", "scale"), [(index_format(128), -384, 2**-7), (None, -3, 1)])
def test_index_keys_come_back_as_they_are_stored(packing, code, scale):
    cache, slots = CacheWorkload(packing=packing, width=128).empty_cache(Sampler(DEVICE)), torch.tensor([-1, 6, 35])
    dsa_cache_append(torch.full((3, 128), -3.0), cache, slots)
    k, k_scale = dsa_cache_gather(cache, slots)
    assert k.dtype == (FP8 if packing else cache.dtype) and k_scale.dtype == torch.float32
    assert k.float().tolist() == [[0] * 128, [code] * 128, [0] * 128] and k_scale.tolist() == [0, scale, 0]
    assert not any(x.float().any() for x in dsa_cache_gather(cache[:0], slots))


@each_shape
def test_unused_memory_and_slots_out_of_range_do_not_matter(shape):
    cache, options = cache_and_options(shape)
    rows = shape.rows(Sampler(DEVICE), 4).fill_(1.5) * torch.tensor([[1], [math.nan], [math.nan], [math.nan]])
    mla_cache_append(rows, cache, torch.tensor([5, -1, 35, 2**32 + 5]), **options)
    got = mla_cache_gather(cache, torch.tensor([-1, 5, 35, -(2**32) + 5]), **options)
    assert (got == torch.tensor([[0], [1.5], [0], [0]])).all()


@each_shape
def test_nothing_to_write_or_to_read(shape):
    (cache, options), rows = cache_and_options(shape), shape.rows(Sampler(DEVICE), 2)
    mla_cache_append(rows[:0], cache, torch.tensor([0])[:0], **options)
    mla_cache_append(rows, cache, torch.tensor([-1, -1]), **options)
    mla_cache_append(rows, cache[:0], torch.tensor([0, 1]), **options)
    assert (raw(cache) == 255).all()
    assert mla_cache_gather(cache, torch.tensor([0])[:0], **options).shape == (0, rows.shape[1])
    assert same_bits(mla_cache_gather(cache[:0], torch.tensor([0, -1]), **options), torch.zeros_like(rows))


def test_the_last_row_of_a_repeated_slot_is_stored(backend, monkeypatch):
    """Across the steps of a program's search, and across launches and chunks."""
    monkeypatch.setattr(triton_append, "LAUNCH_ROWS", 1024)
    monkeypatch.setattr(api.CacheProblem, "step_rows", 1024)
    slots = torch.full((1100,), -1)
    slots[[0, 1, 2, 3, 600, 514, 1023, 1099]] = torch.tensor([0, 0, 1, 2, 1, 3, 3, 2])
    cache = torch.zeros(2, 2, 1)
    with running_on(backend, triton_append.Tactic(64, 8)):
        mla_cache_append(torch.arange(1100.0)[:, None], cache, slots)
    assert cache.flatten().tolist() == [1, 600, 1099, 1023]


@each_shape
@pytest.mark.parametrize("layout", ["layer", "every other column"])
def test_strides_are_honoured(shape, layout):
    inputs = shape.append("").inputs(Sampler(DEVICE))
    rows, cache, slots = inputs.pop("kv"), inputs.pop("kv_cache"), inputs.pop("slots")
    axis = 1 if layout == "layer" else 3
    pool = torch.stack([raw(cache).view(cache.dtype)] * 2, axis)
    view, spaced_slots = pool.select(axis, 1), slots.long().repeat_interleave(3)[::3]
    if axis == 3 and shape.packing and shape.packing.split_by_page:
        with pytest.raises(ValueError, match="each page of kv_cache must be contiguous"):
            mla_cache_append(rows, view, slots, **inputs)
        return
    mla_cache_append(rows, cache, slots, **inputs)
    mla_cache_append(rows.T.contiguous().T, view, spaced_slots, **inputs)
    assert same_bits(view, cache) and (raw(pool.select(axis, 0)) == 255).all()
    assert same_bits(mla_cache_gather(view, spaced_slots, **inputs), mla_cache_gather(cache, slots, **inputs))


@pytest.mark.parametrize("name", FORMATS)
def test_zeros_come_back(name):
    cache, options = cache_and_options(SHAPES[name])
    mla_cache_append(torch.zeros(1, FORMATS[name].width), cache, torch.tensor([3]), **options)
    assert (mla_cache_gather(cache, torch.tensor([3]), **options) == 0).all()


@pytest.mark.parametrize("arch", ["sm80", "sm89", "sm90"])
def test_fp8_saturates_and_rounds_to_nearest(backend, arch):
    cache, slot = torch.zeros(1, 1, 5).to(FP8), torch.tensor([0])
    with running_on(backend, arch=arch):
        mla_cache_append(torch.tensor([[500, -3e38, 0.975, 0, 0.5313]]), cache, slot, kv_scale=0.5)
        assert mla_cache_gather(cache, slot, kv_scale=torch.tensor(2.0)).tolist() == [[896, -896, 4, 0, 2.25]]


@each_shape
@pytest.mark.parametrize("arch", ["sm80", "sm90"])
def test_an_infinity_stays_no_number_and_harms_no_other_value(backend, arch, shape):
    (cache, options), slot = cache_and_options(shape), torch.tensor([3])
    row = shape.rows(Sampler(DEVICE), 1).fill_(2.25 if shape.packing else 2.4)
    row[0, [0, 200, -1]] = row.new_tensor([math.inf, -math.inf, math.inf])
    with running_on(backend, arch=arch):
        mla_cache_append(row, cache, slot, **options)
        got = mla_cache_gather(cache, slot, **options)
    assert torch.equal(got.isfinite(), row.isfinite()) and torch.equal(got[row.isfinite()], row[row.isfinite()])


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_packing_rounds_no_value_out_of_fp16(name, dtype):
    shape = CacheWorkload(packing=FORMATS[name], tokens=4, dtype=dtype)
    inputs = shape.append("").inputs(Sampler(DEVICE))
    inputs["kv"][:, [7, -1]] = torch.tensor([[63500], [-65504], [61000], [70000]]).to(dtype)
    assert shape.append("").verify(inputs, mla_cache_append(**inputs)) == 0
    got = mla_cache_gather(inputs["kv_cache"], inputs["slots"], cache_format=name, dtype=torch.float16)
    assert got[:3, [7, -1]].tolist() == [[61440, 63488], [-61440, -65280], [61440, 60928]]


def test_a_reader_takes_any_scale():
    scales, slot = torch.tensor([0.3, 1, 2, 5]), torch.tensor([0])
    token = torch.cat([raw(torch.ones(512).to(FP8)), raw(scales), raw(torch.zeros(64).bfloat16())])
    got = mla_cache_gather(token[None, None], slot, cache_format="dsv32", dtype=torch.float32)
    assert torch.equal(got[0, :512], scales.repeat_interleave(128))

    exponents = torch.tensor([0, 1, 126, 127, 128, 254, 255, 0], dtype=torch.uint8)
    token = torch.cat([raw(torch.ones(448).to(FP8)), raw(torch.zeros(64).bfloat16()), exponents])
    *finite, last = mla_cache_gather(token[None, None], slot, cache_format="dsv4", dtype=torch.float32)[0, :448:64]
    assert finite == [2.0**x for x in (-127, -126, -1, 0, 1, 127)] and last.isnan()


@pytest.mark.parametrize("dtype", [torch.int8, FP8])
def test_packed_bytes_may_have_another_dtype(dtype):
    shape = CacheWorkload(packing=FORMATS["dsv32"], stored=dtype, tokens=3)
    assert shape.append("").run(DEVICE) == shape.gather("").run(DEVICE) == 0


def test_a_new_format_needs_its_description_alone(monkeypatch):
    no_rope = Format(name="new", codes=512, group=32, tail=0, exponent_scales=True, scale_bytes=16, split_by_page=True)
    monkeypatch.setitem(FORMATS, "new", no_rope)
    shape = CacheWorkload(packing=no_rope, hostile=True)
    assert shape.append("").run(DEVICE) == shape.gather("").run(DEVICE) == 0


@pytest.mark.parametrize("change", [{"group": 100}, {"scale_bytes": 12}], ids=str)
def test_a_format_with_no_place_for_each_scale_is_refused(change):
    with pytest.raises(ValueError, match="dsv32's group must divide its codes, and scale_bytes hold"):
        dataclasses.replace(FORMATS["dsv32"], **change)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_every_tactic(backend):
    shape = CacheWorkload(packing=FORMATS["dsv4"], hostile=True)
    sizes = {"tokens": 21, "width": 512, "pages": 7, "page_size": 5, "packing": shape.packing}
    problem = api.CacheProblem(dtype=shape.dtype, cache_dtype=torch.uint8, device=TARGETS["sm90"], **sizes)
    for tactic in row_tactics(problem)[1:]:
        with running_on(backend, tactic):
            assert shape.append("").run(DEVICE) == shape.gather("").run(DEVICE) == 0


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cache_format": None}, ValueError, "cache_format must name its format: 'dsv32' .656.*'dsv4' .584"),
        ({"cache_format": "dsv3"}, ValueError, "cache_format must be None or one of 'dsv32'"),
        ({"cache_format": "dsv4"}, ValueError, r"kv_cache must have shape \[pages, page_size, 584\]"),
        ({"kv": torch.ones(2, 512)}, ValueError, "kv must have shape .* d_qk = 576 as in cache_format 'dsv32'"),
        ({"kv": torch.ones(2, 576).to(FP8)}, TypeError, "kv must be bfloat16"),
        ({"slots": torch.zeros(2)}, TypeError, "slots must be int32 or int64"),
        ({"slots": torch.zeros(3).int()}, ValueError, "slots must have shape"),
        ({"kv_cache": torch.ones(1, 2, 576).to(FP8), "cache_format": None}, ValueError, "kv_scale is required"),
        ({"kv_cache": torch.ones(1, 2, 656)}, TypeError, "kv_cache must be uint8"),
    ],
)
def test_a_bad_call_is_named_and_writes_nothing(changes, error, message):
    cache = unused(1, 2, 656)
    inputs = {"kv": torch.ones(2, 576), "kv_cache": cache, "slots": torch.arange(2), "cache_format": "dsv32"}
    with pytest.raises(error, match=message):
        mla_cache_append(**inputs | {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in changes.items()})
    assert (cache == 255).all()


def test_other_bad_calls(monkeypatch):
    slot = torch.tensor([2])
    with pytest.raises(ValueError, match=r"index_cache must have shape \[pages, page_size, 132\]"):
        dsa_cache_append(torch.ones(1, 128), unused(1, 2, 128), slot)
    with pytest.raises(ValueError, match="each page of index_cache must be contiguous"):
        dsa_cache_append(torch.ones(1, 128), unused(1, 4, 132)[:, ::2], slot)
    with pytest.raises(TypeError, match="dtype must be bfloat16 or float16 or float32, got int32"):
        mla_cache_gather(torch.ones(1, 2, 8), slot, dtype=torch.int32)
    monkeypatch.setenv("TOPKERN_DEBUG", "1")
    with pytest.raises(ValueError, match=r"slots\[0\] must be -1 or below 2, got 2"):
        mla_cache_gather(torch.ones(1, 2, 8), slot)


random_shapes = st.builds(
    CacheWorkload,
    tokens=st.integers(1, 40),
    width=st.integers(1, 600),
    pages=st.integers(1, 5),
    page_size=st.sampled_from([1, 5, 16]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    hostile=st.booleans(),
    page_padding=st.sampled_from([0, 3, 64]),
    index_dtype=st.sampled_from([torch.int32, torch.int64]),
)


@given(shape=random_shapes, kind=st.sampled_from(list(SHAPES.values())), seed=st.integers(0, 99))
def test_random_appends_and_gathers_match_the_reference(shape, kind, seed):
    shape = replace(shape, packing=kind.packing, stored=kind.stored)
    assert shape.append("").run(DEVICE, seed=seed) == shape.gather("").run(DEVICE, seed=seed) == 0


@given(shape=random_shapes, packed=st.booleans(), d=st.integers(1, 160), seed=st.integers(0, 99))
def test_random_index_appends_and_gathers_match_the_reference(shape, packed, d, seed):
    shape = replace(shape, width=d, packing=index_format(d) if packed else None, indexer=True)
    assert shape.append("").run(DEVICE, seed=seed) == shape.gather("").run(DEVICE, seed=seed) == 0
