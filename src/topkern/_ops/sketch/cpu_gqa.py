"""Attention over listed tokens on a CPU, for a wave of rows at a time. A row is one KV head of one query.

1. Each row's list is measured up to its last valid slot, so that padding changes no bit and costs little.
2. Threads take the splits of each list in turn (`cpu_attend`).
3. Each row's splits are merged by one thread.

Scratch is a state for each query head and split of a wave: at most `WAVE_BYTES`, or one row's, however long the lists.
Each thread also has one row's queries in FP32, and 7 KiB.
"""

from typing import Any, NamedTuple

from topkern._core.launch import cdiv
from topkern._core.plan import Run
from topkern._ops.quest.api import logit_scale
from topkern._ops.quest.cpu_attend import ITEMS, LEAST_SPLIT, LONG_CHUNK, Attention, AttentionSpec, Runs, split_size
from topkern._ops.quest.cpu_tiles import Heads
from topkern._ops.sketch.gqa_api import GqaArgs, GqaProblem
from topkern._vector import Array, CpuFunction, Float, Indices, Int, Launch, Pointer, Rows, Scratch, Value, Var, claim
from topkern._vector.control import loop, repeat, when
from topkern._vector.maths import minimum, where

WAVE_BYTES = 1 << 20


class Tactic(NamedTuple):
    splits: int  # the most for one row
    chunk: int  # tokens in a step of the softmax


class _List:
    def __init__(self, indices: Indices, i: Value, head: Value, k_cache: Array, v_cache: Array) -> None:
        self.slots = indices.at(i, where(indices.shape[1] > 1, head, 0))
        self.pool, self.page_size = k_cache.shape[:2]
        # Where each page follows the last, a slot is an offset in the first page and needs no division.
        k_gaps, v_gaps = (x.strides[1] * self.page_size != x.strides[0] for x in (k_cache, v_cache))
        self.has_gaps = k_gaps | v_gaps

    def is_valid(self, slot: Value) -> Value:
        return (slot >= 0) & (slot < self.pool * self.page_size)

    def measure(self) -> Value:
        left, length = Var(self.slots.shape[0]), Var(0)
        for _ in repeat(lambda: left.value > length.value):
            length.value = where(self.is_valid(self.slots[left.value - 1]), left.value, 0)
            left.value -= 1
        return length.value

    def tokens(self, start: Value, stop: Value) -> Runs:
        for j in loop(start, stop):
            with when(self.is_valid(slot := self.slots[j]), likely=True):
                page, offset = Var(0), Var(slot)
                with when(self.has_gaps):
                    page.value, offset.value = slot // self.page_size, slot % self.page_size
                yield page.value, offset.value, offset.value + 1


@CpuFunction
def sparse_gqa(
    q: Rows, k_cache: Rows, v_cache: Rows, indices: Indices, scale: Float, k_scale: Float | None, v_scale: Float | None,
    sink: Array | None, out: Rows, lse: Array | None, *, wave: Int, most_splits: Int, splits: Int, chunk: Int,
    lengths: Pointer, states: Pointer, workspace: Pointer, spec: AttentionSpec,
) -> None:  # fmt: skip
    h_kv, group = k_cache.shape[2], spec.heads.group
    rows, attention = q.shape[0] * h_kv, Attention(k_cache, v_cache, spec, workspace, chunk)
    logit_scale, descale = scale if k_scale is None else scale * k_scale, 1.0 if v_scale is None else v_scale
    for first in loop(0, rows, wave):
        count = minimum(rows - first, wave)
        for row in claim(count):
            lengths[row] = _List(indices, (first + row) // h_kv, (first + row) % h_kv, k_cache, v_cache).measure()

        for item in claim(count * splits):
            row, split = item % count, item // count  # a query's heads in turn, since their tokens share memory pages
            i, head, size = (first + row) // h_kv, (first + row) % h_kv, split_size(lengths[row], most_splits)
            start, stop = split * size, minimum((split + 1) * size, lengths[row])
            with when(start < stop):
                tokens = _List(indices, i, head, k_cache, v_cache).tokens
                state = states + (row * splits + split) * spec.state
                attention.split(q.at(i), logit_scale, head, tokens, start, stop, state)

        for row in claim(count):
            i, size = (first + row) // h_kv, split_size(lengths[row], most_splits)
            own, used = states + row * splits * spec.state, (lengths[row] + size - 1) // size
            for g in loop(group):
                head = (first + row) % h_kv * group + g
                total = attention.merge(own, used, g, out.at(i, head), None if sink is None else sink[head], descale)
                if lse is not None:
                    lse[i, head] = total


def tactics(problem: GqaProblem) -> list[Tactic]:
    splits = cdiv(ITEMS, problem.h_kv)
    usual = LONG_CHUNK if problem.device.vector_unit.lanes == 16 else 32 if problem.d <= 64 else 16
    return [*(Tactic(splits, chunk) for chunk in dict.fromkeys((usual, 16, 32, 128))), Tactic(cdiv(splits, 4), usual)]


def binding(problem: GqaProblem, tactic: Tactic) -> dict[str, Any]:
    """The keywords of the kernel's `Launch`."""
    spec, rows = AttentionSpec(Heads(problem.group, problem.d), problem.d_v), problem.t * problem.h_kv
    splits = min(tactic.splits, cdiv(problem.n, LEAST_SPLIT))
    wave = max(min(WAVE_BYTES // (8 + 4 * splits * spec.state), rows), 1)
    return {
        "work": rows * problem.group * problem.n * (problem.d + problem.d_v), "wave": wave,
        "most_splits": tactic.splits, "splits": splits, "chunk": tactic.chunk, "lengths": Scratch("i64", wave),
        "states": Scratch("f32", wave * splits * spec.state), "workspace": spec.workspace, "spec": spec,
    }  # fmt: skip


def _arguments(args: GqaArgs) -> tuple[object, ...]:
    scales = logit_scale(args), args.k_scale, args.v_scale
    return args.q, args.k_cache, args.v_cache, args.indices, *scales, args.sink, args.out, args.lse


def prepare(problem: GqaProblem, tactic: Tactic, example: GqaArgs) -> Run:
    launch = Launch(sparse_gqa, problem.device, _arguments(example), **binding(problem, tactic))
    return lambda args: launch(*_arguments(args))
