"""Reading memory as fast as this machine can: the floor of a decode step, and the way to empty the caches."""

import functools
import itertools
import time
from pathlib import Path

import torch
from torch import Tensor

from topkern._core.device import describe_device
from topkern._core.processor import why_not_vectors
from topkern._measure.timing import Thunk

LEAST_BALLAST, MOST_BALLAST = 128 << 20, 512 << 20
WAYS = list(itertools.product((2, 4, 8, 16), (0, 8)))  # streams, and lines to prefetch ahead


def reader(data: Tensor, streams: int, ahead: int) -> Thunk:
    """Its call returns int32 values whose sum is that of the words read: all but a last, short round of lines."""
    words = data.view(-1).view(torch.int32)
    if why_not_vectors():
        return lambda: words.view(torch.float32).sum()
    from topkern._measure.cpu.read_kernel import LINE_WORDS, read
    from topkern._vector import Launch

    sums, lines = torch.zeros(torch.get_num_threads(), dtype=torch.int32), len(words) // (LINE_WORDS * streams)
    launch = Launch(
        read, describe_device(data.device), (words, sums), work=len(words), lines=lines, streams=streams, ahead=ahead
    )

    def call() -> Tensor:
        launch(words, sums)
        return sums

    return call


def _largest_cache() -> int:
    """0 if the system does not say."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(path.read_text().strip().removesuffix("K")) << 10 for path in sizes), default=0)


class Memory:
    """Holds ballasts of several times the largest cache, and finds the quickest way to read them."""

    def __init__(self) -> None:
        # Streams that lay a power of two apart would compete for the same few sets of a cache.
        nbytes = min(max(4 * _largest_cache(), LEAST_BALLAST), MOST_BALLAST) + 37 * 4096 + 1024
        # Two are read in turn, since a cache keeps a part of what it is given again and again.
        ballasts = torch.ones(2, nbytes, dtype=torch.uint8)
        calls = {way: [reader(ballast, *way) for ballast in ballasts] for way in WAYS}
        seconds, best = min((_seconds(call), way) for _ in range(2) for way in WAYS for call in calls[way])
        self.gbps, self._turns = nbytes / seconds / 1e9, itertools.cycle(calls[best])

    def evict(self) -> None:
        next(self._turns)()

    def readers(self, data: Tensor) -> dict[str, Thunk]:
        return {"{} streams, {} lines ahead".format(*way): reader(data, *way) for way in WAYS}


def _seconds(call: Thunk) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


memory = functools.cache(Memory)
