import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from core.toy import TOY, toy

from topkern._core.backends import TORCH, TRITON
from topkern._core.memo import Memo
from topkern._core.shield import shielded

pytestmark = pytest.mark.usefixtures("kernels")
X = torch.ones(2, 4)


def test_a_plan_serves_other_tensors_laid_out_alike(kernels):
    results = [toy(torch.full((2, 4), value)) for value in (1.0, 2.0)]
    assert [result[0, 0].item() for result in results] == [1, 2]
    assert len(kernels.torch.prepared) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"x": torch.ones(3, 4)},
        {"x": X.half()},
        {"x": torch.ones(4, 2).T},
        {"x": torch.ones(9)[1:].view(2, 4)},
        {"bias": X[0]},
        {"scale": 0.5},
        {"gain": 2.0},
        {"shift": 2},
        {"kind": "a"},
        {"out": torch.empty(2, 4)},
    ],
    ids=["shape", "dtype", "strides", "alignment", "optional", "scale", "float", "int", "str", "out"],
)
def test_anything_that_a_kernel_may_bake_in_makes_a_new_plan(kernels, change):
    for _ in range(2):
        toy(X), toy(**{"x": X, **change})
    assert len(kernels.torch.prepared) == 2


@pytest.mark.parametrize("name", ["scale", "decay"])
def test_a_number_that_kernels_read_at_each_call_needs_one_plan_for_each_sign_and_type(kernels, name):
    values = [0.5, 3.0, np.float32(1.5), np.float32(7), -2.0, -0.25]
    assert [toy(X, **{name: value})[0, 0].item() for value in values] == values
    assert len(kernels.torch.prepared) == 3
    for value in (float("inf"), float("nan"), -1e39):
        with pytest.raises(ValueError, match=f"^{name} must be finite"):
            toy(X, **{name: value})


def test_a_kernel_learns_which_matrices_are_not_aligned(kernels):
    toy(X), toy(torch.ones(2, 5)[:, :4]), toy(X, out=torch.ones(9)[1:].view(2, 4))
    assert [problem.unaligned for problem, _ in kernels.torch.prepared] == [(), ("x",), ("out",)]


def test_plans_are_bounded_in_number_and_one_in_use_stays(kernels, monkeypatch):
    monkeypatch.setattr(TOY, "plans", Memo(4))
    for shift in range(11):
        assert toy(X, X[0], shift=shift)[0, 0] == 1 + shift and toy(X)[0, 0] == 1
        assert len(TOY.plans) == min(shift + 2, 4)
    assert len(kernels.torch.prepared) == 11 + 1


def test_a_plan_keeps_no_tensor(kernels):
    x = torch.ones(2, 4)
    references = [weakref.ref(x), weakref.ref(toy(x, scale=x[0, 0]))]
    kernels.torch.runs.clear()
    del x
    gc.collect()
    assert len(TOY.plans) == 1 and [reference() for reference in references] == [None, None]


def test_threads_share_plans_but_not_results(monkeypatch):
    monkeypatch.setattr(TOY, "plans", Memo(3))
    with ThreadPoolExecutor(4) as threads:
        sums = threads.map(lambda i: toy(torch.full((1 + i % 5, 4), float(i))).sum().item(), range(200))
    assert list(sums) == [4 * i * (1 + i % 5) for i in range(200)]


def test_out_is_written_in_place_through_its_strides():
    pool = torch.zeros(2, 8)
    out = pool[:, ::2]
    assert toy(X, out=out) is out
    assert pool.tolist() == [[1, 0] * 4] * 2


@pytest.mark.parametrize(("x_row", "out_row"), [(0, 0), (0, 1), (1, 0), (0, 3)])
def test_out_may_overlap_an_input(x_row, out_row):
    toy(torch.ones(3, 4), scale=2, out=torch.ones(3, 4))  # the plan is made where nothing overlaps
    pool = torch.arange(24.0).view(6, 4)
    x, out = pool[x_row : x_row + 3], pool[out_row : out_row + 3]
    want = 2 * x
    assert toy(x, scale=2, out=out) is out
    assert torch.equal(out, want)


def test_an_out_that_only_touches_an_input_is_not_copied(kernels):
    pool = torch.ones(4, 4)
    toy(pool[:2], out=pool[2:]), toy(pool[2:], out=pool[:2])
    assert [args.out.data_ptr() for args in kernels.torch.runs] == [pool[2].data_ptr(), pool.data_ptr()]


@pytest.mark.parametrize("x", [torch.ones(0, 4), X.to("meta")], ids=["empty", "meta"])
def test_nothing_to_compute_launches_nothing(kernels, x):
    out = toy(x)
    assert (out.shape, out.device, kernels.torch.prepared) == (x.shape, x.device, [])


def test_results_carry_no_gradient():
    assert not toy(X.clone().requires_grad_()).requires_grad
    with torch.inference_mode():
        assert torch.equal(toy(torch.ones(2, 4)), X)


def test_autocast_does_not_reach_a_pytorch_kernel():
    dtypes = []
    with torch.autocast("cpu", torch.bfloat16):
        shielded(lambda x: dtypes.append((x @ x.T).dtype), TORCH, X.device)(X)
        dtypes.append((X @ X.T).dtype)
    assert dtypes == [torch.float32, torch.bfloat16]


def matmul_flags():
    return [flags.fp32_precision for flags in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)]


@pytest.mark.parametrize("way", ["precision", "allow_tf32", "every back end", "one back end"])
def test_matmul_precision_does_not_reach_a_pytorch_kernel_and_is_the_callers_again_after_it(way):
    seen, original = [], matmul_flags()
    try:
        if way == "precision":
            torch.set_float32_matmul_precision("medium")
        else:
            flags = torch.backends if way == "every back end" else torch.backends.cuda.matmul
            setattr(flags, *(("allow_tf32", True) if way == "allow_tf32" else ("fp32_precision", "tf32")))
        callers = matmul_flags()
        shielded(lambda x: seen.append((matmul_flags(), torch.backends.cuda.matmul.allow_tf32)), TORCH, X.device)(X)
        assert seen == [(["ieee", "ieee"], False)] and matmul_flags() == callers != original
        if way == "precision":
            assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
        for flags in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
            flags.fp32_precision = "none"


def test_a_launch_goes_to_the_tensors_gpu(monkeypatch):
    current, seen = [0], []

    class Switch:
        def __init__(self, device):
            self.index = device.index

        def __enter__(self):
            current.append(self.index)

        def __exit__(self, *error):
            current.pop()

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "device", Switch)
    for index in (1, 0):
        shielded(lambda args: seen.append(current[-1]), TRITON, torch.device("cuda", index))(None)
    assert (seen, current) == ([1, 0], [0])
