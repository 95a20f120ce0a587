"""`quantize_fp8`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from topkern._core.checks import FLOATS, FP8, Shapes, check_dtype, check_range
from topkern._core.launch import cdiv
from topkern._core.operation import Operation
from topkern._core.problem import Outputs, Problem

_SIZES = int, np.integer, torch.SymInt, np.ndarray  # the last is how torch.compile shows a NumPy scalar


class QuantizeArgs(NamedTuple):
    x: Tensor
    block_rows: int | None
    block_cols: int | None
    pow2_scales: bool
    x_fp8: Tensor
    scales: Tensor


@dataclass(frozen=True, kw_only=True)
class QuantizeProblem(Problem):
    shape: tuple[int, ...]
    block: tuple[int, int] | None
    pow2_scales: bool
    dtype: torch.dtype

    @property
    def rows(self) -> int:
        """The rows of all the tensor's matrices together."""
        return math.prod(self.shape[:-1])

    @property
    def cols(self) -> int:
        return math.prod(self.shape[-1:])

    @property
    def scales_shape(self) -> tuple[int, ...]:
        if self.block is None:
            return ()
        if len(self.shape) == 1:
            return (cdiv(self.shape[0], self.block[1]),)
        return (*self.shape[:-2], cdiv(self.shape[-2], self.block[0]), cdiv(self.shape[-1], self.block[1]))

    def outputs(self) -> Outputs:
        return {"x_fp8": (self.shape, FP8), "scales": (self.scales_shape, torch.float32)}


def _describe(args: QuantizeArgs, shapes: Shapes) -> QuantizeProblem:
    check_dtype("x", args.x, FLOATS)
    block = None
    if args.block_rows is not None and args.block_cols is not None:
        block = args.block_rows, args.block_cols
        check_range("block[0]", block[0], 1)
        check_range("block[1]", block[1], 1)
        if args.x.dim() == 0:
            raise ValueError("x must have at least one dimension unless block is None, got shape []")
    elif args.block_rows is not None or args.block_cols is not None:
        raise TypeError(f"block must be two ints or None, got {(args.block_rows, args.block_cols)}")
    return QuantizeProblem(shape=tuple(args.x.shape), block=block, pow2_scales=args.pow2_scales, dtype=args.x.dtype)


_KERNELS = "triton_quantize", "cpu_quantize", "torch_quantize"
_QUANTIZE = Operation("quantize_fp8", QuantizeArgs, _describe, results=("x_fp8", "scales"), kernels=_KERNELS)


def quantize_fp8(
    x: Tensor, *, block: Sequence[int] | None = (1, 128), pow2_scales: bool = False
) -> tuple[Tensor, Tensor]:
    """Quantise to e4m3, with one scale for each block: real value = stored value x scale.

    A block's scale is its largest finite magnitude, taken as at least 1e-10, over 448. Values round to the nearest
    code, ties to even. NaN and the infinities, which e4m3 lacks, become NaN and change no other value.

    Args:
        x: [..., rows, cols], BF16, FP16 or FP32. A vector is one row.
        block: rows and columns of a block: (1, 128) for activations, (128, 128) for weights. Blocks at the edges
            may be ragged. None gives one scale for the whole tensor.
        pow2_scales: round each scale up to a power of two.

    Returns:
        x_fp8 in x's shape, and FP32 scales [..., ceil(rows / block[0]), ceil(cols / block[1])], or [] for None.
    """
    if block is None:
        done = _QUANTIZE.run(x, pow2_scales=pow2_scales)
    elif not isinstance(block, (tuple, list)) or not all(isinstance(size, _SIZES) for size in block):
        raise TypeError(f"block must be two ints or None, got {block!r}")
    elif len(block) != 2:
        raise ValueError(f"block must be two ints or None, got {block!r}")
    else:
        done = _QUANTIZE.run(x, block[0], block[1], pow2_scales)
    return done.x_fp8, done.scales
