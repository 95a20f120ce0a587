"""What top-k and Quest promise beyond their values: no syncs, and bounded scratch."""

import pytest
import torch

from support.allocations import allocations
from support.backends import DEVICE, running_on, same_bits
from topkern import batch_invariant, quest_decode, quest_select, quest_update, topk_indices
from topkern._core.settings import override
from topkern._ops.quest import cases
from topkern._ops.quest.cases import PagedBatch, for_select, for_update, paged_inputs
from topkern._ops.sglang_quest.api import _quest_pooled_bounds, _quest_pooled_scores
from topkern._testing.case import Sampler
from topkern._testing.targets import TARGETS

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


def test_an_update_without_syncs_leaves_page_zero_alone():
    inputs = arguments(quest_update, PagedBatch([40])) | {"seq_lens": torch.tensor([0], device=DEVICE)}
    with override(backend="torch", device=TARGETS["sm90"]):
        assert (effect(quest_update, inputs) == cases.STALE).all()


def test_a_table_s_width_stays_out_of_the_bits_without_reading_values():
    inputs = arguments(quest_decode, PagedBatch([300], dtype=torch.float32))
    wide = inputs | {"block_table": torch.nn.functional.pad(inputs["block_table"], (0, 500))}
    with override(backend="torch", device=TARGETS["sm90"]), batch_invariant():
        for budget in (128, 2048):
            assert same_bits(quest_decode(**inputs | {"budget": budget}), quest_decode(**wide | {"budget": budget}))


@for_each
def test_pytorch_scratch_on_a_cpu_does_not_follow_the_cache(function):
    layout = PagedBatch(
        [16384] * (128 if function is topk_indices else 1), 4, page_size=4, ragged=False, heads_first=True
    )
    inputs = arguments(function, layout, "cpu")
    inputs |= {quest_update: {"new_lens": None}, quest_decode: {"budget": 12000}}.get(function, {})
    with override(backend="torch"), allocations() as seen:
        function(**inputs)
    assert 0 < max(seen.sizes) <= 2 << 20


@on_both
def test_triton_and_pytorch_scratch_is_as_stated_at_a_million_tokens(backend, monkeypatch):
    monkeypatch.setattr("topkern._core.launch.Launch.__call__", lambda *args: None)
    inputs = arguments(quest_decode, PagedBatch([2**20], 8, d=128, d_v=128, padding=0), "meta") | {"budget": 2048}
    with running_on(backend), override(device=TARGETS["sm90"]), allocations() as seen:
        quest_decode(**inputs)
    assert 0 < max(seen.sizes) <= (16 << 20 if backend == "torch" else 4 * (8 * 2**16 + 32 * 16 * 129))


@on_both
def test_a_contiguous_pool_beyond_31_bits(backend):
    row, last = 1024, 2**21  # on a CPU, only what is touched is real
    with running_on(backend), torch.device(DEVICE):
        bounds, valid = torch.empty(2, last + 1, 1, row), torch.zeros(last + 1, dtype=torch.bool)
        keys, table = torch.empty(last + 1, 1, row, dtype=torch.bfloat16), torch.tensor([[last]], dtype=torch.int32)
        keys[last] = 2
        zero, one = torch.tensor([0]), torch.tensor([1])
        _quest_pooled_bounds(keys, table, zero, one, zero, one, 1, *bounds, valid)
        assert _quest_pooled_scores(torch.ones(1, 1, row), *bounds, valid, table).item() == 2 * row
