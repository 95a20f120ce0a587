"""A packed cache in PyTorch: views of its fields, and the way from values to bytes and back."""

import torch
from torch import Tensor

from topkern._core.checks import FP8
from topkern._fp8 import block_scale, finite_or_nan, narrow, widen
from topkern._ops.cache.formats.layout import FP16_MAX, FP16_MAX_AS_CODE, FP16_MAX_AS_TAIL, Format


def field_views(packing: Format, cache: Tensor) -> list[Tensor]:
    """The codes, the scales and the tail, as views [pages, page_size, bytes]."""
    raw = cache.view(torch.uint8)
    step, places = raw.stride(2), packing.places(raw.shape[1], raw.stride(1))
    return [
        raw.as_strided((*raw.shape[:2], width), (raw.stride(0), stride, step), raw.storage_offset() + start * step)
        for (start, stride), width in zip(places, packing.field_bytes, strict=True)
    ]


def typed(raw: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bits as `dtype`, along the last dimension, whatever the strides."""
    flat = raw.clone(memory_format=torch.contiguous_format).as_strided((raw.numel(),), (1,))
    return flat.view(dtype).view(*raw.shape[:-1], raw.shape[-1] * raw.element_size() // dtype.itemsize)


def _power_of_two(exponent: Tensor) -> Tensor:
    """2 ** (exponent - 127) for an int32 in [0, 254], and NaN for 255."""
    return (exponent << 23 | ((exponent == 0) | (exponent == 255)).int() << 22).view(torch.float32)


def read_rows(packing: Format, cache: Tensor, page: Tensor, offset: Tensor) -> Tensor:
    """FP32 rows [..., width] of the given tokens."""
    codes, scales, tail = (field[page, offset] for field in field_views(packing, cache))
    scales = _power_of_two(scales.int()) if packing.exponent_scales else typed(scales, torch.float32)
    values = widen(codes.view(FP8)).unflatten(-1, (-1, packing.group)) * scales[..., None]
    return torch.cat([values.flatten(-2), typed(tail, torch.bfloat16).float()], -1)


def _kept_in_fp16(x: Tensor, limit: float) -> Tensor:
    return torch.where(x.abs() <= FP16_MAX, x.clamp(-limit, limit), x)


def pack_rows(packing: Format, rows: Tensor) -> list[Tensor]:
    """The bytes of each field. A scale is the least power of two that brings its group's finite values within 448."""
    groups = _kept_in_fp16(finite_or_nan(rows[:, : packing.codes]), FP16_MAX_AS_CODE).unflatten(1, (-1, packing.group))
    scale, factor = block_scale(groups.abs().nan_to_num_(0).amax(2), pow2=True)
    codes = narrow(groups * factor[..., None], FP8).flatten(1).view(torch.uint8)
    scales = (scale.view(torch.int32) >> 23).to(torch.uint8) if packing.exponent_scales else typed(scale, torch.uint8)
    tail = _kept_in_fp16(rows[:, packing.codes :].float(), FP16_MAX_AS_TAIL).bfloat16()
    return [codes, scales, typed(tail, torch.uint8)]
