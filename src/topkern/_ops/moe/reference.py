"""The definitions, in FP64, with no activation rounded."""

import torch
from torch import Tensor


def _real(values: Tensor, scale: Tensor | None, block_rows: int = 128) -> Tensor:
    if scale is None or values.dtype != torch.float8_e4m3fn:
        return values.double()
    rows, columns = values.shape
    spread = scale.double().repeat_interleave(block_rows, 0).repeat_interleave(128, 1)
    return values.double() * spread[:rows, :columns]


def fused_moe(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    w13_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    x_scale: Tensor | None = None,
    expert_offset: int = 0,
    swiglu_limit: float | None = None,
    up_first: bool = False,
    shuffled: bool = False,
    blocked: bool = False,
    alpha: Tensor | None = None,
    beta: Tensor | None = None,
    limit: Tensor | None = None,
) -> Tensor:
    def matrix(weights: Tensor, scale: Tensor | None, e: int) -> Tensor:
        w = weights[e].transpose(0, 1).flatten(1) if blocked else weights[e]
        if shuffled:
            i = torch.arange(len(w), device=w.device)
            w = w.double()[i // 16 * 16 + i % 16 // 2 + i % 2 * 8].to(w.dtype)
        return _real(w, None if scale is None else scale[e])

    x = _real(x, x_scale, block_rows=1)
    out = torch.zeros_like(x)
    for e in range(len(w13)):
        token, choice = (topk_ids.long() == e + expert_offset).nonzero(as_tuple=True)
        if len(token):
            first, second = (x[token] @ matrix(w13, w13_scale, e).T).tensor_split(2, dim=1)
            gate, up = (second, first) if up_first else (first, second)
            if (most := swiglu_limit if limit is None else limit[e].item()) is not None:
                gate, up = gate.clamp(max=most), up.clamp(-most, most)
            act = gate * (gate * (1 if alpha is None else alpha[e])).sigmoid() * (up + (0 if beta is None else beta[e]))
            out.index_add_(0, token, act @ matrix(w2, w2_scale, e).T * topk_weights[token, choice, None].double())
    return out


def fp8_linear(x: Tensor, w: Tensor, w_scale: Tensor | None = None, *, bias: Tensor | None = None) -> Tensor:
    return x.double() @ _real(w, w_scale).T + (0 if bias is None else bias.double())
