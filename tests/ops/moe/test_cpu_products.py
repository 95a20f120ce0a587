"""The CPU's products, in each shape of vector unit: every tile, and the values that integers could not hold."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.backends import running_on, same_bits
from topkern import batch_invariant, fp8_linear, fused_moe
from topkern._core.checks import FP8
from topkern._core.launch import cdiv
from topkern._core.memo import Memo
from topkern._core.settings import override
from topkern._ops.moe import api, cases, reference
from topkern._ops.moe.cases import BF16, FP16, FP32, LIMITS, Layer, Linear, judge
from topkern._testing.case import Sampler, worst_row_error
from topkern._vector import scratch

few_and_many = pytest.mark.parametrize("tokens", [1, 3, 9])


@pytest.fixture(params=["host", "avx2", "avx512", "zen512", "neon"], autouse=True)
def unit(request):
    with running_on("cpu", arch=request.param):
        yield


on_the_host = pytest.mark.parametrize("unit", ["host"], indirect=True)


def made(tokens, n=64, k=256, x_dtype=BF16, w_dtype=FP8):
    return Linear((tokens,), n, k, x_dtype, w_dtype=w_dtype).inputs(Sampler("cpu"))


def assert_only_rounded(inputs):
    """Each token is about as near as the rounding of the result allows."""
    want = reference.fp8_linear(**inputs)
    least = worst_row_error(want.to(inputs["x"].dtype), want)
    assert worst_row_error(fp8_linear(**inputs), want) < 1.15 * least + 1e-6


@pytest.mark.parametrize(("x_dtype", "w_dtype"), [(BF16, FP8), (FP32, FP8), (FP32, BF16), (FP16, FP16), (FP32, FP32)])
def test_every_size_of_tile(x_dtype, w_dtype):
    for tokens in range(1, 14):
        assert_only_rounded(inputs := made(tokens, 150, 300, x_dtype, w_dtype))
        with batch_invariant():
            assert same_bits(fp8_linear(**inputs)[-1:], fp8_linear(**inputs | {"x": inputs["x"][-1:]}))


@few_and_many
def test_every_code_in_every_column_is_read_exactly(tokens):
    codes = (torch.arange(256)[:, None] + torch.arange(256)).to(torch.uint8)
    w = codes.masked_fill(codes & 0x7F == 0x7F, 0).view(FP8)
    got = [fp8_linear(x, w, torch.ones(2, 2)) for x in torch.eye(256, dtype=BF16)[: 16 * tokens].split(tokens)]
    assert torch.equal(torch.cat(got), w.to(BF16).T[: 16 * tokens])


@few_and_many
def test_a_nan_weight_harms_only_its_row(tokens):
    inputs = made(tokens, n=200, k=300)
    inputs["w"].view(torch.uint8)[[3, 70, 199], [0, 299, 131]] = torch.tensor([0x7F, 0xFF, 0xFF], dtype=torch.uint8)
    got, want = fp8_linear(**inputs), reference.fp8_linear(**inputs)
    assert got.isnan().sum() == 3 * tokens and torch.equal(got.isnan(), want.isnan())
    judge(got.nan_to_num(), want.nan_to_num(), LIMITS[BF16])


@pytest.mark.parametrize("tokens", [1, 4])
def test_streams_cross_blocks_of_rows_with_scales_of_their_own(tokens):
    inputs = made(tokens, n=1190, k=300)
    inputs["w_scale"] *= 4.0 ** torch.arange(10)[:, None]
    inputs["w"].view(torch.uint8)[1000, 7] = 0x7F
    got, want = fp8_linear(**inputs), reference.fp8_linear(**inputs)
    assert got.isnan().sum() == tokens and got[:, 1000].isnan().all()
    for a, b in zip(got.nan_to_num().split(128, 1), want.nan_to_num().split(128, 1), strict=True):
        assert worst_row_error(a, b) < 2.5e-3


@few_and_many
def test_small_codes_keep_their_digits(tokens):
    inputs = made(tokens) | {"w": (torch.randn(64, 256) * 0.02).to(FP8)}
    assert_only_rounded(inputs)
    inputs["w"].view(torch.uint8)[:, 5], inputs["x"][:, 5] = 0x7E, 0
    assert_only_rounded(inputs)


@few_and_many
@pytest.mark.parametrize("outlier", [30, 1e3, 1e6])
def test_an_outlier_that_meets_no_weight_hides_nothing(tokens, outlier):
    inputs = made(tokens)
    inputs["w"].view(torch.uint8)[:, 5], inputs["x"][::2, 5] = 0, outlier
    assert worst_row_error(fp8_linear(**inputs), reference.fp8_linear(**inputs)) < 2.5e-3


@on_the_host
@pytest.mark.parametrize(("code", "limit"), [(0x70, 10.0), (0xF0, None)], ids=["clamped", "shut"])
def test_rows_that_the_activation_flattens_hide_nothing(code, limit):
    inputs = Layer(9, 1, 256, 128, top_k=1).inputs(Sampler("cpu")) | {"swiglu_limit": limit}
    inputs["w13"].view(torch.uint8)[..., 5], inputs["x"][:, 5] = code, 1e6
    inputs["w13"].view(torch.uint8)[:, ::4, 5] = 0
    assert worst_row_error(fused_moe(**inputs), reference.fused_moe(**inputs)) < 2.5e-3


@pytest.mark.parametrize("outlier", [30, 100, 200])
@pytest.mark.parametrize("largest_weight", [4, 15, 20, 50, 120])
def test_outliers_that_meet_small_weights_beside_a_large_one(outlier, largest_weight):
    """As in trained layers, where a channel's weights make up for its size. One weight sets the block's scale."""
    torch.manual_seed(0)
    x, w = torch.randn(9, 128), torch.randn(64, 128).clamp(-4, 4)
    x[:, 5], w[:, 5] = outlier, w[:, 5] / outlier
    x[:, 9], w[7, 9] = x[:, 9] / largest_weight, largest_weight
    inputs = x.to(BF16), (w * (448 / largest_weight)).to(FP8), torch.ones(1, 1)
    assert worst_row_error(fp8_linear(*inputs), reference.fp8_linear(*inputs)) < 6e-3


@pytest.mark.parametrize("small", [1e-2, 1e-3, 1e-5])
def test_many_large_values_that_meet_no_weight_hide_nothing(small):
    inputs = made(9, k=1024)
    inputs["w"].view(torch.uint8).view(64, -1, 4)[:32, :, :2] = 0
    inputs["x"].view(9, -1, 4)[::2, :, 2:] *= small
    got, want = fp8_linear(**inputs), reference.fp8_linear(**inputs)
    assert worst_row_error(got[:, :32], want[:, :32]) < 4e-3


@pytest.mark.parametrize("small", [1e-4, 3e-4, 1e-3])
def test_equal_values_do_not_all_round_one_way(small):
    torch.manual_seed(0)
    x, w = torch.ones(9, 7168), torch.randn(64, 7168).sign() * 448
    x[:, 1::2], w[:, 1::2] = small, 448
    inputs = x.to(BF16), w.to(FP8), torch.ones(1, 56)
    assert worst_row_error(fp8_linear(*inputs), reference.fp8_linear(*inputs)) < 2.5e-3


@few_and_many
@pytest.mark.parametrize(("size", "scale"), [(1e30, 1e-3), (1e-30, 1), (1e-20, 1e25), (1e25, 1e-25), (1e10, 1e20)])
def test_the_whole_range_of_floats(tokens, size, scale):
    inputs = made(tokens)
    assert_only_rounded(inputs | {"x": inputs["x"] * size, "w_scale": inputs["w_scale"] * scale})


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_do_not_overflow(sign):
    x, w = torch.full((9, 256), sign, dtype=BF16), torch.full((64, 256), 448.0).to(FP8)
    assert (fp8_linear(x, w, torch.ones(1, 2)) == sign * 448 * 256).all()


@few_and_many
def test_flushing_subnormals_in_the_caller_changes_nothing(tokens):
    inputs = made(tokens) | {"w": (torch.randn(64, 256) * 0.01).to(FP8)}
    want = fp8_linear(**inputs)
    try:
        torch.set_flush_denormal(True)
        got = fp8_linear(**inputs)
    finally:
        torch.set_flush_denormal(False)
    assert same_bits(got, want)


def test_a_bad_token_among_many_harms_only_itself():
    inputs = Layer(tokens=20, experts=2, hidden=256, inter=128, top_k=2).inputs(Sampler("cpu"))
    want = fused_moe(**inputs)
    inputs["x"][0, 5], inputs["x"][1, 200] = torch.nan, 1e9
    got = fused_moe(**inputs)
    assert got[0].isnan().all() and same_bits(got[2:], want[2:])


@on_the_host
def test_chunks_and_busy_experts_are_right_and_scratch_stops_growing(monkeypatch):
    sizes, guarded = [], scratch.ScratchLayout

    def noted(pieces):
        sizes.append(sum(piece.nbytes for piece in pieces if not piece.each_thread))
        assert sum(piece.nbytes for piece in pieces if piece.each_thread) <= 160 * 1024 + 16 * 256
        return guarded(pieces)

    monkeypatch.setattr(scratch, "ScratchLayout", noted)
    monkeypatch.setattr(api.FUSED_MOE, "plans", Memo())
    for tokens in (2048, 4096 + 300):
        layer = Layer(tokens, experts=3, hidden=256, inter=128, top_k=2)
        assert layer.named("").run("cpu") < LIMITS[BF16][0]
    assert sizes[0] == max(sizes) <= 2048 * 2 * (4 * 256 + 6.1 * 128 + 256) + 8 * 3 + 1024


@settings(max_examples=20)
@given(data=st.data(), seed=st.integers(0, 99))
def test_random_layers_with_garbage_ids(data, seed):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    x_dtype, w_dtype = pick((BF16, FP8), (FP8, FP8), (FP32, FP8), (BF16, BF16))
    tokens, hidden, inter = (data.draw(st.integers(low, high)) for low, high in ((1, 20), (40, 300), (20, 200)))
    layer = Layer(tokens, pick(1, 3), hidden, inter, pick(1, 4), x_dtype=x_dtype, w_dtype=w_dtype, hostile=True)
    if pick(False, True):
        layer = replace(layer, hidden=cdiv(hidden, 16) * 16, inter=cdiv(inter, 16) * 16, shuffled=True, up_first=True)
    inputs, widest = layer.inputs(Sampler("cpu", seed)), torch.iinfo(index_dtype := pick(torch.int32, torch.int64))
    ids = inputs["topk_ids"].to(index_dtype)
    ids.view(-1)[1::3] = pick(widest.min, widest.min + 1, widest.max, widest.max // 2 + 3, -1)
    with override(batch_invariant=pick(False, True)):
        got = cases.fused_moe(**inputs | {"topk_ids": ids})
    judge(got, reference.fused_moe(**inputs | {"topk_ids": ids}), LIMITS[got.dtype])
