"""What Hopper kernels share: barriers, TMA descriptors, and one spelling for names that differ between Tritons."""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

# The new name comes first: 3.9 keeps the old ones as stubs that raise when compiled.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
_PUBLIC_REINTERPRET = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))


@gluon.jit
def reinterpret(memory: gl.shared_memory_descriptor, dtype: gl.constexpr, shape: gl.constexpr, layout: gl.constexpr):
    if _PUBLIC_REINTERPRET:
        return memory.reinterpret(dtype, shape, layout)
    else:
        return memory._reinterpret(dtype, shape, layout)  # released Tritons only, so no new one can drop it


@gluon.jit
def make_barriers(COUNT: gl.constexpr, EVEN: gl.constexpr, ODD: gl.constexpr):
    """COUNT mbarriers, which expect EVEN and ODD arrivals in turn."""
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ODD if i % 2 else EVEN)
    return barriers


@gluon.jit
def signal(target: gl.shared_memory_descriptor, condition: gl.tensor = True):
    """Arrive once for the whole warpgroup. `mbarrier.arrive` alone speaks for one thread."""
    barrier()
    mbarrier.arrive(target, pred=condition)


@gluon.jit
def await_copies(source: gl.shared_memory_descriptor, phase: gl.tensor):
    """Wait for data that wgmma will read. cp.async writes through the generic proxy, as a plain store does."""
    mbarrier.wait(source, phase)
    fence_async_shared()


@gluon.jit
def advance(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr):
    """The next stage of a ring, and the phase of its barriers."""
    wrap = stage == STAGES - 1
    return gl.where(wrap, 0, stage + 1), phase ^ wrap.to(gl.int32)


@gluon.jit
def stage_before(stage: gl.tensor, STAGES: gl.constexpr):
    return gl.where(stage == 0, STAGES - 1, stage - 1)


class Describer:
    """Descriptors of tensors that are laid out alike. Triton's checks cost as much as a launch, so they run once."""

    def __init__(self, shape: list[int], strides: list[int], block: list[int], layout: Any) -> None:
        self.settings = shape, strides, block, layout
        self.fields: dict[str, Any] | None = None

    def __call__(self, x: Tensor) -> TensorDescriptor:
        if self.fields is None:
            self.fields = vars(TensorDescriptor(x, *self.settings)) | {"base": None}
        descriptor = object.__new__(TensorDescriptor)
        vars(descriptor).update(self.fields, base=x)
        return descriptor
