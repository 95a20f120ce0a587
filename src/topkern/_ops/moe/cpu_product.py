"""What the CPU's MoE and linear kernels share. An *item* is some rows of one matrix, times up to 256 tokens."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from topkern._core.launch import cdiv
from topkern._ops.moe import cpu_few, cpu_many, cpu_packed
from topkern._ops.moe.cpu_inputs import STRIP, InputRows, RowOf, input_scratch
from topkern._ops.moe.cpu_scales import least_top
from topkern._ops.moe.cpu_weights import SCALE_PADDING, Matrix, Workspace
from topkern._ops.moe.problem import BLOCK, ProductProblem
from topkern._vector.control import Var, loop, stack, when
from topkern._vector.maths import maximum, minimum, where
from topkern._vector.scratch import Scratch
from topkern._vector.threads import thread
from topkern._vector.values import Pointer, Value, const, unit

CHUNK_TOKENS = 2048
MOST_ROWS = 1024  # of an item of few tokens; one of many has 128


class Tactic(NamedTuple):
    few: int  # the most tokens of an item whose weights are decoded in registers
    ahead: int  # bytes by which those are prefetched, over all their streams, unless they have four bits
    integers: bool = False  # activations are rounded to 16-bit integers; beside FP8 weights, only for more tokens


def tactics(problem: ProductProblem) -> list[Tactic]:
    """Integers err a fifth as much as the rounding of a BF16 result, so they serve no finer one."""
    integers = problem.weight_format.is_scaled and problem.out_dtype == torch.bfloat16
    integers &= problem.device.vector_unit.is_x86
    default = Tactic(0 if problem.batch_invariant else cpu_few.MOST_TOKENS, cpu_few.AHEAD, integers)
    nearer = [] if problem.weight_format.nibble else [default._replace(ahead=ahead) for ahead in (3072, 6144)]
    others = default._replace(few=min(default.few, 2)), default._replace(integers=False)
    return list(dict.fromkeys([default, *nearer, *others]))


def bound_arguments(
    problem: ProductProblem, tactic: Tactic, tokens: int, load: float, *shapes: tuple[int, int]
) -> dict[str, Any]:
    """For items of up to `tokens` tokens, and of `load` on average, out of inputs of these shapes."""
    stored, blocks = problem.weight_format, cdiv(max(k for _, k in shapes), BLOCK)
    rounded = tactic.integers and (tokens > tactic.few or bool(stored.nibble))
    scale_pitch = blocks * BLOCK // stored.block_columns + SCALE_PADDING
    own = {
        "totals": max(min(tokens, cpu_many.MOST_TOKENS) * BLOCK, cpu_few.MOST_TOKENS * MOST_ROWS),
        "staging": BLOCK * max(cpu_few.MOST_TOKENS * (blocks + 3), STRIP),
        "spare": max(BLOCK * STRIP, cpu_packed.MOST_TILE_ROWS * (blocks + 3) * BLOCK // 8),  # or a tile's rows
        "scales": BLOCK * scale_pitch if stored.nibble else cpu_few.MOST_TOKENS * MOST_ROWS // BLOCK * blocks,
        "tops": MOST_ROWS // STRIP * scale_pitch,
    }
    few = min(tactic.few, 1) if stored.nibble and not rounded else tactic.few  # its code in FP32 takes one token
    scratch = input_scratch(shapes, rounded) | {name: Scratch("f32", n, each_thread=True) for name, n in own.items()}
    most_rows = MOST_ROWS if load <= few else BLOCK
    return scratch | {"most_rows": most_rows, "few": few, "ahead": tactic.ahead, "rounded": rounded, "stored": stored}


def item_height(matrices: Value, n: Value, most_rows: Value) -> Value:
    """Whole blocks of rows, or a part of one where the threads would have too few items. No bits depend on it."""
    threads = thread()[1]
    each, enough = matrices * n // threads, where(matrices > 1, 4 * threads // maximum(matrices, 1), threads)
    across = maximum((n + most_rows - 1) // most_rows, maximum(enough, 1))
    whole = ((n + across - 1) // across + (BLOCK - 1)) // BLOCK * BLOCK
    return where(each >= 2 * BLOCK, whole, where(each >= BLOCK, BLOCK // 2, STRIP))


def multiply(
    w: Matrix, x: InputRows, source: RowOf, tokens: Value, first: Value, height: Value, space: Workspace
) -> Iterator[tuple[Value, Value, Pointer]]:
    """A loop over an item's blocks of rows: a first row, a height, and totals[t, r] = w[first + r] . x[source(t)]."""
    is_few = tokens <= space.few
    for i in loop(0, (height + (STRIP - 1)) // STRIP * w.scale_pitch, unit().lanes):
        (space.tops + i).store(const(least_top(w), "f32", unit().lanes))
    with when(is_few):
        _multiply_few(w, x, source, tokens, first, height, space)
    for row in loop(0, height, BLOCK):
        totals, rows = space.totals + where(is_few, cpu_few.place_of(row, 0, tokens), 0), minimum(height - row, BLOCK)
        part = space._replace(totals=totals, tops=space.tops + row // STRIP * w.scale_pitch)
        _finish_block(w, x, source, tokens, first + row, rows, part)
        yield first + row, rows, totals


def _finish_block(
    w: Matrix, x: InputRows, source: RowOf, tokens: Value, first: Value, height: Value, space: Workspace
) -> None:
    """Turn 0 multiplies many tokens. After integers, a turn for each strip redoes the drowned ones in FP32."""
    is_few, order = tokens <= space.few, stack("i64", cpu_many.MOST_TOKENS)
    in_integers = x.rounded if w.stored.nibble else x.rounded & ~is_few
    for turn in loop(is_few.to("i64"), where(in_integers, (height + (STRIP - 1)) // STRIP + 1, 1)):
        strip = where(turn == 0, 0, turn - 1)
        rows, count = where(turn == 0, height, minimum(height - strip * STRIP, STRIP)), Var(0)
        part = space._replace(totals=space.totals + strip * STRIP, tops=space.tops + strip * w.scale_pitch)
        for t in loop(tokens):
            is_wanted = Var(turn == 0)
            with when(turn > 0):
                is_wanted.value = x.is_drowned(source(t), part.tops, part.totals + t * BLOCK, rows, space.useful)
            order[count.value] = t
            count.value += is_wanted.value.to("i64")
        with when(count.value > 0):
            cpu_many.multiply_many(
                w, x, source, order, count.value, first + strip * STRIP, rows, part, in_integers & (turn == 0)
            )


def _multiply_few(
    w: Matrix, x: InputRows, source: RowOf, tokens: Value, first: Value, height: Value, space: Workspace
) -> None:
    counts = range(1, cpu_few.MOST_TOKENS + 1)
    if w.stored.nibble:
        ways = [(~x.rounded, 1, False)] + [(x.rounded & (tokens == n), n, True) for n in counts if unit().is_x86]
        for is_taken, count, in_integers in ways:
            with when(is_taken):
                cpu_packed.multiply_packed(w, x, source, count, first, height, space, in_integers)
    else:
        for count in counts:
            with when(tokens == count):
                cpu_few.multiply_few(w, x, source, count, first, height, space)
