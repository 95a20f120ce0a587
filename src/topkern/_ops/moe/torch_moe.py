"""The MoE layer in PyTorch, in FP32, for any device.

On a CPU it reads the ids, and decodes only the experts that are touched. Elsewhere it must not sync: it fetches each
slot's expert by index, or, once there are more slots than experts, runs every expert on every token and masks.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from topkern._core.checks import FP8
from topkern._core.plan import Run
from topkern._ops.moe.chunks import layer_in_chunks
from topkern._ops.moe.problem import CHUNK_TOKENS, MoeArgs, MoeProblem
from topkern._ops.moe.product import decode, project


class Tactic(NamedTuple):
    panel_values: int  # weights decoded at once
    tokens: int = CHUNK_TOKENS


def tactics(problem: MoeProblem) -> list[Tactic]:
    sizes = (1 << 19, 1 << 17, 1 << 21) if problem.device.arch == "cpu" else (1 << 24, 1 << 22)
    return [*(Tactic(size) for size in sizes), Tactic(sizes[0], CHUNK_TOKENS // 4)]


def _pick(values: Tensor, expert: int | Tensor) -> Tensor:
    if isinstance(expert, int):
        return values[expert]
    stored = values.view(torch.uint8) if values.dtype == FP8 else values
    return stored[expert.view(1)][0].view(values.dtype)


def _activate(both: Tensor, args: MoeArgs, expert: int | Tensor) -> Tensor:
    first, second = both.chunk(2, -1)
    gate, up = (second, first) if args.up_first else (first, second)
    limit = args.swiglu_limit if args.limit is None else _pick(args.limit, expert)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(max=limit).clamp_(min=-limit)
    if args.beta is not None:
        up = up + _pick(args.beta, expert)
    return torch.sigmoid(gate if args.alpha is None else gate * _pick(args.alpha, expert)).mul_(gate).mul_(up)


class _Layer(NamedTuple):
    args: MoeArgs
    panel_values: int
    row_by_row: bool

    def project(self, x: Tensor, weights: Tensor, scale: Tensor | None, expert: int | Tensor) -> Tensor:
        w = _pick(weights, expert)
        if self.args.blocked:
            w = w.transpose(0, 1).flatten(1)
        scale = _pick(scale, expert) if scale is not None and w.dtype == FP8 else None
        y = project(x, w, scale, self.panel_values, self.row_by_row)
        # The shuffle stays within a block of scales, so it can be undone on the result.
        return y.unflatten(1, (-1, 2, 8)).transpose(2, 3).flatten(1) if self.args.shuffled else y

    def expert(self, x: Tensor, expert: int | Tensor) -> Tensor:
        args = self.args
        both = self.project(x, args.w13, args.w13_scale, expert)
        if self.row_by_row:  # a vectorised sigmoid rounds the tail of a tensor differently
            act = torch.stack([_activate(row, args, expert) for row in both])
        else:
            act = _activate(both, args, expert)
        return self.project(act, args.w2, args.w2_scale, expert)


def _touched_experts(layer: _Layer, x: Tensor, experts: Tensor, weights: Tensor, total: Tensor) -> None:
    ordered, order = experts.flatten().sort(stable=True)
    touched, counts = (values.tolist() for values in ordered.unique_consecutive(return_counts=True))
    tokens, weights = (order // experts.shape[1]).split(counts), weights.flatten()[order, None]
    for expert, token, weight in zip(touched, tokens, weights.split(counts), strict=True):
        if expert >= 0:
            total.index_add_(0, token, layer.expert(x[token], expert).mul_(weight))


def _each_slot(layer: _Layer, x: Tensor, experts: Tensor, weights: Tensor, total: Tensor) -> None:
    for token in range(len(x)):
        for expert, weight in zip(experts[token], weights[token], strict=True):
            y = layer.expert(x[token : token + 1], expert.clamp(min=0))[0]
            total[token] += torch.where(expert >= 0, y * weight, 0)


def _every_expert(layer: _Layer, x: Tensor, experts: Tensor, weights: Tensor, total: Tensor) -> None:
    for expert in range(len(layer.args.w13)):
        chosen = experts == expert
        y = layer.expert(x, expert).mul_(torch.where(chosen, weights, 0).sum(1, keepdim=True))
        total += y.masked_fill_(~chosen.any(1, keepdim=True), 0)


def prepare(problem: MoeProblem, tactic: Tactic, example: MoeArgs) -> Run:
    if problem.device.arch == "cpu":
        add_experts = _touched_experts
    else:
        add_experts = _each_slot if problem.batch_invariant or problem.slots <= problem.experts else _every_expert

    def run(args: MoeArgs) -> None:
        x = decode(args.x, args.x_scale, block_rows=1).contiguous()
        experts = args.topk_ids.long().clamp(min=-1) - args.expert_offset
        experts.masked_fill_((experts < 0) | (experts >= problem.experts), -1)
        layer, total = _Layer(args, tactic.panel_values, problem.batch_invariant), torch.zeros_like(x)
        add_experts(layer, x, experts, args.topk_weights.float(), total)
        args.out.copy_(total)

    return layer_in_chunks(lambda *_: run, problem, example, tactic.tokens)
