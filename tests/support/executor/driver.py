"""A Triton driver that compiles for an NVIDIA target, as far as PTX, and launches into the machine."""

import contextlib
import functools
import types
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from support.executor.launch import Arguments, Finding, machine, run_grid
from support.executor.program import Program

UNFENCED_COPY = "no proxy fence after cp.async"

_program = functools.lru_cache(64)(Program)


class Executor:
    """`seed` picks the order of blocks, warps and lanes. `edit` may change the PTX before it runs."""

    def __init__(self, device, seed=0, edit=None):
        self.device, self.seed, self.edit = device, seed, edit
        self.utils = types.SimpleNamespace(
            load_binary=lambda name, ptx, *rest: (None, ptx, 0, 0, 1024),
            get_device_properties=lambda index: {"max_shared_mem": device.shared_bytes},
        )

    def get_current_target(self):
        return GPUTarget("cuda", self.device.capability, 32)

    def get_current_device(self):
        """Triton keys its kernels in memory by device."""
        return f"executor-{self.device.arch}-{triton.knobs.compilation.disable_line_info}"

    def get_current_stream(self, index):
        return 0

    def launcher_cls(self, source, metadata):
        # A compiled kernel outlives this executor.
        return lambda *arguments: triton.runtime.driver.active.launch(source, metadata, *arguments)

    def forget_launches(self):
        """The next launch follows a kernel of which nothing is known."""
        machine().new_stream()

    def may_omit_copy_fence(self, source):
        """Triton's own pipelines feed wgmma from cp.async with no proxy fence."""
        return not source.fn.is_gluon()

    def launch(self, source, metadata, x, y, z, stream, ptx, *rest):
        program = _program(self.edit(ptx.decode()) if self.edit else ptx.decode())
        arguments = Arguments(source.signature, rest[4:], metadata)  # before them are the profiler's
        findings = run_grid(program, (x, y, z), arguments, metadata, self.seed)
        if self.may_omit_copy_fence(source):
            findings = [finding for finding in findings if not finding.startswith(UNFENCED_COPY)]
        if findings:
            hint = ["TRITON_DISABLE_LINE_INFO=0 adds source lines."] * triton.knobs.compilation.disable_line_info
            heading = f"{program.name} on {self.device.arch}, with seed {self.seed}:"
            raise Finding("\n".join([heading, *findings, *hint]))


@contextlib.contextmanager
def executing(executor):
    """Triton's launches in this block go to `executor`."""
    with (
        mock.patch.object(triton.runtime.driver, "_active", executor),
        # The PTX stands in for the machine code, under a hash that no real launch will look up.
        mock.patch.object(CUDABackend, "make_cubin", lambda backend, ptx, *rest: ptx.encode()),
        mock.patch.object(CUDABackend, "hash", lambda backend: f"executor-{backend.target.arch}"),
        triton.knobs.compilation.scope(),
    ):
        triton.knobs.compilation.store_binary_only = True
        executor.forget_launches()
        yield executor
