"""Choosing a kernel and its tactic.

A kernel is a module named after its back end (`torch_*`, `cpu_*`, `triton_*`, `gluon_*`) with these functions:

    prepare(problem, tactic, args) -> run    run(args) launches, for any args laid out like the ones given here
    why_not(problem) -> str | None           optional: a reason to decline
    tactics(problem) -> list[NamedTuple]     optional: tile sizes and the like, the default first
"""

import importlib
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

from topkern._core.backends import Backend, backend_of
from topkern._core.device import Device
from topkern._core.problem import Problem
from topkern._core.settings import Settings


class UnsupportedError(NotImplementedError):
    """No kernel takes a call. The message lists each kernel with its reason for declining."""

    __module__ = "topkern"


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
    """For a kernel that has one way to run."""


@dataclass(frozen=True)
class Explanation:
    """What dispatch chooses for one call. `kernel` and `backend` are None where the call would be unsupported."""

    operation: str
    device: str
    kernel: str | None
    backend: str | None
    tactic: dict[str, Any]
    source: str | None  # where the tactic came from
    declined: dict[str, str]  # each kernel that was passed over, with its reason

    @classmethod
    def of(cls, operation: str, device: Device, choice: Choice | None, declined: dict[str, str]) -> "Explanation":
        where = f"{device.name} ({device.arch})"
        if choice is None:
            return cls(operation, where, kernel=None, backend=None, tactic={}, source=None, declined=declined)
        kernel = choice.kernel
        return cls(operation, where, kernel.name, kernel.backend, choice.tactic._asdict(), choice.source, declined)

    def __str__(self) -> str:
        rows = [(name, f"declined: {reason}") for name, reason in self.declined.items()]
        if self.kernel is not None:
            tactic = ", ".join(f"{name}={value}" for name, value in self.tactic.items())
            how = f", with {tactic} ({self.source})" if tactic else "" if self.source == RULE else f" ({self.source})"
            rows.append((self.kernel, f"chosen{how}"))
        width = max(len(name) for name, _ in rows)
        return "\n".join([f"{self.operation} on {self.device}", *(f"  {name:{width}}  {text}" for name, text in rows)])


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


def did_not_fit(error: BaseException | None) -> bool:
    """Triton learns that a kernel is too large for the GPU only when it loads it, before anything runs."""
    return type(error).__name__ == "OutOfResources"
