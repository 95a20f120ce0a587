"""Every listed kernel on every check case that it takes. A new kernel or case is picked up by itself."""

import pytest
import torch

from support.backends import DEVICE, IN_EXECUTOR, ON_GPU, device_for, running_on
from topkern import _ops, explain
from topkern._core.backends import why_not_triton
from topkern._core.checks import FP8
from topkern._core.operation import OPERATIONS
from topkern._core.settings import override
from topkern._testing.case import Sampler


def _archs(backend, has_fp8):
    if backend == "cpu":
        return "host", "avx2", "avx512", "neon"
    if backend == "triton" and IN_EXECUTOR:
        return "sm90", "sm80", "sm89", "sm120"
    # Before sm89, kernels read FP8 as bytes: another path.
    return ("sm90", "sm80") if has_fp8 and backend == "triton" and not ON_GPU else ("sm90",)


def _pairs():
    for i, case in enumerate(_ops.checks()):
        inputs = case.inputs(Sampler("meta"))
        has_fp8 = any(isinstance(x, torch.Tensor) and x.dtype == FP8 for x in inputs.values())
        for kernel in case.operation.kernels:
            for arch in _archs(kernel.backend, has_fp8):
                with override(kernel=kernel.name, device=device_for(kernel.backend, arch)):
                    if explain(case.function, **inputs).kernel:
                        label = f"{case.name}-{kernel.name}" + (f"-{arch}" if kernel.traits.is_compiled else "")
                        # Each vector unit needs code of its own, so the cases take the other three in turn.
                        is_slow = kernel.backend == "cpu" and arch not in ("host", _archs("cpu", has_fp8)[1 + i % 3])
                        yield pytest.param(case, kernel.name, arch, id=label, marks=[pytest.mark.slow] * is_slow)


PAIRS = list(_pairs())


@pytest.mark.parametrize(("case", "kernel", "arch"), PAIRS)
def test_kernel_matches_the_reference(case, kernel, arch):
    with running_on(kernel, arch=arch):
        case.run(DEVICE)  # raises WrongResult past the case's limits


@pytest.mark.skipif(ON_GPU or bool(why_not_triton()), reason="only posed GPUs reach every kernel")
def test_every_kernel_has_a_case():
    covered = {(pair.values[0].operation.name, pair.values[1]) for pair in PAIRS}
    assert covered == {(name, kernel.name) for name, operation in OPERATIONS.items() for kernel in operation.kernels}


def test_case_names_are_unique():
    for cases in (_ops.checks(), _ops.benchmarks(full=True), _ops.compiled()):
        assert len({case.name for case in cases}) == len(cases)
