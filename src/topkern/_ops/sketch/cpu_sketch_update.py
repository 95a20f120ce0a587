"""Sketches on a CPU: threads share each request's touched pages, and read each twice. There is no scratch."""

import math
import operator

import torch

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.quest.api import UpdateProblem
from topkern._ops.quest.cpu_update import touched_pages, updater
from topkern._ops.sketch.api import UpdateArgs
from topkern._ops.sketch.layout import BIT_OF, HIGHEST_LEVEL, WORD
from topkern._vector import Array, CpuFunction, Index, Indices, Int, Rows, Value, Var, const, loop, to_storage, vectors
from topkern._vector.maths import clamp, fma, fold, maximum, minimum, where


def encode(k_cache: Array, sketch: Array, page: Value, head: Value, filled: Value) -> None:
    """As `SketchLayout.encode`, for the first `filled` tokens of a page."""
    (_, page_size, _, d), row = k_cache.shape, sketch.at(page, head)
    words = (d + WORD - 1) // WORD
    keys = Rows(k_cache.at(page, 0, head).pointer, k_cache.dtype, [filled, d], k_cache.strides[1::2])

    def write_word(index: Value, bits: Value) -> None:
        row.write_stored(4 * (words * WORD + index), bits.view("i8"))

    for start, count in vectors(d, WORD):
        least, most = _finite_extremes(keys, start, count)
        quarter, midpoint = most * 0.25 - least * 0.25, least * 0.5 + most * 0.5
        for side, level in enumerate((least + quarter, most - quarter)):
            stored = to_storage(clamp(level, -HIGHEST_LEVEL, HIGHEST_LEVEL), torch.bfloat16)
            row.write_stored(2 * (words * (side * WORD) + start), stored.view("i8"))
        first = page_size * (start // WORD)
        for t in loop(filled):
            bits = where(keys.at(t).read(start, count, WORD) > midpoint, const([1 << bit for bit in BIT_OF], "i32"), 0)
            write_word(first + t, fold(bits, operator.or_))
        for t in loop(filled, page_size):
            write_word(first + t, const(0, "i32"))
    for padding in loop(words * page_size, row.shape[0] // 4 - words * WORD):
        write_word(padding, const(0, "i32"))


def _finite_extremes(keys: Array, start: Index, count: Index | None) -> tuple[Value, Value]:
    """The least and greatest finite key of one word's channels; zeros for a channel with no finite key."""
    least, most = (Var(const(x, "f32", WORD)) for x in (math.inf, -math.inf))
    for t in loop(keys.shape[0]):
        x = keys.at(t).read(start, count, WORD)
        x = fma(x, 0.0, x)  # an infinity becomes NaN, which is passed over
        least.value, most.value = minimum(x, least.value), maximum(x, most.value)
    found = least.value <= most.value
    return where(found, least.value, 0.0), where(found, most.value, 0.0)


@CpuFunction
def sketch_update(
    k_cache: Rows, sketch: Rows, block_table: Indices, seq_lens: Indices, new_lens: Indices | None, *, most_new: Int
) -> None:
    for page, head, filled in touched_pages(k_cache, block_table, seq_lens, new_lens, most_new):
        encode(k_cache, sketch, page, head, filled)


def prepare(problem: UpdateProblem, tactic: NoTactic, example: UpdateArgs) -> Run:
    return updater(sketch_update, problem, "sketch", example)
