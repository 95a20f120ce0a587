"""Products with block-scaled weights in PyTorch, in FP32. Activations are never quantised."""

from typing import NamedTuple

import torch
from torch import Tensor

from topkern._fp8 import widen
from topkern._ops.moe.formats import WeightFormat, format_of, typed_scale
from topkern._ops.moe.problem import CHUNK_TOKENS, ProductProblem


class Tactic(NamedTuple):
    panel_values: int  # weights decoded at once
    tokens: int = CHUNK_TOKENS


def panel_tactics(problem: ProductProblem) -> list[Tactic]:
    sizes = (1 << 19, 1 << 17, 1 << 21) if problem.device.arch == "cpu" else (1 << 24, 1 << 22)
    return [Tactic(size) for size in sizes]


def _unpack(codes: Tensor, nibble: str) -> Tensor:
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    if nibble == "int4":
        return nibbles.float().sub_(8)
    # With its sign in bit 15 and the rest in bits 9 to 11, an e2m1 is the FP16 of its value over 2 ** 14.
    bits = nibbles.to(torch.int16).bitwise_left_shift_(12).bitwise_right_shift_(3).bitwise_and_(-0x7200)
    return bits.view(torch.float16).float().mul_(2**14)


def decode(
    values: Tensor, scale: Tensor | None, block_rows: int | None = None, stored: WeightFormat | None = None
) -> Tensor:
    """A matrix as FP32, with its block scales applied. Activations give `block_rows`, as theirs is not the weights'."""
    stored = stored or format_of(values.dtype)
    wide = _unpack(values, stored.nibble) if stored.nibble else widen(values)
    if scale is None or not stored.is_scaled:
        return wide
    return apply_scales(wide, scale, block_rows or stored.block_rows, stored.block_columns)


def apply_scales(wide: Tensor, scale: Tensor, down: int, across: int) -> Tensor:
    """In place, with one scale for each block of `down` x `across`."""
    (rows, columns), scale = wide.shape, typed_scale(scale).float()
    if rows % down == 0 and columns % across == 0:
        wide.unflatten(1, (-1, across)).unflatten(0, (-1, down)).mul_(scale[:, None, :, None])
        return wide
    return wide.mul_(scale.repeat_interleave(down, 0)[:rows].repeat_interleave(across, 1)[:, :columns])


def project(
    x: Tensor, w: Tensor, scale: Tensor | None, stored: WeightFormat, panel_values: int, row_by_row: bool
) -> Tensor:
    """FP32 x [t, k] times w [n, k] transposed. Weights are decoded a panel at a time, so that it stays in cache.

    A BLAS rounds a row by its place and its company; `row_by_row` gives each row a product of its own.
    """
    n, k, block = len(w), x.shape[1], stored.block_rows
    step = max(panel_values // (block * max(k, 1)), 1) * block
    out = x.new_empty(len(x), n)
    for first in range(0, n, step):
        scales = None if scale is None else scale[first // block : (first + step) // block]
        panel = decode(w[first : first + step], scales, stored=stored).contiguous()
        target = out[:, first : first + step]
        if row_by_row:
            for row, result in zip(x, target, strict=True):
                result.copy_(panel @ row.clone())
        else:
            torch.mm(x, panel.T, out=target)
    return out
