"""Quantising on a CPU. Threads share the blocks, and pass over each twice; for one scale, they share the rows.

Scratch is four bytes for each of 1,024 shares of the rows.
"""

import torch

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.quantize.api import QuantizeArgs, QuantizeProblem
from topkern._vector import Array, CpuFunction, Int, Launch, Pointer, Rows, Scratch, Value, Var, vectors
from topkern._vector.control import loop, when
from topkern._vector.maths import maximum, minimum
from topkern._vector.scales import block_scale, finite_or_nan, largest_magnitude
from topkern._vector.threads import claim, share, thread

_SHARES = 1024


@CpuFunction
def quantize_blocks(x: Rows, x_fp8: Rows, scales: Array, *, height: Int, width: Int, pow2: Int) -> None:
    (rows, columns), (down, across) = x.shape[-2:], scales.shape[-2:]
    for block in loop(*share(scales.rows * across)):
        matrix, top, left = block // across // down, block // across % down * height, block % across * width
        first, last = matrix * rows + top, matrix * rows + minimum(top + height, rows)
        count = minimum(width, columns - left)
        scale, factor = block_scale(_largest(x, first, last, left, count), pow2 != 0)
        scales.pointer[block] = scale
        _encode(x, x_fp8, first, last, left, count, factor)


@CpuFunction
def quantize_whole(x: Rows, x_fp8: Rows, scales: Array, *, pow2: Int, peaks: Pointer) -> None:
    shares, largest = minimum(x.rows, _SHARES), Var(0.0)
    for i in claim(shares):
        peaks[i] = _largest(x, i * x.rows // shares, (i + 1) * x.rows // shares, 0, x.shape[-1])
    for i in loop(shares):
        largest.value = maximum(peaks[i], largest.value)
    scale, factor = block_scale(largest.value, pow2 != 0)
    with when(thread()[0] == 0):
        scales.pointer.store(scale)
    _encode(x, x_fp8, *share(x.rows), 0, x.shape[-1], factor)


def _largest(x: Rows, first: Value, last: Value, left: Value | int, count: Value) -> Value:
    largest = Var(0.0)
    for i in loop(first, last):
        largest.value = maximum(largest_magnitude(x.row(i), left, count), largest.value)
    return largest.value


def _encode(x: Rows, x_fp8: Rows, first: Value, last: Value, left: Value | int, count: Value, factor: Value) -> None:
    for i in loop(first, last):
        source, target = x.row(i), x_fp8.row(i)
        for start, lanes in vectors(count):
            target.write(left + start, finite_or_nan(source.read(left + start, lanes)) * factor, lanes)


def prepare(problem: QuantizeProblem, tactic: NoTactic, example: QuantizeArgs) -> Run:
    matrices = torch.atleast_2d(example.x, example.x_fp8, example.scales)
    common = {"work": 8 * example.x.numel(), "pow2": problem.pow2_scales}
    if problem.block is None:
        launch = Launch(quantize_whole, problem.device, matrices, peaks=Scratch("f32", _SHARES), **common)
    else:
        height, width = problem.block
        launch = Launch(quantize_blocks, problem.device, matrices, height=height, width=width, **common)
    return lambda args: launch(args.x, args.x_fp8, args.scales)
