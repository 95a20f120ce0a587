"""How a matrix of weights is stored. Its values and its scales are two tensors, each in the checkpoint's own layout."""

from dataclasses import dataclass

import torch
from torch import Tensor

from topkern._core.checks import FLOATS, FP8

E8M0 = torch.float8_e8m0fnu


@dataclass(frozen=True)
class WeightFormat:
    """A weight is its stored value times the scale of its block. The last blocks of a matrix may be short."""

    name: str
    dtype: torch.dtype
    scale_dtypes: tuple[torch.dtype, ...] = ()  # with none, the block only divides the work
    block_rows: int = 128
    block_columns: int = 128
    nibble: str | None = None  # "e2m1", or "int4" for the nibble less 8. A byte holds two, the first in its low half
    has_factor: bool = False  # a whole matrix may have a further scale

    @property
    def is_scaled(self) -> bool:
        return bool(self.scale_dtypes)

    @property
    def packing(self) -> int:
        """Weights in one stored element."""
        return 2 if self.nibble else 1

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return (rows + self.block_rows - 1) // self.block_rows, (columns + self.block_columns - 1) // self.block_columns


BLOCK_FP8 = WeightFormat("fp8", FP8, (torch.float32, torch.bfloat16, torch.float16, E8M0))
PACKED = {
    "mxfp4": WeightFormat("mxfp4", torch.uint8, (torch.uint8, E8M0), 1, 32, "e2m1"),
    "nvfp4": WeightFormat("nvfp4", torch.uint8, (FP8,), 1, 16, "e2m1", has_factor=True),
    "int4": WeightFormat("int4", torch.uint8, FLOATS, 1, 32, "int4"),
}

_BY_DTYPE = {FP8: BLOCK_FP8} | {dtype: WeightFormat(str(dtype).removeprefix("torch."), dtype) for dtype in FLOATS}


def format_of(dtype: torch.dtype, name: str | None = None) -> WeightFormat:
    """The packed format of that name, or else the one that weights of this dtype are in."""
    return _BY_DTYPE[dtype] if name is None else PACKED[name]


def typed_scale(scale: Tensor) -> Tensor:
    """Scales that come as plain bytes are exponents."""
    return scale.view(E8M0) if scale.dtype == torch.uint8 else scale
