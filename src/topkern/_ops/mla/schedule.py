"""Which keys of which tiles a program takes, decided on the device from the lengths themselves.

With tiles enough, or under batch invariance, programs take whole tiles in turn. Otherwise the groups' blocks are laid
end to end, and each *worker* (one program for each tile of a group) takes an equal stretch, its *share*. A group that
spans workers leaves a partial result from each, and `results.py` joins them. So a ragged batch balances, a captured
graph stays valid for any lengths, and there are never more than two partial results for each worker.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from topkern._lang.basics import release_dependents
from topkern._ops.mla.call import MlaCall, group_of, length_of

OPENING = tl.constexpr(1)  # what loading a group's queries and storing its result costs, in blocks
UNBOUNDED = tl.constexpr(2**31 - 1)


class Share(NamedTuple):
    """The items range(start, stop, step), from `first_block` of the first to before `end_block` of the last."""

    start: tl.tensor
    stop: tl.tensor
    step: tl.tensor
    first_block: tl.tensor
    end_block: tl.tensor
    size: tl.tensor


@triton.jit
def blocks_in(call: MlaCall, length: tl.tensor):
    """The blocks of a length: at least one, so that a group with no key passes the pipeline and gets its zeros."""
    return (tl.maximum(length - 1, 0).to(tl.uint32) // call.spec.block_keys + 1).to(tl.int32)


@triton.jit
def _costs(call: MlaCall, group: tl.tensor):
    return tl.where(group < call.groups, blocks_in(call, length_of(call, group)) + OPENING, 0)


@triton.jit
def _locate_by_sums(call: MlaCall, offsets: tl.tensor, low: tl.tensor, high: tl.tensor):
    """For two places among the blocks laid end to end, the group that holds each and the distance into it."""
    low_group, low_start, high_group, high_start, passed = 0, 0, 0, 0, 0
    for first in range(0, call.groups, offsets.shape[0]):
        cost = _costs(call, first + offsets)
        end = passed + tl.cumsum(cost, 0)
        low_group += tl.sum(((end <= low) & (cost > 0)).to(tl.int32), 0)
        low_start += tl.sum(tl.where(end <= low, cost, 0), 0)
        high_group += tl.sum(((end <= high) & (cost > 0)).to(tl.int32), 0)
        high_start += tl.sum(tl.where(end <= high, cost, 0), 0)
        passed += tl.sum(cost, 0)
    return low_group, low - low_start, high_group, high - high_start


@triton.jit
def _as_block(call: MlaCall, group: tl.tensor, distance: tl.tensor):
    """(group, block) of a place. One in the padding after a group's last block is the start of the next."""
    past = distance >= _costs(call, group)
    return tl.minimum(group + past.to(tl.int32), call.groups), tl.where(past, 0, tl.maximum(distance - OPENING, 0))


@triton.jit
def find_share(call: MlaCall, offsets: tl.tensor):
    """This program's work. `offsets` is an arange, in the layout in which to read the lengths."""
    TILES: tl.constexpr = call.spec.tiles
    program, zero = tl.program_id(0), tl.cast(0, tl.int32)
    if not call.spec.balanced:
        return Share(program, call.groups * TILES, tl.num_programs(0), zero, zero, zero)
    else:
        release_dependents(call.spec.early)
        worker, workers = program // TILES, tl.num_programs(0) // TILES
        total, longest = 0, 0
        for first in range(0, call.groups, offsets.shape[0]):
            cost = _costs(call, first + offsets)
            total, longest = total + tl.sum(cost, 0), tl.maximum(longest, tl.max(cost, 0))
        size = tl.maximum(tl.cdiv(total, workers), call.spec.least_share)

        # Where lengths are alike, padding all to the longest puts the cuts between groups, or evenly within each.
        # That is worth a slightly larger share: fewer partial results, and no worker starts twice.
        cuts, together = tl.maximum(workers // call.groups, 1), tl.cdiv(call.groups, workers)
        piece = tl.maximum(tl.cdiv(longest, cuts), call.spec.least_share)
        if piece * together <= size + size // 16 + call.spec.least_share:
            size, padded = piece * together, piece * cuts
            low, high = worker * size, (worker + 1) * size
            low_group, low_distance = low // padded, low % padded
            high_group, high_distance = high // padded, high % padded
        else:
            low_group, low_distance, high_group, high_distance = _locate_by_sums(
                call, offsets, worker * size, (worker + 1) * size
            )
        first_group, first_block = _as_block(call, low_group, low_distance)
        last_group, end_block = _as_block(call, high_group, high_distance)
        stop = (last_group + (end_block > 0).to(tl.int32)) * TILES
        end_block = tl.where(end_block > 0, end_block, UNBOUNDED)
        return Share(first_group * TILES + program % TILES, stop, zero + TILES, first_block, end_block, size)


@triton.jit
def block_range(call: MlaCall, share: Share, item: tl.tensor, length: tl.tensor):
    """The blocks [begin, end) of an item that fall to this program; never none."""
    blocks = blocks_in(call, length)
    if call.spec.balanced:
        begin = tl.where(item == share.start, share.first_block, 0)
        return begin, tl.where(item + call.spec.tiles < share.stop, blocks, tl.minimum(blocks, share.end_block))
    else:
        return tl.cast(0, tl.int32), blocks


@triton.jit
def open_item(call: MlaCall, share: Share, item: tl.tensor):
    """(group, length, begin, end) of an item."""
    group = group_of(call, item)
    length = length_of(call, group)
    begin, end = block_range(call, share, item, length)
    return group, length, begin, end


@triton.jit
def part_of(call: MlaCall, share: Share, item: tl.tensor):
    """(index, count, buffer): which of its group's parts an item is here, how many there are, and where it goes.

    A group whose first part is in worker p has the buffers from 2 p on, which no other group's reach.
    """
    _, length, begin, end = open_item(call, share, item)
    index = tl.cdiv(begin, share.size)
    count = index + 1 + tl.cdiv(blocks_in(call, length) - end, share.size)
    return index, count, 2 * (tl.program_id(0) // call.spec.tiles) - index


@triton.jit
def first_row_to_see(call: MlaCall, position: tl.tensor, length: tl.tensor):
    """The first row that sees a key under a causal mask. Rows run query by query, so all later ones see it too."""
    return tl.maximum(position - length + call.spec.rows // call.spec.heads, 0) * call.spec.heads


@triton.jit
def first_draft(call: MlaCall, length: tl.tensor):
    """Under a causal mask, the position of the first key that not all rows see."""
    return tl.maximum(length - (call.spec.rows // call.spec.heads - 1), 0)
