"""The MoE layer on a CPU, in one launch. Barriers part its phases:

    one thread sorts the pairs by expert, while all widen the tokens
    threads claim items of the gate and up products, and write each pair's row of `results`
    the activation turns those rows into the next inputs
    threads claim items of the down products, into `results` again
    each token's rows are weighed and added, in the order of its choices

The two products are two turns of one loop, so that their code exists once.
"""

import math
from typing import Any, NamedTuple

from topkern._core.checks import FP8
from topkern._core.launch import cdiv
from topkern._core.plan import Run
from topkern._ops.moe import cpu_product
from topkern._ops.moe.chunks import layer_in_chunks
from topkern._ops.moe.cpu_inputs import PADDING, STRIP, InputRows
from topkern._ops.moe.cpu_many import MOST_TOKENS
from topkern._ops.moe.cpu_product import CHUNK_TOKENS, Tactic, bound_arguments, item_height, multiply
from topkern._ops.moe.cpu_weights import Workspace, matrix_of
from topkern._ops.moe.formats import WeightFormat, typed_scale
from topkern._ops.moe.problem import BLOCK, MoeArgs, MoeProblem
from topkern._vector.arrays import Array, Floats, Indices, either, either_floats
from topkern._vector.control import Var, loop, stack, when
from topkern._vector.kernel import CpuFunction
from topkern._vector.launch import Launch
from topkern._vector.maths import absolute, clamp, exp, fma, maximum, minimum, where, zeros
from topkern._vector.scratch import Scratch
from topkern._vector.threads import barrier, claim, share, thread
from topkern._vector.values import Float, Int, Pointer, Value, const, unit

_UNSHUFFLED = [i // 2 + i % 2 * 8 for i in range(16)]
_SUMMED_COLUMNS = 512  # at once
_SHUT_GATE = 8.0  # this far below zero, a gate lets next to nothing through


class _Routing(NamedTuple):
    ids: Indices
    offset: Value
    experts: Value
    order: Pointer  # the local pairs, by expert
    batches: Pointer  # their count; then for each, an expert and a range of `order`

    def local(self, pair: Value) -> tuple[Value, Value]:
        """A pair's expert, and whether it is here."""
        top_k = self.ids.shape[1]
        chosen = self.ids[pair // top_k, pair % top_k]
        return chosen - self.offset, (chosen >= self.offset) & (chosen - self.offset < self.experts)

    def sort(self, ends: Pointer) -> None:
        pairs = self.ids.shape[0] * self.ids.shape[1]
        for e in loop(self.experts):
            ends[e] = 0
        for pair in loop(pairs):
            e, is_local = self.local(pair)
            with when(is_local):
                ends[e] += 1
        begin, count = Var(0), Var(0)
        for e in loop(self.experts):
            load, ends[e] = ends[e], begin.value
            parts = (load + (MOST_TOKENS - 1)) // MOST_TOKENS
            for part in loop(parts):
                for i, x in enumerate([e, *(begin.value + edge * load // parts for edge in (part, part + 1))]):
                    self.batches[count.value * 3 + (1 + i)] = x
                count.value += 1
            begin.value += load
        self.batches[0] = count.value
        for pair in loop(pairs):
            e, is_local = self.local(pair)
            with when(is_local):
                self.order[ends[e]] = pair
                ends[e] += 1


@CpuFunction
def layer(
    x: Floats, w13: Array, w2: Array, topk_weights: Floats, topk_ids: Indices, w13_scale: Floats, w2_scale: Floats,
    x_scale: Floats, w13_factor: Floats, w2_factor: Floats, w13_bias: Floats, w2_bias: Floats, alphas: Floats,
    betas: Floats, limits: Floats, alpha: Float, beta: Float, gate_cap: Float, up_cap: Float, limit: Float, out: Floats,
    *, hidden: Int, inter: Int, offset: Int, up_first: Int, interleaved: Int, shuffled: Int, ends: Pointer,
    order: Pointer, batches: Pointer, results: Pointer, pitch: Int, values: Pointer, integers: Pointer, steps: Pointer,
    totals: Pointer, staging: Pointer, spare: Pointer, scales: Pointer, tops: Pointer, few: Int, ahead: Int,
    most_rows: Int, rounded: Int, stored: WeightFormat,
) -> None:  # fmt: skip
    tokens, top_k = topk_ids.shape
    routing = _Routing(topk_ids, offset, w13.shape[0], order, batches)
    space = Workspace(totals, staging, spare, scales, tops, few, ahead)
    mixes_halves = (interleaved != 0) | (inter % STRIP != 0)  # a strip may have both gates and ups
    with when(thread()[0] == thread()[1] - 1):
        routing.sort(ends)
    for phase in loop(2):
        is_first = phase == 0
        n, k = where(is_first, inter * 2, hidden), where(is_first, hidden, inter)
        inputs = InputRows(values, integers, steps, k, rounded != 0, stored)
        for i in loop(*share(where(is_first, tokens, tokens * top_k))):
            e, is_local = routing.local(i)
            with when(is_first):
                inputs.widen(i, x.at(i), x_scale.at(i))
            with when(~is_first & is_local):
                shape = alphas.get(e, default=alpha), betas.get(e, default=beta), limits.get(e, default=limit)
                for c in loop(0, inter, unit().lanes):
                    gate, up = _gates_and_ups(results + i * pitch, c, inter, up_first != 0, interleaved != 0)
                    (inputs.row(i) + c).store(_activation(gate, up, *shape, gate_cap, up_cap))
            with when(is_first | is_local):
                inputs.finish(i)
        barrier()

        weights, w_scales = either(is_first, w13, w2), either_floats(is_first, w13_scale, w2_scale)
        factors, biases = either_floats(is_first, w13_factor, w2_factor), either_floats(is_first, w13_bias, w2_bias)
        step, pairs_of_input = item_height(batches[0], n, most_rows), where(is_first, top_k, 1)
        across, sources, offsets = (n + step - 1) // step, stack("i64", MOST_TOKENS), stack("f32", BLOCK)
        for item in claim(batches[0] * across):
            e, begin, end = (batches[item // across * 3 + i] for i in (1, 2, 3))
            top, matrix = item % across * step, matrix_of(weights.at(e), stored, n, k, w_scales.at(e))
            for t in loop(end - begin):
                sources[t] = order[begin + t] // pairs_of_input
            # w2's factors have no second dimension, so both of these are the expert's one.
            gate_factor, up_factor = (factors.get(e, half, default=1.0) for half in (0, 1))
            low, high = _useful_range(limits.get(e, default=limit), gate_cap, up_cap, mixes_halves)
            largest = maximum(absolute(gate_factor), absolute(up_factor))
            useful = where(is_first, low / largest, -math.inf), where(is_first, high / largest, math.inf)
            judged = space._replace(useful=useful)
            blocks = multiply(matrix, inputs, sources.__getitem__, end - begin, top, minimum(n - top, step), judged)
            for first, height, done in blocks:
                biases.at(e).after(first).copy_to(offsets, height)
                for r in loop(0, height, 16):
                    rows = (first + r).to("i32") + const(range(16), "i32")
                    is_up = where(interleaved != 0, rows & 1, (rows >= inter.to("i32")).to("i32")) != 0
                    factor = where(is_up, up_factor, gate_factor)
                    bias = where(biases.is_given, (offsets + r).load(16), 0.0)
                    for t in loop(end - begin):
                        y = (done + (t * BLOCK + r)).load(16)
                        y = where(shuffled != 0, y.shuffle(_UNSHUFFLED), y)
                        (results + (order[begin + t] * pitch + first + r)).store(fma(y, factor, bias))
    _combine(routing, topk_weights, results, pitch, out, hidden)


def _useful_range(limit: Value, gate_cap: Value, up_cap: Value, mixes_halves: Value) -> tuple[Value, Value]:
    """Of a gate or an up. Beyond it the activation is flat; and beside gates, a large up says nothing of their size."""
    cap = minimum(limit, where(gate_cap > 0.0, minimum(gate_cap, up_cap), math.inf))
    shut = minimum(cap, _SHUT_GATE)
    return -shut, where(mixes_halves, shut, cap)


def _gates_and_ups(both: Pointer, c: Value, inter: Value, up_first: Value, interleaved: Value) -> list[Value]:
    lanes = unit().lanes
    in_turn = (both + 2 * c).load(2 * lanes)
    apart = [(both + (where(up_first, 1 - half, half) * inter + c)).load(lanes) for half in (0, 1)]
    return [where(interleaved, in_turn.shuffle(range(half, 2 * lanes, 2)), apart[half]) for half in (0, 1)]


def _capped(x: Value, cap: Value) -> Value:
    """cap * tanh(x / cap). Near zero the exponential would cancel, so a series takes over."""
    z = x / cap
    series = fma(x * z * z, z * z * (2 / 15) - 1 / 3, x)
    return where(absolute(z) < 0.125, series, cap - cap * 2.0 / (exp(z * 2.0) + 1.0))


def _activation(
    gate: Value, up: Value, alpha: Value, beta: Value, limit: Value, gate_cap: Value, up_cap: Value
) -> Value:
    """Caps of 0 stand for none."""
    gate, up = minimum(limit, gate), clamp(up, -limit, limit) + beta
    outer, other = Var(gate), Var(up)
    with when(gate_cap > 0.0):
        outer.value, other.value = _capped(gate, gate_cap), _capped(up, up_cap)
    return outer.value / (exp(gate * -alpha) + 1.0) * other.value


def _combine(routing: _Routing, weights: Floats, results: Pointer, pitch: Value, out: Floats, hidden: Value) -> None:
    (tokens, top_k), lanes = routing.ids.shape, unit().lanes
    across, total = (hidden + (_SUMMED_COLUMNS - 1)) // _SUMMED_COLUMNS, stack("f32", _SUMMED_COLUMNS)
    for item in loop(*share(tokens * across)):
        t, first = item // across, item % across * _SUMMED_COLUMNS
        count = minimum(hidden - first, _SUMMED_COLUMNS)
        for c in loop(0, count, lanes):
            (total + c).store(zeros())
        for choice in loop(top_k):
            with when(routing.local(t * top_k + choice)[1]):
                weight, y = weights.get(t, choice), results + ((t * top_k + choice) * pitch + first)
                for c in loop(0, count, lanes):
                    (total + c).store(fma((y + c).load(lanes), weight, (total + c).load(lanes)))
        out.at(t).after(first).copy_from(total, count)


tactics = cpu_product.tactics


def prepare(problem: MoeProblem, tactic: Tactic, example: MoeArgs) -> Run:
    has_scales, has_x_scale, formula = problem.weight_format.is_scaled, problem.x_dtype == FP8, example.formula
    numbers = formula.alpha or 1.0, formula.beta or 0.0, *(formula.caps or (0, 0))

    def passed(args: MoeArgs) -> tuple[Any, ...]:
        return (
            args.x, args.w13, args.w2, args.topk_weights, args.topk_ids, args.w13_scale if has_scales else None,
            args.w2_scale if has_scales else None, args.x_scale if has_x_scale else None, args.w13_factor,
            args.w2_factor, args.w13_bias, args.w2_bias, args.alpha, args.beta, args.limit, *numbers,
            args.swiglu_limit or math.inf, args.out,
        )  # fmt: skip

    def chunk(part: MoeProblem, example: MoeArgs) -> Run:
        pairs, hidden, inter = part.pairs, part.hidden, part.inter
        pitch = cdiv(max(2 * inter, hidden), 16) * 16 + PADDING
        bound = bound_arguments(
            part, tactic, pairs, pairs / max(part.experts, 1), (part.tokens, hidden), (pairs, inter)
        )
        if example.w13_scale is not None and example.w2_scale is not None:  # calls pass only their addresses
            example = example._replace(w13_scale=typed_scale(example.w13_scale), w2_scale=typed_scale(example.w2_scale))
        launch = Launch(
            layer, part.device, passed(example), work=3 * pairs * hidden * inter, hidden=hidden, inter=inter,
            offset=example.expert_offset, up_first=part.up_first, interleaved=part.interleaved, shuffled=part.shuffled,
            pitch=pitch, ends=Scratch("i64", part.experts), order=Scratch("i64", pairs),
            batches=Scratch("i64", 1 + 3 * pairs), results=Scratch("f32", pairs * pitch), **bound,
        )  # fmt: skip
        return lambda args: launch(*passed(args))

    return layer_in_chunks(chunk, problem, example, CHUNK_TOKENS)
