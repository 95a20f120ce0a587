"""The executor computes as a GPU does, and refuses what a GPU would."""

import math

import pytest
import torch

pytest.importorskip("triton", reason="needs Triton")

import triton
import triton.language as tl

from support.backends import executor_only
from support.executor import Executor, Finding, executing
from support.vectors import load_vector
from topkern._core.checks import FP8
from topkern._testing.targets import TARGETS

pytestmark = executor_only


@pytest.fixture(autouse=True)
def _on_hopper():
    with executing(Executor(TARGETS["sm90"])):
        yield


@triton.jit
def _product(a_ptr, b_ptr, out_ptr, depth):
    rows, columns, step = tl.arange(0, 64)[:, None], tl.arange(0, 256)[None, :], tl.arange(0, 64)
    total = tl.zeros([64, 256], tl.float32)
    for k in range(0, depth, 64):
        a = tl.load(a_ptr + rows * depth + k + step[None, :])
        total = tl.dot(a, tl.load(b_ptr + columns * depth + k + step[:, None]), total)
    tl.store(out_ptr + rows * 256 + columns, total)


def product(a, b):
    """a @ b.T for 64 and 256 rows, in one accumulator."""
    out = torch.empty(64, 256)
    _product[(1,)](a.contiguous(), b.contiguous(), out, a.shape[1])
    return out


def test_the_fp8_accumulator_reproduces_logits_recorded_on_a_gpu():
    tensors, facts = load_vector("attn_prefill_q8kv8_h64")
    t = {name: x.cpu() for name, x in tensors.items()}
    scale = facts["args"]["sm_scale"] * t["q_scale"].item() * t["kv_scale"].item()
    for q, indices, recorded in zip(t["q"], t["indices"][:, 0], t["max_logits"], strict=True):
        keys = t["kv"].float()[indices, 0]
        logits, exact = product(q, keys.to(FP8)) * scale, q.float() @ keys.T * scale
        in_order = logits.argmax(1) // 64 % 2 == 0  # for odd blocks of keys the peer takes the columns in another order
        assert in_order.sum() > 20
        assert (logits.amax(1) - recorded)[in_order].abs().max() < 1e-5
        assert (exact.amax(1) - recorded)[in_order].abs().max() > 1e-3


def test_a_long_fp8_sum_stalls():
    ones = torch.ones(256, 20480).to(FP8)
    assert (product(ones[:64], ones) == 16384).all()


@triton.jit
def _copy(x_ptr, out_ptr, shift, N: tl.constexpr, ASSEMBLY: tl.constexpr = None):
    x = tl.load(x_ptr + tl.arange(0, N) + shift)
    if ASSEMBLY is not None:
        x = tl.inline_asm_elementwise(ASSEMBLY, "=r,r", [x], x.dtype, True, 1)
    tl.store(out_ptr + tl.arange(0, N), x)


def converted(x, dtype, assembly=None):
    out = torch.empty(len(x), dtype=dtype)
    _copy[(1,)](x, out, 0, len(x), assembly)
    return out.double()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, FP8])
def test_floats_narrow_to_nearest_even(dtype):
    x = torch.randn(1024, generator=torch.Generator().manual_seed(0)) * 4
    assert torch.equal(converted(x, dtype), x.to(dtype).double())
    assert torch.equal(converted(x.to(dtype), torch.float32), x.to(dtype).double())


def test_e4m3_and_float_to_int_saturate_and_integers_wrap():
    assert converted(torch.tensor([1e4, -math.inf]), FP8).tolist() == [448, -448]
    floats = torch.tensor([3e9, -math.inf, math.nan, -1.9])
    assert converted(floats, torch.int32).tolist() == [2**31 - 1, -(2**31), 0, -1]
    assert converted(torch.tensor([200, -129]), torch.int8).tolist() == [-56, 127]


def test_inline_assembly_runs_and_an_unknown_opcode_raises():
    x = torch.tensor([8.0, 1e-40])
    assert converted(x, x.dtype, "lg2.approx.ftz.f32 $0, $1; neg.f32 $0, $0;").tolist() == [-3, math.inf]
    with pytest.raises(NotImplementedError, match=r"does not know sin\.approx\.f32"):
        converted(x, x.dtype, "sin.approx.f32 $0, $1;")


@pytest.mark.parametrize("shift", [-1, 2])
def test_an_access_beyond_a_view_is_a_fault_though_its_storage_goes_on(shift):
    with pytest.raises(Finding, match="outside every tensor argument"):
        _copy[(1,)](torch.zeros(8)[2:4], torch.zeros(2), shift, 2)


def test_a_grid_that_cuda_refuses_is_a_fault():
    with pytest.raises(Finding, match="cannot launch"):
        _copy[(1, 65536)](torch.zeros(2), torch.zeros(2), 0, 2)


def test_blocks_that_write_where_others_read_race():
    x = torch.arange(4.0)
    with pytest.raises(Finding, match="race between blocks"):
        _copy[(2,)](x, x, 1, 2)
