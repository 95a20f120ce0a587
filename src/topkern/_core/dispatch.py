"""Choosing a kernel and its tactic.

A kernel is a module named after its back end (`torch_*`, `cpu_*`, `triton_*`, `gluon_*`) with three functions:

    why_not(problem) -> str | None           a reason to decline
    tactics(problem) -> list[NamedTuple]     tile sizes and the like, the default first
    prepare(problem, tactic, args) -> run    run(args) launches, for any args laid out like the ones given here
"""

import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from topkern._core.backends import Backend, backend_of
from topkern._core.problem import Problem
from topkern._core.settings import Settings


class Kernel(NamedTuple):
    package: str
    name: str

    @property
    def backend(self) -> str:
        return self.traits.name

    @property
    def traits(self) -> Backend:
        return backend_of(self.name)

    @property
    def module(self) -> ModuleType:
        return importlib.import_module(f"{self.package}.{self.name}")

    def why_not(self, problem: Problem) -> str | None:
        return self.module.why_not(problem) if hasattr(self.module, "why_not") else None

    def tactics(self, problem: Problem) -> list[Any]:
        return self.module.tactics(problem) if hasattr(self.module, "tactics") else [NoTactic()]


class Choice(NamedTuple):
    kernel: Kernel
    tactic: Any
    source: str  # where the tactic came from


RULE = "the kernel's rule"


class NoTactic(NamedTuple):
    """For a kernel that has nothing to tune."""


def choices(
    kernels: tuple[Kernel, ...], problem: Problem, settings: Settings, declined: dict[str, str]
) -> Iterator[Choice]:
    """Every way to run `problem`, best first. The reasons of kernels that are passed over go into `declined`."""
    for kernel in kernels:
        reason = why_not(kernel, problem, settings)
        if reason:
            declined[kernel.name] = reason
        elif settings.tactic is not None:
            yield Choice(kernel, settings.tactic, "forced")
        else:
            for tactic in kernel.tactics(problem):
                yield Choice(kernel, tactic, RULE)


def why_not(kernel: Kernel, problem: Problem, settings: Settings) -> str | None:
    if settings.kernel not in (None, kernel.name):
        return f"the kernel {settings.kernel} is forced"
    if settings.kernel is None and settings.backend not in (None, kernel.backend):
        return f"the {settings.backend} back end is forced"
    if settings.kernel is None and settings.avoided & {kernel.name, kernel.backend}:
        return "TOPKERN_AVOID names it"
    forced = settings.kernel is not None or settings.backend is not None
    backend, device = kernel.traits, problem.device
    if reason := backend.why_not(device):
        return reason
    if backend.is_for_gpus and not device.is_gpu and not forced:
        return f'the interpreter is for tests; use_backend("{backend.name}") selects it'
    return kernel.why_not(problem)


def did_not_fit(error: Exception) -> bool:
    """Triton learns that a kernel is too large for the GPU only when it loads it, before anything runs."""
    return type(error).__name__ == "OutOfResources"
