"""Calls whose data lie past 2**31 elements. It runs in a process of its own, since a wrapped offset may crash one."""

import sys

import torch

from support.backends import running_on
from topkern import new_sketch, sketch_topk, sketch_update, sparse_gqa

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MEMORY = torch.empty(2**31 + 2**16, dtype=torch.bfloat16, device=DEVICE)  # on a CPU, only what is touched is real


def far(shape, axis, offset, memory=MEMORY):
    """A view whose `axis` has three entries, 2**30 elements apart."""
    strides = list(torch.empty(shape).stride())
    strides[axis] = 2**30
    return memory.as_strided(shape, strides, offset)


def check_strides():
    table, lengths = torch.tensor([[0, 1, 2]]), torch.tensor([9])
    for axis in range(4):
        k, v = far((3, 3, 3, 3), axis, 0).zero_(), far((3, 3, 3, 3), axis, 1024).zero_()
        sketch = far(new_sketch(k).shape, axis % 2, 8192, MEMORY.view(torch.uint8))
        q = far((1, 3, 3), 1 + axis % 2, 3072).fill_(1)
        k[2, 2], v[2, 2] = 30, 5
        sketch_update(k, sketch, table, lengths)
        slots = sketch_topk(q, sketch, table, lengths, page_size=3, topk=1, first_tokens=0, recent_tokens=0)
        assert (slots == 8).all()
        assert (sparse_gqa(q, k, v, slots)[0] == 5).all()


def check_slots():
    cache, last = MEMORY.view(-1, 16, 1, 1), len(MEMORY) - 1
    MEMORY[last] = 3
    out, _ = sparse_gqa(MEMORY.new_zeros(1, 1, 1), cache, cache, torch.tensor([[[last, last + 1, -1]]]))
    assert out.item() == 3
    out, _ = sparse_gqa(MEMORY.new_zeros(1, 1, 1), cache, cache, torch.tensor([[[last - 2**32]]], dtype=torch.int32))
    assert out.item() == 0


if __name__ == "__main__":
    for backend in sys.argv[1:]:
        with running_on(backend), torch.device(DEVICE):
            check_strides()
            check_slots()
        print(backend)
