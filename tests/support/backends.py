"""Running a test on each back end: on the GPU if there is one, else in the interpreter or the executor."""

import contextlib

import pytest
import torch

from topkern._core.backends import BACKENDS, why_not_triton
from topkern._core.device import describe_device, interpreter_is_on
from topkern._core.processor import UNITS, host_unit, why_not_vectors
from topkern._core.settings import override
from topkern._testing.targets import TARGETS

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"
IN_EXECUTOR = not ON_GPU and not interpreter_is_on()
NOT_INTERPRETED = "needs compiled code; `pytest -m ptx` runs it"

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU, and this machine has none")
needs_triton = pytest.mark.skipif(why_not_triton() is not None, reason=str(why_not_triton()))
needs_vectors = pytest.mark.skipif(why_not_vectors() is not None, reason=str(why_not_vectors()))
executor_only = [pytest.mark.ptx, pytest.mark.skipif(interpreter_is_on(), reason=NOT_INTERPRETED)]


def posed(arch):
    """A GPU's facts, with few processors so that small inputs fill it."""
    return TARGETS[arch]._replace(processors=4, interpreted=interpreter_is_on())


def vector_units():
    """The host's, each of `UNITS`, and AMD's of both widths. One that the host cannot run only lends its tiles."""
    host = host_unit()
    units, generic = {"host": host}, host._replace(cpu="x86-64" if host.is_x86 else "generic")
    for name, unit in UNITS.items():
        runs = unit.is_x86 and all(host.has(feature[1:]) for feature in unit.features.split(","))
        units[name] = unit if runs else generic._replace(lanes=unit.lanes, registers=unit.registers)
    is_avx2 = units["avx2"] == UNITS["avx2"]

    def as_zen(unit):
        """Without SSE4a, which an Intel host could not run."""
        return unit._replace(cpu="znver2", features=unit.features + ",-sse4a") if is_avx2 else host

    return units | {"zen": as_zen(units["avx2"]), "zen512": as_zen(units["avx512"])}


def device_for(backend, arch="sm90"):
    """For the CPU's kernels, `arch` may name one of `vector_units`."""
    if backend == "cpu":
        units = {} if why_not_vectors() else vector_units()
        return describe_device(torch.device("cpu"))._replace(vectors=units.get(arch, units.get("host")))
    return describe_device(DEVICE) if ON_GPU or backend == "torch" else posed(arch)


@contextlib.contextmanager
def running_on(name, tactic=None, arch="sm90"):
    """Force a back end ("triton") or one kernel ("triton_merge"). With no GPU, `arch` is the one posed."""
    backend = name.partition("_")[0]
    device = device_for(backend, arch)
    if backend == "cpu" and ON_GPU:
        pytest.skip("the tests' tensors are on the GPU; hide it to test the CPU's kernels")
    if reason := BACKENDS[backend].why_not(device):
        pytest.skip(reason)
    if backend == "gluon" and device.interpreted:
        pytest.skip(NOT_INTERPRETED)
    with contextlib.ExitStack() as stack:
        if BACKENDS[backend].is_for_gpus and IN_EXECUTOR:
            from support.executor.calls import executing_calls

            stack.enter_context(executing_calls(device))
        if backend == "cpu":
            from support.guard_pages import guarded_launches

            stack.enter_context(guarded_launches())
        kernel = None if name == backend else name
        stack.enter_context(override(backend=backend, kernel=kernel, tactic=tactic, device=device))
        yield


def backend_fixture(*names):
    """`backend = backend_fixture("torch", "triton")` in a test module runs each of its tests on both."""

    @pytest.fixture(params=names, autouse=True)
    def backend(request):
        with running_on(request.param), torch.device(DEVICE):
            yield request.param

    return backend


def same_bits(a, b):
    if isinstance(a, tuple):
        return all(same_bits(x, y) for x, y in zip(a, b, strict=True))
    if a is None or b is None:
        return a is b
    as_bytes = [x.contiguous().reshape(-1).view(torch.uint8) for x in (a, b)]
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(*as_bytes)


def assert_all(x, value):
    rel = 4e-3 if x.dtype == torch.bfloat16 else 1e-5
    assert x.float().flatten().tolist() == pytest.approx([value] * x.numel(), rel=rel)
