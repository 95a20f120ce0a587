"""The CPU's vector unit and PyTorch's thread pool: what the vectorised kernels need of a machine."""

import ctypes
import functools
import importlib
import sys
from typing import NamedTuple

import torch

from topkern._core.unstable import TORCH_EXTENSION

OPENMP_FUNCTIONS = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")


class VectorUnit(NamedTuple):
    """What code is compiled for. Kernels shape their tiles by `lanes`, `registers` and `is_zen`."""

    triple: str
    cpu: str
    features: str  # as LLVM spells them: "+avx2,-avx512f"
    lanes: int  # FP32 values in a register
    registers: int

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_zen(self) -> bool:
        """On AMD's cores, unlike Intel's, a subnormal factor costs nothing, and BF16 pairs are as quick as FP32."""
        return self.cpu.startswith("znver")

    def multiplies(self, dtype: torch.dtype) -> bool:
        """Whether it has instructions for products in this 16-bit dtype."""
        return any(map(self.has, _PRODUCTS.get(dtype, ())))


_PRODUCTS = {torch.bfloat16: ("amx-bf16", "avx512bf16", "bf16"), torch.float16: ("amx-fp16", "avx512fp16", "fullfp16")}
_X86 = "x86_64-unknown-linux-gnu"
UNITS = {
    "avx2": VectorUnit(_X86, "haswell", "+avx2,+fma,+f16c", 8, 16),
    "avx512": VectorUnit(_X86, "icelake-server", "+avx2,+fma,+f16c,+avx512bw,+avx512vnni", 16, 32),
    "neon": VectorUnit("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", 4, 32),
}


@functools.cache
def host_unit() -> VectorUnit:
    import llvmlite.binding as llvm

    unit = VectorUnit(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), 0, 0)
    like = UNITS["neon" if not unit.is_x86 else "avx512" if unit.has("avx512bw") else "avx2"]
    return unit._replace(lanes=like.lanes, registers=like.registers)


@functools.cache
def openmp_addresses() -> dict[str, int]:
    """Of the runtime that PyTorch loaded, found through its extension module. Empty if it has another pool."""
    runtime = ctypes.CDLL(TORCH_EXTENSION)
    if not torch.backends.openmp.is_available() or not all(hasattr(runtime, name) for name in OPENMP_FUNCTIONS):
        return {}
    return {name: ctypes.cast(getattr(runtime, name), ctypes.c_void_p).value or 0 for name in OPENMP_FUNCTIONS}


@functools.cache
def why_not_vectors() -> str | None:
    if sys.platform != "linux":
        return f"needs Linux, not {sys.platform}"
    try:
        version = importlib.import_module("llvmlite").__version__
        if tuple(int(part) for part in version.split(".")[:2]) < (0, 47):
            return f"needs llvmlite 0.47 or later, found {version}"
        unit = host_unit()
        importlib.import_module("llvmlite.binding").check_jit_execution()
    except ImportError:
        return "llvmlite is not installed"
    except (OSError, RuntimeError) as error:
        return f"llvmlite cannot run code here ({error})"
    is_arm = unit.triple.startswith("aarch64")
    if not (is_arm or (unit.is_x86 and all(map(unit.has, ("avx2", "fma", "f16c"))))):
        return f"needs a CPU with AVX2, FMA and F16C, or with NEON; this one is {unit.cpu}"
    if not openmp_addresses():
        return "needs a build of PyTorch whose threads are OpenMP's"
    return None
