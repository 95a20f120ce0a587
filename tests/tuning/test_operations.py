"""Every public operation can be tuned, and its made-up call is one of the same key."""

import contextlib
import functools
import pickle
from dataclasses import replace

import pytest
import torch
from tuning.stopwatch import Stopwatch

import topkern
from support.backends import DEVICE, needs_triton, running_on
from support.tuning import entries_in
from topkern import UnsupportedError, _ops, autotune, explain, merge_attention, mla_decode
from topkern._core.device import describe_device
from topkern._core.operation import OPERATIONS
from topkern._core.settings import override
from topkern._measure.machine import call_of
from topkern._measure.timing import Timing
from topkern._ops.mla.cases import SparseDecode
from topkern._testing.case import Sampler
from topkern._testing.outline import Outline
from topkern._testing.targets import TARGETS
from topkern._tuning import search, trials
from topkern._tuning.keys import key_of
from topkern._tuning.recording import batch_of, from_record, recording, to_record, with_batch
from topkern._tuning.session import Session

pytestmark = pytest.mark.filterwarnings("error:topkern")
every_operation = pytest.mark.parametrize("name", [name for name in topkern.__all__ if name in OPERATIONS])


def outlines_of(case, facts):
    return [Outline.of(call_of(case, facts))._replace(device=DEVICE)]


@functools.cache
def calls_of(name):
    """The checks that have work to do, the smallest first."""
    cases = [case for case in _ops.checks() if case.operation.name == name]
    calls = [(case, x) for case in cases for x in outlines_of(case, describe_device(DEVICE)) if x.has_work]
    assert calls, f"{name} has no entry in its family's TUNING"

    def elements(call):
        return sum(torch.Size(x.shape).numel() for x in call[1].arguments.values() if hasattr(x, "shape"))

    return sorted(calls, key=elements)


@contextlib.contextmanager
def as_in_an_engine():
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode():
            yield
    finally:
        torch.set_default_dtype(torch.float32)


@every_operation
def test_a_real_call_is_tuned_and_then_takes_the_winner(name, path):
    case = calls_of(name)[0][0]
    inputs = case.inputs(Sampler(DEVICE))
    with as_in_an_engine(), Session(path, make_timer=Stopwatch(), isolate=False).running():
        result = case.function(**inputs)
    case.verify(inputs, result)
    assert explain(case.function, **case.inputs(Sampler(DEVICE))).source == f"tuned, in {path}"
    case.run(DEVICE, seed=1)


@every_operation
def test_made_up_calls_have_the_key_of_the_real_one_and_pass(name):
    for case, outline in calls_of(name):
        for ragged in (False, True):
            made = trials.case_for(outline, ragged)
            inputs, seen = made.inputs(Sampler(DEVICE)), []
            with recording(lambda call: True, seen.append):
                made.verify(inputs, made.function(**inputs))
            assert key_of(seen[0]) == key_of(outline), case.name


@pytest.mark.parametrize("left_out", ["topk_lens", "extra_topk_lens"])
def test_a_made_up_call_with_one_of_two_lengths_passes(left_out):
    shape = SparseDecode(batch=2, heads=2, topk=40, d_qk=32, d_v=16, extra_topk=40, lengths=True)
    case = replace(shape.named(""), inputs=lambda sample: shape.inputs(sample) | {left_out: None})
    made = trials.case_for(*outlines_of(case, describe_device(DEVICE)), ragged=True)
    made.run(DEVICE)  # raises WrongResult past the case's limits


@every_operation
def test_calls_survive_the_file_and_other_batch_sizes(name):
    for _, outline in calls_of(name):
        assert key_of(from_record(name, to_record(outline), outline.problem.device, DEVICE)) == key_of(outline)
        larger = with_batch(outline, 77)
        assert batch_of(larger) == 77 or (key_of(larger) == key_of(outline) and batch_of(outline) == 1)


@every_operation
def test_a_gpus_jobs_can_be_sent_to_a_child(name):
    for backend in (None, "gluon"):
        with contextlib.suppress(UnsupportedError), override(backend=backend):
            outline = outlines_of(calls_of(name)[-1][0], TARGETS["sm90"])[0]
            job = outline, trials.candidates(outline)
            assert pickle.loads(pickle.dumps(job)) == job


@needs_triton
@pytest.mark.parametrize("is_right", [True, False])
def test_on_a_gpu_pytorch_is_tried_only_if_no_compiled_kernel_passes(is_right):
    def run(job):
        if job.func is trials.race:
            return [Timing(1, 0)] * len(job.args[1])
        if job.func is trials.screen:
            is_torch = job.args[1].kernel.backend == "torch"
            return (
                search.Measured(Timing(0.1 if is_torch else 1, 0), 0) if is_torch or is_right else search.Wrong("off")
            )

    outline = outlines_of(calls_of("merge_attention")[0][0], TARGETS["sm90"])[0]
    with contextlib.nullcontext() if is_right else pytest.warns(RuntimeWarning, match="WRONG"):
        assert trials.tune_call(outline, run, Stopwatch())["kernel"] == ("triton_merge" if is_right else "torch_merge")


@needs_triton
def test_a_tactic_that_drops_a_fence_is_no_candidate():
    (outline,) = outlines_of(next(case for case in _ops.benchmarks(True) if case.name == "DD1-fp8"), TARGETS["sm90"])
    assert {tactic.fenced for tactic in outline.kernels[0].tactics(outline.problem)} == {True, False}
    assert all(getattr(choice.tactic, "fenced", True) for choice in trials.candidates(outline))


def test_gpus_share_no_key():
    case = calls_of("merge_attention")[0][0]
    gpus = [*TARGETS.values(), TARGETS["sm90"]._replace(processors=60)]  # the last is a slice of a GPU
    assert len({str(key_of(outlines_of(case, facts)[0])) for facts in gpus}) == len(gpus)


def test_a_scale_has_one_key_however_it_is_given(path):
    q, cache = (torch.ones(shape, device=DEVICE).to(torch.float8_e4m3fn) for shape in [(1, 1, 2, 32), (2, 16, 32)])
    table, lengths = torch.tensor([[1, 0]], device=DEVICE), torch.tensor([20], device=DEVICE)
    with autotune():
        for scale in (2, 2.0, torch.tensor(2.0), torch.tensor([2.0], device=DEVICE)):
            out, _ = mla_decode(q, cache, table, lengths, softmax_scale=1, d_v=32, q_scale=scale, kv_scale=scale)
            assert out.unique().tolist() == [2]
    assert len(entries_in(path)) == 1


def test_a_packed_cache_is_made_up_in_the_dtype_that_the_call_gave_it(path):
    cache = torch.zeros(2, 8, 656, dtype=torch.uint8, device=DEVICE).view(torch.float8_e4m3fn)
    q, indices = torch.ones(1, 1, 2, 576, device=DEVICE).bfloat16(), torch.tensor([[[3, 9]]], device=DEVICE)
    with Session(path, make_timer=Stopwatch(), isolate=False).running():
        topkern.sparse_mla_decode(q, cache, indices, softmax_scale=1, cache_format="dsv32")
    assert "kernel" in entries_in(path)[0]


def test_a_forced_back_end_is_tuned_among_its_own_kernels(path):
    outs, lses = torch.randn(2, 3, 16, device=DEVICE), torch.randn(2, 3, device=DEVICE)
    with running_on("triton"):
        with Session(path, make_timer=Stopwatch(), isolate=False).running():
            merge_attention(outs, lses)
        assert explain(merge_attention, outs, lses).source == f"tuned, in {path}"
    assert entries_in(path)[0]["kernel"] == "triton_merge"
    assert explain(merge_attention, outs, lses).source == "the kernel's rule"
