"""The indexer's scores in Triton, for a prefill and for a paged cache.

A program keeps its block's queries on the chip and streams tiles of keys past them; `tiles.py` has the arrangement.
Triton pipelines the loads and places the barriers. A prefill's program takes a run of tiles. Over a paged cache the
programs take tiles in turn, so that a request of any length is spread evenly.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from topkern._core.checks import FP8
from topkern._core.launch import next_power_of_2
from topkern._core.plan import Run
from topkern._fp8 import for_kernel
from topkern._lang.basics import load_words
from topkern._lang.fp8 import as_operand
from topkern._ops.dsa import tiles
from topkern._ops.dsa.passes import Tactic, block_shape, prepare_passes, why_not_scratch, with_rankings
from topkern._ops.dsa.problem import IndexerArgs, IndexerProblem, Operands
from topkern._ops.dsa.tiles import SIZES, Strides, load_entry, load_q, load_weights, open_rows, page_of, sum_heads

MOST_D = 256
WARPGROUPS = (90, 100)  # the GPUs whose products read both operands from shared memory


@dataclass(frozen=True)
class DotSpec:
    run: int  # neighbouring columns of one query: a thread's with warpgroup products, else a warp's
    held: bool
    ptx: bool


def why_not(problem: IndexerProblem) -> str | None:
    if problem.d > MOST_D:
        return f"takes a d of at most {MOST_D}, not {problem.d}"
    return why_not_scratch(problem)


def _operand_bytes(problem: IndexerProblem) -> int:
    """The bytes of one key or one head, as a product reads it."""
    decoded = problem.dtype == FP8 and not problem.device.reads_fp8
    return max(next_power_of_2(problem.d), 32) * (2 if decoded else problem.dtype.itemsize)


def _has_warpgroups(problem: IndexerProblem) -> bool:
    return problem.device.capability in WARPGROUPS and problem.dtype != torch.float32


def _scoring(problem: IndexerProblem, q_bytes: int, columns: int, keys: int) -> Tactic:
    """A block has at most `q_bytes` of queries in shared memory, and at most `columns` heads in all."""
    most = 32 if problem.dtype == torch.float32 else min(q_bytes // _operand_bytes(problem), columns)
    queries, heads = block_shape(problem, most, min(most, 128), 16 if _has_warpgroups(problem) else 32)
    stages = 2 if problem.device.is_amd or _operand_bytes(problem) > 256 else 3
    chunk = (1024 if problem.paged else 4096) // keys
    return Tactic(queries, heads, keys, chunk, stages, held=queries * problem.heads <= most)


def tactics(problem: IndexerProblem) -> list[Tactic]:
    capability, is_short = problem.device.capability, _operand_bytes(problem) <= 256
    if _has_warpgroups(problem):  # a thread of sm100 holds the weights of half the columns, one of sm90 a quarter
        shapes = [_scoring(problem, 64 << 10, 256 if capability == 90 else 128, 64)]
    else:
        shapes = [_scoring(problem, 32 << 10, 256, 64 if is_short else 32)]
    if capability == 80 and is_short and (wide := _scoring(problem, 64 << 10, 256, 32)).queries > shapes[0].queries:
        shapes.insert(0, wide)  # each key is decoded for twice the queries, and two programs still fit
    default = shapes[0]
    chunks = [default._replace(chunk=chunk) for chunk in (default.chunk * 2, default.chunk // 2)]
    return with_rankings(problem, [*shapes, *chunks, default._replace(stages=default.stages + 1)])


@triton.jit
def _load_keys(first_ptr, live: tl.tensor, strides: Strides, SPEC: tl.constexpr):
    """[keys, channels] from pointers [keys, 1] to their first elements."""
    channel = tl.arange(0, SPEC.padded_d)[None, :]
    at = first_ptr + channel.to(tl.int64) * strides.keys_column
    return tl.load(at, live if SPEC.d == SPEC.padded_d else live & (channel < SPEC.d), other=0.0)


@triton.jit
def _plain_tile(keys_ptr, scales_ptr, base: tl.tensor, n: tl.tensor, strides: Strides, SPEC: tl.constexpr):
    """Keys [keys, channels] and their scales."""
    token, first = tl.arange(0, SPEC.keys), tl.cast(base, tl.int64)
    live = token < n - base
    first_ptr = keys_ptr + first * strides.keys_token + token.to(tl.int64)[:, None] * strides.keys_token
    keys = _load_keys(first_ptr, live[:, None], strides, SPEC)
    if scales_ptr is None:
        return keys, tl.full([SPEC.keys], 1, tl.float32)
    else:
        at = scales_ptr + first * strides.scales + token.to(tl.int64) * strides.scales
        return keys, tl.load(at, live, other=0.0).to(tl.float32)


@triton.jit
def _paged_tile(
    cache_ptr, table_ptr, base: tl.tensor, n: tl.tensor, pages: tl.tensor, page_size: tl.tensor, strides: Strides,
    STORED: tl.constexpr, SPEC: tl.constexpr,
):  # fmt: skip
    """Keys [keys, channels], their scales, and whether their page exists."""
    token = tl.arange(0, SPEC.keys)
    if SPEC.page_size > 0 and SPEC.page_size % SPEC.keys == 0:  # a scalar address is much cheaper than one for each key
        page = page_of(load_entry(table_ptr, base // SPEC.page_size, base < n, strides), pages)
        offset = (base % SPEC.page_size + token).to(tl.int64)
    else:
        size = SPEC.page_size if SPEC.page_size > 0 else page_size
        page = page_of(load_entry(table_ptr, (base + token) // size, base + token < n, strides), pages)
        offset = ((base + token) % size).to(tl.int64)
    live, page_start = tl.broadcast_to(page >= 0, [SPEC.keys]), page.to(tl.int64) * strides.keys_page
    first_ptr = cache_ptr.to(tl.pointer_type(STORED)) + page_start + offset * strides.keys_token
    keys = _load_keys(first_ptr[:, None], live[:, None], strides, SPEC)
    if STORED.primitive_bitwidth == 8:
        codes = tl.cast(SPEC.page_size if SPEC.page_size > 0 else page_size, tl.int64) * SPEC.d
        scales_ptr = cache_ptr.to(tl.pointer_type(tl.uint8)) + page_start + codes
        return keys, load_words(scales_ptr, offset, live, 1, tl.float32, SPEC.whole_words), live
    else:
        return keys, tl.full([SPEC.keys], 1, tl.float32), live


@triton.jit
def _operand(x: tl.tensor, DOT: tl.constexpr):
    return as_operand(x, tl.float16, DOT.ptx) if x.dtype == tl.uint8 else x


@triton.jit
def _load_part(
    q_ptr, weights_ptr, request: tl.tensor, first: tl.tensor, part: tl.tensor, s_q: tl.tensor, strides: Strides,
    SPEC: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, SPEC.columns)
    q = load_q(q_ptr, request, first, part, column, tl.arange(0, SPEC.padded_d), s_q, strides, DOT.run, SPEC)
    weights = load_weights(weights_ptr, request, first, part, column, s_q, strides, DOT.run, SPEC)
    return tl.trans(_operand(q, DOT)), weights


@triton.jit
def _score_part(keys: tl.tensor, part: tl.tuple, SPEC: tl.constexpr, DOT: tl.constexpr):
    q, weights = part
    PRECISION: tl.constexpr = "ieee" if q.dtype == tl.float32 else None
    return sum_heads(tl.dot(keys, q, input_precision=PRECISION), weights, DOT.run, SPEC)


@triton.jit(do_not_specialize=SIZES)
def _indexer_scores(
    q_ptr, keys_ptr, scales_ptr, weights_ptr, starts_ptr, ends_ptr, table_ptr, out_ptr, first_block: tl.tensor,
    first_row: tl.tensor, end_row: tl.tensor, s_q: tl.tensor, n: tl.tensor, row_width: tl.tensor, columns: tl.tensor,
    chunk: tl.tensor, pages: tl.tensor, page_size: tl.tensor, table_stride: tl.tensor, strides: Strides,
    SPEC: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    HELD: tl.constexpr = SPEC.parts if DOT.held else 0
    request, first = tiles.find_block(first_block, s_q, SPEC)
    j = first + tl.arange(0, SPEC.queries)
    start, end, row_ptr = open_rows(
        starts_ptr, ends_ptr, out_ptr, request, j, first_row, end_row, s_q, n, row_width, columns, strides
    )
    if table_ptr is None:
        first_tile, end_tile = tiles.share_of_tiles(start, end, chunk, SPEC)
        stride = 1
    else:
        table_ptr += request.to(tl.int64) * table_stride
        first_tile, end_tile, stride = tl.program_id(1), tl.cdiv(tl.max(end), SPEC.keys), tl.num_programs(1)
    if first_tile < end_tile:
        parts = ()
        for i in tl.static_range(HELD):
            parts = parts + (_load_part(q_ptr, weights_ptr, request, first, i, s_q, strides, SPEC, DOT),)  # type: ignore[assignment]
        for tile in range(first_tile, end_tile, stride):
            base = tile * SPEC.keys
            if table_ptr is None:
                keys, scales = _plain_tile(keys_ptr, scales_ptr, base, n, strides, SPEC)
            else:
                keys, scales, live = _paged_tile(
                    keys_ptr, table_ptr, base, n, pages, page_size, strides, q_ptr.dtype.element_ty, SPEC
                )
            keys = _operand(keys, DOT)
            if DOT.held:
                sums = _score_part(keys, parts[0], SPEC, DOT)  # type: ignore[misc]
                for i in tl.static_range(1, HELD):
                    sums += _score_part(keys, parts[i], SPEC, DOT)
            else:
                sums = tl.full([SPEC.keys, SPEC.queries], 0, tl.float32)
                for index in tl.range(SPEC.parts, num_stages=1):
                    part = _load_part(q_ptr, weights_ptr, request, first, index, s_q, strides, SPEC, DOT)
                    sums += _score_part(keys, part, SPEC, DOT)
            scores = sums * scales[:, None]
            if table_ptr is not None:
                scores = tl.where(live[:, None], scores, float("-inf"))
            key = base + tl.arange(0, SPEC.keys)[:, None]
            tl.store(row_ptr[None, :] + key, scores, (key >= start[None, :]) & (key < end[None, :]))


def prepare(problem: IndexerProblem, tactic: Tactic, example: IndexerArgs) -> Run:
    device = problem.device
    dot = DotSpec(2 if _has_warpgroups(problem) else 8, tactic.held, device.takes_ptx)

    def inputs(x: Operands) -> tuple[Any, ...]:
        return for_kernel(x.q, device), for_kernel(x.keys, device), x.scales, x.weights, x.starts, x.ends, x.table

    options: dict[str, Any] = {"DOT": dot, "num_warps": 4, "num_stages": tactic.stages}
    if device.capability == 90 and problem.dtype == FP8 and tactic.queries == 4:
        options["maxnreg"] = 168  # three programs on a processor
    return prepare_passes(problem, tactic, example, _indexer_scores, inputs, **options)
