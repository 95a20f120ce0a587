"""Loads a kernel into an address space whose only near gaps are single pages, 8 GiB from the next free addresses."""

import ctypes
import mmap

import torch

import topkern
from topkern._vector import compiler

kept, load = [], compiler._load


def reserve(size):
    kept.append(mmap.mmap(-1, size, mmap.MAP_PRIVATE | 0x4000))  # MAP_NORESERVE
    return ctypes.addressof(ctypes.c_char.from_buffer(kept[-1]))


def load_among_gaps(code, unit):
    for _ in range(16):
        reserve(mmap.PAGESIZE)
    wall = reserve(8 << 30)
    for pages in (4096, 256, 16, 2):
        while reserve(pages * mmap.PAGESIZE) > wall:
            pass
    for page in kept[:16:2]:
        page.close()
    return load(code, unit)


if __name__ == "__main__":
    compiler._load = load_among_gaps
    print(topkern.moe_route(torch.arange(8.0)[None], top_k=1)[1].item())
