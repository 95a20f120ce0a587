"""The scores of a prefill on Hopper.

A program is one warpgroup with a block of four queries in shared memory. One thread streams tiles of keys into a ring
by TMA. `full[stage]` says that a tile has landed; a barrier after the tile's last product frees its stage for the next
copy. There is one accumulator: three programs fit a processor, and each fills the others' gaps.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma_wait

from topkern._core.plan import Run
from topkern._lang.hopper import Describer, barrier, make_barriers, tma_load
from topkern._ops.dsa import hopper
from topkern._ops.dsa.hopper import SWIZZLED, score_layout, scores_of, stage_queries, start_product
from topkern._ops.dsa.passes import Tactic, prepare_passes, with_rankings
from topkern._ops.dsa.problem import IndexerArgs, IndexerProblem, Operands
from topkern._ops.dsa.tiles import SIZES, Strides, find_block, open_rows, share_of_tiles

REGISTERS = 168  # three programs on a processor


def why_not(problem: IndexerProblem) -> str | None:
    if "k" in problem.unaligned:
        return "needs the rows of k contiguous and 16-byte aligned"
    return hopper.why_not_sizes(problem)


def tactics(problem: IndexerProblem) -> list[Tactic]:
    return with_rankings(problem, [hopper.scoring(problem, *x) for x in ((64, 4), (128, 4), (32, 4), (64, 2))])


@gluon.jit
def _fetch(
    keys, ring: gl.shared_memory_descriptor, full: gl.shared_memory_descriptor, first_tile: gl.tensor,
    step: gl.tensor, count: gl.tensor,
):  # fmt: skip
    stage = step % ring.shape[0]
    mbarrier.expect(full.index(stage), 64 * 128, pred=step < count)
    tma_load(keys, [(first_tile + step) * 64, 0], full.index(stage), ring.index(stage), pred=step < count)


@gluon.jit(do_not_specialize=SIZES)
def _indexer_prefill(
    q_ptr, keys, scales_ptr, weights_ptr, starts_ptr, ends_ptr, out_ptr, first_block: gl.tensor, first_row: gl.tensor,
    end_row: gl.tensor, s_q: gl.tensor, n: gl.tensor, row_width: gl.tensor, columns: gl.tensor, chunk: gl.tensor,
    strides: Strides, SPEC: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    PARTS: gl.constexpr = SPEC.parts
    layout: gl.constexpr = score_layout(SPEC.queries)
    ring = gl.allocate_shared_memory(gl.float8e4nv, [STAGES, 64, 128], SWIZZLED)
    q = gl.allocate_shared_memory(gl.float8e4nv, [PARTS, SPEC.columns, 128], SWIZZLED)
    full = make_barriers(STAGES, 1, 1)

    request, first = find_block(first_block, s_q, SPEC)
    j = first + gl.arange(0, SPEC.queries, gl.SliceLayout(0, layout))
    start, end, row_ptr = open_rows(
        starts_ptr, ends_ptr, out_ptr, request, j, first_row, end_row, s_q, n, row_width, columns, strides
    )
    first_tile, end_tile = share_of_tiles(start, end, chunk, SPEC)
    count = end_tile - first_tile
    if count > 0:
        fence_async_shared()
        barrier()
        for ahead in gl.static_range(STAGES):
            _fetch(keys, ring, full, first_tile, ahead, count)
        weights = stage_queries(q_ptr, weights_ptr, q, request, first, s_q, strides, SPEC)
        fence_async_shared()
        barrier()

        key = first_tile * 64 + gl.arange(0, 64, gl.SliceLayout(1, layout))
        for step in range(count):
            scale = gl.load(scales_ptr + key.to(gl.int64) * strides.scales, key < n, other=0.0).to(gl.float32)
            mbarrier.wait(full.index(step % STAGES), step // STAGES & 1)
            for part in gl.static_range(PARTS):
                products = warpgroup_mma_wait(0, deps=[start_product(ring.index(step % STAGES), q.index(part))])
                if part == 0:
                    sums = scores_of(products, weights[part], SPEC)
                else:
                    sums += scores_of(products, weights[part], SPEC)
            seen = (key[:, None] >= start[None, :]) & (key[:, None] < end[None, :])
            gl.store(row_ptr[None, :] + key[:, None], sums * scale[:, None], seen)
            barrier()
            _fetch(keys, ring, full, first_tile, step + STAGES, count)
            key += 64


def prepare(problem: IndexerProblem, tactic: Tactic, example: IndexerArgs) -> Run:
    row_stride = example.operands().keys.stride(0) if problem.n > 1 else 128
    keys = Describer([problem.n, 128], [row_stride, 1], [64, 128], SWIZZLED.value)

    def inputs(x: Operands) -> tuple[Any, ...]:
        return x.q, keys(x.keys), x.scales, x.weights, x.starts, x.ends

    limit = {"maxnreg": REGISTERS} if tactic.queries == 4 else {}  # sums that cross threads need more
    return prepare_passes(
        problem, tactic, example, _indexer_prefill, inputs, STAGES=tactic.stages, num_warps=4, **limit
    )
