import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.backends import DEVICE, backend_fixture, same_bits
from topkern import batch_invariant, merge_attention
from topkern._ops.merge import reference
from topkern._testing.case import Sampler, verify_attention

backend = backend_fixture("torch", "cpu", "triton")


def test_parts_are_weighted_by_their_natural_log_sums():
    out, lse = merge_attention(torch.tensor([[0.0], [10.0]]), torch.tensor([math.log(2), math.log(8)]))
    assert out.item() == pytest.approx(8)
    assert lse.item() == pytest.approx(math.log(10))


def test_the_lowest_finite_lse_is_not_an_empty_part():
    lowest = torch.finfo(torch.float32).min
    out, lse = merge_attention(torch.tensor([[1.0], [3.0]]), torch.tensor([lowest, lowest]))
    assert (out.item(), lse.item()) == (2, lowest)


def test_empty_parts_give_an_empty_state():
    out, lse = merge_attention(torch.full((2, 4), torch.nan), torch.full((2,), -torch.inf))
    assert out.tolist() == [0, 0, 0, 0]
    assert lse.item() == -math.inf


def test_no_heads_give_empty_tensors():
    out, lse = merge_attention(torch.empty(2, 0, 8), torch.empty(2, 0))
    assert (out.shape, lse.shape) == ((0, 8), (0,))


def test_a_nan_head_harms_only_itself():
    sample = Sampler(DEVICE)
    outs, lses = sample.normal(3, 4, 8), sample.normal(3, 4)
    clean, _ = merge_attention(outs, lses)
    lses[1, 2] = torch.nan
    out, lse = merge_attention(outs, lses)
    assert out[2].isnan().all() and lse[2].isnan()
    assert same_bits(out[[0, 1, 3]], clean[[0, 1, 3]])


def test_a_head_has_the_same_bits_in_any_batch():
    sample = Sampler(DEVICE)
    outs, lses = sample.normal(5, 33, 24), sample.normal(5, 33)
    with batch_invariant():
        out, lse = merge_attention(outs, lses)
        assert same_bits(merge_attention(outs[:, 7:8], lses[:, 7:8]), (out[7:8], lse[7:8]))


@given(
    shape=st.lists(st.integers(1, 4), min_size=1, max_size=3),
    d_v=st.integers(8, 70),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    offset=st.sampled_from([0, -300, 300]),
)
def test_any_shape_matches_the_reference(shape, d_v, dtype, offset):
    sample = Sampler(DEVICE)
    outs, lses = sample.normal(*shape, 2 * d_v, dtype=dtype)[..., ::2], sample.normal(*shape, std=4) + offset
    assert verify_attention(merge_attention(outs, lses), reference.merge_attention(outs, lses), dtype) < 4e-3


def test_huge_lses_in_any_order():
    outs, lses = torch.tensor([[1.0], [60000], [3]]).half(), torch.tensor([-1e8, 1.28e8, 1e8])
    out, lse = merge_attention(outs, lses)
    assert (out.item(), lse.item()) == (60000, pytest.approx(1.28e8))
