"""Every launch of a CPU kernel, made strict.

Each tensor and each piece of scratch is moved to memory that ends at a guard page, so a stray access is a crash.
Scratch starts as NaN. The launch runs on one thread and on three, and both must give the same bits.
"""

import contextlib
import ctypes
import mmap
from itertools import compress
from unittest import mock

import numpy as np

from topkern._core.launch import cdiv
from topkern._core.memory import span
from topkern._vector import scratch
from topkern._vector.launch import Launch

PAGE = mmap.PAGESIZE
GUARD = 16 * PAGE
MOST_MOVED = 64 << 20  # larger tensors are mostly untouched memory, which a copy would make real
THREADS = 1, 3

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _stretch(nbytes):
    return cdiv(nbytes, PAGE) * PAGE + GUARD


def _fenced(sizes):
    """A guard, then for each size that many bytes which end at a guard. Returns the address and views of them."""
    memory = np.frombuffer(mmap.mmap(-1, GUARD + sum(map(_stretch, sizes))), np.uint8)
    base, end, views = memory.ctypes.data, GUARD, []
    assert _protect(base, GUARD, 0) == 0
    for size in sizes:
        start, end = end, end + _stretch(size)
        memory[start : end - GUARD] = 255
        assert _protect(base + end - GUARD, GUARD, 0) == 0
        views.append((memory[start : end - GUARD - size], memory[end - GUARD - size : end - GUARD]))
    return base, views


class _Layout:
    def __init__(self, pieces):
        self.sizes = {own: [p.nbytes for p in pieces if p.each_thread == own] for own in (False, True)}
        shared, private = (sum(map(_stretch, sizes)) for sizes in self.sizes.values())
        ends, self.places = {False: GUARD, True: GUARD + shared}, []
        for piece in pieces:
            ends[piece.each_thread] += _stretch(piece.nbytes)
            self.places.append((ends[piece.each_thread] - GUARD - piece.nbytes, private * piece.each_thread))

    def reserve(self, threads):
        address, views = _fenced(self.sizes[False] + self.sizes[True] * threads)
        return views, address


def _bytes_of(x):
    return np.ctypeslib.as_array((ctypes.c_uint8 * span(x)).from_address(x.data_ptr()))


def _run(launch, args, originals, threads):
    """Returns the tensors' bytes afterwards."""
    words, (_, views) = launch.words(args), _fenced([len(data) for data in originals.values()])
    for (i, data), (_, copy) in zip(originals.items(), views, strict=True):
        copy[:] = data
        words[i] = copy.ctypes.data
    pieces, address = launch.layout.reserve(threads)
    launch.entry(launch.pack(threads, address, *words) + launch.fixed)
    assert all((before == 255).all() for before, _ in views + pieces), "a kernel wrote before the start of its memory"
    return [copy for _, copy in views]


def _strict_call(launch, *args):
    if not launch.runs:
        return
    originals = {i: _bytes_of(x) for i, x in enumerate(compress(args, launch.is_tensor)) if span(x) <= MOST_MOVED}
    alone, together = (_run(launch, args, originals, threads) for threads in THREADS)
    assert all(map(np.array_equal, alone, together)), "the bits depend on the number of threads"
    changes = [after != data for data, after in zip(originals.values(), alone, strict=True)]
    for data, after, changed in zip(originals.values(), alone, changes, strict=True):
        data[changed] = after[changed]


@contextlib.contextmanager
def guarded_launches():
    with mock.patch.object(scratch, "ScratchLayout", _Layout), mock.patch.object(Launch, "__call__", _strict_call):
        yield
