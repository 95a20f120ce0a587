"""How a matrix of weights is stored. Its values and its scales are two tensors, each in the checkpoint's own layout."""

from dataclasses import dataclass

import torch

from topkern._core.checks import FLOATS, FP8


@dataclass(frozen=True)
class WeightFormat:
    """A weight is its stored value times the scale of its block. The last blocks of a matrix may be short."""

    name: str
    dtype: torch.dtype
    scale_dtype: torch.dtype | None = None  # None if there are no scales; the block then only divides the work
    block_rows: int = 128
    block_columns: int = 128

    @property
    def is_scaled(self) -> bool:
        return self.scale_dtype is not None

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return (rows + self.block_rows - 1) // self.block_rows, (columns + self.block_columns - 1) // self.block_columns


BLOCK_FP8 = WeightFormat("fp8", FP8, torch.float32)

_BY_DTYPE = {FP8: BLOCK_FP8} | {dtype: WeightFormat(str(dtype).removeprefix("torch."), dtype) for dtype in FLOATS}


def format_of(dtype: torch.dtype) -> WeightFormat:
    """The format that weights of this dtype are in."""
    return _BY_DTYPE[dtype]
