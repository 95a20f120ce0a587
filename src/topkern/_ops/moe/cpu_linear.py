"""`fp8_linear` on a CPU. Threads widen the tokens, meet at a barrier, and then claim items of the product."""

from topkern._core.plan import Run
from topkern._ops.moe import cpu_product
from topkern._ops.moe.chunks import is_a_matrix, linear_in_chunks
from topkern._ops.moe.cpu_inputs import Inputs
from topkern._ops.moe.cpu_many import MOST_TOKENS
from topkern._ops.moe.cpu_product import CHUNK_TOKENS, Multiplier, Tactic, bound_arguments, item_height
from topkern._ops.moe.cpu_weights import matrix_of
from topkern._ops.moe.problem import BLOCK, LinearArgs, LinearProblem
from topkern._vector import (
    Array,
    Floats,
    Int,
    Kernel,
    Launch,
    Pointer,
    barrier,
    claim,
    loop,
    minimum,
    share,
    stack,
    unit,
    when,
)  # fmt: skip


@Kernel
def linear(
    x: Floats, w: Array, w_scale: Floats, bias: Floats, out: Floats, *, tokens: Int, values: Pointer, pairs: Pointer,
    steps: Pointer, totals: Pointer, staging: Pointer, spare: Pointer, few: Int, ahead: Int, rounded: Int,
) -> None:  # fmt: skip
    (n, k), lanes = w.shape, unit().lanes
    inputs, matrix = Inputs(values, pairs, steps, k, rounded != 0), matrix_of(w, n, k, w_scale)
    for t in loop(*share(tokens)):
        x.at(t).copy_to(inputs.row(t), k)
        inputs.finish(t)
    barrier()

    batches = (tokens + (MOST_TOKENS - 1)) // MOST_TOKENS
    step = item_height(batches * n)
    across, offsets = (n + step - 1) // step, stack("f32", BLOCK)
    for item in claim(batches * across):
        begin, end = (batch * tokens // batches for batch in (item // across, item // across + 1))
        first = item % across * step
        height = minimum(n - first, step)
        Multiplier(totals, staging, spare, few, ahead)(matrix, inputs, lambda t: begin + t, end - begin, first, height)
        bias.after(first).copy_to(offsets, height)
        for t in loop(end - begin):
            y = totals + t * BLOCK
            with when(bias.is_given):
                for r in loop(0, height, lanes):
                    (y + r).store((y + r).load(lanes) + (offsets + r).load(lanes))
            out.at(begin + t).after(first).copy_from(y, height)


tactics = cpu_product.tactics


def prepare(problem: LinearProblem, tactic: Tactic, example: LinearArgs) -> Run:
    def chunk(part: LinearProblem, args: LinearArgs) -> Run:
        tokens, bound = part.tokens, bound_arguments(tactic, part.tokens, (part.tokens, part.k))
        launch = Launch(linear, part.device, args, work=tokens * part.n * part.k, tokens=tokens, **bound)
        return lambda args: launch(*args)

    if problem.k and problem.tokens <= CHUNK_TOKENS and is_a_matrix(example.x) and is_a_matrix(example.out):
        # A launch takes only addresses from a call, so none need pay for these views.
        x, out = example.x.view(-1, problem.k), example.out.view(-1, problem.n)
        return chunk(problem, example._replace(x=x, out=out))
    return linear_in_chunks(chunk, problem, example, CHUNK_TOKENS)
