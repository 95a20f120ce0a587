import functools
import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
from measure import troubles

from support.backends import DEVICE, needs_triton
from topkern import _ops
from topkern._measure.check import Check, check_case, plan_checks, run_checks
from topkern._measure.soak import OtherWork, soak_case, variant
from topkern._measure.tensors import bits, poison, refill
from topkern._measure.timing import Captured, WallTimer
from topkern._testing.case import WrongResult
from topkern._testing.targets import TARGETS

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("WRONG-fp32", "^out's worst row is off by 0.1"),
        ("NAN-fp32", "off by nan"),
        ("RACE-fp32", "the same call gave other bits"),
        ("STALE-fp32", "replayed on other values, out's worst row is off"),
        ("SCRIBBLE-fp32", "the call changed its input outs"),
    ],
)
def test_each_kind_of_fault_is_caught(name, message):
    with pytest.raises(WrongResult, match=message):
        check_case(*troubles.named(name), CPU, WallTimer())


def test_a_graph_that_writes_nothing_is_caught():
    class EmptyGraphs:
        def capture(self, call):
            return Captured(call, call(), graph=self)

        def replay(self):
            pass

    with pytest.raises(WrongResult, match="replayed on other values, lse is off by nan"):
        check_case(*troubles.named("OK1-fp32"), CPU, EmptyGraphs())


def test_a_crash_in_a_child_loses_no_other_check():
    checks = [Check("merge_attention", "torch_merge", name) for name in ("WRONG-fp32", "CRASH-fp32", "OK1-fp32")]
    wrong, crashed, right = map(dict(run_checks(troubles.cases, checks, DEVICE, processes=1)).get, checks)
    assert wrong.reason.startswith("out's worst row is off by 0.1")
    assert crashed.reason.startswith("the process died (Killed")
    assert crashed.reason.endswith("an illegal memory access was encountered")
    assert 0 < right < 1e-6


def test_a_soak_catches_one_wrong_replay_in_many():
    (case,), calls = troubles.named("OK1-fp32"), itertools.count()

    @functools.wraps(case.function)
    def seldom_wrong(**inputs):
        out, lse = case.function(**inputs)
        return out * (1 + 2e-7 * (next(calls) == 30)), lse

    assert soak_case(case, CPU, WallTimer(), 50) < 1e-6
    with pytest.raises(WrongResult, match="1 of 50 replays differed"):
        soak_case(replace(case, function=seldom_wrong), CPU, WallTimer(), 50)


def test_a_soak_changes_the_lengths():
    case = next(case for case in _ops.checks() if case.operation.name == "mla_decode")
    assert len({tuple(variant(case, CPU, seed)["seq_lens"].tolist()) for seed in range(4)}) > 2
    soak_case(case, CPU, WallTimer(), 5)  # raises WrongResult


def test_other_work_starts_with_each_replay_and_is_awaited():
    cuda = mock.MagicMock()
    OtherWork(CPU, cuda, size=8)(cuda.replay)
    steps = [name for name, *_ in cuda.mock_calls if "__" not in name][2:]
    assert steps == ["Stream().wait_stream", "stream", "replay", "current_stream().wait_stream"]


@needs_triton
@pytest.mark.parametrize(
    ("arch", "left_out"), [("sm90", ("cpu",)), ("sm120", ("gluon", "cpu")), ("gfx942", ("gluon", "cpu"))]
)
def test_the_plan_reaches_every_kernel_that_the_gpu_can_run(arch, left_out):
    cases = _ops.checks()
    listed = {
        (case.operation.name, k.name) for case in cases for k in case.operation.kernels if k.backend not in left_out
    }
    assert {check[:2] for check in plan_checks(cases, TARGETS[arch])} == listed


def test_a_case_with_bad_arguments_is_named():
    case = next(case for case in _ops.checks() if case.operation.name == "topk_indices")
    broken = replace(case, name="new", inputs=lambda sample: case.inputs(sample) | {"k": -1})
    with pytest.raises(ValueError, match="case new of topk_indices: k must"):
        plan_checks([broken], TARGETS["sm90"])


def test_bits_tell_apart_what_equality_does_not():
    assert torch.equal(bits(torch.tensor(torch.nan)), bits(torch.tensor(torch.nan)))
    assert not torch.equal(bits(torch.tensor([0.0])), bits(torch.tensor([-0.0])))
    assert bits(torch.arange(6, dtype=torch.int16).view(1, 6)[:, 4::2]).tolist() == [4, 0]


def test_poison_is_no_valid_index_or_padding():
    indices = torch.zeros(2, dtype=torch.int32)
    poison((indices, None))
    assert indices.tolist() == [2**31 - 1] * 2


def test_refill_keeps_addresses_and_numbers():
    inputs = {"x": torch.zeros(4)[::2].expand(3, 2), "scale": 0.5}
    address = inputs["x"].data_ptr()
    refill(inputs, {"x": torch.arange(4.0)[::2].expand(3, 2), "scale": 0.7}, CPU)
    assert (inputs["x"].tolist(), inputs["x"].data_ptr(), inputs["scale"]) == ([[0, 2]] * 3, address, 0.5)
    with pytest.raises(ValueError, match="lays x out differently"):
        refill(inputs, {"x": torch.zeros(3, 2)}, CPU)
