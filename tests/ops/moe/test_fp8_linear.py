"""`fp8_linear` in PyTorch, on a CPU, and in each of its three Triton products."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.backends import DEVICE, IN_EXECUTOR, ON_GPU, backend_fixture, running_on, same_bits
from topkern import batch_invariant, explain, fp8_linear
from topkern._core.checks import FP8
from topkern._core.memo import Memo
from topkern._core.settings import current
from topkern._ops.moe import api, operands, reference
from topkern._ops.moe.cases import BF16, FP16, FP32, LIMITS, LINEAR_LIMITS, Linear, judge
from topkern._ops.moe.formats import E8M0
from topkern._testing.case import Sampler

backend = backend_fixture("torch", "cpu", "triton")

# Triton compiles for seconds for each of these, so by default they are only interpreted.
slow_to_compile = pytest.mark.slow if IN_EXECUTOR else lambda test: test
each_product = pytest.mark.parametrize("tokens", [1, 5, 65])


def made(*leading, n=128, k=256, bias=True):
    return Linear(leading, n, k, bias=bias).inputs(Sampler(DEVICE))


def every_other(x):
    pool = torch.full([2 * size + 16 for size in x.shape], torch.nan).to(x.dtype)
    return pool[tuple(slice(1, 2 * size + 1, 2) for size in x.shape)].copy_(x)


@each_product
def test_any_block_scale_is_read_and_zeros_stay_zeros(tokens):
    x, scale = torch.zeros(tokens, 128, dtype=BF16), torch.tensor([[0.3], [1], [2], [5]])
    x[0, 0] = 1
    got = fp8_linear(x, torch.ones(512, 128).to(FP8), scale)
    assert same_bits(got[0], scale.flatten().repeat_interleave(128).to(BF16)) and not got[1:].any()


@each_product
def test_x_rounds_to_nearest_where_it_is_quantised(tokens, backend):
    x, w = torch.tensor([[448, 1.953125] + [0] * 6] * tokens, dtype=FP16), torch.eye(8).to(FP8)
    quantised = backend == "triton" and tokens > 1 and current().device.reads_fp8
    assert fp8_linear(x, w, torch.ones(1, 1))[-1, :2].tolist() == [448, 2 if quantised else 1.953125]


@pytest.mark.skipif(ON_GPU, reason="poses as another GPU")
@each_product
def test_without_fp8_hardware_every_code_is_decoded_and_x_is_exact(tokens, backend):
    w, x = torch.zeros(256, 8, dtype=torch.uint8), torch.eye(8, dtype=BF16)[:1].repeat(tokens, 1)
    w[:, 0] = torch.arange(256)
    inputs = made(tokens)
    with running_on(backend, arch="sm80"):
        got = fp8_linear(x, w.view(FP8), torch.ones(2, 1))
        judge(fp8_linear(**inputs), reference.fp8_linear(**inputs), LIMITS[BF16])
    torch.testing.assert_close(got[-1].float(), w.view(FP8)[:, 0].float(), rtol=0, atol=0, equal_nan=True)


@each_product
def test_strided_arguments_give_the_same_bits(tokens):
    inputs = made(tokens)
    want = fp8_linear(**inputs)
    strided = {name: every_other(x) for name, x in inputs.items()}
    strided["w"] = torch.full((128, 2, 256), torch.nan).to(FP8)[:, 1].copy_(inputs["w"])
    assert same_bits(fp8_linear(**strided, out=every_other(want * 0)), want)


def test_leading_dimensions_that_do_not_flatten():
    inputs = made(2, 3)
    want = fp8_linear(**inputs)
    x, out = (y.transpose(0, 1).contiguous().transpose(0, 1) for y in (inputs["x"], want * torch.nan))
    assert fp8_linear(**inputs | {"x": x}, out=out) is out and same_bits(out, want)


@pytest.mark.parametrize(("tokens", "n", "k"), [(0, 8, 8), (3, 0, 8), (3, 8, 0)])
def test_an_empty_dimension(tokens, n, k):
    inputs = made(2, tokens, n=n, k=k)
    assert same_bits(fp8_linear(**inputs), inputs.pop("bias").expand(2, tokens, n))
    assert not fp8_linear(**inputs, out=torch.full((2, tokens, n), torch.nan, dtype=BF16)).any()


@each_product
def test_offsets_beyond_32_bits(tokens):
    memory = torch.empty(2**32 + 2**20, dtype=torch.uint8)  # on a CPU, only what is touched is real

    def far(x, start):
        stride = -(-(2**31) // max(len(x) - 1, 1) // 16) * 16
        return memory[start:].view(x.dtype).as_strided(x.shape, (stride, 1)).copy_(x)

    inputs = made(tokens, n=8, k=128)
    want = fp8_linear(**inputs)
    inputs |= {"x": far(inputs["x"], 0), "w": far(inputs["w"], 2**16)}
    assert same_bits(fp8_linear(**inputs, out=far(want * 0, 2**17)), want)


@each_product
@pytest.mark.parametrize("scale_dtype", [FP32, BF16, E8M0])
@slow_to_compile
def test_an_fp8_x_and_narrow_scales_add_no_error(tokens, scale_dtype):
    inputs = Linear((1, tokens), 136, 264, FP8, bias=True, scale_dtype=scale_dtype).inputs(Sampler(DEVICE))
    got = fp8_linear(**inputs)
    assert got.dtype == BF16 and judge(got, reference.fp8_linear(**inputs), LIMITS[BF16]) > 0


@slow_to_compile
def test_the_least_and_the_last_exponent():
    x, scale = torch.full((1, 8), 2.0**100), torch.tensor([[0], [255]], dtype=torch.uint8).view(E8M0)
    got = fp8_linear(x, torch.ones(256, 8).to(FP8), scale)[0]
    assert (got[:128] == 2.0**-24).all() and got[128:].isnan().all()


def test_an_fp8_x_needs_its_scale():
    inputs = Linear((2, 3), 8, 200, FP8).inputs(Sampler(DEVICE))
    for wrong in (None, inputs["x_scale"][0]):
        with pytest.raises(ValueError, match="x_scale"):
            fp8_linear(**inputs | {"x_scale": wrong})


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("tokens", [5, 65])
def test_a_bad_row_harms_only_itself(tokens, bad):
    inputs = made(tokens)
    want = fp8_linear(**inputs)
    inputs["x"][0, 200] = bad
    got = fp8_linear(**inputs)
    assert not got[0].isfinite().any() and same_bits(got[1:], want[1:])


def test_batch_invariant_bits_do_not_depend_on_the_token_count_or_the_chunks(monkeypatch):
    inputs = made(70)
    with batch_invariant():
        together = fp8_linear(**inputs)
        for rows in (slice(69, 70), slice(3, 9)):
            assert same_bits(fp8_linear(**inputs | {"x": inputs["x"][rows]}), together[rows])
        monkeypatch.setattr(operands, "CHUNK_TOKENS", 48)
        monkeypatch.setattr(api.FP8_LINEAR, "plans", Memo())
        assert same_bits(fp8_linear(**inputs), together)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_the_product_follows_the_token_count():
    products = [explain(fp8_linear, **made(tokens)).tactic["product"] for tokens in (1, 2, 64, 65)]
    assert products == ["vector", "few", "few", "grouped"]


@settings(max_examples=15)
@given(
    leading=st.sampled_from([(), (2,), (2, 9), (70,)]),
    n=st.integers(100, 300),
    k=st.integers(1, 400),
    x_dtype=st.sampled_from([BF16, FP16, FP32]),
    bias=st.booleans(),
    seed=st.integers(0, 99),
)
def test_random_products_match_the_reference(leading, n, k, x_dtype, bias, seed):
    assert Linear(leading, n, k, x_dtype, bias).named("").run(DEVICE, seed=seed) < LINEAR_LIMITS[FP8][0]
