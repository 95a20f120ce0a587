"""Caches of over 2**31 bytes. It runs in a process of its own, since a wrapped offset may crash one."""

import sys

import torch

from support.backends import DEVICE, running_on
from topkern import dsa_cache_append, dsa_decode_topk, dsa_prefill_topk, mla_cache_append, mla_cache_gather

FP8 = torch.float8_e4m3fn
MEMORY = torch.empty(3_300_000 * 656, dtype=torch.uint8, device=DEVICE)  # on a CPU, only what is touched is real


def paged(page_size, width):
    """A cache that fills the memory, and its last slot."""
    pages = len(MEMORY) // (page_size * width)
    return MEMORY[: pages * page_size * width].view(pages, page_size, width), torch.tensor(
        [pages * page_size - 1]
    ).int()


def check_caches():
    for name, page_size, token_bytes, width in (("dsv32", 1, 656, 576), ("dsv4", 64, 584, 512), (None, 16, 576, 576)):
        cache, last = paged(page_size, token_bytes)
        row, options = (torch.arange(width) % 8).bfloat16()[None], {"cache_format": name, "kv_scale": 1}
        mla_cache_append(row, cache.view(FP8), last, **options)
        assert torch.equal(mla_cache_gather(cache.view(FP8), last, **options), row)


def check_indexer(backend):
    cache, last = paged(64, 132)
    q, weights = torch.ones(1, 1, 128).to(FP8), torch.ones(1, 1)
    with running_on("torch" if backend in ("torch", "cpu") else "triton"):
        dsa_cache_append(torch.arange(64.0)[:, None].pow(9).expand(64, 128), cache, last - 63 + torch.arange(64))
    assert dsa_decode_topk(q[None], cache, weights[None], last[None] // 64, torch.tensor([64]), topk=1) == last

    k = MEMORY.view(FP8).as_strided((3, 128), (2**30, 1)).copy_(torch.arange(3.0)[:, None])
    assert dsa_prefill_topk(q, k, torch.ones(3), weights, torch.tensor([0]), torch.tensor([3]), topk=1) == 2


if __name__ == "__main__":
    for backend in sys.argv[1:]:
        with running_on(backend), torch.device(DEVICE):
            if backend in ("torch", "triton"):
                check_caches()
            check_indexer(backend)
        print(backend)
