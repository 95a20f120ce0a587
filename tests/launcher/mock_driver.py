"""Triton's real CUDA driver and C launcher on top of libcuda.c. A library cannot be unloaded: use a process for it."""

import contextlib
import ctypes
import os
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.nvidia import driver as nvidia

from topkern._core.settings import override
from topkern._testing.case import Sampler
from topkern._testing.targets import TARGETS

STREAM = 0x5EA0_0000_0040


@contextlib.contextmanager
def posing_as_hopper():
    """Calls on CPU tensors go all the way to cuLaunchKernelEx, which runs nothing. Yields the library."""
    with tempfile.TemporaryDirectory() as folder:
        path, source = Path(folder, "libcuda.so.1"), Path(__file__).with_name("libcuda.c")
        flags = ["-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-I{x}" for x in nvidia.include_dirs)]
        subprocess.run(["gcc", *flags, source, "-o", path], check=True)
        library = ctypes.CDLL(str(path))
        # The loader answers a name with the first library loaded under it.
        if not hasattr(ctypes.CDLL("libcuda.so.1"), "launch_observer"):
            raise RuntimeError("this process has loaded the real libcuda.so.1, which the mock cannot replace")
        with mock.patch.dict(os.environ, TRITON_LIBCUDA_PATH=folder):
            driver = nvidia.CudaDriver()
            driver.get_device_capability = lambda device: (9, 0)
            driver.get_current_device = lambda: 0
            driver.get_current_stream = lambda device: STREAM
            with mock.patch.object(triton.runtime.driver, "_active", driver), override(device=TARGETS["sm90"]):
                yield library


def blank_inputs(case):
    """A case's inputs on the CPU, never written, so that even large ones take no memory."""
    return {
        name: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) if isinstance(x, torch.Tensor) else x
        for name, x in case.inputs(Sampler("meta")).items()
    }
