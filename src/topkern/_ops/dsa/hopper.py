"""What the two Hopper kernels share: one warpgroup multiplies a tile of 64 FP8 keys by parts of a block's queries."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from topkern._core.checks import FP8
from topkern._ops.dsa.passes import Tactic, block_shape, why_not_scratch
from topkern._ops.dsa.problem import IndexerProblem
from topkern._ops.dsa.tiles import Strides, load_q, load_weights, sum_heads

MOST_COLUMNS = 256  # a thread holds a quarter of their weights
RUN = gl.constexpr(2)  # neighbouring columns of an accumulator in one thread
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 8))
COPY = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))


def why_not_sizes(problem: IndexerProblem) -> str | None:
    if problem.dtype != FP8 or problem.d != 128:
        return "takes an FP8 q with a d of 128"
    if problem.heads > MOST_COLUMNS:
        return f"takes at most {MOST_COLUMNS} heads, not {problem.heads}"
    return why_not_scratch(problem)


def scoring(problem: IndexerProblem, chunk: int, stages: int) -> Tactic:
    return Tactic(*block_shape(problem, MOST_COLUMNS, 128, 16), 64, chunk, stages)


@gluon.constexpr_function
def product_layout(columns: int):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32])


@gluon.constexpr_function
def score_layout(queries: int):
    """[key, query] as the sum over heads leaves it. Bases are listed for registers, lanes and warps."""
    lanes = [[0, 1 % queries], [0, 2 % queries], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([[8, 0]], lanes, [[16, 0], [32, 0]], [], [64, queries])


@gluon.jit
def stage_queries(
    q_ptr, weights_ptr, q: gl.shared_memory_descriptor, request: gl.tensor, first: gl.tensor, s_q: gl.tensor,
    strides: Strides, SPEC: gl.constexpr,
):  # fmt: skip
    """Store each part of the block's queries in `q`, and return the parts' weights. The caller fences."""
    column, channel = gl.arange(0, SPEC.columns, gl.SliceLayout(1, COPY)), gl.arange(0, 128, gl.SliceLayout(0, COPY))
    held = gl.arange(0, SPEC.columns, gl.SliceLayout(0, product_layout(SPEC.columns)))
    PARTS: gl.constexpr = SPEC.parts
    weights = ()
    for part in gl.static_range(PARTS):
        weights += (load_weights(weights_ptr, request, first, part, held, s_q, strides, RUN, SPEC),)  # type: ignore[assignment]
        q.index(part).store(load_q(q_ptr, request, first, part, column, channel, s_q, strides, RUN, SPEC))
    return weights


@gluon.jit
def start_product(keys: gl.shared_memory_descriptor, q: gl.shared_memory_descriptor):
    unused = gl.full([64, q.shape[0]], 0.0, gl.float32, product_layout(q.shape[0]))
    return warpgroup_mma(keys, q.permute([1, 0]), unused, use_acc=False, is_async=True)


@gluon.jit
def scores_of(products: gl.tensor, weights: gl.tensor, SPEC: gl.constexpr):
    return gl.convert_layout(sum_heads(products, weights, RUN, SPEC), score_layout(SPEC.queries), assert_trivial=True)
