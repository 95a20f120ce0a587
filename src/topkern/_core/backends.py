"""The back ends, one record each. A kernel belongs to the one that its module is named after."""

import functools
import importlib
from collections.abc import Callable
from typing import NamedTuple

from topkern._core import processor
from topkern._core.device import Device


class Backend(NamedTuple):
    name: str
    why_not: Callable[[Device], str | None]  # a reason that holds for all its kernels
    is_compiled: bool = True  # else its kernels are made of PyTorch's operators
    is_for_gpus: bool = False  # Triton compiles it; on a CPU it only runs interpreted, and only when forced


@functools.cache
def why_not_triton() -> str | None:
    try:
        version = importlib.import_module("triton").__version__
    except ImportError:
        return "Triton is not installed"
    if tuple(int(part) for part in version.split(".")[:2]) < (3, 6):
        return f"needs Triton 3.6 or later, found {version}"
    return None


def _why_not_gpu(device: Device) -> str | None:
    if not (device.is_gpu or (device.arch == "cpu" and device.interpreted)):
        return f"needs an NVIDIA or AMD GPU, not {device.arch} (or CPU tensors and TRITON_INTERPRET=1)"
    if 0 < device.capability < 80:
        return f"needs sm80 or later, not {device.arch}"
    return why_not_triton()


def _why_not_hopper(device: Device) -> str | None:
    return why_not_triton() if device.arch == "sm90" else f"needs a Hopper GPU (sm90), not {device.arch}"


def _why_not_cpu(device: Device) -> str | None:
    return processor.why_not_vectors() if device.arch == "cpu" else f"needs a CPU, not {device.arch}"


GLUON = Backend("gluon", _why_not_hopper, is_for_gpus=True)
TRITON = Backend("triton", _why_not_gpu, is_for_gpus=True)
CPU = Backend("cpu", _why_not_cpu)
TORCH = Backend("torch", lambda device: None, is_compiled=False)

BACKENDS = {backend.name: backend for backend in (GLUON, TRITON, CPU, TORCH)}  # best first
KERNEL_NAMES: set[str] = set()  # each operation adds its own


def backend_of(kernel: str) -> Backend:
    return BACKENDS[kernel.partition("_")[0]]
