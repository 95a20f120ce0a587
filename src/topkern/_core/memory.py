"""Where a tensor's elements lie."""

import functools
import types
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from topkern._core import unstable


def allocator(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """A function that makes one `torch.empty`, at a third of the host's time where torch.compile's own way applies."""
    plain = functools.partial(torch.empty, tuple(shape), dtype=dtype, device=device)
    if device.type not in ("cpu", "cuda"):
        return plain
    steps = torch.empty(shape, device="meta").stride()
    quick = functools.partial(unstable.empty_strided(device.type), tuple(shape), steps, dtype)
    if device.type == "cpu":
        return quick
    index, current = device.index, unstable.current_gpu_getter()
    return lambda: quick() if current() == index else plain()


def span(x: Tensor) -> int:
    """Bytes from a tensor's first element to the end of its last."""
    if x.numel() == 0:
        return 0
    return (1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))) * x.element_size()


def rows_are_aligned(x: Tensor) -> bool:
    """Whether the last dimension is contiguous and every row starts on 16 bytes, as wide copies need."""
    steps = [stride * x.element_size() for size, stride in zip(x.shape[:-1], x.stride(), strict=False) if size > 1]
    return (x.shape[-1] == 1 or x.stride(-1) == 1) and all(step % 16 == 0 for step in [x.data_ptr(), *steps])


def strides(x: Tensor) -> tuple[int, ...]:
    """Strides for a kernel: 0 where a dimension has one element, since PyTorch leaves any number there."""
    return tuple(stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True))


def twin(x: Tensor) -> Tensor:
    """Fresh memory with the shape, strides and alignment of `x`, so that one compiled kernel serves both."""
    offset = x.data_ptr() % 16 // x.element_size()
    return x.new_empty(offset + span(x) // x.element_size()).as_strided(x.shape, x.stride(), offset)


def extent(x: Tensor) -> Tensor:
    """All the memory from the first element to the last, which can be copied however the elements overlap."""
    return x.detach().as_strided((span(x) // x.element_size(),), (1,))


def copy_of(x: Tensor) -> Tensor:
    copy = twin(x.detach())
    extent(copy).copy_(extent(x))
    return copy


def share_memory(a: Tensor, b: Tensor) -> bool:
    """Whether they have a byte in common. Views that only interleave, such as a pool's keys and values, have none."""
    return _share_memory(b.data_ptr() - a.data_ptr(), *[(x.shape, x.stride(), x.itemsize) for x in (a, b)])


@functools.lru_cache(maxsize=4096)
def _share_memory(distance: int, *layouts: tuple[torch.Size, tuple[int, ...], int]) -> bool:
    """NumPy answers from addresses alone, so these arrays need no memory behind them."""
    arrays = []
    for start, (shape, steps, size) in zip((1 << 56, (1 << 56) + distance), layouts, strict=True):
        layout = {"shape": tuple(shape), "strides": tuple(step * size for step in steps), "typestr": f"V{size}"}
        arrays.append(np.asarray(types.SimpleNamespace(__array_interface__=layout | {"data": (start, True)})))
    return np.may_share_memory(arrays[0], arrays[1], max_work=1_000_000)  # type: ignore[arg-type]


def check_written(name: str, x: Tensor | None) -> None:
    """Each dimension must step over all that the smaller ones cover, as in any slice or permutation."""
    if x is None or x.is_contiguous():  # as an empty tensor is
        return
    covered = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < covered:
            raise ValueError(f"{name} is written, so its elements must not share memory; got strides {x.stride()}")
        covered += stride * (size - 1)


def write_back(target: Tensor, result: Tensor) -> None:
    """Copy as a kernel would write: whatever autograd or inference mode thinks of `target`."""
    with torch.inference_mode():
        target.copy_(result)
