"""What the sketch and `sparse_gqa` do at large sizes: bounded scratch, long rows and far slots."""

import pytest
import torch

from support.allocations import allocations
from support.backends import DEVICE, running_on, same_bits
from topkern import batch_invariant, sketch_topk, sketch_update, sparse_gqa
from topkern._core.settings import override
from topkern._ops.quest.cases import PagedBatch
from topkern._ops.sketch import cases
from topkern._testing.case import Sampler
from topkern._testing.targets import TARGETS

FUNCTIONS = [sketch_update, sketch_topk, sparse_gqa]


def arguments(function, layout, device=DEVICE, tokens=64):
    calls = cases.update("", layout, 20), cases.topk("", layout, topk=tokens), cases.gqa("", layout, tokens)
    return calls[FUNCTIONS.index(function)].inputs(Sampler(device))


def largest_allocations(function, inputs, monkeypatch):
    monkeypatch.setattr("topkern._core.launch.Launch.__call__", lambda *args: None)
    with running_on("triton"), override(device=TARGETS["sm90"]), allocations() as seen:
        function(**inputs)
    return sorted(set(seen.sizes), reverse=True)


@pytest.mark.parametrize(("b", "most_mib"), [(1, 8 * 4.3), (64, 128)])
def test_triton_scratch_is_as_stated_at_a_million_tokens(b, most_mib, monkeypatch):
    inputs = arguments(sketch_topk, PagedBatch([2**20] * b, 8, d=128, page_size=32, padding=0), "meta", 2048)
    assert 32 << 20 <= sum(largest_allocations(sketch_topk, inputs, monkeypatch)[:2]) <= most_mib * 2**20


def test_triton_scratch_does_not_follow_the_queries(monkeypatch):
    inputs = arguments(sparse_gqa, PagedBatch([64] * 4096, 8, d=128, d_v=128), "meta", 2048)
    with batch_invariant():
        assert 32 << 20 < largest_allocations(sparse_gqa, inputs, monkeypatch)[0] <= 64 << 20


@pytest.mark.parametrize(
    ("function", "limit", "layout"),
    [
        (sketch_topk, "topk.triton_topk.SCRATCH_BYTES", PagedBatch([300, 40, 200], h_kv=2)),
        (sparse_gqa, "sketch.triton_gqa.SCRATCH_BYTES", PagedBatch([90, 0], h_kv=1)),
    ],
    ids=["passes", "waves"],
)
def test_little_scratch_gives_the_same_bits(function, limit, layout, monkeypatch):
    inputs = arguments(function, layout)
    with running_on("triton"), batch_invariant():
        want = function(**inputs)
        monkeypatch.setattr(f"topkern._ops.{limit}", 1)
        # Another stride asks for a new plan.
        assert same_bits(function(**inputs | {"q": inputs["q"].repeat(1, 1, 2)[..., : layout.d]}), want)


@pytest.mark.parametrize(
    ("length", "topk", "equal"), [(17000, 600, False), (9000, 600, True), (6000, 4200, False)], ids=str
)
def test_triton_ranks_a_row_that_is_too_long_for_registers(length, topk, equal):
    """Several programs mark it, or all its scores tie, or so many are wanted that nothing is sampled."""
    layout = PagedBatch([length], h_kv=1, group=1, d=8, page_size=256, padding=128, ragged=False)
    inputs = arguments(sketch_topk, layout, tokens=topk)
    inputs["block_table"][0, [0, 5]] = -1
    inputs["q"] *= not equal
    with running_on("triton"):
        slots = sketch_topk(**inputs)
    with running_on("torch"):
        assert same_bits(slots, sketch_topk(**inputs))


@pytest.mark.parametrize("backend", ["torch", "cpu", "triton"])
def test_slots_beyond_31_bits(backend):
    memory = torch.empty(2**31 + 2**16, dtype=torch.bfloat16, device=DEVICE)  # on a CPU, only what is touched is real
    q, cache, last = memory.new_zeros(1, 1, 1), memory.view(-1, 16, 1, 1), len(memory) - 1
    memory[last] = 3
    with running_on(backend), torch.device(DEVICE):
        assert sparse_gqa(q, cache, cache, torch.tensor([[[last, last + 1, -1]]]))[0].item() == 3
        assert sparse_gqa(q, cache, cache, torch.tensor([[[last - 2**32]]], dtype=torch.int32))[0].item() == 0
