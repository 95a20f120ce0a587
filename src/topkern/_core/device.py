"""What dispatch knows about a device."""

import functools
import os
import platform
from typing import Any, NamedTuple

import torch

from topkern._core.processor import VectorUnit, host_unit


class Device(NamedTuple):
    """Declared facts. Kernels read these and never ask the driver, so a device can be posed for offline work."""

    arch: str  # "sm90", "gfx942", or a PyTorch device type such as "cpu"
    name: str
    processors: int  # streaming multiprocessors or compute units
    shared_bytes: int  # the most that one program may use
    interpreted: bool = False  # Triton kernels run in the interpreter
    vectors: VectorUnit | None = None  # what CPU kernels are compiled for, if not for this machine

    @property
    def vector_unit(self) -> VectorUnit:
        return self.vectors or host_unit()

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability as in `sm90`, or 0."""
        return int(self.arch[2:]) if self.arch.startswith("sm") else 0

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def is_gpu(self) -> bool:
        """True for the GPUs that Triton compiles for."""
        return self.capability > 0 or self.is_amd

    @property
    def reads_fp8(self) -> bool:
        """Whether the hardware converts e4m3. Elsewhere kernels take the bytes and decode them."""
        return self.capability >= 89

    @property
    def takes_ptx(self) -> bool:
        """Whether kernels may use NVIDIA's inline assembly."""
        return self.capability > 0 and not self.interpreted

    @property
    def dependent_launch(self) -> bool:
        """Whether a kernel may start in the tail of the one before it."""
        return self.capability >= 90 and not self.interpreted


def interpreter_is_on() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def is_capturing() -> bool:
    """Whether this thread's stream is recording a CUDA graph. Asking does not start CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@functools.cache
def describe_device(device: torch.device) -> Device:
    if device.type != "cuda":
        # The last three matter only to the interpreter, where they make kernels split work as a small GPU would.
        return Device(device.type, _processor_name() if device.type == "cpu" else device.type, 4, 101_376,
                      interpreter_is_on())  # fmt: skip
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        arch, shared_bytes = card.gcnArchName.split(":")[0], card.shared_memory_per_block
    else:
        arch, shared_bytes = f"sm{card.major}{card.minor}", card.shared_memory_per_block_optin
    return Device(arch, card.name, card.multi_processor_count, shared_bytes, interpreter_is_on())


def _processor_name() -> str:
    try:
        with open("/proc/cpuinfo") as lines:
            return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    except (OSError, StopIteration):
        return platform.processor() or platform.machine()
