"""Where a CPU kernel finds the parts of a token in a packed cache."""

from typing import Any

import torch

from topkern._core.checks import FP8
from topkern._ops.cache.formats.layout import Format
from topkern._vector import Rows, Value


def fields_of(cache: Rows, packing: Format, slot: Value) -> list[Rows]:
    """The token's e4m3 codes, and the bytes of its scales and of its tail."""
    page_size: Any = cache.shape[1]
    token_stride: Any = cache.strides[1]
    page, step = cache.at(slot // page_size).pointer, cache.strides[2]
    return [
        Rows(page + (slot % page_size * stride + start * step), dtype, cache.shape[2:], [step])
        for (start, stride), dtype in zip(
            packing.places(page_size, token_stride), (FP8, torch.uint8, torch.uint8), strict=True
        )
    ]
