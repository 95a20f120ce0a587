"""The indexer's scratch has a bound on every back end."""

import itertools
import threading
from dataclasses import replace

import pytest
import torch

from support.backends import DEVICE, ON_GPU, device_for, needs_gpu, needs_triton, needs_vectors, running_on
from topkern import dsa_prefill_topk, explain
from topkern._core.checks import FP8
from topkern._core.launch import Launch
from topkern._core.settings import override
from topkern._ops.dsa import torch_indexer
from topkern._ops.dsa.api import SCRATCH_BYTES
from topkern._ops.dsa.cases import Decode, Prefill
from topkern._ops.dsa.problem import IndexerProblem, least_scratch
from topkern._testing.case import Sampler
from topkern._testing.targets import TARGETS

MIB = 1 << 20
MILLION = Prefill(t=4096, n=1 << 20, exact=False).choosing("", 2048)
on_all = pytest.mark.parametrize("backend", ["torch", "triton", "gluon"])


def measured(function, inputs):
    """The result, and the most bytes that the call held beside it."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before, result = torch.cuda.memory_allocated(), function(**inputs)
        return result, torch.cuda.max_memory_allocated() - before - result.nbytes
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = function(**inputs)
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return result, max(itertools.accumulate(nbytes for _, nbytes in events)) - result.nbytes


@pytest.mark.parametrize(
    "shape", [Prefill(t=256, n=8192), Decode(lengths=(8192,) * 4, s_q=16)], ids=["prefill", "decode"]
)
@on_all
def test_a_limit_of_one_mib_holds_and_changes_nothing(backend, shape, monkeypatch):
    case = replace(shape, heads=2, exact=False).choosing("", 64)
    inputs, is_skipped = case.inputs(Sampler(DEVICE)), backend != "torch" and device_for(backend).interpreted
    if is_skipped:  # the interpreter would take minutes; the next test has it run several passes
        monkeypatch.setattr(Launch, "__call__", lambda *args: None)
    with running_on(backend):
        unlimited = case.function(**inputs)
        limited, scratch = measured(case.function, inputs | {"scratch_bytes": MIB})
    assert MIB // 8 < scratch <= MIB
    assert is_skipped or torch.equal(limited, unlimited)


@needs_vectors
@pytest.mark.skipif(ON_GPU, reason="with a GPU, it is its memory that is measured")
def test_the_cpu_kernel_takes_no_more_threads_than_the_limit_holds(monkeypatch):
    case = Prefill(t=256, n=8192, heads=2, exact=False).choosing("", 64, MIB)
    monkeypatch.setattr("topkern._vector.scratch._kept", threading.local())  # no buffer from an earlier call
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    inputs = case.inputs(Sampler("cpu"))
    with override(backend="cpu"):
        limited, scratch = measured(case.function, inputs)
        assert torch.equal(limited, case.function(**inputs | {"scratch_bytes": SCRATCH_BYTES}))
    assert MIB // 8 < scratch <= MIB


@pytest.mark.parametrize("backend", ["torch", "cpu", "triton", "gluon"])
def test_the_least_limit_gives_the_same_indices(backend):
    case = Prefill(t=5, n=32768, heads=1).choosing("", 8, least_scratch(8, 1, 128))  # two rows of scores fit
    inputs = case.inputs(Sampler(DEVICE))
    inputs["starts"] += 32700
    with running_on(backend):
        assert case.verify(inputs, case.function(**inputs)) == 0


@needs_triton
@pytest.mark.parametrize("kernel", ["triton_indexer", "gluon_prefill"])
def test_the_plan_for_a_million_keys_from_shapes_alone(kernel, monkeypatch):
    inputs, launches = MILLION.inputs(Sampler("meta")), []
    monkeypatch.setattr(Launch, "__call__", lambda launch, *args: launches.append((launch, args)))
    with override(kernel=kernel, device=TARGETS["sm90"]):
        result = dsa_prefill_topk(**inputs)
    known = {id(x) for x in (*inputs.values(), result)}
    scratch = {id(x): x.nbytes for _, args in launches for x in args if torch.is_tensor(x) and id(x) not in known}
    assert 400 * MIB < sum(scratch.values()) <= SCRATCH_BYTES < 512 * MIB
    scorers, rankers = ([launch for launch, _ in launches[i::2]] for i in (0, 1))
    assert [x.fixed["first_row"] for x in scorers] == [0, *(x.fixed["end_row"] for x in scorers[:-1])]
    assert scorers[-1].fixed["end_row"] == sum(x.grid[0] for x in rankers) == 4096


def test_the_pytorch_kernel_s_blocks_do_not_grow_with_the_call():
    """So what the first test measures at a small limit holds at any size."""
    sizes = {"requests": 1, "heads": 64, "d": 128, "dtype": FP8, "topk": 2048, "scratch_bytes": SCRATCH_BYTES}
    small, large = (
        torch_indexer._blocking(IndexerProblem(s_q=t, n=n, device=TARGETS["sm90"], **sizes))
        for t, n in ((256, 32768), (4096, 1 << 20))
    )
    assert small == large


@needs_triton
def test_a_row_too_long_for_the_limit_goes_to_pytorch():
    inputs = Prefill(t=2, n=1 << 28).inputs(Sampler("meta"))
    with override(device=TARGETS["sm90"]):
        choice = explain(dsa_prefill_topk, **inputs, topk=2048)
    assert choice.kernel == "torch_indexer" and "do not fit scratch_bytes" in choice.declined["triton_indexer"]


@needs_gpu
@on_all
def test_a_million_keys_on_a_gpu(backend):
    inputs = MILLION.inputs(Sampler(DEVICE))
    with running_on(backend):
        result, scratch = measured(dsa_prefill_topk, inputs)
    assert scratch < 512 * MIB
    MILLION.verify(inputs, result)  # raises WrongResult past the case's limit
