"""Routing in Triton.

A program holds whole rows of logits, each group padded to a power of two. It turns them into integer keys, so that a
warp finds the best with one instruction, and takes one expert at a time. Then it reads the chosen logits again and
weighs them. There are no barriers, and there is no scratch.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from topkern._core.launch import Launch, cdiv, dependent, next_power_of_2
from topkern._core.plan import Run
from topkern._lang.basics import release_dependents, wait_for_producer
from topkern._ops.route.api import RouteArgs, RouteProblem

MOST_COLUMNS = 16384
_NAN = tl.constexpr(-(2**31) + 2)  # keys below that of -inf
_GONE = tl.constexpr(-(2**31) + 1)  # padding, dropped or already taken


class Tactic(NamedTuple):
    rows: int
    warps: int


def _padded_groups(problem: RouteProblem) -> tuple[int, int]:
    return next_power_of_2(problem.n_groups), next_power_of_2(problem.experts // problem.n_groups)


def why_not(problem: RouteProblem) -> str | None:
    groups, size = _padded_groups(problem)
    if (columns := max(groups * size, problem.top_k + problem.shared_experts)) > MOST_COLUMNS:
        return f"takes at most {MOST_COLUMNS} experts, with groups padded to powers of two, not {columns}"
    return None


def tactics(problem: RouteProblem) -> list[Tactic]:
    groups, size = _padded_groups(problem)
    warps = max(groups * size // 1024, 1)
    on_gpu = [Tactic(1, warps), Tactic(1, min(2 * warps, 16))] if warps < 16 else [Tactic(1, warps)]
    return [Tactic(32, 1), *on_gpu] if problem.device.interpreted else on_gpu  # the interpreter pays by the program


@triton.jit
def _scores(z: tl.tensor, top: tl.tensor, total: tl.tensor, SCORING: tl.constexpr):
    if SCORING == "softmax":
        return tl.exp(z - top) / total
    elif SCORING == "sigmoid":
        small = tl.exp(-tl.abs(z))
        return tl.where(z < 0, small, 1.0) / (1 + small)
    elif SCORING == "sqrt_softplus":
        small = tl.exp(-tl.abs(z))
        # log(1 + small), corrected for what the addition rounds away.
        kept = (1 + small) - 1
        log1p = tl.where(kept == 0, small, tl.log(1 + kept) * (small / tl.where(kept == 0, 1.0, kept)))
        return tl.sqrt_rn(tl.where(z > 0, z, 0.0) + log1p)
    else:
        return z


@triton.jit
def _keys(x: tl.tensor, present: tl.tensor):
    """Integers in the order of FP32 values, with NaN last."""
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    return tl.where(present, tl.where(size > 0x7F800000, _NAN, tl.where(bits < 0, -size, size)), _GONE)


@triton.jit
def _drop_groups(
    ranks: tl.tensor, present: tl.tensor, N_GROUPS: tl.constexpr, KEPT: tl.constexpr, PAIRS: tl.constexpr,
    GROUPS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """Whether each column is in one of the KEPT best groups. With PAIRS, a group's rank is the sum of its two best."""
    ROWS: tl.constexpr = ranks.shape[0]
    members = tl.reshape(tl.where(present & (ranks == ranks), ranks, -float("inf")), [ROWS, GROUPS, SIZE])
    total = tl.max(members, 2)
    if PAIRS:
        column = tl.arange(0, SIZE)[None, None, :]
        first = tl.min(tl.where(members == total[:, :, None], column, SIZE), 2, keep_dims=True)
        total += tl.max(tl.where(column == first, -float("inf"), members), 2)
    group = tl.arange(0, GROUPS)[None, :]
    keys = _keys(total, group < N_GROUPS)
    for _ in range(KEPT):
        best = tl.min(tl.where(keys == tl.max(keys, 1, keep_dims=True), group, GROUPS), 1, keep_dims=True)
        keys = tl.where(group == best, _GONE, keys)
    return present & tl.reshape(tl.broadcast_to((keys == _GONE)[:, :, None], members.shape), ranks.shape)


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits_ptr, bias_ptr, replay_ptr, weights_ptr, ids_ptr, scale: tl.tensor, tokens: tl.tensor,
    logits_strides: tl.tuple, bias_stride: tl.tensor, replay_strides: tl.tuple, EXPERTS: tl.constexpr,
    N_GROUPS: tl.constexpr, TOPK_GROUPS: tl.constexpr, TOP_K: tl.constexpr, SHARED: tl.constexpr,
    SCORING: tl.constexpr, RANK_SCORES: tl.constexpr, RENORMALIZE: tl.constexpr, ROWS: tl.constexpr,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, CHOICES: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    MEMBERS: tl.constexpr = EXPERTS // N_GROUPS
    release_dependents(DEPENDENT)
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column, choice = tl.arange(0, GROUPS * SIZE)[None, :], tl.arange(0, CHOICES)[None, :]
    if MEMBERS == SIZE or N_GROUPS == 1:
        expert, present = column, column < EXPERTS
    else:
        expert = column // SIZE * MEMBERS + column % SIZE
        present = (column % SIZE < MEMBERS) & (column // SIZE < N_GROUPS)
    row_ptr = logits_ptr + token * logits_strides[0]

    wait_for_producer(DEPENDENT)
    z = tl.load(row_ptr + expert.to(tl.int64) * logits_strides[1], present & (token < tokens), 0).to(tl.float32)
    top, total = 0.0, 1.0
    if SCORING == "softmax":
        z = tl.where(present, z, -float("inf"))
        top = tl.max(z, 1, keep_dims=True)
        total = tl.sum(tl.exp(z - top), 1, keep_dims=True)
    ranks = _scores(z, top, total, SCORING) if RANK_SCORES else z
    if bias_ptr is not None:
        ranks += tl.load(bias_ptr + expert.to(tl.int64) * bias_stride, present, 0).to(tl.float32)
    if N_GROUPS > 1:
        present = _drop_groups(ranks, present, N_GROUPS, TOPK_GROUPS, RANK_SCORES and MEMBERS > 1, GROUPS, SIZE)

    keys = _keys(ranks, present)
    ids = tl.zeros([ROWS, CHOICES], tl.int32) + (choice + (EXPERTS - TOP_K))  # right for the shared experts
    for k in range(TOP_K):
        best = tl.min(tl.where(keys == tl.max(keys, 1, keep_dims=True), expert, EXPERTS), 1, keep_dims=True)
        keys = tl.where(expert == best, _GONE, keys)
        ids = tl.where(choice == k, best, ids)

    routed, written = (choice < TOP_K) & (token < tokens), (choice < TOP_K + SHARED) & (token < tokens)
    chosen = tl.load(row_ptr + ids.to(tl.int64) * logits_strides[1], routed, 0).to(tl.float32)
    weights = _scores(chosen, top, total, SCORING)
    if RENORMALIZE:
        weights /= tl.sum(tl.where(choice < TOP_K, weights, 0.0), 1, keep_dims=True) + 1e-20
    tl.store(weights_ptr + token * (TOP_K + SHARED) + choice, tl.where(choice < TOP_K, weights * scale, 1.0), written)
    tl.store(ids_ptr + token * (TOP_K + SHARED) + choice, ids, written)
    if replay_ptr is not None:
        tl.store(replay_ptr + token * replay_strides[0] + choice.to(tl.int64) * replay_strides[1], ids, routed)


def prepare(problem: RouteProblem, tactic: Tactic, example: RouteArgs) -> Run:
    groups, size = _padded_groups(problem)
    launch = Launch(
        _route, (cdiv(problem.tokens, tactic.rows),), tokens=problem.tokens, logits_strides=example.logits.stride(),
        bias_stride=0 if example.bias is None else example.bias.stride(0),
        replay_strides=(0, 0) if example.replay is None else example.replay.stride(), EXPERTS=problem.experts,
        N_GROUPS=problem.n_groups, TOPK_GROUPS=problem.topk_groups, TOP_K=problem.top_k, SHARED=problem.shared_experts,
        SCORING=problem.scoring, RANK_SCORES=problem.rank_scores, RENORMALIZE=problem.renormalize, ROWS=tactic.rows,
        GROUPS=groups, SIZE=size, CHOICES=next_power_of_2(problem.top_k + problem.shared_experts),
        DEPENDENT=problem.device.dependent_launch, num_warps=tactic.warps, **dependent(problem.device),
    )  # fmt: skip
    return lambda args: launch(args.logits, args.bias, args.replay, args.topk_weights, args.topk_ids, args.scale)
