"""`merge_across_ranks`. A row is one head of one query, with its lse."""

import torch
import torch.distributed as dist
from torch import Tensor

from topkern._core.checks import FLOATS, check_device, check_dtype, check_range, check_tensor, dtype_name
from topkern._core.launch import cdiv
from topkern._ops.merge.api import merge_attention
from topkern.distributed._agreement import Terms, collectively
from topkern.distributed._records import Record

LARGEST_SINK = 1e38  # takes all the weight, as +inf does, without inf - inf


def _terms(out: Tensor, lse: Tensor, sink: Tensor | None) -> Terms:
    for name, x in {"out": out, "lse": lse, **({} if sink is None else {"sink": sink})}.items():
        check_tensor(name, x)
        check_device(name, x, "out", out.device)
    check_dtype("out", out, FLOATS)
    check_dtype("lse", lse, FLOATS)
    if out.dim() == 0:
        raise ValueError("out must have shape [..., h, d_v], got []")
    check_range("the last dimension of out", out.shape[-1], 1)
    if lse.shape != out.shape[:-1]:
        raise ValueError(f"lse must have shape {list(out.shape[:-1])}, that of out less d_v, got {list(lse.shape)}")
    if sink is not None:
        check_dtype("sink", sink, (torch.float32,))
        if sink.dim() != 1 or sink.shape != lse.shape[-1:]:
            raise ValueError(f"sink must have shape [h] for an lse of {list(lse.shape)}, got {list(sink.shape)}")
    return {
        "the shape of out": list(out.shape),
        "the dtype of out": dtype_name(out.dtype),
        "whether sink is given": sink is not None,
    }


def _write(record: Record, rows: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    values, logs = record.fields(rows[: lse.numel()])
    values.view(out.shape).copy_(out)
    logs.view(lse.shape).copy_(lse)
    return rows


def _join(record: Record, parts: Tensor, sink: Tensor | None, first_row: int) -> tuple[Tensor, Tensor]:
    """With a sink, the last of `parts` is spare. The sink becomes that part, so `out` is rounded only once."""
    outs, lses = record.fields(parts)
    lses = lses[..., 0]
    if sink is None:
        return merge_attention(outs, lses)
    rows, first_head = lses.shape[1], first_row % len(sink)
    parts[-1].zero_()
    by_row = sink.repeat(cdiv(first_head + rows, len(sink))).narrow(0, first_head, rows)
    torch.clamp(by_row, max=LARGEST_SINK, out=lses[-1])
    return merge_attention(outs, lses)[0], merge_attention(outs[:-1, :, :1], lses[:-1])[1]


def merge_across_ranks(
    out: Tensor, lse: Tensor, *, sink: Tensor | None = None, group: dist.ProcessGroup | None = None, check: bool = True
) -> tuple[Tensor, Tensor]:
    """Join the ranks' attention of the same queries over disjoint keys, and give every rank the result.

    Args:
        out: [..., h, d_v], this rank's part, computed without a sink.
        lse: [..., h], natural logs. Where it is -inf this rank is ignored, whatever `out` holds.
        sink: FP32 [h], the same on every rank. It counts once.
        group: the ranks that take part; None for all.
        check: first make sure that all ranks make the same call, which takes a collective and a sync with the device.
            False, on every rank, is a promise that they do.

    Returns:
        out in the given dtype, and FP32 lse, which leaves out the sink.
    """
    with collectively("merge_across_ranks", group, check) as call:
        terms = _terms(out, lse, sink)
        call.runs_on("out", out)
        record, rows = Record((out.shape[-1], out.dtype), (1, torch.float32)), lse.numel()
        share = call.share_of(rows, record.nbytes)
        mine = _write(record, record.empty(rows if share == rows else call.size * share, device=out.device), out, lse)
        parts = record.empty(call.size + (sink is not None), share, device=out.device)

        call.agree(terms)
        if rows == 0:
            return out.new_empty(out.shape), lse.new_empty(lse.shape, dtype=torch.float32)
        if share == rows:
            call.gather(parts[: call.size], mine)
            merged, logs = _join(record, parts, sink, 0)
        else:
            call.exchange(parts[: call.size].flatten(0, 1), mine)
            joined = _write(record, parts[0], *_join(record, parts, sink, call.rank * share))
            merged, logs = (
                field.clone(memory_format=torch.contiguous_format)
                for field in record.fields(call.gather(mine, joined)[:rows])
            )
        return merged.view(out.shape), logs.view(lse.shape)
