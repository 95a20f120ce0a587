"""What the sketch and `sparse_gqa` promise beyond values: tracing, capture, no syncs, scratch, 64-bit offsets."""

from pathlib import Path

import pytest
import torch

from support.allocations import allocations
from support.backends import DEVICE, needs_gpu, needs_triton, running_on, same_bits
from support.processes import printed_by
from topkern import batch_invariant, sketch_topk, sketch_update, sparse_gqa
from topkern._core.device import TARGETS
from topkern._core.settings import override
from topkern._ops.quest.cases import Layout
from topkern._ops.sketch import cases
from topkern._testing.case import Sampler

FUNCTIONS = [sketch_update, sketch_topk, sparse_gqa]
on_both = pytest.mark.parametrize("backend", ["torch", "triton"])
on_all = pytest.mark.parametrize("backend", ["torch", "cpu", "triton"])
for_each = pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)


def arguments(function, layout, device=DEVICE, tokens=64):
    calls = cases.update("", layout, 20), cases.topk("", layout, topk=tokens), cases.gqa("", layout, tokens)
    return calls[FUNCTIONS.index(function)].inputs(Sampler(device))


def effect(function, inputs):
    result = function(**inputs)
    return inputs["sketch"] if result is None else result


@on_all
@for_each
def test_one_dynamic_graph_serves_other_sizes(function, backend):
    torch.compiler.reset()
    compiled = torch.compile(lambda inputs: effect(function, inputs), fullgraph=True, dynamic=True, backend="aot_eager")
    with running_on(backend):
        for lengths in ([90, 40], [150, 20, 70]):
            layout = Layout(lengths, h_kv=1)
            assert same_bits(compiled(arguments(function, layout)), effect(function, arguments(function, layout)))


@needs_gpu
@on_both
@for_each
def test_a_captured_graph_follows_new_lengths_and_slots(function, backend):
    inputs, fresh = (arguments(function, Layout([200], ragged=False)) for _ in range(2))
    changing = "indices" if function is sparse_gqa else "seq_lens"
    inputs[changing].fill_(64)
    with running_on(backend):
        function(**inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = effect(function, inputs)
        inputs[changing].copy_(fresh[changing])
        if function is sketch_update:
            result.fill_(cases.STALE)
        graph.replay()
        assert same_bits(result, effect(function, fresh))


@pytest.mark.parametrize("case", cases.checks(), ids=lambda case: case.name)
def test_pytorch_kernels_are_right_without_reading_values(case):
    with override(backend="torch", device=TARGETS["sm90"]):
        assert case.run(DEVICE) >= 0  # `run` raises WrongResult past the case's limits


def largest_allocations(function, inputs, monkeypatch):
    monkeypatch.setattr("topkern._core.launch.Launch.__call__", lambda *args: None)
    with running_on("triton"), override(device=TARGETS["sm90"]), allocations() as seen:
        function(**inputs)
    return sorted(set(seen.sizes), reverse=True)


@pytest.mark.parametrize(("b", "most_mib"), [(1, 8 * 4.3), (64, 128)])
def test_triton_scratch_is_as_stated_at_a_million_tokens(b, most_mib, monkeypatch):
    inputs = arguments(sketch_topk, Layout([2**20] * b, 8, d=128, page_size=32, padding=0), "meta", 2048)
    assert 32 << 20 <= sum(largest_allocations(sketch_topk, inputs, monkeypatch)[:2]) <= most_mib * 2**20


def test_triton_scratch_does_not_follow_the_queries(monkeypatch):
    inputs = arguments(sparse_gqa, Layout([64] * 4096, 8, d=128, d_v=128), "meta", 2048)
    with batch_invariant():
        assert 32 << 20 < largest_allocations(sparse_gqa, inputs, monkeypatch)[0] <= 64 << 20


@pytest.mark.parametrize(
    ("function", "limit", "layout"),
    [
        (sketch_topk, "topk.triton_topk.SCRATCH_BYTES", Layout([300, 40, 200], h_kv=2)),
        (sparse_gqa, "sketch.triton_gqa.SCRATCH_BYTES", Layout([90, 0], h_kv=1)),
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
    layout = Layout([length], h_kv=1, group=1, d=8, page_size=256, padding=128, ragged=False)
    inputs = arguments(sketch_topk, layout, tokens=topk)
    inputs["block_table"][0, [0, 5]] = -1
    inputs["q"] *= not equal
    with running_on("triton"):
        slots = sketch_topk(**inputs)
    with running_on("torch"):
        assert same_bits(slots, sketch_topk(**inputs))


@on_all
def test_offsets_beyond_32_bits(backend):
    with running_on(backend):  # skips one that cannot run here
        script = Path(__file__).with_name("sketch_far_offsets.py")
        assert printed_by(script, backend, interpreted=True).split() == [backend]


@needs_triton
def test_new_lengths_compile_nothing():
    printed = printed_by(Path(__file__).with_name("sketch_new_lengths.py"))
    assert printed.split() == [function.__name__ for function in FUNCTIONS]
