"""Arguments that share memory with one that a call writes."""

import pytest
import torch

from support.backends import backend_fixture
from topkern import dsa_cache_append, mla_cache_append, quest_update, use_backend
from topkern._core import plan
from topkern._core.memory import share_memory
from topkern._ops.quest.append_api import _append_token

backend = backend_fixture("torch", "cpu", "triton")


@pytest.mark.parametrize("shift", [4, -4])
def test_rows_can_move_within_a_cache(backend, shift):
    rows, width = (100, 32) if backend == "triton" else (4000, 576)
    flat = (cache := torch.randn(rows // 4 + 2, 4, width)).view(-1, width)
    want = flat[4 : 4 + rows].clone()
    mla_cache_append(flat[4 : 4 + rows], cache, torch.arange(rows) + 4 + shift)
    assert torch.equal(flat[4 + shift : 4 + shift + rows], want)


def test_slots_may_lie_in_the_cache_that_is_written():
    k, cache, want = torch.randn(8, 128), *(torch.zeros(2, 8, 132, dtype=torch.uint8) for _ in range(2))
    slots = cache.view(-1)[:32].view(torch.int32).copy_(torch.arange(8))
    dsa_cache_append(k, want, torch.arange(8))
    dsa_cache_append(k, cache, slots)
    assert torch.equal(cache, want)


def test_a_cache_that_only_interleaves_with_what_is_written_is_not_copied(monkeypatch):
    monkeypatch.setattr(plan, "copy_of", None)
    pool = torch.randn(3, 18, 1, 32)
    keys, summaries, paging = pool[:, :16], pool[:, 16:], (torch.tensor([[0, 1, 2]]), torch.tensor([48]))
    quest_update(keys.clone(), want := torch.empty(3, 2, 1, 32), *paging)
    quest_update(keys, summaries, *paging)
    assert torch.equal(summaries, want)


def test_two_written_arguments_must_be_apart():
    cache, new, lengths = torch.zeros(1, 16, 1, 32), torch.ones(1, 1, 32), torch.zeros(1, dtype=torch.int32)
    with use_backend("torch"), pytest.raises(ValueError, match="k_cache and v_cache are both written"):
        _append_token(new, new, new, None, None, cache, cache, lengths[None], lengths.clone())
    assert not cache.any()


def test_sharing_is_told_byte_by_byte():
    x = torch.zeros(8, 8)
    assert not share_memory(x[:, ::2], x[:, 1::2]) and not share_memory(x[:4], x[4:])
    assert share_memory(x[:, ::2], x.T[2]) and share_memory(x[7, 7:], x.view(torch.uint8)[7, 31:])
