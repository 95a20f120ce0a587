"""What the Hopper MLA kernels share: the shapes that they take, and the scorer's softmax of the two wide ones."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from topkern._lang.hopper import reinterpret
from topkern._lang.softmax import FLOOR, NEG_INF
from topkern._ops.mla.call import MlaCall, first_row_of, group_of, logit_scale
from topkern._ops.mla.problem import MlaProblem
from topkern._ops.mla.results import finish_softmax
from topkern._ops.mla.schedule import Share, first_row_to_see

NARROW_ROWS = 32  # up to here a group goes to the narrow kernel, which does not pad it to 64 rows
MOST_FUSED_FP8_LOGIT = gl.constexpr(2.0**25)  # in base 2; up to here, FP32 rounds it by at most 1
ONE_BITS = gl.constexpr(0x3F800000)
EACH_WARP = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))  # 128 values, all in every warp: no barrier to reduce

# Gluon can only branch on values that a whole warpgroup shares; this branches per warp.
# A thread holds two rows. $4, $5: its own peaks; $6, $7: the references; $8, $9: the slack.
# Results: $0, $1 the new references; $2, $3 the factors for what has been summed so far.
RAISE_REFERENCE = gl.constexpr("""{
    .reg .pred any;
    .reg .f32 peak<2>, other<2>, limit<2>;
    mov.f32 $0, $6; mov.f32 $1, $7; mov.f32 $2, 1.0; mov.f32 $3, 1.0;
    add.f32 limit0, $6, $8; add.f32 limit1, $7, $9;
    setp.gt.f32 any, $4, limit0; setp.gt.or.f32 any, $5, limit1, any;
    vote.sync.any.pred any, any, -1;
    @!any bra.uni KEEP;
    shfl.sync.bfly.b32 other0, $4, 1, 31, -1; max.f32 peak0, $4, other0;
    shfl.sync.bfly.b32 other1, $5, 1, 31, -1; max.f32 peak1, $5, other1;
    shfl.sync.bfly.b32 other0, peak0, 2, 31, -1; max.f32 peak0, peak0, other0;
    shfl.sync.bfly.b32 other1, peak1, 2, 31, -1; max.f32 peak1, peak1, other1;
    max.f32 $0, $6, peak0; sub.f32 $2, $6, $0; ex2.approx.ftz.f32 $2, $2;
    max.f32 $1, $7, peak1; sub.f32 $3, $7, $1; ex2.approx.ftz.f32 $3, $3;
    KEEP:
}""")


def why_not_sizes(problem: MlaProblem) -> str | None:
    if (problem.d_qk, problem.d_v) not in ((576, 512), (512, 512)):
        return f"takes (d_qk, d_v) of (576, 512) or (512, 512), not ({problem.d_qk}, {problem.d_v})"
    return None


def why_not_copying(problem: MlaProblem) -> str | None:
    """Why a kernel that copies rows to shared memory undecoded cannot serve the problem, or None."""
    if problem.q_dtype != problem.kv_dtype or problem.q_dtype.itemsize > 2 or problem.packing:
        return "takes a q and a plain cache of one dtype, 16-bit or FP8"
    if {"kv", "kv_cache", "extra_cache"} & set(problem.unaligned):
        return "needs the rows of the cache contiguous and 16-byte aligned"
    return why_not_sizes(problem)


@gluon.jit
def all_equal(vector: gl.shared_memory_descriptor, BITS: gl.constexpr):
    """Whether 64 shared floats all equal a value. Each warp reads all of them, so the reduction needs no barrier."""
    values = vector.load(gl.BlockedLayout([2], [32], [4], [0]))
    return gl.reduce_or(values.to(gl.int32, bitcast=True) ^ BITS, 0) == 0


@gluon.jit
def make_mask(call: MlaCall, item: gl.tensor, valid: gl.tensor, block: gl.tensor, length: gl.tensor):
    """A float for each key, 0 if all rows see it. Else -inf, or under a causal mask the first row that does."""
    if call.spec.causal:
        position = block * 64 + gl.arange(0, 64, valid.type.layout)
        first = gl.maximum(first_row_to_see(call, position, length) - first_row_of(call, item), 0)
        return gl.where(valid, first, 64).to(gl.float32)
    else:
        return gl.where(valid, 0.0, NEG_INF)


@gluon.jit
def split_scale(call: MlaCall):
    """The logits' scale as two factors: a positive one for after the maximum, and one for `apply_mask` before it.

    A block with no mask skips `apply_mask` if the second is 1. The first is fused with the subtraction of the
    reference, which leaves the reference's rounding error in the exponent. Where that could take a weight past 448,
    the second factor is the whole scale.
    """
    scale = logit_scale(call)
    is_late = scale != 0
    if call.io.q.dtype.element_ty.primitive_bitwidth == 8:
        is_late &= gl.abs(scale) < MOST_FUSED_FP8_LOGIT / (448 * 448 * call.spec.d_qk)
    return gl.where(is_late, gl.abs(scale), 1.0), gl.where(is_late, gl.where(scale > 0, 1.0, -1.0), scale)


@gluon.jit
def apply_mask(call: MlaCall, scores: gl.tensor, mask: gl.shared_memory_descriptor, prescale: gl.tensor):
    layout: gl.constexpr = scores.type.layout
    note = mask.load(gl.SliceLayout(0, layout))[None, :]
    if call.spec.causal:
        row = gl.arange(0, 64, gl.SliceLayout(1, layout)).to(gl.float32)[:, None]
        return gl.where(row >= note, scores * prescale, NEG_INF)
    else:
        return scores * prescale + note


@gluon.jit
def make_finite(tile: gl.shared_memory_descriptor):
    """Turn the NaNs and infinities of a scored tile into large numbers, which a causal mask's weight of zero hides.

    The logits keep them for the rows that see them. All warps must have read the tile, and the caller fences.
    """
    BITS: gl.constexpr = tile.dtype.primitive_bitwidth
    STEPS: gl.constexpr = tile.shape[0] * tile.shape[1] * BITS // (32 * 512)
    # Such a value has ones from bit LOW up to its sign, so adding bit LOW carries into the sign's place.
    LOW: gl.constexpr = 0 if BITS == 8 else tile.dtype.fp_mantissa_width
    EACH: gl.constexpr = 0x01010101 if BITS == 8 else 0x00010001
    words = reinterpret(tile, gl.uint32, [STEPS, 512], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    for step in range(STEPS):
        word = words.index(step).load(gl.BlockedLayout([4], [32], [4], [0]))
        carry = (word & EACH * ((1 << BITS - 1) - (1 << LOW))) + (EACH << LOW)
        words.index(step).store(word - ((carry >> BITS - 1 & EACH) << LOW))


@gluon.jit
def _by_thread(scores: gl.tensor):
    """View scores as [row, 4 threads, 16 keys]: reducing the last axis needs no shuffle."""
    return scores.reshape([64, 8, 4, 2]).permute([0, 2, 1, 3]).reshape([64, 4, 16])


@gluon.jit
def _per_thread(VALUE: gl.constexpr, layout: gl.constexpr):
    return gl.max(_by_thread(gl.full([64, 64], VALUE, gl.float32, layout)), 2)


@gluon.jit
def _first(a: gl.tensor, b: gl.tensor):
    return a


@gluon.jit
def per_row(x: gl.tensor, layout: gl.constexpr):
    """[64, 4] with equal columns -> [64], at no cost."""
    return gl.convert_layout(gl.reduce(x, 1, _first), gl.SliceLayout(1, layout), assert_trivial=True)


@gluon.jit
def start_softmax(layout: gl.constexpr):
    """(reference, sums, peaks), each [row, 4 threads]. Threads meet only when the tile ends."""
    return _per_thread(FLOOR, layout), _per_thread(0.0, layout), _per_thread(NEG_INF, layout)


@gluon.jit
def follow_maximum(
    call: MlaCall, state: gl.tuple, scores: gl.tensor, scale: gl.tensor, PEAK: gl.constexpr, LIMIT: gl.constexpr
):
    """Raise the reference only if a weight would pass 2 ** LIMIT; the largest then becomes 2 ** PEAK.

    Returns the new state, and the factor for all that has been summed so far: nearly always exactly 1.
    """
    reference, sums, peaks = state
    largest = gl.max(_by_thread(scores), 2) * scale
    if call.io.max_logits is not None:
        peaks = gl.maximum(peaks, largest)
    if PEAK != 0:
        largest -= PEAK
    reference, shrink = gl.inline_asm_elementwise(
        RAISE_REFERENCE, "=&f,=&f,=&f,=&f,f,f,f,f,f,f", [largest, reference, LIMIT - PEAK], (gl.float32, gl.float32),
        is_pure=False, pack=2,
    )  # fmt: skip
    return (reference, sums, peaks), shrink


@gluon.jit
def weigh(state: gl.tuple, scores: gl.tensor, scale: gl.tensor, shrink: gl.tensor):
    """The new state, and the block's weights as [row, 4 threads, 16 keys]."""
    reference, sums, peaks = state
    weights = gl.exp2(_by_thread(scores) * scale - reference[:, :, None])
    return (reference, sums * shrink + gl.sum(weights, 2), peaks), weights


@gluon.jit
def end_softmax(call: MlaCall, share: Share, item: gl.tensor, state: gl.tuple, layout: gl.constexpr):
    """Store the tile's statistics, and return the factor for each row of its accumulator."""
    reference, sums, peaks = state
    rows: gl.constexpr = gl.SliceLayout(1, layout)
    total = gl.convert_layout(gl.sum(sums, 1), rows, assert_trivial=True)
    peak = gl.convert_layout(gl.max(peaks, 1), rows, assert_trivial=True)
    row = first_row_of(call, item) + gl.arange(0, 64, rows)
    return finish_softmax(call, share, item, row, per_row(reference, layout), total, peak)


@gluon.jit
def prefetch_indices(call: MlaCall, share: Share, item: gl.tensor):
    """Bring the first 16 KiB of the next item's index list into L2."""
    if not call.spec.dense and not call.spec.balanced:
        PER_LINE: gl.constexpr = 1024 // call.io.table.dtype.element_ty.primitive_bitwidth
        group = group_of(call, gl.minimum(item + share.step, share.stop - 1))
        column = gl.minimum(gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])) * PER_LINE, call.capacity - 1)
        if call.capacity > 0:
            address = call.io.table + group.to(gl.int64) * call.table_stride + column
            gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [address], gl.int32, is_pure=False, pack=1)
