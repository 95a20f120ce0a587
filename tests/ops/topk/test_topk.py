import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.backends import DEVICE, backend_fixture
from topkern import topk_indices
from topkern._core.settings import override
from topkern._ops.topk import reference, torch_topk
from topkern._ops.topk.cases import DISTRIBUTIONS
from topkern._testing.case import Sampler

backend = backend_fixture("torch", "cpu", "triton")
NAN, INF = math.nan, math.inf


def forcing(backend, resident):
    """Triton's two ways. The others have one."""
    if backend != "triton":
        return override()
    from topkern._ops.topk.triton_topk import Tactic

    return override(tactic=Tactic(resident))


def assert_exact(scores, k, **bounds):
    assert torch.equal(topk_indices(scores, k, **bounds), reference.topk_indices(scores, k, **bounds))


@pytest.mark.parametrize("resident", [True, False])
def test_scores_one_bit_apart_are_told_apart(backend, resident):
    with forcing(backend, resident):
        indices = topk_indices((1 + torch.arange(20000) * 2.0**-23)[None], 2048)
    assert indices.dtype == torch.int32
    assert indices[0].tolist() == list(range(17952, 20000))


@pytest.mark.parametrize("resident", [True, False])
def test_ties_go_to_the_lower_column(backend, resident):
    with forcing(backend, resident):
        assert topk_indices(torch.ones(1, 5000), 2048)[0].tolist() == list(range(2048))


@pytest.mark.parametrize(
    ("scores", "k", "want"),
    [
        ([NAN, 2, NAN, 1], 3, [1, 3, -1]),
        ([-INF, -3.4028234663852886e38, -INF], 2, [1, -1]),
        ([3.4028234663852886e38, INF, 0, INF, INF], 2, [1, 3]),
        ([-0.0, 0.0, -0.0, 0.0], 2, [0, 1]),
        ([0.0, -1e-45, 1e-45, -0.0], 2, [0, 2]),
        ([5.0], 4, [0, -1, -1, -1]),
        ([], 2, [-1, -1]),
        ([1.0, 2.0], 0, []),
    ],
)
def test_special_values_and_sizes(scores, k, want):
    assert topk_indices(torch.tensor([scores]), k).tolist() == [want]


def test_no_rows_give_an_empty_tensor():
    assert topk_indices(torch.empty(0, 9), 4).shape == (0, 4)


def test_bounds_are_clamped_before_they_are_narrowed():
    starts, ends = torch.tensor([[-(2**40), 2**32 + 1, 3, 2, 0], [2**32 + 1, 2**33, 1, 4, -(2**32) + 3]])
    indices = topk_indices(torch.arange(6.0).expand(5, 6), 3, starts=starts, ends=ends)
    assert indices.tolist() == [[3, 4, 5], [-1, -1, -1], [-1, -1, -1], [2, 3, -1], [-1, -1, -1]]


@pytest.mark.parametrize("kind", DISTRIBUTIONS)
@pytest.mark.parametrize(("resident", "k"), [(True, 300), (False, 300), (False, 4100)])
def test_every_distribution_is_exact(backend, kind, resident, k):
    scores = DISTRIBUTIONS[kind](Sampler(DEVICE), 1, 8000)
    with forcing(backend, resident):
        assert_exact(scores, k, starts=torch.tensor([37]), ends=torch.tensor([7901]))


def test_a_sample_that_sees_only_the_best_is_recovered_from(backend):
    n = 65536 + 16  # sampled runs start at column 8 and every 256th after it
    scores = Sampler(DEVICE).normal(1, n) + 9 * (torch.arange(n) // 8 % 32 == 1)
    with forcing(backend, resident=False):
        assert_exact(scores, 2048)


@pytest.mark.parametrize(("k", "n", "room"), [(2048, 32768, 4096), (2048, 131072, 8192), (512, 32768, 2048)])
def test_longer_rows_get_room_for_the_error_of_their_sample(k, n, room):
    assert pytest.importorskip("topkern._ops.topk.triton_topk")._room(k, n) == room


def test_rows_beyond_the_scratch_bound_go_in_steps(backend, monkeypatch):
    monkeypatch.setattr(torch_topk, "CPU_STEP", 2 * 1203)
    if backend == "triton":
        monkeypatch.setattr("topkern._ops.topk.triton_topk.SCRATCH_BYTES", 20_000)
    with forcing(backend, resident=False):
        assert_exact(Sampler(DEVICE).normal(5, 1203), 17, ends=torch.tensor([1203, 5, 1100, 0, 640]))


ANY_BOUND = st.integers(-5, 3005) | st.sampled_from([-(2**63), -(2**31), 2**31 - 1, 2**32, 2**63 - 1])


@given(start=ANY_BOUND, end=ANY_BOUND)
def test_any_bounds_are_safe(start, end):
    assert_exact(Sampler(DEVICE).normal(1, 3000), 40, starts=torch.tensor([start]), ends=torch.tensor([end]))


@given(
    kind=st.sampled_from(list(DISTRIBUTIONS)),
    n=st.integers(1, 6000),
    k=st.sampled_from([1, 2, 31, 200, 513, 7000]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    step=st.integers(1, 3),
    start=st.none() | st.integers(-5, 1000),
    end=st.none() | st.integers(0, 7000),
    resident=st.booleans(),
)
def test_any_size_dtype_and_stride_is_exact(backend, kind, n, k, dtype, step, start, end, resident):
    scores = torch.full((2, 1 + n * step), INF, dtype=dtype)[:, 1::step]
    scores.copy_(DISTRIBUTIONS[kind](Sampler(DEVICE, n), 2, n))
    bounds = {"starts": start, "ends": end}
    bounds = {name: torch.tensor([x, -1, x + 9, -1])[::2] for name, x in bounds.items() if x is not None}
    with forcing(backend, resident):
        assert_exact(scores, k, **bounds)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": -1}, ValueError, "k must be at least 0, got -1"),
        ({"k": 2.0}, TypeError, "k must be an int, got float"),
        ({"scores": torch.zeros(4)}, ValueError, r"scores must have shape \[rows, n\], got \[4\]"),
        ({"scores": torch.zeros(2, 4, dtype=torch.int32)}, TypeError, "scores must be .* got int32"),
        ({"ends": torch.zeros(3, dtype=torch.int32)}, ValueError, "ends must have shape .* rows = 2"),
        ({"starts": torch.zeros(2)}, TypeError, "starts must be int32 or int64, got float32"),
        ({"ends": torch.tensor([4, 5])}, ValueError, r"ends\[1\] must be between 0 and 4, got 5"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    change = {name: x.to(DEVICE) if isinstance(x, torch.Tensor) else x for name, x in change.items()}
    with override(debug=True), pytest.raises(error, match=message):
        topk_indices(**{"scores": torch.zeros(2, 4), "k": 1} | change)
