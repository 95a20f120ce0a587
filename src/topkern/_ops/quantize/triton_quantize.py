"""Quantising in Triton.

A program holds a tile of whole blocks, one above the other: it reads them, finds their scales and writes them. A block
too large for that takes two launches over its pieces: the first raises the block's largest magnitude with an integer
atomic, and the second encodes. There are no barriers. Scratch is 4 bytes for each such block.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from topkern._core import memory
from topkern._core.launch import Launch, cdiv, dependent, next_power_of_2
from topkern._core.plan import Run
from topkern._fp8 import for_kernel
from topkern._lang.basics import release_dependents, wait_for_producer
from topkern._lang.fp8 import block_scale, encode_fp8, finite_or_nan, magnitude
from topkern._ops.quantize.api import QuantizeArgs, QuantizeProblem

LARGEST_TILE = 128 * 128


class Tactic(NamedTuple):
    elements: int  # in a tile, unless one block is larger
    warps: int


def _block(problem: QuantizeProblem) -> tuple[int, int] | None:
    """The block's shape, cut down to the tensor's size, but only in steps, so that few sizes compile."""
    if problem.block is None:
        return None
    rows, cols = (1, *problem.shape)[-2:]
    return min(problem.block[0], next_power_of_2(rows)), min(problem.block[1], next_power_of_2(cols))


def _area(block: tuple[int, int] | None) -> float:
    return math.inf if block is None else next_power_of_2(block[0]) * next_power_of_2(block[1])


def tactics(problem: QuantizeProblem) -> list[Tactic]:
    area = _area(_block(problem))
    if area > LARGEST_TILE:
        return [Tactic(8192, 8), Tactic(4096, 4)]
    if area > 4096:
        return [Tactic(int(area), int(area) // 1024), Tactic(int(area), int(area) // 2048)]
    return [Tactic(4096, 4), Tactic(2048, 4), Tactic(1024, 2)]


@triton.jit
def _matrix_offset(matrix: tl.tensor, sizes: tl.tuple, strides: tl.tuple):
    """`strides` are those of the leading dimensions, innermost first, and `sizes` leaves out the outermost."""
    offset = tl.zeros([], tl.int64)
    for i in tl.static_range(len(sizes)):
        offset += matrix % sizes[i] * strides[i]
        matrix //= sizes[i]
    return offset + matrix * strides[len(sizes)]


@triton.jit(do_not_specialize=["rows", "tiles_down", "tiles_across", "blocks_down", "blocks_across"])
def _quantize(
    x_ptr, x_fp8_ptr, scales_ptr, largest_ptr, rows: tl.tensor, cols: tl.tensor, sizes: tl.tuple, strides: tl.tuple,
    row_stride: tl.tensor, col_stride: tl.tensor, block_rows: tl.tensor, block_cols: tl.tensor, tiles_down: tl.tensor,
    tiles_across: tl.tensor, blocks_down: tl.tensor, blocks_across: tl.tensor, PIECES: tl.constexpr,
    BLOCKS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STEP: tl.constexpr, ONE_SCALE: tl.constexpr,
    POW2: tl.constexpr, CASTS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """A tile is [BLOCKS, ROWS, COLS]. STEP is "both", or "measure" and then "encode" with PIECES (down, across)."""
    release_dependents(DEPENDENT)
    tile = tl.program_id(0)
    across, down = tile % tiles_across, tile // tiles_across % tiles_down
    matrix = (tile // tiles_across // tiles_down).to(tl.int64)
    block_row = (down // PIECES[0]).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None, None]
    block_col = (across // PIECES[1]).to(tl.int64)
    row_within = (down % PIECES[0]).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :, None]
    col_within = (across % PIECES[1]).to(tl.int64) * COLS + tl.arange(0, COLS)[None, None, :]
    if ONE_SCALE:  # each tile is a block of its own, and all share a scale
        block = tl.zeros_like(block_row)
    else:
        block = (matrix * blocks_down + block_row) * blocks_across + block_col
    row, col = block_row * block_rows + row_within, block_col * block_cols + col_within
    inside = (row_within < block_rows) & (row < rows) & (col_within < block_cols) & (col < cols)

    wait_for_producer(DEPENDENT)
    x = tl.load(x_ptr + _matrix_offset(matrix, sizes, strides) + row * row_stride + col * col_stride, inside, 0)
    x = finite_or_nan(x)
    if STEP == "encode":
        largest = tl.load(largest_ptr + block).to(tl.float32, bitcast=True)
    else:
        largest = tl.max(tl.reshape(magnitude(x), [BLOCKS, ROWS * COLS]), 1)[:, None, None]
    if STEP == "measure":
        tl.atomic_max(largest_ptr + block, largest.to(tl.int32, bitcast=True), sem="relaxed")
    else:
        scale, factor = block_scale(largest, POW2)
        codes = encode_fp8(x * factor, x_fp8_ptr.dtype.element_ty, CASTS)
        tl.store(x_fp8_ptr + (matrix * rows + row) * cols + col, codes, inside)
        tl.store(scales_ptr + block, scale, (tile == 0) if ONE_SCALE else (block_row < blocks_down))


def _dimensions(x: Tensor, kept: int) -> list[tuple[int, int]]:
    """At least three (size, stride) pairs. All but the last `kept` dimensions are joined where their strides allow."""
    pairs = list(zip(x.shape, memory.strides(x), strict=True))
    joined: list[tuple[int, int]] = []
    for size, stride in pairs[: max(len(pairs) - kept, 0)]:
        if joined and joined[-1][1] == size * stride:
            joined[-1] = joined[-1][0] * size, stride
        elif size != 1:
            joined.append((size, stride))
    joined += pairs[max(len(pairs) - kept, 0) :]
    return [(1, 0)] * (3 - len(joined)) + joined


def prepare(problem: QuantizeProblem, tactic: Tactic, example: QuantizeArgs) -> Run:
    block, device = _block(problem), problem.device
    kept = 0 if block is None else 1 if block[0] == 1 else 2
    *leading, (rows, row_stride), (cols, col_stride) = _dimensions(example.x, kept)
    in_pieces = _area(block) > LARGEST_TILE
    if in_pieces:
        width = min(next_power_of_2(cols if block is None else block[1]), tactic.elements)
        blocks, height = 1, tactic.elements // width
        block = block or (height, width)
    else:
        assert block is not None
        height, width = (next_power_of_2(size) for size in block)
        blocks = max(tactic.elements // (height * width), 1)
    pieces = cdiv(block[0], height), cdiv(block[1], width)
    blocks_down, blocks_across = cdiv(rows, block[0]), cdiv(cols, block[1])
    # An empty tensor still has one scale when block is None.
    tiles_down, tiles_across = max(cdiv(blocks_down, blocks), 1) * pieces[0], max(blocks_across, 1) * pieces[1]
    matrices = math.prod(size for size, _ in leading)
    sizes, strides = zip(*(reversed(leading) if matrices else [(1, 0)]), strict=True)

    def launch(step: str) -> Launch:
        return Launch(
            _quantize, (max(matrices, 1) * tiles_down * tiles_across,), rows=rows if matrices else 0, cols=cols,
            sizes=sizes[:-1], strides=strides, row_stride=row_stride, col_stride=col_stride, block_rows=block[0],
            block_cols=block[1], tiles_down=tiles_down, tiles_across=tiles_across, blocks_down=blocks_down,
            blocks_across=blocks_across, PIECES=pieces, BLOCKS=blocks, ROWS=height, COLS=width, STEP=step,
            ONE_SCALE=problem.block is None, POW2=problem.pow2_scales, CASTS=device.capability >= 90,
            DEPENDENT=device.dependent_launch, num_warps=tactic.warps, **dependent(device),
        )  # fmt: skip

    steps = [launch("measure"), launch("encode")] if in_pieces else [launch("both")]
    allocate = memory.allocator(problem.scales_shape, torch.int32, example.x.device)

    def run(args: QuantizeArgs) -> None:
        largest = allocate().zero_() if in_pieces else None
        for step in steps:
            step(args.x, for_kernel(args.x_fp8, device), args.scales, largest)

    return run
