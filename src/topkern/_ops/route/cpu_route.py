"""Routing on a CPU. Threads share the tokens. Each token's experts are scored, then picked one pass at a time.

A rank and an id make one 64-bit key, so the greatest key is the best expert and the lower id. Scratch is 16 bytes an
expert and 8 a group, for each thread.
"""

import math
import operator

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.route.api import RouteArgs, RouteProblem
from topkern._vector import Array, CpuFunction, Float, Floats, Int, Launch, Pointer, Scratch, Value, const, share, unit
from topkern._vector.control import Var, loop, when
from topkern._vector.maths import absolute, exp, fold, intrinsic, log, maximum, minimum, where, zeros

_NAN, _DROPPED = -(2**31) + 2, -(2**31) + 1  # both rank below -inf
_TAKEN = -(2**63)
_PADDING = 16  # a whole number of vectors on every CPU


def _key(rank: Value, place: Value) -> Value:
    bits = rank.view("i32")
    return _joined(where(rank == rank, where(bits < 0, -(bits & 0x7FFFFFFF), bits), _NAN), place)


def _joined(rank: Value, place: Value) -> Value:
    return (rank.to("i64") << 32) | (0x7FFFFFFF - place)


def _take_best(keys: Pointer, count: Value) -> Value:
    best = Var(const(_TAKEN, "i64", 8))
    for i in loop(0, count, 8):
        best.value = maximum((keys + i).load(8), best.value)
    place = 0x7FFFFFFF - (fold(best.value, maximum) & 0x7FFFFFFF)
    keys[place] = _TAKEN
    return place


def _score(logits: Pointer, scores: Pointer, experts: Value, scoring: str) -> None:
    lanes, top, total = unit().lanes, Var(zeros() - math.inf), Var(zeros())
    if scoring == "softmax":
        for i in loop(0, experts, lanes):
            top.value = maximum((logits + i).load(lanes), top.value)
        top.value = fold(top.value, maximum)
    for i in loop(0, experts, lanes):
        z = (logits + i).load(lanes)
        if scoring == "softmax":
            z = exp(z - top.value)
            total.value += z
        elif scoring == "sigmoid":
            z = 1.0 / (exp(-z) + 1.0)
        elif scoring == "sqrt_softplus":
            small = exp(-absolute(z))
            rounded = (small + 1.0) - 1.0  # dividing by it undoes the rounding inside the log
            z = intrinsic("sqrt", maximum(0.0, z) + where(rounded == 0.0, small, log(small + 1.0) * (small / rounded)))
        (scores + i).store(z)
    if scoring == "softmax":
        for i in loop(0, experts, lanes):
            (scores + i).store((scores + i).load(lanes) / fold(total.value))


def _drop_groups(
    ranks: Pointer, keys: Pointer, groups: Pointer, count: Value, size: Value, kept: Value, by_two: Value
) -> None:
    for g in loop(count):
        first, second = Var(-math.inf), Var(-math.inf)
        for e in loop(g * size, (g + 1) * size):
            rank = maximum(ranks[e], -math.inf)
            first.value, second.value = maximum(rank, first.value), maximum(minimum(rank, first.value), second.value)
        groups[g] = _key(where(by_two & (size > 1), first.value + second.value, first.value), g)
    (groups + count).store(const(_TAKEN, "i64", _PADDING))
    for _ in loop(kept):
        _take_best(groups, count)
    for e in loop(count * size):
        with when(groups[e // size] != _TAKEN):
            keys[e] = _joined(const(_DROPPED, "i32"), e)


@CpuFunction
def route(
    logits: Floats, bias: Floats, scale: Float, replay: Array | None, topk_weights: Array, topk_ids: Array, *,
    scoring: str, experts: Int, top_k: Int, n_groups: Int, topk_groups: Int, renormalize: Int, rank_scores: Int,
    ranks: Pointer, scores: Pointer, keys: Pointer, groups: Pointer,
) -> None:  # fmt: skip
    tokens, choices = topk_ids.shape
    (keys + experts).store(const(_TAKEN, "i64", _PADDING))
    for t in loop(*share(tokens)):
        logits.at(t).copy_to(ranks, experts)
        (ranks + experts).store(const(-math.inf, "f32", _PADDING))
        _score(ranks, scores, experts, scoring)
        for e in loop(experts):
            ranks[e] = where(rank_scores != 0, scores[e], ranks[e]) + bias.get(e)
            keys[e] = _key(ranks[e], e)
        with when(n_groups > 1):
            _drop_groups(ranks, keys, groups, n_groups, experts // n_groups, topk_groups, rank_scores != 0)
        total = Var(0.0)
        for i in loop(top_k):
            topk_ids[t, i] = e = _take_best(keys, experts)
            total.value += scores[e]
            if replay is not None:
                replay[t, i] = e
        divisor = where(renormalize != 0, total.value + 1e-20, 1.0)
        for i in loop(top_k):
            topk_weights[t, i] = scores[topk_ids[t, i]] / divisor * scale
        for i in loop(top_k, choices):
            topk_weights[t, i], topk_ids[t, i] = 1.0, experts + i - top_k


def prepare(problem: RouteProblem, tactic: NoTactic, example: RouteArgs) -> Run:
    passed = operator.attrgetter("logits", "bias", "scale", "replay", "topk_weights", "topk_ids")
    facts = "scoring", "experts", "top_k", "n_groups", "topk_groups", "renormalize", "rank_scores"
    floats = Scratch("f32", problem.experts + _PADDING, each_thread=True)
    launch = Launch(
        route, problem.device, passed(example), work=64 * problem.tokens * problem.experts, ranks=floats, scores=floats,
        keys=floats._replace(kind="i64"), groups=Scratch("i64", problem.n_groups + _PADDING, each_thread=True),
        **{name: getattr(problem, name) for name in facts},
    )  # fmt: skip
    return lambda args: launch(*passed(args))
