"""The MoE layer in PyTorch, in FP32, for any device.

On a CPU it reads the ids, and decodes only the experts that are touched. Elsewhere it must not sync: it fetches each
pair's expert by index, or, once there are more pairs than experts, runs every expert on every token and masks.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from topkern._core.plan import Run
from topkern._ops.moe.chunks import layer_in_chunks
from topkern._ops.moe.formats import WeightFormat
from topkern._ops.moe.problem import CHUNK_TOKENS, MoeArgs, MoeProblem
from topkern._ops.moe.product import Tactic, decode, panel_tactics, project


def tactics(problem: MoeProblem) -> list[Tactic]:
    panels = panel_tactics(problem)
    return [*panels, panels[0]._replace(tokens=CHUNK_TOKENS // 4)]


def _pick(values: Tensor, expert: int | Tensor) -> Tensor:
    if isinstance(expert, int):
        return values[expert]
    stored = values.view(torch.uint8) if values.itemsize == 1 else values
    return stored[expert.view(1)][0].view(values.dtype)


def _halves(both: Tensor, args: MoeArgs) -> tuple[Tensor, Tensor]:
    """Gate and up."""
    first, second = (both[..., ::2], both[..., 1::2]) if args.interleaved else both.chunk(2, -1)
    return (second, first) if args.up_first else (first, second)


def _activate(both: Tensor, args: MoeArgs, expert: int | Tensor) -> Tensor:
    def setting(by_expert: Tensor | None, shared: float | None) -> Any:
        return shared if by_expert is None else _pick(by_expert, expert)

    (gate, up), formula = _halves(both, args), args.formula
    if (limit := setting(args.limit, args.swiglu_limit)) is not None:
        gate, up = gate.clamp(max=limit), up.clamp(max=limit).clamp_(min=-limit)
    if (beta := setting(args.beta, formula.beta)) is not None:
        up = up + beta
    alpha = setting(args.alpha, formula.alpha)
    sigmoid = torch.sigmoid(gate if alpha is None else gate * alpha)
    if formula.caps:
        gate, up = ((y / cap).tanh_().mul_(cap) for y, cap in zip((gate, up), formula.caps, strict=True))
    return sigmoid.mul_(gate).mul_(up)


class _Layer(NamedTuple):
    args: MoeArgs
    stored: WeightFormat
    panel_values: int
    row_by_row: bool

    def project(self, x: Tensor, weights: Tensor, scale: Tensor | None, expert: int | Tensor) -> Tensor:
        w = _pick(weights, expert)
        if self.args.blocked:
            w = w.transpose(0, 1).flatten(1)
        scale = _pick(scale, expert) if scale is not None and self.stored.is_scaled else None
        y = project(x, w, scale, self.stored, self.panel_values, self.row_by_row)
        # The shuffle stays within a block of scales, so it can be undone on the result.
        return y.unflatten(1, (-1, 2, 8)).transpose(2, 3).flatten(1) if self.args.shuffled else y

    def expert(self, x: Tensor, expert: int | Tensor) -> Tensor:
        args = self.args
        both = self.project(x, args.w13, args.w13_scale, expert)
        if args.w13_factor is not None:
            for half, factor in zip(_halves(both, args), _pick(args.w13_factor, expert), strict=True):
                half.mul_(factor)
        if args.w13_bias is not None:
            both += _pick(args.w13_bias, expert)
        if self.row_by_row:  # a vectorised sigmoid rounds the tail of a tensor differently
            act = torch.stack([_activate(row, args, expert) for row in both])
        else:
            act = _activate(both, args, expert)
        y = self.project(act, args.w2, args.w2_scale, expert)
        if args.w2_factor is not None:
            y *= _pick(args.w2_factor, expert)
        return y if args.w2_bias is None else y.add_(_pick(args.w2_bias, expert))


def _touched_experts(layer: _Layer, x: Tensor, experts: Tensor, weights: Tensor, total: Tensor) -> None:
    ordered, order = experts.flatten().sort(stable=True)
    touched, counts = (values.tolist() for values in ordered.unique_consecutive(return_counts=True))
    tokens, weights = (order // experts.shape[1]).split(counts), weights.flatten()[order, None]
    for expert, token, weight in zip(touched, tokens, weights.split(counts), strict=True):
        if expert >= 0:
            total.index_add_(0, token, layer.expert(x[token], expert).mul_(weight))


def _each_pair(layer: _Layer, x: Tensor, experts: Tensor, weights: Tensor, total: Tensor) -> None:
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
        add_experts = _each_pair if problem.batch_invariant or problem.pairs <= problem.experts else _every_expert

    def run(args: MoeArgs) -> None:
        x = decode(args.x, args.x_scale, block_rows=1).contiguous()
        experts = args.topk_ids.long().clamp(min=-1) - args.expert_offset
        experts.masked_fill_((experts < 0) | (experts >= problem.experts), -1)
        layer = _Layer(args, problem.weight_format, tactic.panel_values, problem.batch_invariant)
        total = torch.zeros_like(x)
        add_experts(layer, x, experts, args.topk_weights.float(), total)
        args.out.copy_(total)

    return layer_in_chunks(lambda *_: run, problem, example, tactic.tokens)
