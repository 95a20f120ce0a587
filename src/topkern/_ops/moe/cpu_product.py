"""What the CPU's MoE and linear kernels share. An *item* is up to 128 rows of one matrix, times up to 256 tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from topkern._core.checks import FP8
from topkern._core.launch import cdiv
from topkern._ops.moe import cpu_few, cpu_many
from topkern._ops.moe.cpu_inputs import Inputs, input_scratch
from topkern._ops.moe.cpu_weights import Matrix
from topkern._ops.moe.problem import BLOCK, ProductProblem
from topkern._vector import Index, Pointer, Scratch, Value, branch, thread, when, where

CHUNK_TOKENS = 2048
LEAST_HEIGHT = 32  # a whole number of panels on every CPU


class Tactic(NamedTuple):
    few: int  # the most tokens of an item whose weights are decoded in registers
    ahead: int  # bytes by which those are prefetched
    integers: bool = False  # more tokens are multiplied as 16-bit integers


def tactics(problem: ProductProblem) -> list[Tactic]:
    """Integers err a fifth as much as the rounding of a BF16 result, so they serve no finer one."""
    integers = problem.w_dtype == FP8 and problem.out_dtype == torch.bfloat16 and problem.device.vector_unit.is_x86
    default = Tactic(0 if problem.batch_invariant else cpu_few.MOST_TOKENS, 768, integers)
    others = [default._replace(ahead=256), default._replace(ahead=1536), default._replace(few=min(default.few, 2))]
    return list(dict.fromkeys([default, *others, default._replace(integers=False)]))


def bound_arguments(tactic: Tactic, tokens: int, *shapes: tuple[int, int]) -> dict[str, Any]:
    """For items of up to `tokens` tokens, out of inputs of these shapes."""
    rounded, k = tactic.integers and tokens > tactic.few, max(k for _, k in shapes)
    return input_scratch(shapes, rounded) | {
        "totals": Scratch("f32", min(tokens, cpu_many.MOST_TOKENS) * BLOCK, each_thread=True),
        "staging": Scratch("f32", BLOCK * max(cpu_few.MOST_TOKENS * cdiv(k, BLOCK), LEAST_HEIGHT), each_thread=True),
        "spare": Scratch("f32", BLOCK * LEAST_HEIGHT, each_thread=True),
        "few": tactic.few,
        "ahead": tactic.ahead,
        "rounded": rounded,
    }


def item_height(rows: Value) -> Value:
    """Lower where the threads would have too few items. A row's bits do not depend on it."""
    each = rows // thread()[1]
    return where(each >= 2 * BLOCK, BLOCK, where(each >= BLOCK, BLOCK // 2, LEAST_HEIGHT))


class Multiplier(NamedTuple):
    totals: Pointer  # f32 [tokens, 128]: an item's result
    staging: Pointer
    spare: Pointer
    few: Value
    ahead: Value

    def __call__(
        self, w: Matrix, x: Inputs, source: Callable[[Index], Value], tokens: Value, first: Value, height: Value
    ) -> None:
        """totals[t, r] = w[first + r] . x[source(t)]."""
        memory = self.totals, self.staging, self.spare
        for is_few in branch(tokens <= self.few):
            if is_few:
                for count in range(1, cpu_few.MOST_TOKENS + 1):
                    with when(tokens == count):
                        cpu_few.multiply_few(w, x, source, count, first, height, *memory, self.ahead)
            else:
                cpu_many.multiply_many(w, x, source, tokens, first, height, *memory)
