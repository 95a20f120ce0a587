"""What every operation promises beyond its values. A new kernel or tuned operation is picked up by itself.

An operation that is not tuned needs its axes in calls.py.
"""

import json
import mmap

import pytest
import torch
from contracts.calls import FIRST_CASES, resized

from support.backends import DEVICE, IN_EXECUTOR, device_for, needs_gpu, needs_triton, running_on, same_bits
from support.processes import printed_by
from topkern import _ops, explain
from topkern._core.operation import OPERATIONS
from topkern._core.settings import override
from topkern._measure.machine import takers
from topkern._measure.soak import soak_case
from topkern._measure.tensors import tensors_in
from topkern._measure.timing import timer_for
from topkern._testing.case import Sampler
from topkern._testing.targets import TARGETS

every_operation = pytest.mark.parametrize("name", sorted(OPERATIONS))
every_case = pytest.mark.parametrize("case", _ops.checks(), ids=lambda case: case.name)
NUMBERS = [(name, field.name) for name, op in OPERATIONS.items() for field in op.fields if field.varies]


def float_scales(case):
    inputs = case.inputs(Sampler("meta"))
    return [field.name for field in case.operation.fields if field.varies and isinstance(inputs.get(field.name), float)]


def every_kernel(*backends, where=lambda case: True, order=lambda case: 0):
    """Each with the first check case that it takes."""
    found = {}
    for case in sorted(filter(where, _ops.checks()), key=order):
        for backend in backends:
            for kernel in takers(case, device_for(backend)):
                if kernel.backend == backend:
                    found.setdefault(f"{case.operation.name}-{kernel.name}", (case, kernel.name))
    return pytest.mark.parametrize(("case", "kernel"), found.values(), ids=found.keys())


def effect(case, inputs, function=None):
    """A call's results, and what it changed in place."""
    return (function or case.function)(**inputs), tuple(inputs.get(name) for name in case.operation.writes)


@every_operation
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.thorough
def test_one_graph_gives_the_eager_bits_at_any_size(name, dynamic):
    torch.compiler.reset()
    case = FIRST_CASES[name]
    compiled = torch.compile(case.function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    # No other dimension has these sizes, or the tracer would take the two for one.
    for sizes, stance in [((11, 43), "default"), ((13, 47), "fail_on_recompile")][: 1 + dynamic]:
        eager, traced = (resized(name, case.inputs(Sampler(DEVICE)), *sizes) for _ in range(2))
        with torch.compiler.set_stance(stance):
            assert same_bits(effect(case, traced, compiled), effect(case, eager))


@pytest.mark.parametrize(("name", "number"), NUMBERS)
@pytest.mark.thorough
def test_a_scale_that_changes_keeps_its_plan_and_its_graph(name, number):
    """Each value is judged against a plan of its own."""
    cases = [case for case in _ops.checks() if case.operation.name == name]
    case = next((case for case in cases if case.inputs(Sampler("meta")).get(number) is not None), cases[0])
    torch.compiler.reset()
    compiled, plans = torch.compile(case.function, fullgraph=True, backend="aot_eager"), case.operation.plans

    def call(value, function=None):
        return effect(case, case.inputs(Sampler(DEVICE)) | {number: value}, function)

    wanted = {value: plans.clear() or call(value) for value in (0.05, 0.07, 0.11)}
    assert all(same_bits(call(value), want) for value, want in wanted.items()) and len(plans) == 1
    for value, stance in zip(wanted, ("default", "default", "fail_on_recompile"), strict=True):
        with torch.compiler.set_stance(stance):
            assert same_bits(call(value, compiled), wanted[value])


@every_kernel("triton", "gluon", "cpu", "torch", where=float_scales)
def test_a_kernel_reads_its_scales_anew_at_each_call(case, kernel):
    other = case.inputs(Sampler(DEVICE))
    with running_on(kernel):
        case.operation.plans.clear()
        case.function(**other | {name: other[name] / 3 for name in float_scales(case)})
        case.run(DEVICE)  # raises WrongResult past the case's limits
    assert len(case.operation.plans) == 1


@needs_gpu
@every_kernel("triton", "gluon", "torch")
def test_a_captured_graph_follows_new_lengths_and_indices(case, kernel):
    with running_on(kernel):
        soak_case(case, DEVICE, timer_for(DEVICE), replays=8)  # raises WrongResult


@every_case
def test_pytorch_kernels_need_no_value_on_the_host(case):
    """A GPU may get them too, and there a sync would break a capture."""
    with override(backend="torch", device=TARGETS["sm90"]):
        result = case.function(**case.inputs(Sampler("meta")))  # reading one of these raises
        assert all(x.is_meta for x in tensors_in(result))
        case.run(DEVICE)  # raises WrongResult past the case's limits


@needs_triton
@pytest.mark.thorough
def test_new_sizes_compile_nothing_once_each_regime_is_warm():
    compiled = json.loads(printed_by("-m", "contracts.new_sizes"))
    on_gpus = {f"{name} {k.backend}" for name, op in OPERATIONS.items() for k in op.kernels if k.traits.is_for_gpus}
    assert compiled == {call: [] for call in on_gpus}


def can_spread(x, axis):
    """With two elements, the stride itself would take 64 bits."""
    return torch.is_tensor(x) and x.dim() > max(axis, 1) and x.shape[axis] >= 3


def short_tensors(case):
    matrices = [x for x in tensors_in(list(case.inputs(Sampler("meta")).values())) if x.dim() > 1]
    return sum(not can_spread(x, 0) for x in matrices)


def spread(x, axis):
    """The same values, with the last along `axis` past 2**31 elements. On a CPU, only what is touched is real."""
    strides = list(torch.empty(x.shape, device="meta").stride())
    strides[axis] = -(-(2**31) // (x.shape[axis] - 1) // 256) * 256
    size = (2**31 + 256 * x.shape[axis] + x.numel()) * x.itemsize
    if x.is_cpu:
        flags = mmap.MAP_PRIVATE | 0x4000  # MAP_NORESERVE, since it may exceed the machine's memory
        memory = torch.frombuffer(mmap.mmap(-1, size, flags), dtype=torch.uint8)
    else:
        memory = torch.empty(size, dtype=torch.uint8, device=x.device)
    return memory.view(x.dtype).as_strided(x.shape, strides).copy_(x)


@every_operation
def test_some_case_can_spread_every_tensor_along_its_first_axis(name):
    assert min(short_tensors(case) for case in _ops.checks() if case.operation.name == name) == 0


@every_kernel("triton", "gluon", "cpu", "torch", order=short_tensors)
@pytest.mark.parametrize("axis", [0] if IN_EXECUTOR else range(4))
@pytest.mark.thorough
def test_offsets_beyond_31_bits(case, kernel, axis):
    given = inputs = case.inputs(Sampler(DEVICE))
    with running_on(kernel):
        for name in [name for name, x in given.items() if can_spread(x, axis)]:
            moved = inputs | {name: spread(given[name], axis)}
            try:
                inputs = moved if explain(case.function, **moved).kernel else inputs
            except ValueError as refusal:
                assert "contiguous" in str(refusal)
        if inputs is given:
            assert axis > 0
            pytest.skip("no tensor has this axis, or the kernel takes it only contiguous")
        result = case.function(**inputs)
    case.verify(inputs, result)
