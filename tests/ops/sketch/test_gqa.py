"""`sparse_gqa` on every back end."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.backends import DEVICE, assert_all, backend_fixture, same_bits
from support.garbage import garbage
from topkern import batch_invariant, sparse_gqa
from topkern._core.checks import FLOATS, FP8
from topkern._ops.quest.cases import PagedBatch
from topkern._ops.sketch import cases
from topkern._ops.sketch.decode_api import _sketch_decode
from topkern._testing.case import Sampler

backend = backend_fixture("torch", "cpu", "triton")


def base_case(heads=2, dtype=torch.float32):
    """q = 0, and two live tokens with values 1 and 3 in caches that are otherwise NaN. Out is 2 and lse is ln 2."""
    k_cache, v_cache = torch.full((2, 3, 4, 2, 16), math.nan)
    k_cache[1, 1:3], v_cache[1, 1], v_cache[1, 2] = 1, 1, 3
    return {
        "q": torch.zeros(1, heads, 16, dtype=torch.bfloat16 if dtype == FP8 else dtype), "k_cache": k_cache.to(dtype),
        "v_cache": v_cache.to(dtype), "indices": torch.tensor([[[5, -1, 12, 6, 2**32 + 5, -(2**32)]]]),
        "k_scale": 1.0, "v_scale": 1.0,
    }  # fmt: skip


def assert_state(result, out, lse):
    assert_all(result[0], out)
    assert_all(result[1], lse)


@pytest.mark.parametrize("size", [4000, 60000])
@pytest.mark.parametrize("padding", [0, 600], ids=["whole", "split"])
def test_a_huge_logit_in_fp16(size, padding):
    inputs = base_case(dtype=torch.float16) | {"indices": torch.tensor([[[5, *[-1] * padding, 6]]])}
    inputs["q"][:], inputs["k_cache"][1, 1], inputs["k_cache"][1, 2] = size, -size, size
    assert_state(sparse_gqa(**inputs, softmax_scale=0.5), 3, 8 * size**2)


def test_a_whole_step_with_a_negative_scale_chooses_the_least_products():
    k_cache, v_cache = torch.zeros(2, 8, 32, 1, 32)
    k_cache[5, 7], v_cache[5, 7] = -3, 5
    paging = cases.sketch_of(k_cache), torch.arange(8)[None], torch.tensor([256])
    assert_state(_sketch_decode(torch.ones(1, 1, 32), k_cache, v_cache, *paging, 64, -0.25), 5, 24)


@pytest.mark.parametrize(("heads", "dtype"), [*zip((2, 6, 24), FLOATS, strict=True), (40, FP8)])
def test_unused_memory_and_wild_slots_never_matter(heads, dtype):
    assert_state(sparse_gqa(**base_case(heads, dtype)), 2, math.log(2))


def test_each_kv_head_has_its_own_list_and_a_repeated_slot_counts_twice():
    out, lse = sparse_gqa(**base_case() | {"indices": torch.tensor([[[-1, -1, 6], [5, 6, 5]]])})
    assert_state((out[:, 0], lse[:, 0]), 3, 0)
    assert_state((out[:, 1], lse[:, 1]), 5 / 3, math.log(3))


@pytest.mark.parametrize("padding", [0, 2000])
def test_a_sink_scales_out_and_stays_out_of_lse(padding):
    inputs = base_case() | {"sink": torch.zeros(2)}
    inputs["indices"] = torch.nn.functional.pad(inputs["indices"], (padding, 0), value=-1)
    assert_state(sparse_gqa(**inputs), 4 / 3, math.log(2))


@pytest.mark.parametrize("empty", ["padding", "list", "cache"])
def test_a_query_with_no_key_gets_an_empty_state(empty):
    inputs = base_case() | {"sink": torch.tensor([0, -math.inf]), "out": torch.full((1, 2, 16), math.nan)}
    inputs |= {
        "padding": {"indices": torch.full((1, 2, 700), -1)},
        "list": {"indices": inputs["indices"][..., :0]},
        "cache": {name: inputs[name][:0] for name in ("k_cache", "v_cache")},
    }[empty]
    out, lse = sparse_gqa(**inputs)
    assert out is inputs["out"] and not out.any() and (lse == -math.inf).all()


def test_descales_count_only_beside_fp8_and_in_any_form():
    inputs = base_case(2, FP8) | {"q": torch.ones(1, 2, 16, dtype=torch.bfloat16), "k_scale": 0.5, "v_scale": 3.0}
    assert_state(result := sparse_gqa(**inputs), 6, 2 + math.log(2))
    assert same_bits(result, sparse_gqa(**inputs | {"k_scale": torch.tensor(0.5), "v_scale": torch.tensor([3.0])}))
    assert_state(sparse_gqa(**base_case() | {"v_scale": 3.0}), 2, math.log(2))


def test_windows_of_a_prefill_equal_pytorch_s_attention():
    sample, tokens, window = Sampler(DEVICE), 12, 5
    q, (k, v) = sample.normal(tokens, 4, 24), sample.normal(2, tokens, 2, 24)
    slots = torch.arange(tokens)[:, None] - torch.arange(window)
    mask = torch.ones(tokens, tokens, dtype=torch.bool).tril().triu(1 - window)
    by_head = (x.transpose(0, 1) for x in (q, k, v))
    want = torch.nn.functional.scaled_dot_product_attention(*by_head, mask, enable_gqa=True).transpose(0, 1)
    torch.testing.assert_close(sparse_gqa(q, k.view(4, 3, 2, 24), v.view(4, 3, 2, 24), slots[:, None])[0], want)


def test_a_query_s_bits_are_independent_of_its_batch():
    inputs = cases.gqa("", PagedBatch([90, 400, 250]), 300).inputs(Sampler(DEVICE))
    with batch_invariant():
        out, lse = sparse_gqa(**inputs)
        assert same_bits(
            (out[2:], lse[2:]), sparse_gqa(**inputs | {name: inputs[name][2:] for name in ("q", "indices")})
        )


@given(st.data(), st.sampled_from([torch.int32, torch.int64]), st.sampled_from([1, 2]))
def test_garbage_slots(data, dtype, lists):
    sample = Sampler(DEVICE)
    inputs = {"q": sample.normal(2, 6, 40), "k_cache": sample.normal(3, 5, 2, 40), "v_cache": sample.normal(3, 5, 2, 9)}
    inputs["indices"] = garbage(data.draw, dtype, 15, 2, lists, 7)
    assert cases.verify_gqa(inputs, sparse_gqa(**inputs)) < 2e-5
