"""Quantising in PyTorch, a piece at a time, so that scratch stays within 16 bytes for each element of a piece."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from topkern._core.plan import Run
from topkern._fp8 import FP8_MAX, block_scale, finite_or_nan
from topkern._ops.quantize.api import QuantizeArgs, QuantizeProblem

Index = tuple[slice, ...]


class Tactic(NamedTuple):
    elements: int  # in a piece, unless one block is larger


def tactics(problem: QuantizeProblem) -> list[Tactic]:
    return [Tactic(1 << bits) for bits in ((18, 16, 20) if problem.device.arch == "cpu" else (24,))]


def _pieces(counts: tuple[int, ...], most: int) -> Iterator[Index]:
    """Boxes of at most `most` cells that cover a grid."""
    inner = math.prod(counts[1:])
    if not counts:
        yield ()
    elif inner <= most:
        step = most // max(inner, 1)
        for start in range(0, counts[0], step):
            yield slice(start, start + step), *(slice(0, count) for count in counts[1:])
    else:
        for start in range(counts[0]):
            for rest in _pieces(counts[1:], most):
                yield slice(start, start + 1), *rest


def _whole(problem: QuantizeProblem, tactic: Tactic) -> Run:
    pieces = list(_pieces(problem.shape, tactic.elements)) if 0 not in problem.shape else []

    def run(args: QuantizeArgs) -> None:
        largest = torch.zeros_like(args.scales)
        for piece in pieces:
            largest = torch.maximum(largest, args.x[piece].abs().float().nan_to_num_(0, 0).max())
        scale, factor = block_scale(largest, problem.pow2_scales)
        args.scales.copy_(scale)
        for piece in pieces:
            args.x_fp8[piece].copy_(finite_or_nan(args.x[piece]).mul_(factor).clamp_(-FP8_MAX, FP8_MAX))

    return run


def _quantize_blocks(x: Tensor, x_fp8: Tensor, scales: Tensor, block: tuple[int, int], pow2: bool) -> None:
    rows, cols = x.shape[-2:]
    height, width = min(block[0], rows), min(block[1], cols)
    values = finite_or_nan(x)
    if rows % height or cols % width:
        values = pad(values, (0, -cols % width, 0, -rows % height))
    blocks = values.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))
    scale, factor = block_scale(blocks.abs().nan_to_num_(0).amax(-1).amax(-2), pow2)
    scales.copy_(scale)
    scaled = blocks.mul_(factor[..., None, :, None]).clamp_(-FP8_MAX, FP8_MAX)
    x_fp8.copy_(scaled.reshape(values.shape)[..., :rows, :cols])


def prepare(problem: QuantizeProblem, tactic: Tactic, example: QuantizeArgs) -> Run:
    if (block := problem.block) is None:
        return _whole(problem, tactic)
    rows, cols = (1, *problem.shape)[-2:]
    area = min(block[0], rows) * min(block[1], cols)
    pieces = []
    for blocks in _pieces(tuple(torch.atleast_2d(example.scales).shape), max(tactic.elements // area, 1)):
        inner = (slice(part.start * size, part.stop * size) for part, size in zip(blocks[-2:], block, strict=True))
        pieces.append((blocks, (*blocks[:-2], *inner)))

    def run(args: QuantizeArgs) -> None:
        x, x_fp8, scales = torch.atleast_2d(args.x, args.x_fp8, args.scales)
        for blocks, elements in pieces:
            _quantize_blocks(x[elements], x_fp8[elements], scales[blocks], block, problem.pow2_scales)

    return run
