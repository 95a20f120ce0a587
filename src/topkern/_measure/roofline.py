"""The device's measured ceilings, and the least time that they allow a case."""

import contextlib
import itertools
from typing import NamedTuple

import torch

from topkern._core.checks import FLOATS, FP8
from topkern._core.unstable import scaled_mm
from topkern._measure.timing import Thunk, Timer
from topkern._testing.case import Case, Sampler


class Ceilings(NamedTuple):
    matmul_tflops: float
    fp8_tflops: float | None  # None where PyTorch has no e4m3 product for the device
    read_gbps: float

    def floor(self, case: Case) -> tuple[float, str]:
        """The least microseconds that `case` can take, and whether "compute" or "memory" sets them."""
        tflops = self.fp8_tflops if case.fp8 and self.fp8_tflops else self.matmul_tflops
        return max((case.flops / tflops / 1e6, "compute"), (case.nbytes / self.read_gbps / 1e3, "memory"))


def measure_ceilings(device: torch.device, timer: Timer, read_gbps: float | None = None) -> Ceilings:
    """Time matrix products and a large read, on random values: zeros draw less power and run faster.

    A CPU's `read_gbps` is given where a better read than PyTorch's has been timed.
    """
    sample = Sampler(device)

    def us(call: Thunk) -> float:
        return timer.burst([timer.capture(call)])[0].us

    def tflops(dtype: torch.dtype, size: int) -> float:
        a, b = sample.normal(size, size, dtype=dtype), sample.normal(size, size, dtype=dtype).T
        if dtype == FP8:
            one = torch.ones((), device=device)
            time = us(lambda: scaled_mm(a, b, one, one, out_dtype=torch.bfloat16, use_fast_accum=True))
        else:
            time = us(lambda: a @ b)
        return 2 * size**3 / time / 1e6

    def gbps(nbytes: int, pieces: int = 1) -> float:
        turns = itertools.cycle(sample.uniform(pieces, nbytes // 4 // pieces))
        return nbytes / pieces / us(lambda: next(turns).sum()) / 1e3

    if device.type == "cuda":
        matmul, read, fp8 = tflops(torch.bfloat16, 8192), gbps(1 << 30), None
        with contextlib.suppress(RuntimeError, ValueError):  # raised by the warm-up, before any capture
            fp8 = tflops(FP8, 8192)
        return Ceilings(matmul, fp8, read)

    # A CPU is shared. A call of many milliseconds is always interrupted, so its median shows this process's share of
    # the core, which a short case then beats. So brief calls are timed too; the longer ones are for many cores.
    brief = {dtype: tflops(dtype, 256) for dtype in FLOATS}
    best = max(brief.values())  # a dtype that the CPU has no instructions for is many times slower
    matmul = max(best, *(tflops(dtype, 768) for dtype in FLOATS if 4 * brief[dtype] > best))
    return Ceilings(matmul, None, read_gbps or max(gbps(128 << 20), gbps(128 << 20, pieces=32)))
