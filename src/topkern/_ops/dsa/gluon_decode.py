"""The scores of a decode step on Hopper, which is a read of the cache.

A program is one warpgroup with a block of queries in shared memory. The programs of a block take its tiles in turn.
One thread copies a tile's keys and scales into a ring by TMA, which gives zeros for a page out of range. `full[stage]`
says that both have landed; a barrier after the tile's last product frees its stage for the next copy.
"""

from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma_wait

from topkern._core.checks import FP8
from topkern._core.plan import Run
from topkern._lang.hopper import Describer, barrier, make_barriers, reinterpret, tma_load
from topkern._ops.dsa import hopper
from topkern._ops.dsa.hopper import SWIZZLED, score_layout, scores_of, stage_queries, start_product
from topkern._ops.dsa.passes import Tactic, prepare_passes, with_rankings
from topkern._ops.dsa.problem import IndexerArgs, IndexerProblem, Operands
from topkern._ops.dsa.tiles import SIZES, Strides, find_block, load_entry, open_rows, page_of

FLAT = gl.constexpr(gl.NVMMASharedLayout(0, 32, rank=1))
# The page is a dimension of its own in both descriptors, so any page stride will do and no coordinate overflows.
KEYS_OF_A_PAGE = gl.constexpr(gl.NVMMASharedLayout(128, 8, rank=3))
SCALES_OF_A_PAGE = gl.constexpr(gl.NVMMASharedLayout(0, 32, rank=2))


def why_not(problem: IndexerProblem) -> str | None:
    if reason := hopper.why_not_sizes(problem):
        return reason
    if problem.page_size % 64:
        return f"takes pages of a multiple of 64 tokens, not {problem.page_size}"
    if not problem.pages_aligned:
        return "needs each page of index_cache 16-byte aligned"
    return None


def tactics(problem: IndexerProblem) -> list[Tactic]:
    return with_rankings(problem, [hopper.scoring(problem, *x) for x in ((32, 2), (16, 2), (16, 4), (8, 4))])


@gluon.jit
def _tile_at(step: gl.tensor):
    return gl.program_id(1) + step * gl.num_programs(1)


@gluon.jit
def _entry_at(table_ptr, step: gl.tensor, n: gl.tensor, page_tiles: gl.tensor, strides: Strides):
    """A tile's table entry. The table's width bounds the load, so it need not wait for the request's length."""
    return load_entry(table_ptr, _tile_at(step) // page_tiles, _tile_at(step) < n // 64, strides)


@gluon.jit
def _fetch(cache: gl.tuple, rings: gl.tuple, page: gl.tensor, page_tiles: gl.tensor, step: gl.tensor, count: gl.tensor):
    keys, words = cache
    ring, scales, full = rings
    stage, offset = step % ring.shape[0], _tile_at(step) % page_tiles * 64
    keys_to = reinterpret(ring.index(stage), gl.float8e4nv, [1, 64, 128], KEYS_OF_A_PAGE)
    scales_to = reinterpret(scales.index(stage), gl.float32, [1, 64], SCALES_OF_A_PAGE)
    mbarrier.expect(full.index(stage), 64 * 132, pred=step < count)
    tma_load(keys, [page, offset, 0], full.index(stage), keys_to, pred=step < count)
    tma_load(words, [page, page_tiles * (64 * 32) + offset], full.index(stage), scales_to, pred=step < count)


@gluon.jit(do_not_specialize=SIZES)
def _indexer_decode(
    q_ptr, keys, words, weights_ptr, ends_ptr, table_ptr, out_ptr, first_block: gl.tensor, first_row: gl.tensor,
    end_row: gl.tensor, s_q: gl.tensor, n: gl.tensor, row_width: gl.tensor, columns: gl.tensor, pages: gl.tensor,
    page_size: gl.tensor, table_stride: gl.tensor, strides: Strides, SPEC: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    PARTS: gl.constexpr = SPEC.parts
    layout: gl.constexpr = score_layout(SPEC.queries)
    per_key: gl.constexpr = gl.SliceLayout(1, layout)
    ring = gl.allocate_shared_memory(gl.float8e4nv, [STAGES, 64, 128], SWIZZLED)
    scales = gl.allocate_shared_memory(gl.float32, [STAGES, 64], FLAT)
    q = gl.allocate_shared_memory(gl.float8e4nv, [PARTS, SPEC.columns, 128], SWIZZLED)
    full = make_barriers(STAGES, 1, 1)
    cache, rings = (keys, words), (ring, scales, full)

    request, first = find_block(first_block, s_q, SPEC)
    table_ptr += request.to(gl.int64) * table_stride
    page_tiles = (SPEC.page_size if SPEC.page_size > 0 else page_size) // 64
    upcoming = ()
    for ahead in gl.static_range(STAGES + 1):
        upcoming = upcoming + (_entry_at(table_ptr, ahead, n, page_tiles, strides),)  # type: ignore[assignment]
    j = first + gl.arange(0, SPEC.queries, gl.SliceLayout(0, layout))
    _, end, row_ptr = open_rows(
        None, ends_ptr, out_ptr, request, j, first_row, end_row, s_q, n, row_width, columns, strides
    )
    count = gl.cdiv(gl.cdiv(gl.max(end, 0), 64) - gl.program_id(1), gl.num_programs(1))
    if count > 0:
        fence_async_shared()
        barrier()
        for ahead in gl.static_range(STAGES):
            _fetch(cache, rings, page_of(upcoming[ahead], pages), page_tiles, ahead, count)
        weights = stage_queries(q_ptr, weights_ptr, q, request, first, s_q, strides, SPEC)
        fence_async_shared()
        barrier()

        # An entry is read a step before its use, so that no copy waits for the table.
        entry = upcoming[STAGES]  # type: ignore[var-annotated]
        for step in range(count):
            live = page_of(_entry_at(table_ptr, step, n, page_tiles, strides), pages) >= 0
            mbarrier.wait(full.index(step % STAGES), step // STAGES & 1)
            for part in gl.static_range(PARTS):
                products = start_product(ring.index(step % STAGES), q.index(part))
                if part == 0:
                    scale = scales.index(step % STAGES).load(per_key)
                products = warpgroup_mma_wait(0, deps=[products])
                if part == PARTS - 1:
                    barrier()
                    _fetch(cache, rings, page_of(entry, pages), page_tiles, step + STAGES, count)
                    entry = _entry_at(table_ptr, step + STAGES + 1, n, page_tiles, strides)
                if part == 0:
                    sums = scores_of(products, weights[part], SPEC)
                else:
                    sums += scores_of(products, weights[part], SPEC)
            key = (_tile_at(step) * 64 + gl.arange(0, 64, per_key))[:, None]
            gl.store(row_ptr[None, :] + key, gl.where(live, sums * scale[:, None], float("-inf")), key < end[None, :])


def prepare(problem: IndexerProblem, tactic: Tactic, example: IndexerArgs) -> Run:
    pages, page_size = problem.pages, problem.page_size
    page_stride = example.operands().keys.stride(0)
    keys = Describer([pages, page_size, 128], [page_stride, 128, 1], [1, 64, 128], KEYS_OF_A_PAGE.value)
    words = Describer([pages, page_size * 33], [page_stride // 4, 1], [1, 64], SCALES_OF_A_PAGE.value)

    def inputs(x: Operands) -> tuple[Any, ...]:
        return x.q, keys(x.keys.view(FP8)), words(x.keys.view(torch.float32)), x.weights, x.ends, x.table

    return prepare_passes(problem, tactic, example, _indexer_decode, inputs, STAGES=tactic.stages, num_warps=4)
