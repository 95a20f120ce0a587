"""`warmup`. What needs Triton's compiler and launcher runs in a subprocess, on the mock of libcuda."""

import json

import pytest
import torch
from launcher.test_real_launcher import pytestmark as needs_the_mock
from tuning.bump import torch_bump
from tuning.bump.api import BUMP, bump

from support.backends import needs_triton, needs_vectors
from support.processes import printed_by
from topkern import _ops, explain, topk_indices, warmup
from topkern._core.memo import Memo
from topkern._core.operation import OPERATIONS, Call
from topkern._core.settings import override
from topkern._testing.case import Sampler
from topkern._testing.outline import TensorSpec
from topkern._testing.targets import TARGETS


def reported_by(module, *args):
    return json.loads(printed_by("-m", module, *args))


def calls_run(monkeypatch):
    calls, run = [], Call.run
    monkeypatch.setattr(Call, "run", lambda call, **options: calls.append(call) or run(call, **options))
    return calls


@pytest.fixture(scope="module")
def report():
    return reported_by("tuning.warmed")


class TestOnTheMockDriver:
    pytestmark = needs_the_mock

    def test_it_compiles_and_loads_without_launching(self, report):
        assert report["block"] == {"compiled": 1, "loaded": 1, "launched": 1}
        assert report["warmup"].keys() == {"compiled", "loaded"}

    def test_serving_then_only_launches(self, report):
        assert report["serving"] == {"launched": 5}

    def test_random_sizes_need_no_other_kernel(self, report):
        reach = report["reach"]
        assert [found["missed"] for found in reach.values()] == [[]] * 4
        assert all(found["warmed"] > found["alone"] for name, found in reach.items() if "triton" in name)


@pytest.mark.slow
@needs_triton
def test_random_sizes_of_any_operation_need_no_other_kernel():
    report = reported_by("tuning.reach", "300", "20000", "300")
    assert report and {name: found["missed"] for name, found in report.items() if found["missed"]} == {}


@pytest.mark.parametrize("device", [None, TARGETS["sm90"]], ids=["cpu", "gpu"])
def test_only_the_blocks_own_calls_run(offer, device):
    x = torch.zeros(8, 4)
    with override(device=device), warmup(max_batch=20, max_length=20):
        bump(x)
    assert x.unique().tolist() == [1] and torch_bump.runs == ["a"]


@needs_vectors
def test_on_a_cpu_it_prepares_one_size_of_each_bucket_and_launches_nothing(monkeypatch):
    from topkern._ops.topk import cpu_topk
    from topkern._vector import compiler

    shapes, launched, prepare, entry_of = [], [], cpu_topk.prepare, compiler.entry_of

    def counted(*key):
        entry = entry_of(*key)
        return lambda words: launched.append(key) or entry(words)

    monkeypatch.setattr(OPERATIONS["topk_indices"], "plans", Memo())
    monkeypatch.setattr(compiler, "entry_of", counted)
    monkeypatch.setattr(cpu_topk, "prepare", lambda *call: shapes.append(call[2].scores.shape) or prepare(*call))
    with warmup(max_batch=3, max_length=100):
        topk_indices(torch.randn(2, 50), 4)
        own = len(launched)
    assert shapes[1:] == [(rows, n) for rows in (1, 2, 3) for n in (1, 2, 4, 8, 16, 32, 48, 64, 96, 100)]
    assert len(launched) == own > 0


@needs_vectors
@pytest.mark.parametrize("name", sorted({case.operation.name for case in _ops.checks()}))
def test_on_a_cpu_every_operation_can_be_warmed(name, monkeypatch):
    """Its kernel must not read a value, which meta tensors lack."""
    case = next(case for case in _ops.checks() if case.operation.name == name)
    inputs, calls = case.inputs(Sampler("cpu")), calls_run(monkeypatch)
    monkeypatch.setattr(case.operation, "plans", Memo())
    with warmup(max_batch=2, max_length=4096):
        case.function(**inputs)
    assert any(call.args[0].is_meta for call in calls) == (explain(case.function, **inputs).backend == "cpu")


def test_calls_that_differ_only_in_size_are_covered_once_and_leave_no_plans(offer, monkeypatch):
    calls = calls_run(monkeypatch)
    BUMP.plans.clear()
    with override(device=TARGETS["sm90"]), warmup(max_batch=3):
        for shape in [(8, 4), (1, 4), (2, 5)]:
            bump(torch.zeros(shape))
    tried = [call.args.x.shape for call in calls if call.args.x.is_meta]
    assert tried == [(rows, columns) for columns in (4, 5) for rows in (1, 2, 3)]
    assert len(BUMP.plans) == 3


@pytest.mark.parametrize(
    ("make", "small", "large"),
    [
        (lambda b, n: torch.empty(b, 1, n), (1, 1), (5, 7)),
        (lambda b, n: torch.empty(b, n, 3), (2, 4), (5, 7)),
        (lambda b, n: torch.empty(n, b).T, (2, 4), (5, 7)),
        (lambda b, n: torch.empty(9, 2, 16)[:b, 1, :n], (2, 4), (5, 7)),
        (lambda b, n: torch.empty(n).expand(b, n), (2, 4), (5, 7)),
    ],
    ids=["ones", "packed", "transposed", "sliced", "broadcast"],
)
def test_other_sizes_get_the_strides_that_the_caller_would_give_them(make, small, large):
    small, large = make(*small), make(*large)
    assert TensorSpec.of(small).resized(large.shape).strides == large.stride()


@pytest.mark.parametrize("name", ["max_batch", "max_length"])
@pytest.mark.parametrize(
    ("value", "error"), [("8", TypeError), (True, TypeError), (0, ValueError), (2**31, ValueError)]
)
def test_a_bad_limit_is_named_before_the_block_runs(name, value, error):
    with pytest.raises(error, match=f"^{name} must"), warmup(**{name: value}):
        pytest.fail("the block ran")
