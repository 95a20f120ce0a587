"""The balanced schedule, alone and at the sizes of real GPUs."""

from collections import defaultdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

triton = pytest.importorskip("triton", reason="needs Triton")
import triton.language as tl  # noqa: E402

from support.backends import DEVICE  # noqa: E402
from topkern._ops.mla.call import CacheLayout, MlaCall, MlaSpec  # noqa: E402
from topkern._ops.mla.problem import Operands  # noqa: E402
from topkern._ops.mla.schedule import find_share, open_item, part_of  # noqa: E402


@triton.jit
def list_items(call, items_ptr):
    share = find_share(call, tl.arange(0, 32))
    for item in range(share.start, share.stop):
        _, _, begin, end = open_item(call, share, item)
        index, count, slot = part_of(call, share, item)
        facts = (begin, end, index, count, slot)
        for i in tl.static_range(5):
            tl.store(items_ptr + (tl.program_id(0) * call.groups + item) * 5 + i, facts[i])


@triton.jit(do_not_specialize=["groups", "capacity"])
def schedule_kernel(io, items_ptr, groups, capacity, SPEC: tl.constexpr):
    list_items(MlaCall(io, None, None, groups, capacity, None, None, SPEC), items_ptr)


def schedule(lengths, workers, least_share):
    """For each group its parts, as (worker, begin, end, index, count, slot)."""
    spec = MlaSpec(16, 16, 576, 512, True, False, CacheLayout(64, 0, 0), 16, 64, least_share, False, False)
    io = Operands(*[None] * 13)._replace(lengths=torch.tensor(lengths, device=DEVICE))
    items = torch.full((workers, len(lengths), 5), -1, dtype=torch.int32, device=DEVICE)
    schedule_kernel[(workers,)](io, items, len(lengths), 2**20, spec)
    parts = defaultdict(list)
    for worker, group in (items[..., 0] >= 0).nonzero().tolist():
        parts[group].append((worker, *items[worker, group].tolist()))
    return parts


def busiest_lane(parts):
    load = defaultdict(int)
    for worker, begin, end, *_ in (part for group in parts.values() for part in group):
        load[worker] += end - begin
    return max(load.values())


@given(
    lengths=st.lists(st.integers(0, 300) | st.integers(4000, 4100) | st.integers(0, 70000), min_size=1, max_size=40),
    workers=st.integers(2, 9),
    least_share=st.sampled_from([2, 4, 6]),
)
def test_every_block_is_taken_once_and_parts_have_slots_of_their_own(lengths, workers, least_share):
    parts, slots = schedule(lengths, workers, least_share), []
    blocks = [max(-(-length // 64), 1) for length in lengths]
    for group, total in enumerate(blocks):
        _, begins, ends, indices, counts, places = zip(*parts[group], strict=True)
        assert [*begins, total] == [0, *ends] and all(a < b for a, b in zip(begins, ends, strict=True))
        assert indices == tuple(range(len(begins))) and set(counts) == {len(begins)}
        if len(begins) > 1:
            assert places == tuple(range(places[0], places[0] + len(begins)))
            slots += places
    assert len(set(slots)) == len(slots) and all(0 <= slot < 2 * workers for slot in slots)
    assert busiest_lane(parts) <= (sum(blocks) + len(blocks)) / workers * 17 / 16 + 2 * least_share + 1


@pytest.mark.parametrize(
    ("lengths", "workers", "most_parts", "most_blocks"),
    [
        ([4096] * 128, 66, 1, 128),  # cutting would gain 3% and write 34 MB
        ([65536], 132, 129, 8),
        ([65536 if i % 16 == 0 else 256 for i in range(64)], 132, 31, 34),
    ],
    ids=["even", "one", "ragged"],
)
def test_real_batches(lengths, workers, most_parts, most_blocks):
    parts = schedule(lengths, workers, 2)
    assert (max(map(len, parts.values())), busiest_lane(parts)) == (most_parts, most_blocks)
