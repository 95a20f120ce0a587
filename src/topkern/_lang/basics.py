"""Small device functions that most kernels need."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

LOWEST = tl.constexpr(-3.4028234663852886e38)  # the least finite FP32
INF = tl.constexpr(float("inf"))  # NaN cannot be a constant too: Triton would find it changed at every launch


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


@triton.jit
def load_words(bytes_ptr, index: tl.tensor, mask: tl.tensor, step: tl.tensor, dtype: tl.constexpr, WHOLE: tl.constexpr):
    """Element `index` of the run of `dtype` that starts at `bytes_ptr`, or 0 where masked.

    `step` is the distance between a value's bytes. With WHOLE it is 1 and values are aligned; else they move bytewise.
    """
    if WHOLE:
        return tl.load(bytes_ptr.to(tl.pointer_type(dtype)) + index, mask, other=0.0)
    else:
        SIZE: tl.constexpr = dtype.primitive_bitwidth // 8
        first = tl.cast(index, tl.int64) * SIZE
        word = tl.load(bytes_ptr + first * step, mask, other=0).to(tl.uint32)
        for i in tl.static_range(1, SIZE):
            word |= tl.load(bytes_ptr + (first + i) * step, mask, other=0).to(tl.uint32) << 8 * i
        return (word.to(tl.uint16) if SIZE == 2 else word).to(dtype, bitcast=True)


@triton.jit
def store_words(bytes_ptr, index: tl.tensor, x: tl.tensor, mask: tl.tensor, step: tl.tensor, WHOLE: tl.constexpr):
    if WHOLE:
        tl.store(bytes_ptr.to(tl.pointer_type(x.dtype)) + index, x, mask)
    else:
        SIZE: tl.constexpr = x.dtype.primitive_bitwidth // 8
        word = x.to(tl.uint16 if SIZE == 2 else tl.uint32, bitcast=True)
        for i in tl.static_range(SIZE):
            tl.store(bytes_ptr + (tl.cast(index, tl.int64) * SIZE + i) * step, (word >> 8 * i).to(tl.uint8), mask)
