"""Products with block-scaled weights in PyTorch, in FP32. Activations are never quantised."""

import torch
from torch import Tensor

from topkern._ops.fp8 import widen
from topkern._ops.moe.formats import format_of


def decode(values: Tensor, scale: Tensor | None, block_rows: int | None = None) -> Tensor:
    """A matrix as FP32, with its block scales applied. Activations give `block_rows`, as theirs is not the weights'."""
    wide, stored = widen(values), format_of(values.dtype)
    if scale is None or not stored.is_scaled:
        return wide
    (rows, columns), down, across = wide.shape, block_rows or stored.block_rows, stored.block_columns
    if rows % down == 0 and columns % across == 0:
        wide.unflatten(1, (-1, across)).unflatten(0, (-1, down)).mul_(scale[:, None, :, None])
        return wide
    return wide.mul_(scale.repeat_interleave(down, 0)[:rows].repeat_interleave(across, 1)[:, :columns])


def project(x: Tensor, w: Tensor, scale: Tensor | None, panel_values: int, row_by_row: bool) -> Tensor:
    """FP32 x [t, k] times w [n, k] transposed. Weights are decoded a panel at a time, so that it stays in cache.

    A BLAS rounds a row by its place and its company; `row_by_row` gives each row a product of its own.
    """
    (n, k), block = w.shape, format_of(w.dtype).block_rows
    step = max(panel_values // (block * max(k, 1)), 1) * block
    out = x.new_empty(len(x), n)
    for first in range(0, n, step):
        scales = None if scale is None else scale[first // block : (first + step) // block]
        panel, target = decode(w[first : first + step], scales).contiguous(), out[:, first : first + step]
        if row_by_row:
            for row, result in zip(x, target, strict=True):
                result.copy_(panel @ row.clone())
        else:
            torch.mm(x, panel.T, out=target)
    return out
