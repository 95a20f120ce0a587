"""`expert_parallel_moe`: counts, tokens and results each take one all-to-all."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from topkern._core import settings
from topkern._core.checks import FP8, HALVES, dtype_name
from topkern._core.memory import check_written, write_back
from topkern._fp8 import descale_of
from topkern._ops.audits import audit_values
from topkern._ops.moe.api import FUSED_MOE, fused_moe
from topkern._ops.moe.problem import MoeArgs
from topkern._ops.quantize.api import quantize_fp8
from topkern.distributed._agreement import Terms, collectively
from topkern.distributed._records import Record

_OPTIONAL = "w13_factor", "w2_factor", "w13_bias", "w2_bias"
_DEFAULTS = {name: x for name, x in (fused_moe.__kwdefaults__ or {}).items() if name != "expert_offset"}


def _bind(options: dict[str, Any], **tensors: Tensor) -> MoeArgs:
    if unknown := options.keys() - _DEFAULTS.keys():
        raise TypeError(f"expert_parallel_moe() got an unexpected keyword argument {min(unknown)!r}")
    scales = {f"{name}_scale": descale_of(tensors[name], options.get(f"{name}_scale")) for name in ("x", "w13", "w2")}
    return FUSED_MOE.bind(**tensors, **_DEFAULTS | options | scales)


def _terms(args: MoeArgs, fp8_dispatch: bool, size: int) -> Terms:
    """Checks what `fused_moe`'s own description leaves open."""
    if not isinstance(fp8_dispatch, bool):
        raise TypeError(f"fp8_dispatch must be a bool, got {type(fp8_dispatch).__name__}")
    check_written("out", args.out)
    if settings.current().debug:
        experts = size * len(args.w13)
        audit_values("topk_ids", args.topk_ids, lambda e: (e < -1) | (e >= experts), f"-1 or in [0, {experts})")
    return {
        "the shape of w13": list(args.w13.shape),
        "the dtype of w13": dtype_name(args.w13.dtype),
        "the dtype of x": dtype_name(args.x.dtype),
        "the last dimension of topk_ids": args.topk_ids.shape[1],
        **{name: getattr(args, name) for name in ("swiglu_limit", "weight_format", "activation", "interleaved")},
        "the caps": args.formula.caps and list(args.formula.caps),
        "the factors and biases that are given": [name for name in _OPTIONAL if getattr(args, name) is not None],
        "fp8_dispatch": fp8_dispatch,
    }


def _pack(args: MoeArgs, ids: Tensor, fp8_dispatch: bool) -> tuple[Record, Tensor]:
    """A row for each token: x, its weights, its ids and, beside FP8, its scales."""
    x, scales = args.x, args.x_scale
    if fp8_dispatch and args.w13.dtype == FP8 and x.dtype in HALVES:
        x, scales = quantize_fp8(x)
    values = [(x, x.dtype), (args.topk_weights, torch.float32), (ids, torch.int32)]
    if scales is not None:
        values.append((scales, torch.float32))
    record = Record(*((value.shape[1], dtype) for value, dtype in values))
    rows = record.empty(len(x), device=x.device)
    for field, (value, _) in zip(record.fields(rows), values, strict=True):
        field.copy_(value)
    return record, rows


def _destinations(ids: Tensor, share: int, size: int) -> Tensor:
    """bool [size, t]: whether a rank holds one of a token's experts."""
    return (ids // max(share, 1) == torch.arange(size, device=ids.device)[:, None, None]).any(2)


def _layout(goes: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Rows are sent by rank, then by token. They count from 1, and row 0 stands for none.

    Returns the rows of each token, last first and padded with 0, and the token of each row, with room to spare.
    """
    size, t = goes.shape
    places = goes.flatten().cumsum(0).view(size, t).mul_(goes).T.topk(min(top_k, size)).values
    tokens = places.new_empty(1 + places.numel())
    tokens[places] = torch.arange(t, device=goes.device)[:, None]
    return places, tokens


def _run_experts(args: MoeArgs, record: Record, rows: Tensor, first_expert: int) -> Tensor:
    """A rank's part of an FP16 result stays in FP32: it may overflow where the sum of all parts does not."""
    x, weights, ids, *scales = record.fields(rows)
    arrived = args._replace(
        x=x, topk_weights=weights, topk_ids=ids, x_scale=scales[0] if scales else None, expert_offset=first_expert,
        fp32_out=x.dtype == torch.float16, out=None,  # type: ignore[arg-type]
    )  # fmt: skip
    return FUSED_MOE.run(*arrived).out


def _sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    """In FP32 and in the order of `places`, where `index_add_` would use atomics. Row 0 does not count."""
    if places.numel() == 0 or rows.numel() == 0:
        return rows.new_zeros(len(places), rows.shape[1])
    return torch.nn.functional.embedding_bag(places, rows, mode="sum", padding_idx=0)


def expert_parallel_moe(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    fp8_dispatch: bool = True,
    **options: Any,
) -> Tensor:
    """`fused_moe` with the experts spread over the ranks. A token goes once to each rank that holds one of its experts.

    The call syncs with the device once, to learn how many tokens go to each rank.

    Args:
        x: [t, hidden], this rank's tokens. Ranks may hold different numbers of them, or none.
        w13, w2: this rank's experts. Each rank holds equally many, and rank r's follow rank r - 1's.
        topk_weights: [t, top_k].
        topk_ids: [t, top_k], ids among all the group's experts. One that is out of range adds nothing.
        group: the ranks that take part; None for all.
        fp8_dispatch: beside FP8 weights, send a 16-bit `x` as FP8 with a scale for every 128 values.
        options: the keywords of `fused_moe`, but for `expert_offset`. Scales, factors and biases are of this rank's
            experts.

    Returns:
        out [t, hidden] in the dtype of `x`, or BF16 for an FP8 `x`.
    """
    with collectively("expert_parallel_moe", group) as call:
        args, problem = FUSED_MOE.check(
            _bind(options, x=x, w13=w13, w2=w2, topk_weights=topk_weights, topk_ids=topk_ids)
        )
        call.runs_on("x", x)
        terms, share = _terms(args, fp8_dispatch, call.size), len(w13)
        ids = topk_ids.clamp(-1, call.size * share)  # so that no int64 wraps into range
        record, rows = _pack(args, ids, fp8_dispatch)
        # Launches nothing. If no kernel takes these experts, the other ranks can still be told.
        _run_experts(args, record, rows[:0], call.rank * share)
        goes = _destinations(ids, share, call.size)
        places, tokens = _layout(goes, ids.shape[1])

        # The device idles from this sync until the tokens leave, so all else is queued before it.
        leaving, arriving = call.agree(terms, goes.sum(1))
        sent = rows.view(torch.int64).index_select(0, tokens[1 : 1 + sum(leaving)]).view(torch.uint8)
        received = call.exchange(record.empty(sum(arriving), device=x.device), sent, arriving, leaving)
        del rows, sent
        results = _run_experts(args, record, received, call.rank * share)
        del received
        returned = results.new_empty(1 + sum(leaving), x.shape[1])
        call.exchange(returned[1:].view(torch.uint8), results.view(torch.uint8), leaving, arriving)
        total = _sum_rows(returned, places)
        if args.out is None:
            return total.to(problem.outputs()["out"][1])
        write_back(args.out, total)
        return args.out
