"""Packed cache formats. A new one is a `Format` in `FORMATS`."""

import torch
from torch import Tensor

from topkern._core.checks import FP8, check_dtype
from topkern._ops.cache.formats.layout import Format

# DeepSeek-V3.2's 656 bytes a token, which GLM-5 uses too. The key is 576 wide and the value is its first 512.
_DSV32 = Format(name="dsv32", codes=512, group=128, tail=64, exponent_scales=False, scale_bytes=16, split_by_page=False)
# DeepSeek-V4's 584 bytes a token. The key is 512 wide and is the value too.
_DSV4 = Format(name="dsv4", codes=448, group=64, tail=64, exponent_scales=True, scale_bytes=8, split_by_page=True)
FORMATS = {packing.name: packing for packing in (_DSV32, _DSV4)}
BYTES = (torch.uint8, torch.int8, FP8)


def check_format(name: str, cache: Tensor, cache_format: str | None) -> Format | None:
    """The format of a cache [pages, page_size, width], or None for a plain one. A width never identifies a format."""
    known = ", ".join([f"'{packing.name}' ({packing.token_bytes} bytes a token)" for packing in FORMATS.values()])
    if cache_format is None:
        if cache.dtype in BYTES[:2]:
            raise ValueError(f"{name} holds bytes, so cache_format must name its format: {known}; got None")
        return None
    if cache_format not in FORMATS:
        raise ValueError(f"cache_format must be None or one of {known}; got '{cache_format}'")
    packing = FORMATS[cache_format]
    check_dtype(name, cache, BYTES, f"for cache_format '{cache_format}'")
    if cache.dim() != 3 or cache.shape[2] != packing.token_bytes:
        wanted = f"[pages, page_size, {packing.token_bytes}] for cache_format '{cache_format}'"
        raise ValueError(f"{name} must have shape {wanted}, got {list(cache.shape)}")
    page_is_whole = cache.shape[1] <= 1 or cache.stride(1) == packing.token_bytes
    if packing.split_by_page and not (page_is_whole and cache.stride(2) == 1):
        raise ValueError(f"each page of {name} must be contiguous for '{cache_format}', got strides {cache.stride()}")
    return packing
