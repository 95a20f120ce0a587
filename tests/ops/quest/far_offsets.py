"""Calls whose data lie past 2**31 elements. It runs in a process of its own, since a wrapped offset may crash one."""

import sys

import torch

from support.backends import DEVICE, running_on
from topkern import quest_decode, quest_select, quest_update, topk_indices, use_backend
from topkern._ops.quest.pooled_api import _quest_pooled_bounds, _quest_pooled_scores

MEMORY = torch.empty(2**31 + 2**16, dtype=torch.bfloat16, device=DEVICE)  # on a CPU, only what is touched is real


def far(shape, axis, offset):
    """A view whose `axis` has three entries, 2**30 elements apart."""
    strides = list(torch.empty(shape).stride())
    strides[axis] = 2**30
    return MEMORY.as_strided(shape, strides, offset)


def check():
    table, lengths = torch.tensor([[0, 1, 2]]), torch.tensor([9])
    rule = {"budget": 3, "first_pages": 0, "recent_pages": 0}
    for axis in range(4):
        k, v = far((3, 3, 3, 3), axis, 0).zero_(), far((3, 3, 3, 3), axis, 1024).zero_()
        summaries, q = far((3, 2, 3, 3), axis if axis != 1 else 0, 2048), far((1, 3, 3), 1 + axis % 2, 3072).fill_(1)
        k[2, 2], v[2, 2] = 30, 5
        quest_update(k, summaries, table, lengths)
        assert (quest_select(q, summaries, table, lengths, page_size=3, **rule) == 2).all()
        out, _ = quest_decode(q, k, v, summaries, table, lengths, **rule)
        assert (out == 5).all()
    for axis in range(2):
        assert topk_indices(far((3, 3), axis, 0).copy_(torch.eye(3)), 1).tolist() == [[0], [1], [2]]


def check_pooled():
    """The pool is contiguous FP32, so its last page lies past 2**31 elements of a memory of its own."""
    row = 1024
    low = torch.empty(2**21 + 2, 1, row)
    high, valid, last = low[1:], torch.zeros(2**21 + 1, dtype=torch.bool), 2**21
    keys = MEMORY[: (last + 1) * row].view(last + 1, 1, row)
    keys[last] = 2
    zero, one = torch.tensor([0]), torch.tensor([1])
    table = torch.tensor([[last]], dtype=torch.int32)
    _quest_pooled_bounds(keys, table, zero, one, zero, one, 1, low[:-1], high, valid)
    assert _quest_pooled_scores(torch.ones(1, 1, row), low[:-1], high, valid, table).item() == 2 * row


if __name__ == "__main__":
    for backend in sys.argv[1:]:
        with (running_on if backend == "triton" else use_backend)(backend), torch.device(DEVICE):
            check()
            if backend != "cpu":  # it has no kernels for the pool
                check_pooled()
        print(backend)
