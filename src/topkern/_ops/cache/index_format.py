"""The indexer's cache: in each page, the e4m3 keys of all tokens, then one FP32 scale for each."""

from torch import Tensor

from topkern._core.checks import FLOATS, check_dtype
from topkern._ops.cache.formats import BYTES
from topkern._ops.cache.formats.layout import Format


def index_format(d: int) -> Format:
    return Format(name="index", codes=d, group=d, tail=0, exponent_scales=False, scale_bytes=4, split_by_page=True)


def check_index_cache(name: str, cache: Tensor, d: int, source: str) -> Format | None:
    """Check a cache of `d`-wide keys, and return its format, or None for plain floats. `source` is what set `d`."""
    check_dtype(name, cache, (*BYTES, *FLOATS))
    packed = cache.dtype in BYTES
    width = d + 4 if packed else d
    if cache.dim() != 3 or cache.shape[2] != width:
        note = f" ({d} e4m3 values and an FP32 scale a token)" if packed else ""
        wanted = f"[pages, page_size, {width}]{note} to go with {source}"
        raise ValueError(f"{name} must have shape {wanted}, got {list(cache.shape)}")
    if packed and cache.shape[0] > 0 and (cache.stride(2) != 1 or (cache.shape[1] > 1 and cache.stride(1) != width)):
        raise ValueError(f"each page of {name} must be contiguous, got strides {cache.stride()}")
    return index_format(d) if packed else None
