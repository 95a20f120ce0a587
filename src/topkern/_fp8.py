"""e4m3 in PyTorch: its descales, quick decoding on a CPU, and an encoding that saturates."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from topkern._core.checks import FP8, FP32_MAX
from topkern._core.device import Device
from topkern._core.signature import Scale

FP8_MAX = 448.0
_CODES = FP8, torch.uint8


@functools.cache
def _pair_table() -> Tensor:
    """Entry i holds, as one int64, the two FP32 values of the two bytes of i."""
    codes = torch.arange(65536, dtype=torch.int32, device="cpu").to(torch.uint16)
    return codes.view(FP8).float().view(torch.int64)


def widen(x: Tensor) -> Tensor:
    """Any float tensor as FP32. On a CPU, a table decodes e4m3 ten times faster than `.float()`."""
    if x.dtype != FP8 or not x.is_cpu or x.numel() % 2 or x.numel() < 1024:
        return x.float()
    codes = x.view(torch.uint8).contiguous().view(-1)
    pairs = (codes.clone() if codes.storage_offset() % 2 else codes).view(torch.uint16)
    return _pair_table().index_select(0, pairs.int()).view(torch.float32).view(x.shape)


def narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, except that e4m3 saturates where PyTorch may give NaN."""
    return (x.clamp(-FP8_MAX, FP8_MAX) if dtype == FP8 else x).to(dtype)


def finite_or_nan(x: Tensor) -> Tensor:
    """An FP32 copy with NaN for each infinity. e4m3 has none, and saturating would make it an ordinary number."""
    return x.float().nan_to_num(torch.nan, torch.nan, torch.nan)


def as_fp32(descale: float | Tensor | None, like: Tensor) -> Tensor:
    """A tensor on `like`'s device, so that a descale gives the same bits however it came. None stands for 1."""
    if isinstance(descale, Tensor):
        return descale.float().reshape(())
    return like.new_full((), 1.0 if descale is None else descale, dtype=torch.float32)


def for_kernel(x: Tensor, device: Device) -> Tensor:
    """A Triton kernel takes e4m3 as bytes where the hardware cannot convert it; `_lang.fp8` decodes both."""
    return x.view(torch.uint8) if x.dtype == FP8 and not device.reads_fp8 else x


def block_scale(largest: Tensor, pow2: bool = False) -> tuple[Tensor, Tensor]:
    """From a block's largest finite magnitude: the scale to store, and the factor by which to multiply its values."""
    largest = largest.clamp(1e-10, FP32_MAX)
    if not pow2:
        return largest * (1 / FP8_MAX), torch.full_like(largest, FP8_MAX) / largest
    # 448 is 1.75 x 2^8, so a mantissa above 1.75 carries into the exponent.
    exponent = ((largest.view(torch.int32) + 0x1FFFFF) >> 23) - 8
    return (exponent << 23).view(torch.float32), ((254 - exponent) << 23).view(torch.float32)


def descale_of(x: Any, scale: Any) -> Any:
    """A scale counts only beside FP8 or bytes. What is no scale at all is passed on, for the checks to refuse."""
    if scale is None or getattr(x, "dtype", None) in _CODES:
        return scale
    return None if isinstance(scale, (float, int, Tensor, np.number, np.ndarray)) else scale


def require_scale(name: str, scale: Scale, owner: str, x: Tensor) -> None:
    if x.dtype == FP8 and scale is None:
        raise ValueError(f"{name} is required because {owner} is FP8 (real value = stored value x {name}), got None")
