"""The steps before a grouped product: sorting the pairs by expert, and quantising x.

Sorting gives each local pair a row; an expert's rows are contiguous and unpadded. A program ranks a chunk of pairs
with integer atomics, whose order changes no result. With more than one chunk that is a launch of its own. Then each
program turns its ranks into rows and writes a share of the table of blocks. Further programs of that launch quantise,
and wait for nothing.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from topkern._core.checks import FP8
from topkern._core.launch import Launch, cdiv, dependent, next_power_of_2
from topkern._core.memory import allocator
from topkern._lang.basics import release_dependents, wait_for_producer
from topkern._ops.moe.operands import padded, row_stride
from topkern._ops.moe.problem import LinearProblem, MoeArgs, MoeProblem
from topkern._ops.moe.tiles import BLOCK, local_expert, quantise, within

CHUNK = tl.constexpr(1024)  # pairs that one program sorts
QUANTISED_BLOCKS = tl.constexpr(64)  # of BLOCK values, for one program
_NO_CODES = (None,) * 3  # x, its codes and their scales, where nothing is quantised


class Sorted(NamedTuple):
    x: Tensor  # as given, or its codes, which are unwritten for a token with no local expert
    x_scale: Tensor | None
    row_of: Tensor  # int32 [pairs]
    token_of: Tensor  # int32 [rows]
    blocks: Tensor  # int32 [most blocks, 4]: expert, first row, row count, a zeroed counter
    header: Tensor  # int32 [4]: the number of blocks, then zeroed counters


@triton.jit(do_not_specialize=["pairs", "expert_offset"])
def _count(
    ids_ptr, counts_ptr, row_ptr, pairs: tl.tensor, expert_offset: tl.tensor, EXPERTS: tl.constexpr,
    BINS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """Count a chunk's pairs for each expert, and leave in row_ptr each pair's rank within its chunk and expert."""
    release_dependents(DEPENDENT)
    pair, counts = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK), counts_ptr + tl.program_id(0) * BINS
    expert, local = local_expert(ids_ptr, pair, pair < pairs, expert_offset, EXPERTS)
    tl.store(counts + tl.arange(0, BINS), 0)
    tl.debug_barrier()
    tl.store(row_ptr + pair, tl.atomic_add(counts + expert, 1, local, sem="relaxed"), local)


@triton.jit
def _place(
    ids_ptr, counts_ptr, row_ptr, token_ptr, blocks_ptr, header_ptr, pairs: tl.tensor, chunks: tl.tensor,
    expert_offset: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BINS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    AT_ONCE: tl.constexpr = 16 if BINS <= 512 else 1
    program, bins = tl.program_id(0), tl.arange(0, BINS)
    pair = program * CHUNK + tl.arange(0, CHUNK)
    expert, local = local_expert(ids_ptr, pair, pair < pairs, expert_offset, EXPERTS)
    rank = tl.load(row_ptr + pair, local, other=0, cache_modifier=".cg")
    total, earlier = tl.zeros([BINS], tl.int32), tl.zeros([BINS], tl.int32)
    for first in range(0, chunks, AT_ONCE):
        chunk = first + tl.arange(0, AT_ONCE)[:, None]
        counts = tl.load(counts_ptr + chunk * BINS + bins[None, :], chunk < chunks, other=0, cache_modifier=".cg")
        total += tl.sum(counts, 0)
        earlier += tl.sum(tl.where(chunk < program, counts, 0), 0)
    start = tl.cumsum(total, 0) - total
    row = tl.gather(start + earlier, expert, 0) + rank
    tl.store(row_ptr + pair, row, local)
    tl.store(token_ptr + row, pair // TOP_K, local)

    blocks = (total + ROWS - 1) // ROWS
    first_block = tl.cumsum(blocks, 0) - blocks
    for j in range(program, tl.max(blocks, 0), chunks):
        entry = blocks_ptr + (first_block + j) * 4
        tl.store(entry, bins, j < blocks)
        tl.store(entry + 1, start + j * ROWS, j < blocks)
        tl.store(entry + 2, tl.minimum(total - j * ROWS, ROWS), j < blocks)
        tl.store(entry + 3, 0, j < blocks)
    if program == 0:
        tl.store(header_ptr + tl.arange(0, 4), tl.where(tl.arange(0, 4) == 0, tl.sum(blocks, 0), 0))


@triton.jit
def _quantise_blocks(
    x_ptr, codes_ptr, scales_ptr, block: tl.tensor, wanted: tl.tensor, K: tl.constexpr, STRIDE: tl.constexpr,
    CASTS: tl.constexpr,
):  # fmt: skip
    """Blocks are numbered through all rows of x. The codes of a row's last block end in zeros."""
    ACROSS: tl.constexpr = (K + BLOCK - 1) // BLOCK
    lane = tl.arange(0, BLOCK)[None, :]
    target, column = block.to(tl.int64)[:, None] * BLOCK + lane, (block % ACROSS * BLOCK)[:, None] + lane
    source = target if STRIDE == ACROSS * BLOCK else (block // ACROSS).to(tl.int64)[:, None] * STRIDE + column
    x = tl.load(x_ptr + source, wanted[:, None] & within(column, K, BLOCK), other=0.0, eviction_policy="evict_first")
    codes, scale = quantise(x, tl.float8e4nv, CASTS)
    tl.store(codes_ptr + target, codes, wanted[:, None])
    tl.store(scales_ptr + block, scale, wanted)


@triton.jit(do_not_specialize=["pairs", "chunks", "expert_offset"])
def _place_and_quantise(
    ids_ptr, counts_ptr, x_ptr, codes_ptr, scales_ptr, row_ptr, token_ptr, blocks_ptr, header_ptr, pairs: tl.tensor,
    chunks: tl.tensor, expert_offset: tl.tensor, EXPERTS: tl.constexpr, HIDDEN: tl.constexpr, STRIDE: tl.constexpr,
    TOP_K: tl.constexpr, BINS: tl.constexpr, CHOICES: tl.constexpr, ROWS: tl.constexpr, COUNTED: tl.constexpr,
    CASTS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    release_dependents(DEPENDENT)
    if tl.program_id(0) < chunks:
        if COUNTED:
            wait_for_producer(DEPENDENT)
        else:
            _count(ids_ptr, counts_ptr, row_ptr, pairs, expert_offset, EXPERTS, BINS, DEPENDENT=False)
            tl.debug_barrier()
        _place(
            ids_ptr, counts_ptr, row_ptr, token_ptr, blocks_ptr, header_ptr, pairs, chunks, expert_offset, EXPERTS,
            TOP_K, BINS, ROWS,
        )  # fmt: skip
    elif x_ptr is not None:
        block = (tl.program_id(0) - chunks) * QUANTISED_BLOCKS + tl.arange(0, QUANTISED_BLOCKS)
        choice = tl.arange(0, CHOICES)[None, :]
        pair = (block // ((HIDDEN + BLOCK - 1) // BLOCK) * TOP_K)[:, None] + choice
        _, local = local_expert(ids_ptr, pair, (choice < TOP_K) & (pair < pairs), expert_offset, EXPERTS)
        _quantise_blocks(x_ptr, codes_ptr, scales_ptr, block, tl.max(local.to(tl.int32), 1) > 0, HIDDEN, STRIDE, CASTS)


@triton.jit(do_not_specialize=["blocks"])
def _quantise_rows(
    x_ptr, codes_ptr, scales_ptr, blocks: tl.tensor, K: tl.constexpr, STRIDE: tl.constexpr, CASTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):  # fmt: skip
    release_dependents(DEPENDENT)
    block = tl.program_id(0) * QUANTISED_BLOCKS + tl.arange(0, QUANTISED_BLOCKS)
    _quantise_blocks(x_ptr, codes_ptr, scales_ptr, block, block < blocks, K, STRIDE, CASTS)


def room_for_codes(rows: int, columns: int, device: torch.device) -> Callable[[], tuple[Tensor, Tensor]]:
    codes = allocator((rows, padded(columns)), FP8, device)
    scales = allocator((rows, cdiv(columns, BLOCK.value)), torch.float32, device)
    return lambda: (codes(), scales())


class Sorter:
    """Sorts into blocks of at most `rows` rows, and quantises x if the product needs that."""

    def __init__(self, problem: MoeProblem, example: MoeArgs, rows: int) -> None:
        pairs, device, where = problem.pairs, problem.device, example.x.device
        bins, chunks = next_power_of_2(problem.experts), cdiv(pairs, CHUNK.value)
        self.most_blocks = pairs // rows + min(problem.experts, pairs)
        self.counts = allocator((chunks, bins), torch.int32, where)
        self.tables = [allocator(n, torch.int32, where) for n in ((pairs,), (pairs,), (self.most_blocks, 4), (4,))]
        quantises = problem.dot_dtype == FP8 and problem.x_dtype != FP8
        self.codes = room_for_codes(problem.tokens, problem.hidden, where) if quantises else None
        blocks = problem.tokens * cdiv(problem.hidden, BLOCK.value)
        quantisers = cdiv(blocks, QUANTISED_BLOCKS.value) if quantises else 0
        shared = {"pairs": pairs, "expert_offset": example.expert_offset, "EXPERTS": problem.experts, "BINS": bins,
                  "DEPENDENT": device.dependent_launch}  # fmt: skip
        self.count = Launch(_count, (chunks,), **shared, num_warps=8) if chunks > 1 else None
        self.place = Launch(
            _place_and_quantise, (chunks + quantisers,), **shared, chunks=chunks, HIDDEN=problem.hidden,
            STRIDE=row_stride(example.x), TOP_K=problem.top_k, CHOICES=next_power_of_2(problem.top_k), ROWS=rows,
            COUNTED=chunks > 1, CASTS=device.capability >= 90, num_warps=4,
            **(dependent(device) if chunks > 1 else {}),
        )  # fmt: skip

    def operand(self, args: MoeArgs) -> tuple[Tensor, Tensor | None]:
        """What the first product reads: x and its scale, or room for them."""
        return (args.x, args.x_scale) if self.codes is None else self.codes()

    def __call__(self, args: MoeArgs) -> Sorted:
        counts, tables, operand = self.counts(), [make() for make in self.tables], self.operand(args)
        if self.count is not None:
            self.count(args.topk_ids, counts, tables[0])
        self.place(args.topk_ids, counts, *(_NO_CODES if self.codes is None else (args.x, *operand)), *tables)
        return Sorted(*operand, *tables)


def prepare_quantiser(problem: LinearProblem, x: Tensor) -> Launch:
    """It takes x, then the two tensors of `room_for_codes`."""
    blocks, device = problem.tokens * cdiv(problem.k, BLOCK.value), problem.device
    return Launch(
        _quantise_rows, (cdiv(blocks, QUANTISED_BLOCKS.value),), blocks=blocks, K=problem.k, STRIDE=row_stride(x),
        CASTS=device.capability >= 90, DEPENDENT=device.dependent_launch, num_warps=4,
    )  # fmt: skip
