"""Summaries, and the choice of pages."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.backends import DEVICE, backend_fixture
from topkern import quest_select, quest_update
from topkern._core.settings import override
from topkern._ops.quest import reference
from topkern._ops.quest.cases import PagedBatch, for_select, for_update, paged_inputs, verify_select, verify_update
from topkern._testing.case import Sampler

backend = backend_fixture("torch", "cpu", "triton")

layouts = st.builds(
    lambda **fields: PagedBatch(**fields),  # given the class, Hypothesis would draw its other fields too
    lengths=st.lists(st.integers(0, 150), min_size=1, max_size=2),
    h_kv=st.integers(1, 2),
    group=st.sampled_from([1, 2, 3, 20]),
    d=st.sampled_from([1, 24, 80, 256]),
    page_size=st.sampled_from([3, 16, 48]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    index_dtype=st.sampled_from([torch.int32, torch.int64]),
    heads_first=st.booleans(),
)


def choose(q, corners, budget, table=None, **options):
    """From pages of one token and one channel, given as (min, max), with none kept by default."""
    summaries = torch.tensor(corners, dtype=torch.float32).view(-1, 2, 1, 1)
    table = torch.tensor([table or list(range(len(corners)))])
    options = {"first_pages": 0, "recent_pages": 0, "page_size": 1, "budget": budget} | options
    q = torch.tensor([q], dtype=torch.float32)
    return quest_select(q, summaries, table, torch.tensor([table.shape[1]]), **options)[0, 0].tolist()


def test_a_summary_covers_valid_tokens_alone():
    k_cache, summaries = torch.full((1, 16, 1, 4), torch.nan), torch.full((1, 2, 1, 4), torch.nan)
    k_cache[0, :3] = -2
    assert quest_update(k_cache, summaries, torch.tensor([[0]]), torch.tensor([3])) is None
    assert (summaries == -2).all()


def test_a_reused_page_forgets_its_past():
    k_cache, summaries, table = torch.full((1, 16, 1, 4), 100.0), torch.zeros(1, 2, 1, 4), torch.tensor([[0]])
    quest_update(k_cache, summaries, table, torch.tensor([16]))
    k_cache[0, 0] = 1
    quest_update(k_cache, summaries, table, torch.tensor([1]), new_lens=1)
    assert (summaries == 1).all()


def test_a_nan_key_reaches_only_its_own_channel():
    k_cache, summaries = torch.ones(1, 20, 1, 2), torch.zeros(1, 2, 1, 2)
    k_cache[0, 3, 0, 1] = torch.nan
    quest_update(k_cache, summaries, torch.tensor([[0]]), torch.tensor([20]))
    assert (summaries[..., 0] == 1).all() and summaries[..., 1].isnan().all()


@pytest.mark.parametrize(
    ("new_lens", "touched"),
    [(0, []), (1, [2]), (2, [2]), (3, [1, 2]), (6, [1, 2]), (7, [0, 1, 2]), (2**32, [0, 1, 2]), (None, [0, 1, 2])],
)
def test_only_pages_with_new_tokens_are_written(new_lens, touched):
    for new in [new_lens] if new_lens is None else [new_lens, torch.tensor([new_lens])]:
        summaries = torch.zeros(4, 2, 1, 1)
        quest_update(torch.ones(4, 4, 1, 1), summaries, torch.arange(4)[None], torch.tensor([10]), new_lens=new)
        assert summaries[:, 0].flatten().nonzero().flatten().tolist() == touched


def test_an_update_skips_wild_pages_and_clamps_lengths():
    summaries, table = torch.zeros(3, 2, 1, 1), torch.tensor([[-1, 2**32, 3, 1], [2, 2, 2, 2]])
    quest_update(torch.ones(3, 4, 1, 1), summaries, table, torch.tensor([2**32 + 1, -(2**32) + 5]))
    assert summaries.flatten().tolist() == [0, 0, 1, 1, 0, 0]


@given(layout=layouts, new_lens=st.none() | st.integers(0, 60), as_tensor=st.booleans())
def test_any_update_matches_the_reference(layout, new_lens, as_tensor):
    if as_tensor and new_lens is not None:
        new_lens = (new_lens - 5 * torch.arange(2 * len(layout.lengths)))[::2]
    inputs = for_update(paged_inputs(Sampler(DEVICE), layout)) | {"new_lens": new_lens}
    assert verify_update(inputs, quest_update(**inputs)) == 0


def test_a_group_scores_a_page_by_its_best_head():
    assert choose([1, -1], [(4.9, 4.9), (5, 5), (-4.9, -4.9), (-5.1, -5.1), (0, 0)], 2, spread=1) == [1, 3]


def test_padding_heads_do_not_lift_negative_scores():
    assert choose([1], [(-3, -3), (-2, -2), (-1, -1)], 1) == [2]


def test_a_nan_head_leaves_the_choice_to_its_group():
    assert choose([torch.nan, 1], [(1, 1), (3, 3), (2, 2)], 1) == [1]


@pytest.mark.parametrize(("spread", "want"), [(0, [0]), (0.5, [1]), (1, [2])])
def test_spread_weighs_a_pages_radius(spread, want):
    assert choose([1], [(3, 3), (0, 5), (-6, 6)], 1, spread=spread) == want


def test_first_and_recent_pages_beat_even_infinite_scores():
    corners = [(torch.nan,) * 2, (1e38, 1e38), (1e38, 1e38), (1e38, 1e38), (-9, -9), (torch.nan,) * 2]
    assert choose([100], corners, 4, first_pages=1, recent_pages=2) == [0, 1, 4, 5]
    assert choose([100], corners, 3, first_pages=1, recent_pages=2) == [0, 4, 5]


def test_wild_pages_are_never_chosen():
    table = [-1, 0, 2**32 + 1, 2, 1, -(2**32), 3]
    assert choose([1], [(1, 1), (2, 2), (3, 3)], 2, table, first_pages=1, recent_pages=1) == [3, 4]
    assert choose([1], [(1, 1), (2, 2), (3, 3)], 8, table) == [1, 3, 4, -1, -1, -1, -1, -1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("group", [1, 3])
def test_equal_pages_tie_to_the_lower_position(dtype, group):
    sample = Sampler(DEVICE)
    summaries = sample.normal(1, 2, 4, 72, dtype=dtype).repeat(75, 1, 1, 1)
    q, table = sample.normal(1, 4 * group, 72, dtype=dtype), torch.arange(75)[None]
    positions = quest_select(q, summaries, table, torch.tensor([75]), page_size=1, budget=6, recent_pages=0)
    assert positions[0].tolist() == [list(range(6))] * 4


def test_a_score_with_spread_one_bounds_every_logit():
    inputs = paged_inputs(Sampler(DEVICE), PagedBatch([160], dtype=torch.float32, ragged=False))
    fresh = for_update(inputs)
    quest_update(**fresh)
    logits = torch.einsum("hgd,pthd->hpgt", inputs["q"].view(2, 4, 64), inputs["k_cache"])
    assert (reference.page_scores(inputs["q"][0], fresh["summaries"], 1) >= logits.amax((2, 3))).all()


@given(
    layout=layouts,
    first_pages=st.integers(0, 2),
    recent_pages=st.integers(0, 2),
    spare=st.integers(1, 40),
    spread=st.sampled_from([0, 0.5, 1]),
    flat_q=st.booleans(),
)
def test_any_choice_matches_the_reference(layout, first_pages, recent_pages, spare, spread, flat_q):
    inputs = for_select(paged_inputs(Sampler(DEVICE), layout._replace(lengths=[3 * n for n in layout.lengths])))
    budget = (first_pages + recent_pages) * layout.page_size + spare
    inputs |= {"budget": budget, "first_pages": first_pages, "recent_pages": recent_pages, "spread": spread}
    if flat_q:
        inputs["q"] = inputs["q"].flatten(1)
    assert verify_select(inputs, quest_select(**inputs)) == 0


@pytest.mark.parametrize(
    ("name", "at", "value", "message"),
    [
        ("seq_lens", 0, 999, r"seq_lens\[0\] must be between 0 and 80, got 999"),
        ("block_table", (0, 1), 77, r"block_table\[0, 1\] must be -1 or below 3, got 77"),
    ],
)
def test_debugging_names_a_wild_value_but_not_padding(name, at, value, message):
    inputs = for_select(paged_inputs(Sampler(DEVICE), PagedBatch([40], ragged=False))) | {"budget": 64}
    inputs["block_table"][0, 3:] = 12345
    with override(debug=True):
        assert quest_select(**inputs)[0, 0].tolist() == [0, 1, 2, -1]
        inputs[name][at] = value
        with pytest.raises(ValueError, match=message):
            quest_select(**inputs)
