"""Small device functions that most kernels need."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

LOWEST = tl.constexpr(-3.4028234663852886e38)  # the least finite FP32


@triton.jit
def load_scale(scale):
    """A descale as FP32, whether it came as a number or as a pointer."""
    if isinstance(scale, tl.tensor) and scale.dtype.is_ptr():
        return tl.load(scale).to(tl.float32)
    else:
        return tl.cast(scale, tl.float32)


@triton.jit
def load_clamped(ptr, low: tl.tensor, high: tl.tensor):
    """An int32 or int64 length as an int32 within [low, high]."""
    return tl.minimum(tl.maximum(tl.load(ptr), low), high).to(tl.int32)


@triton.jit
def release_dependents(DEPENDENT: tl.constexpr):
    """Let the next kernel start its prologue. DEPENDENT is `device.dependent_launch`."""
    if DEPENDENT:
        gdc_launch_dependents()


@triton.jit
def wait_for_producer(DEPENDENT: tl.constexpr):
    """Wait until the kernel before this one has ended and its writes are visible.

    A loop around this must be a `tl.range` with `num_stages=1`: Triton's pipeliner moves loads above the wait.
    """
    if DEPENDENT:
        gdc_wait()
