"""`topk_across_ranks`.

Each of the k best of all is among the k best of its own rank, so those are the candidates. A candidate travels as one
int64 key: its score, reversed, above its position. The least keys win, which settles ties by position.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from topkern._core import settings
from topkern._core.checks import FLOATS, INDICES, INT32_MAX, Shapes, check_device, check_tensor, dtype_name
from topkern._ops.audits import audit_values
from topkern._ops.topk.api import topk_indices
from topkern.distributed._agreement import CollectiveCall, collectively

NO_CANDIDATE = 2**63 - 1  # loses to all, and its low half is -1
LOW_HALF = 2**32 - 1


class Selection(NamedTuple):
    """The result of `topk_across_ranks`, in int32. Rows ascend, and are padded at the end with -1."""

    positions: Tensor  # [rows, k]: the global positions chosen, the same on every rank
    columns: Tensor  # [rows, k]: those that this rank holds, as columns of its scores
    counts: Tensor  # [rows]: how many this rank holds, for `topk_lens`


def _check_positions(scores: Tensor, positions: Tensor | None, check: bool) -> None:
    if positions is None:
        if not check:
            raise ValueError("positions is required with check=False, as the ranks then exchange no widths; got None")
        return
    check_tensor("scores", scores)
    check_tensor("positions", positions)
    check_device("positions", positions, "scores", scores.device)
    shapes = Shapes()
    shapes.check("scores", scores, "rows n", FLOATS)
    shapes.check("positions", positions, "n" if positions.dim() < 2 else "rows n", INDICES)


def _audit(positions: Tensor, columns: Tensor) -> None:
    """Only the candidates count: the other columns may hold anything."""
    name, found = "positions of the candidates", positions.gather(1, columns.clamp_min(0)).masked_fill(columns < 0, 0)
    audit_values(name, found, lambda p: (p < 0) | (p > INT32_MAX), f"-1 or in [0, {INT32_MAX}]")
    audit_values(name, found[:, 1:], lambda p: (p <= found[:, :-1]) & (columns[:, 1:] >= 0), "ascending")


def _keys(scores: Tensor, columns: Tensor, positions: Tensor | int) -> Tensor:
    """`positions` may be that of column 0, when the others follow it."""
    if scores.shape[1] == 0:
        return torch.full_like(columns, NO_CANDIDATE)
    known = columns.clamp_min(0)
    found = known + positions if isinstance(positions, int) else positions.expand(scores.shape).gather(1, known)
    bits = scores.gather(1, known).float().view(torch.int32)
    reversed_scores = torch.where(bits < 0, bits & INT32_MAX, -bits)  # both zeros become 0
    return torch.add(found, reversed_scores.long(), alpha=1 << 32).masked_fill_(columns < 0, NO_CANDIDATE)


def _least(parts: Tensor) -> Tensor:
    """[size, rows, k] keys to the k least of each row, in any order."""
    return parts.transpose(0, 1).flatten(1).topk(parts.shape[2], largest=False, sorted=False).values


def _winners(peers: CollectiveCall, keys: Tensor) -> Tensor:
    rows, k = keys.shape
    share = peers.share_of(rows, k * keys.element_size())
    parts = keys.new_empty(peers.size, share, k)
    if share == rows:
        return _least(peers.gather(parts, keys.contiguous()))
    padded = torch.nn.functional.pad(keys, (0, 0, 0, peers.size * share - rows)).contiguous()
    peers.exchange(parts.flatten(0, 1), padded)
    return peers.gather(parts, _least(parts).contiguous()).flatten(0, 1)[:rows]


def _select(winners: Tensor, keys: Tensor, columns: Tensor) -> Selection:
    cut = winners.amax(1, keepdim=True).clamp_max_(NO_CANDIDATE - 1)
    both = torch.stack([winners, columns.masked_fill(keys > cut, -1)])
    positions, mine = both.bitwise_and_(LOW_HALF).sort().values.int()  # unsigned, -1 sorts last
    return Selection(positions, mine, (mine >= 0).sum(1, dtype=torch.int32))


def topk_across_ranks(
    scores: Tensor,
    k: int,
    *,
    positions: Tensor | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
    check: bool = True,
) -> Selection:
    """`topk_indices` of rows whose columns are spread over the ranks. Each rank offers only its own k best of a row.

    The choice is exact. Ties go to the lower global position, and NaN and -inf are never chosen.

    Args:
        scores: [rows, n], this rank's columns. n may differ between ranks, and may be 0.
        k: how many to choose among all ranks.
        positions: [n] or [rows, n], each column's global position. They ascend between a row's `starts` and `ends`,
            and no two ranks share one. One outside [0, 2^31) is padding. None means that rank r's columns follow
            rank r - 1's.
        starts, ends: [rows]. This rank offers row i its columns `starts[i] <= j < ends[i]`.
        group: the ranks that take part; None for all.
        check: first make sure that all ranks make the same call, which takes a collective and a sync with the device.
            False, on every rank, is a promise that they do, and needs `positions`.

    Returns:
        `positions` [rows, k] of all that were chosen, this rank's `columns` [rows, k] among them, and their `counts`.
    """
    with collectively("topk_across_ranks", group, check) as call:
        _check_positions(scores, positions, check)
        if positions is not None:
            if settings.current().debug and scores.numel():
                offered = topk_indices(scores.masked_fill(positions == -1, -torch.inf), k, starts=starts, ends=ends)
                _audit(positions.expand(scores.shape), offered.long())
            # Or padding could take the place of a real candidate.
            scores = scores.masked_fill((positions.long() >> 31).bool(), -torch.inf)
        columns = topk_indices(scores, k, starts=starts, ends=ends).long()
        call.runs_on("scores", scores)
        terms = {
            "the number of rows of scores": len(scores),
            "the dtype of scores": dtype_name(scores.dtype),
            "k": columns.shape[1],
            "whether positions is given": positions is not None,
        }
        if positions is not None:
            keys = _keys(scores, columns, positions)
            call.agree(terms)
        else:
            widths = call.agree(terms, scores.shape[1])[1]
            if sum(widths) > INT32_MAX + 1:
                call.is_over = True  # every rank has the same widths
                raise ValueError(f"scores must have at most {INT32_MAX + 1} columns on all ranks, got {sum(widths)}")
            keys = _keys(scores, columns, sum(widths[: call.rank]))
        if columns.numel() == 0:
            return Selection(columns.int(), columns.int(), columns.new_zeros(len(columns), dtype=torch.int32))
        return _select(_winners(call, keys), keys, columns)
