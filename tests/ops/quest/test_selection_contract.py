"""What top-k and Quest promise beyond their values: tracing, capture, no syncs, bounded scratch, 64-bit offsets."""

from pathlib import Path

import pytest
import torch

from support.allocations import allocations
from support.backends import DEVICE, needs_gpu, needs_triton, running_on, same_bits
from support.processes import printed_by
from topkern import batch_invariant, quest_decode, quest_select, quest_update, topk_indices
from topkern._core.device import TARGETS
from topkern._core.settings import override
from topkern._ops.quest import cases
from topkern._ops.quest.cases import Layout, for_select, for_update, paged_inputs
from topkern._ops.topk import cases as topk_cases
from topkern._testing.case import Sampler

FUNCTIONS = [topk_indices, quest_update, quest_select, quest_decode]
on_both = pytest.mark.parametrize("backend", ["torch", "triton"])
for_each = pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)


def arguments(function, layout, device=DEVICE):
    sample = Sampler(device)
    if function is topk_indices:
        scores = sample.normal(len(layout.lengths), max(layout.lengths))
        return {"scores": scores, "k": 8, "ends": sample.tensor(layout.lengths)}
    inputs = paged_inputs(sample, layout) | {"budget": 64}
    if function is quest_update:
        return for_update(inputs) | {"new_lens": 20}
    return for_select(inputs) if function is quest_select else inputs


def effect(function, inputs):
    result = function(**inputs)
    return inputs["summaries"] if result is None else result


@pytest.mark.parametrize("backend", ["torch", "cpu", "triton"])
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
def test_a_captured_graph_follows_new_lengths(function, backend):
    inputs, fresh = (arguments(function, Layout([200], ragged=False)) for _ in range(2))
    lengths = inputs["ends" if function is topk_indices else "seq_lens"].fill_(64)
    with running_on(backend):
        function(**inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = effect(function, inputs)
        lengths.fill_(200)
        if function is quest_update:
            result.copy_(fresh["summaries"])
        graph.replay()
        assert same_bits(result, effect(function, fresh))


@pytest.mark.parametrize("case", cases.checks() + topk_cases.checks(), ids=lambda case: case.name)
def test_pytorch_kernels_are_right_without_reading_values(case):
    with override(backend="torch", device=TARGETS["sm90"]):
        assert case.run(DEVICE) >= 0  # `run` raises WrongResult past the case's limits


def test_an_update_without_syncs_leaves_page_zero_alone():
    inputs = arguments(quest_update, Layout([40])) | {"seq_lens": torch.tensor([0], device=DEVICE)}
    with override(backend="torch", device=TARGETS["sm90"]):
        assert (effect(quest_update, inputs) == cases.STALE).all()


def test_a_table_s_width_stays_out_of_the_bits_without_reading_values():
    inputs = arguments(quest_decode, Layout([300], dtype=torch.float32))
    wide = inputs | {"block_table": torch.nn.functional.pad(inputs["block_table"], (0, 500))}
    with override(backend="torch", device=TARGETS["sm90"]), batch_invariant():
        for budget in (128, 2048):
            assert same_bits(quest_decode(**inputs | {"budget": budget}), quest_decode(**wide | {"budget": budget}))


@for_each
def test_pytorch_scratch_on_a_cpu_does_not_follow_the_cache(function):
    layout = Layout([16384] * (128 if function is topk_indices else 1), 4, page_size=4, ragged=False, heads_first=True)
    inputs = arguments(function, layout, "cpu")
    inputs |= {quest_update: {"new_lens": None}, quest_decode: {"budget": 12000}}.get(function, {})
    with override(backend="torch"), allocations() as seen:
        function(**inputs)
    assert 0 < max(seen.sizes) <= 2 << 20


@on_both
def test_triton_and_pytorch_scratch_is_as_stated_at_a_million_tokens(backend, monkeypatch):
    monkeypatch.setattr("topkern._core.launch.Launch.__call__", lambda *args: None)
    inputs = arguments(quest_decode, Layout([2**20], 8, d=128, d_v=128, padding=0), "meta") | {"budget": 2048}
    with running_on(backend), override(device=TARGETS["sm90"]), allocations() as seen:
        quest_decode(**inputs)
    assert 0 < max(seen.sizes) <= (16 << 20 if backend == "torch" else 4 * (8 * 2**16 + 32 * 16 * 129))


@pytest.mark.parametrize("backend", ["torch", "cpu", "triton"])
def test_offsets_beyond_32_bits(backend):
    with running_on(backend):  # skips one that cannot run here
        assert printed_by(Path(__file__).with_name("far_offsets.py"), backend, interpreted=True).split() == [backend]


@needs_triton
def test_new_lengths_compile_nothing():
    names = [function.__name__ for function in FUNCTIONS] + ["_quest_pooled_bounds", "_quest_pooled_scores"]
    assert printed_by(Path(__file__).with_name("new_lengths.py")).split() == names
