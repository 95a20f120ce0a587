"""`sketch_update` and `sketch_topk` on every back end."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.backends import DEVICE, backend_fixture, same_bits
from support.garbage import garbage
from topkern import batch_invariant, new_sketch, sketch_topk, sketch_update
from topkern._core.checks import FLOATS, FP8
from topkern._ops.quest.cases import PagedBatch
from topkern._ops.sketch import cases, reference
from topkern._testing.case import Sampler

backend = backend_fixture("torch", "cpu", "triton")


def one_request(keys, page_size):
    """The cache, sketch, table and length of one KV head's `keys`, whose pages lie in reverse order before a spare."""
    pages = -(-len(keys) // page_size)
    cache = torch.full(((pages + 1) * page_size, keys.shape[1]), math.nan)
    cache[: len(keys)] = keys.float()
    table = torch.arange(pages - 1, -1, -1)
    cache = cache.view(pages + 1, page_size, 1, -1)[[*table.tolist(), pages]].to(keys.dtype)
    paged = cache, new_sketch(cache).fill_(cases.STALE), table[None], torch.tensor([len(keys)])
    sketch_update(*paged)
    return paged


def chosen(q, keys, topk, page_size=8, first_tokens=0, recent_tokens=0):
    """Positions."""
    _, sketch, table, length = one_request(keys, page_size)
    rule = {"topk": topk, "first_tokens": first_tokens, "recent_tokens": recent_tokens}
    slots = sketch_topk(q[None], sketch, table, length, page_size=page_size, **rule)[0, 0].tolist()
    return [table[0].tolist().index(s // page_size) * page_size + s % page_size if s >= 0 else s for s in slots]


def estimate(values, dtype=torch.float32):
    _, sketch, _, _ = one_request(torch.tensor(values)[:, None].to(dtype), 8)
    return cases.estimated_keys(sketch, 8, 1)[0, : len(values)].flatten().tolist()


@pytest.mark.parametrize("dtype", [*FLOATS, FP8])
def test_a_key_becomes_the_nearer_quarter_point(dtype):
    assert estimate([0.0, 8.0, 4.0, 4.5, 3.0], dtype) == [2, 6, 2, 6, 2]
    assert estimate([-3.0], dtype) == [-3]


def test_keys_that_are_not_finite_leave_their_neighbours_alone():
    assert estimate([0.0, math.inf, 8.0, math.nan, -math.inf]) == [2, 6, 6, 2, 2]
    assert estimate([math.nan, math.inf]) == [0, 0]


def test_the_largest_keys_stay_finite():
    largest, level = torch.finfo(torch.float32).max, torch.finfo(torch.bfloat16).max
    assert estimate([largest, largest]) == [level] * 2
    assert estimate([-(2.0**127), 2.0**127]) == [-(2.0**126), 2.0**126]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("d", [16, 75, 128])
def test_single_tokens_are_found_for_each_of_a_group_s_queries(dtype, d):
    sample = Sampler(DEVICE)
    q, keys = sample.normal(3, d).sign(), sample.normal(300, d, std=0.1)
    keys[[7, 130, 299]] = q
    assert chosen(q.to(dtype), keys.to(dtype), 3, page_size=32) == [7, 130, 299]


def test_first_and_recent_tokens_count_against_topk():
    keys = -torch.ones(50, 16)
    keys[[20, 30]] = torch.tensor([[1.0], [9.0]])
    assert chosen(torch.ones(1, 16), keys, 6, first_tokens=2, recent_tokens=3) == [0, 1, 30, 47, 48, 49]


def test_ties_go_to_the_lower_position():
    assert chosen(torch.ones(2, 16), torch.full((100, 16), 0.3), 5, recent_tokens=1) == [0, 1, 2, 3, 99]
    assert chosen(torch.zeros(2, 16), Sampler(DEVICE).normal(100, 16), 3) == [0, 1, 2]


def test_a_query_of_nan_chooses_nothing_and_spoils_no_other():
    q, keys = torch.tensor([[math.nan], [1.0]]).expand(2, 16), torch.zeros(40, 16)
    keys[9] = 1
    assert chosen(q, keys, 2, recent_tokens=1) == [9, 39]
    assert chosen(q[:1], keys, 3, recent_tokens=1) == [39, -1, -1]


def test_an_fp16_query_meets_levels_beyond_its_range():
    keys = torch.zeros(40, 16)
    keys[9], keys[20] = 1e6, 2e6
    assert chosen(torch.ones(1, 16, dtype=torch.float16), keys, 1) == [20]


def test_a_covered_request_keeps_every_token_whatever_its_sketch_holds():
    sketch, table = new_sketch(torch.empty(4, 2, 1, 16)).fill_(cases.STALE), torch.tensor([[3, -1, 0, 1, 2]])
    rule = {"page_size": 2, "topk": 6, "first_tokens": 0, "recent_tokens": 0}
    slots = sketch_topk(torch.ones(1, 1, 16), sketch, table, torch.tensor([5]), **rule)
    assert slots.tolist() == [[[6, 7, 0, -1, -1, -1]]]


@pytest.mark.parametrize(("b", "width", "pool"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_nothing_to_choose_from(b, width, pool):
    cache, paging = torch.zeros(pool, 8, 1, 16), (torch.zeros(b, width, dtype=torch.int32), torch.full((b,), 20))
    sketch_update(cache, sketch := new_sketch(cache).zero_(), *paging)
    slots = sketch_topk(torch.ones(b, 1, 16), sketch, *paging, page_size=8, topk=48)
    assert slots.shape == (b, 1, 48) and (slots == -1).all()


def test_token_by_token_gives_the_bytes_of_all_at_once():
    cache, whole, table, _ = one_request(Sampler(DEVICE).normal(11, 40), 8)
    sketch = torch.full_like(whole, cases.STALE)
    for length in (6, 7, 8, 9, 12, 11):  # the last forgets a token
        sketch_update(cache, sketch, table, torch.tensor([length]), new_lens=1)
    assert torch.equal(sketch, whole)


def test_a_sketch_moves_with_its_page():
    inputs = cases.topk("", PagedBatch([200], page_size=32, padding=0), topk=60).inputs(Sampler(DEVICE))
    before, last = sketch_topk(**inputs), len(inputs["sketch"]) - 1
    after = sketch_topk(**inputs | {"sketch": inputs["sketch"].flip(0), "block_table": last - inputs["block_table"]})
    assert torch.equal(after, (last - before // 32) * 32 + before % 32)


def test_a_request_s_choice_is_independent_of_its_batch():
    inputs = cases.topk("", PagedBatch([90, 400, 250], page_size=32, padding=9), topk=70).inputs(Sampler(DEVICE))
    alone = {name: inputs[name][2:] for name in ("q", "seq_lens")} | {"block_table": inputs["block_table"][2:, :8]}
    with batch_invariant():
        assert same_bits(sketch_topk(**inputs)[2:], sketch_topk(**inputs | alone))


@given(st.data(), st.sampled_from([torch.int32, torch.int64]), st.sampled_from([1, 7, 60]))
def test_garbage_pages_and_lengths(data, dtype, topk):
    sample, pool = Sampler(DEVICE), 8
    cache, q = sample.normal(pool, 5, 2, 40), sample.normal(1, 6, 40)
    table, length, new = (garbage(data.draw, dtype, *sizes) for sizes in ((pool, 1, 6), (30, 1), (30, 1)))
    for i in range(6):  # no page is written twice
        table[0, i] = -1 if table[0, i] in table[0, :i] else table[0, i]
    paging = {"block_table": table, "seq_lens": length}
    update = {"k_cache": cache, "sketch": new_sketch(cache).fill_(cases.STALE), "new_lens": new, **paging}
    assert cases.verify_update(update, sketch_update(**update)) == 0
    rule = {"page_size": 5, "topk": topk, "first_tokens": 1, "recent_tokens": topk // 3}
    choice = {"q": q, "sketch": cases.sketch_of(cache), **paging, **rule}
    assert cases.verify_topk(choice, sketch_topk(**choice)) <= 1


def exact_topk(q, keys, block_table, seq_lens, topk):
    result = torch.full((len(q), keys.shape[2], topk), -1, dtype=torch.int32, device=q.device)
    for i, table in enumerate(block_table):
        slots, ranked = reference.ranking(q[i], keys, table, seq_lens[i], topk)
        for head, row in enumerate(ranked):
            best = row.argsort(descending=True, stable=True)[:topk]
            best = best[row[best] > -torch.inf].sort().values
            result[i, head, : len(best)] = slots[best]
    return result


def test_the_choice_is_the_reference_s_but_for_near_ties():
    inputs = cases.topk("", PagedBatch([900], page_size=32, padding=0), topk=200).inputs(Sampler(DEVICE))
    keys = cases.estimated_keys(inputs["sketch"], 32, 64)
    want = exact_topk(inputs["q"], keys, inputs["block_table"], inputs["seq_lens"], 200)
    for ours, theirs in zip(sketch_topk(**inputs)[0], want[0], strict=True):
        assert torch.isin(ours, theirs).sum() >= 196
