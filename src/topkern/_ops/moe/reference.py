"""The definitions, in FP64, with no activation rounded."""

from typing import Any

import torch
from torch import Tensor

from topkern._ops.moe.problem import MoeArgs

_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
_NIBBLES = dict.fromkeys(("mxfp4", "nvfp4"), (*_E2M1, *(-x for x in _E2M1))) | {"int4": tuple(range(-8, 8))}


def _real(values: Tensor, scale: Tensor | None, block_rows: int = 128) -> Tensor:
    if scale is None or values.dtype != torch.float8_e4m3fn:
        return values.double()
    rows, columns = values.shape
    spread = scale.double().repeat_interleave(block_rows, 0).repeat_interleave(128, 1)
    return values.double() * spread[:rows, :columns]


def unpacked(codes: Tensor, scale: Tensor, weight_format: str) -> Tensor:
    """Four-bit weights [..., k / 2] with their scales, as [..., k]."""
    table = torch.tensor(_NIBBLES[weight_format], dtype=torch.float64, device=codes.device)
    values = table[torch.stack([codes % 16, codes // 16], -1).flatten(-2).long()]
    if weight_format == "mxfp4":
        exponent = scale.view(torch.uint8).double()
        scale = torch.where(exponent == 255, torch.nan, 2 ** (exponent - 127))
    return values * scale.double().repeat_interleave(16 if weight_format == "nvfp4" else 32, -1)


def _own(by_expert: Tensor | None, e: int, default: float) -> Tensor | float:
    return default if by_expert is None else by_expert[e]


def fused_moe(*given: Any, **named: Any) -> Tensor:
    """It takes the fields of `MoeArgs`."""
    args = MoeArgs(*given, **named)

    def matrix(weights: Tensor, scale: Tensor | None, e: int) -> Tensor:
        if args.weight_format is not None and scale is not None:
            return unpacked(weights[e], scale[e], args.weight_format)
        w = weights[e].transpose(0, 1).flatten(1) if args.blocked else weights[e]
        if args.shuffled:
            i = torch.arange(len(w), device=w.device)
            w = w.double()[i // 16 * 16 + i % 16 // 2 + i % 2 * 8].to(w.dtype)
        return _real(w, None if scale is None else scale[e])

    def halves(both: Tensor) -> tuple[Tensor, ...]:
        first, second = (both[..., ::2], both[..., 1::2]) if args.interleaved else both.tensor_split(2, dim=-1)
        return (second, first) if args.up_first else (first, second)

    def activate(gate: Tensor, up: Tensor, e: int) -> Tensor:
        if (most := args.swiglu_limit if args.limit is None else args.limit[e].item()) is not None:
            gate, up = gate.clamp(max=most), up.clamp(-most, most)
        if args.activation == "situ":
            gate_cap, up_cap = args.gate_cap or 4, args.up_cap or 25
            return gate_cap * (gate / gate_cap).tanh() * gate.sigmoid() * up_cap * (up / up_cap).tanh()
        if args.activation == "swiglu_oai":
            return gate * (1.702 * gate).sigmoid() * (up + 1)
        return gate * (gate * _own(args.alpha, e, 1)).sigmoid() * (up + _own(args.beta, e, 0))

    x = _real(args.x, args.x_scale, block_rows=1)
    out = torch.zeros_like(x)
    for e in range(len(args.w13)):
        token, choice = (args.topk_ids.long() == e + args.expert_offset).nonzero(as_tuple=True)
        if len(token):
            gate, up = halves(x[token] @ matrix(args.w13, args.w13_scale, e).T)
            if args.w13_factor is not None:
                gate, up = gate * args.w13_factor[e, 0], up * args.w13_factor[e, 1]
            if args.w13_bias is not None:
                gate, up = (y + bias for y, bias in zip((gate, up), halves(args.w13_bias[e]), strict=True))
            y = activate(gate, up, e) @ matrix(args.w2, args.w2_scale, e).T * _own(args.w2_factor, e, 1)
            y += _own(args.w2_bias, e, 0)
            out.index_add_(0, token, y * args.topk_weights[token, choice, None].double())
    return out


def fp8_linear(
    x: Tensor, w: Tensor, w_scale: Tensor | None = None, *, bias: Tensor | None = None, x_scale: Tensor | None = None
) -> Tensor:
    if x_scale is not None and x.dtype == torch.float8_e4m3fn:
        x = x.double() * x_scale.double().repeat_interleave(128, -1)[..., : x.shape[-1]]
    return x.double() @ _real(w, w_scale).T + (0 if bias is None else bias.double())
