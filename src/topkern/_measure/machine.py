"""The device that the commands use, the software around it, and the kernel that a case gets there."""

import importlib.metadata
import os
import platform
from collections.abc import Iterator
from typing import Any

import torch

import topkern
from topkern._core.device import Device, describe_device
from topkern._core.dispatch import Explanation, Kernel, why_not
from topkern._core.operation import Call
from topkern._core.settings import override
from topkern._explain import calls_of
from topkern._testing.case import Case, Sampler


def find_device() -> torch.device:
    """The first visible GPU, else the CPU."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def device_line(device: torch.device) -> str:
    facts = describe_device(device)
    if device.type == "cuda":
        return f"{facts.name} ({facts.arch}, {facts.processors} processors, {_memory(device) / 2**30:.0f} GiB)"
    threads = torch.get_num_threads()
    return f"{facts.name} (cpu, {threads} thread{'s' * (threads > 1)})"


def versions() -> dict[str, str | None]:
    """None for what is not installed."""
    found: dict[str, str | None] = {"topkern": topkern.__version__, "python": platform.python_version()}
    found["torch"] = str(torch.__version__)
    found |= {name: version for name in ("cuda", "hip") if (version := getattr(torch.version, name))}
    try:  # Triton is distributed under several names
        found["triton"] = importlib.import_module("triton").__version__
    except ImportError:
        found["triton"] = None
    for name in ("llvmlite", "transformers"):
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            found[name] = None
    return found


def variables() -> list[str]:
    """The environment's settings that bear on which kernel runs, and how fast."""
    return sorted(f"{k}={v}" for k, v in os.environ.items() if k.startswith("TOPKERN_") or k == "TRITON_INTERPRET")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def allocator_is_off() -> bool:
    """As under compute-sanitizer. Each tensor is then a cudaMalloc, which a CUDA graph cannot capture."""
    return os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "") not in ("", "0")


def affordable_processes(device: torch.device, gib_each: int) -> int:
    """How many children may share a GPU: at most sixteen, with a core and `gib_each` of its memory for each."""
    return max(min(16, cores(), _memory(device) // (gib_each << 30)), 1)


def call_of(case: Case, device: Device, **settings: Any) -> Call:
    """On meta tensors, so it allocates nothing and leaves the device alone."""
    with override(device=device, **settings):
        inputs = case.inputs(Sampler("meta"))
        try:
            return calls_of(case.function, **inputs)[0]
        except (TypeError, ValueError) as error:
            raise ValueError(f"case {case.name} of {case.operation.name}: {error}") from error


def explain_case(case: Case, device: Device, **settings: Any) -> Explanation:
    return call_of(case, device, **settings).explain()


def takers(case: Case, device: Device) -> Iterator[Kernel]:
    """The kernels that take `case` when forced by name, best first."""
    call = call_of(case, device)
    return (k for k in call.operation.kernels if not why_not(k, call.problem, call.settings._replace(kernel=k.name)))


def tactics_of(case: Case, kernel: Kernel, device: Device) -> list[Any]:
    """Those that `kernel` offers for `case`; none if it declines."""
    call = call_of(case, device, kernel=kernel.name)
    return [] if why_not(kernel, call.problem, call.settings) else kernel.tactics(call.problem)


def _memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory
