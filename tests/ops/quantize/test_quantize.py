"""`quantize_fp8` on each back end."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.backends import DEVICE, ON_GPU, backend_fixture, running_on, same_bits
from support.vectors import load_vector
from topkern import quantize_fp8
from topkern._core.checks import FLOATS, FP8
from topkern._ops.quantize import cases, reference, torch_quantize
from topkern._testing.case import Sampler

backend = backend_fixture("torch", "cpu", "triton")


def checked(x, block=(1, 128), pow2_scales=False):
    result = quantize_fp8(x, block=block, pow2_scales=pow2_scales)
    cases.verify({"x": x, "block": block, "pow2_scales": pow2_scales}, result)
    assert result[0].shape == x.shape and result[1].shape == reference.scales(x, block).shape
    return result


@pytest.mark.vectors
def test_sglang_s_recorded_call():
    recorded = load_vector("moe_quant").tensors
    x_fp8, scales = quantize_fp8(recorded["x"])
    assert (scales / recorded["x_s"] - 1).abs().max() < 1e-6
    assert (x_fp8.float() != recorded["x_q"].float()).float().mean() < 5e-3


@pytest.mark.parametrize("arch", ["sm90", "sm89", "sm80"])
def test_every_code_and_tie_rounds_to_nearest_even(backend, arch):
    codes = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (codes[1:] + codes[:-1]) / 2
    values = torch.cat(
        [codes, ties, ties.nextafter(codes[1:]), ties.nextafter(codes[:-1]), torch.tensor([1.95, 1e-40])]
    )
    lower = torch.arange(126)
    want = torch.cat([torch.arange(127), lower + lower % 2, lower + 1, lower, torch.tensor([0x40, 0])])
    with running_on(backend, arch=arch):
        x_fp8, scale = quantize_fp8(torch.stack([values, -values]), block=None, pow2_scales=True)
    assert scale.item() == 1
    assert x_fp8.view(torch.uint8).tolist() == [want.tolist(), (want + 128).tolist()]


@pytest.mark.parametrize("pow2", [False, True])
@pytest.mark.parametrize("block", [(1, 128), (128, 128), None])
def test_zeros_come_back_as_zeros(block, pow2):
    x_fp8, scales = checked(torch.zeros(2, 128), block, pow2)
    assert not x_fp8.view(torch.uint8).any() and (scales > 0).all() and scales.reciprocal().isfinite().all()


def test_a_power_of_two_is_the_least_that_fits():
    largest = torch.tensor([448, 448.00003, 224, 1000, 3e38, 7 * 2.0**-20])
    assert checked(largest[:, None], pow2_scales=True)[1].log2().flatten().tolist() == [0, 1, -1, 2, 120, -26]


@pytest.mark.parametrize("arch", ["sm90", "sm80"])
@pytest.mark.parametrize("block", [(1, 128), (128, 128), None])
def test_a_value_that_is_not_finite_becomes_nan_and_harms_no_other(backend, arch, block):
    x = Sampler(DEVICE).normal(4, 256, dtype=torch.bfloat16)
    x[1:, 130] = 0
    with running_on(backend, arch=arch):
        clean = quantize_fp8(x, block=block)
        x[1:, 130] = torch.tensor([math.nan, math.inf, -math.inf])
        x_fp8, scales = checked(x, block)
    assert x_fp8[1:, 130].float().isnan().all()
    x_fp8[1:, 130] = 0
    assert same_bits((x_fp8, scales), clean)


@settings(max_examples=30)
@given(
    st.lists(st.integers(0, 3), max_size=2), st.integers(1, 20), st.integers(1, 150),
    st.none() | st.tuples(st.sampled_from([1, 3, 16, 2**31 - 1]), st.sampled_from([7, 32, 128, 2**31 - 1])),
    st.sampled_from(FLOATS), st.booleans(), st.randoms(use_true_random=False),
)  # fmt: skip
def test_any_shape_block_and_strides(leading, rows, cols, block, dtype, pow2, random):
    shape = [*leading, rows, cols]
    order = random.sample(range(len(shape)), len(shape))
    pool = torch.full([shape[i] + 1 for i in order], 1e4, dtype=dtype).permute(*map(order.index, range(len(shape))))
    x = pool[tuple(slice(1, None) for _ in shape)].copy_(Sampler(DEVICE).normal(*shape))
    assert same_bits(checked(x, block, pow2), quantize_fp8(x.contiguous(), block=block, pow2_scales=pow2))


@pytest.mark.parametrize(
    ("shape", "block", "scales"),
    [
        ((300,), (1, 128), (3,)),
        ((300,), (128, 128), (3,)),
        ((), None, ()),
        ((0, 5), None, ()),
        ((0, 256), (1, 128), (0, 2)),
        ((3, 0), (1, 128), (3, 0)),
        ((2, 40000), (1, 30000), (2, 2)),
        ((5, 3), (1, 1), (5, 3)),
    ],
)
def test_unusual_shapes(shape, block, scales):
    assert checked(Sampler(DEVICE).normal(*shape), block)[1].shape == scales


@pytest.mark.parametrize("block", [(1, 128), (16, 32), None])
def test_back_ends_and_piece_sizes_give_the_same_bits(block):
    x = Sampler(DEVICE).normal(3, 37, 300, dtype=torch.bfloat16)
    with running_on("torch_quantize", torch_quantize.Tactic(1100)):
        in_pieces = quantize_fp8(x, block=block)
    assert same_bits(quantize_fp8(x, block=block), in_pieces)


@pytest.mark.skipif(ON_GPU, reason="relies on memory that is never touched being free")
def test_offsets_past_32_bits():
    x = torch.empty(3, 2**30 + 16, dtype=torch.bfloat16)[:, :128].copy_(torch.tensor([[1], [2], [448]]))
    assert checked(x)[1][2].item() == 1


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (torch.zeros(2, 2, dtype=FP8), {}, TypeError, "x must be bfloat16 or float16 or float32, got float8_e4m3fn"),
        ([1.0], {}, TypeError, "x must be a tensor"),
        (torch.zeros(()), {}, ValueError, "x must have at least one dimension"),
        (torch.zeros(2, 2), {"block": 128}, TypeError, "block must be two ints or None, got 128"),
        (torch.zeros(2, 2), {"block": (None, None)}, TypeError, "block must be two ints or None"),
        (torch.zeros(2, 2), {"block": (1, 1, 128)}, ValueError, "block must be two ints or None"),
        (torch.zeros(2, 2), {"block": (1, 0)}, ValueError, r"block\[1\] must be at least 1, got 0"),
        (torch.zeros(2, 2), {"block": (1, 2.0)}, TypeError, r"block must be two ints or None, got \(1, 2.0\)"),
    ],
)
def test_bad_arguments_are_named(x, options, error, message):
    with pytest.raises(error, match=message):
        quantize_fp8(x, **options)
