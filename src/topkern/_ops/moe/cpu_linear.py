"""`fp8_linear` on a CPU. Threads widen the tokens, meet at a barrier, and then claim items of the product."""

from topkern._core.plan import Run
from topkern._ops.moe import cpu_product
from topkern._ops.moe.chunks import is_a_matrix, linear_in_chunks
from topkern._ops.moe.cpu_inputs import InputRows
from topkern._ops.moe.cpu_many import MOST_TOKENS
from topkern._ops.moe.cpu_product import CHUNK_TOKENS, Tactic, bound_arguments, item_height, multiply
from topkern._ops.moe.cpu_weights import Workspace, matrix_of
from topkern._ops.moe.formats import WeightFormat
from topkern._ops.moe.problem import BLOCK, LinearArgs, LinearProblem
from topkern._vector.arrays import Array, Floats
from topkern._vector.control import loop, stack, when
from topkern._vector.kernel import CpuFunction
from topkern._vector.launch import Launch
from topkern._vector.maths import minimum
from topkern._vector.threads import barrier, claim, share
from topkern._vector.values import Int, Pointer, unit


@CpuFunction
def linear(
    x: Floats, w: Array, w_scale: Floats, bias: Floats, x_scale: Floats, out: Floats, *, tokens: Int, values: Pointer,
    integers: Pointer, steps: Pointer, totals: Pointer, staging: Pointer, spare: Pointer, scales: Pointer,
    tops: Pointer, most_rows: Int, few: Int, ahead: Int, rounded: Int, stored: WeightFormat,
) -> None:  # fmt: skip
    (n, k), lanes = w.shape, unit().lanes
    inputs, matrix = InputRows(values, integers, steps, k, rounded != 0, stored), matrix_of(w, stored, n, k, w_scale)
    space = Workspace(totals, staging, spare, scales, tops, few, ahead)
    for t in loop(*share(tokens)):
        inputs.widen(t, x.at(t), x_scale.at(t))
        inputs.finish(t)
    barrier()

    batches = (tokens + (MOST_TOKENS - 1)) // MOST_TOKENS
    step = item_height(batches, n, most_rows)
    across, offsets = (n + step - 1) // step, stack("f32", BLOCK)
    for item in claim(batches * across):
        begin, end = (batch * tokens // batches for batch in (item // across, item // across + 1))
        top, source = item % across * step, lambda t: begin + t
        for first, height, done in multiply(matrix, inputs, source, end - begin, top, minimum(n - top, step), space):
            bias.after(first).copy_to(offsets, height)
            for t in loop(end - begin):
                y = done + t * BLOCK
                with when(bias.is_given):
                    for r in loop(0, height, lanes):
                        (y + r).store((y + r).load(lanes) + (offsets + r).load(lanes))
                out.at(begin + t).after(first).copy_from(y, height)


tactics = cpu_product.tactics


def prepare(problem: LinearProblem, tactic: Tactic, example: LinearArgs) -> Run:
    def chunk(part: LinearProblem, args: LinearArgs) -> Run:
        tokens, bound = part.tokens, bound_arguments(part, tactic, part.tokens, part.tokens, (part.tokens, part.k))
        launch = Launch(linear, part.device, args, work=tokens * part.n * part.k, tokens=tokens, **bound)
        return lambda args: launch(*args)

    by_token = {name: x for name in ("x", "x_scale", "out") if (x := getattr(example, name)) is not None}
    if problem.k and problem.tokens <= CHUNK_TOKENS and all(map(is_a_matrix, by_token.values())):
        # A launch takes only addresses from a call, so none need pay for these views.
        return chunk(problem, example._replace(**{name: x.view(-1, x.shape[-1]) for name, x in by_token.items()}))
    return linear_in_chunks(chunk, problem, example, CHUNK_TOKENS)
