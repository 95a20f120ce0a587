"""Timing calls against each other. Whoever measures takes a `Timer`, so that a test can pass one of its own."""

import contextlib
import functools
import gc
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from topkern._core.device import interpreter_is_on

Thunk = Callable[[], Any]

FLUSH_BYTES = 256 << 20  # several times any L2 cache
REST_SECONDS = 0.1  # lets the clock recover from the run before
BURST_US = 15_000  # too brief for the power limit to lower the clock
SUSTAINED_US = 400_000
WARM_UPS = 3


class Timing(NamedTuple):
    us: float  # the median
    spread: float  # the interquartile range, as a share of the median

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        ordered, median = sorted(samples), statistics.median(samples)
        return cls(median, (ordered[3 * len(ordered) // 4] - ordered[len(ordered) // 4]) / median)


class Captured:
    """A call that can be repeated on the same tensors. `result` is that of the latest replay."""

    def __init__(self, call: Thunk, result: Any, graph: Any = None) -> None:
        # A graph holds addresses only: `call` keeps the tensors behind them alive.
        self.call, self.result, self.graph = call, result, graph

    def replay(self) -> None:
        if self.graph is None:
            self.result = self.call()
        else:
            self.graph.replay()


class Timer(Protocol):
    def capture(self, call: Thunk) -> Captured:
        """Warm `call` up and record it. Its result is valid after a replay."""

    def burst(self, contenders: Sequence[Captured]) -> list[Timing]:
        """Each contender's time on a rested device."""

    def sustained(self, contenders: Sequence[Captured]) -> list[Timing] | None:
        """Each contender's time under lasting load; None where that is not measured."""

    def host_us(self, call: Thunk) -> float | None:
        """What an eager call costs the host; None where the host does the work itself."""


def timer_for(device: torch.device) -> Timer:
    if device.type != "cuda":
        return WallTimer()
    if interpreter_is_on():
        raise ValueError("TRITON_INTERPRET must be off on a GPU: the interpreter's kernels cannot be captured")
    return GraphTimer(device)


class WallTimer:
    """For a CPU: the median of up to ten calls, as many as fit in `seconds`."""

    def __init__(self, seconds: float = 0.1, clock: Callable[[], float] = time.perf_counter) -> None:
        self.seconds, self.clock = seconds, clock

    def capture(self, call: Thunk) -> Captured:
        return Captured(call, call())

    def burst(self, contenders: Sequence[Captured]) -> list[Timing]:
        samples: list[list[float]] = [[] for _ in contenders]
        end = self.clock() + self.seconds * len(contenders)
        for _ in range(10):
            for contender, times in zip(contenders, samples, strict=True):
                start = self.clock()
                contender.replay()
                times.append(1e6 * (self.clock() - start))
            if self.clock() >= end:
                break
        return [Timing.of(times) for times in samples]

    def sustained(self, contenders: Sequence[Captured]) -> None:
        return None

    def host_us(self, call: Thunk) -> None:
        return None


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Garbage may hold an earlier graph, and destroying one during a capture ruins the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class GraphTimer:
    """For the current GPU: replays of a CUDA graph between two events, with L2 flushed before each."""

    def __init__(self, device: torch.device, cuda: Any = torch.cuda, rest: Callable[[float], Any] = time.sleep) -> None:
        self.device, self.cuda, self.rest = device, cuda, rest

    @functools.cached_property
    def _junk(self) -> Tensor:
        return torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device=self.device)

    @functools.cached_property
    def _stream(self) -> Any:
        return self.cuda.Stream()

    def capture(self, call: Thunk) -> Captured:
        # The warm-up runs on the stream that captures, since cuBLAS and cuDNN keep a workspace for each stream.
        self.cuda.synchronize()
        with self.cuda.stream(self._stream):
            call()
        self.cuda.synchronize()
        graph = self.cuda.CUDAGraph()
        with _no_collection(), self.cuda.graph(graph, stream=self._stream):
            result = call()
        return Captured(call, result, graph)

    def burst(self, contenders: Sequence[Captured]) -> list[Timing]:
        """The better of two bursts. The second round runs in reverse order, so that drift favours nobody."""
        slowest = max(min(self._replay(contender, 1)[0]) for contender in contenders)
        count = min(max(round(BURST_US / slowest), 10), 30)
        forward = [self._after_a_rest(contender, count) for contender in contenders]
        backward = [self._after_a_rest(contender, count) for contender in reversed(contenders)]
        return [min(pair) for pair in zip(forward, reversed(backward), strict=True)]

    def sustained(self, contenders: Sequence[Captured]) -> list[Timing]:
        periods = [self._replay(contender, 3)[1] for contender in contenders]
        counts = [min(max(round(SUSTAINED_US / period), 3), 10_000) for period in periods]
        return [self._after_a_rest(contender, count) for contender, count in zip(contenders, counts, strict=True)]

    def host_us(self, call: Thunk) -> float:
        samples = []
        self.cuda.synchronize()
        for _ in range(WARM_UPS + 30):
            start = time.perf_counter()
            call()
            samples.append(1e6 * (time.perf_counter() - start))
        self.cuda.synchronize()
        return statistics.median(samples[WARM_UPS:])

    def _after_a_rest(self, contender: Captured, count: int) -> Timing:
        self.rest(REST_SECONDS)
        return Timing.of(self._replay(contender, count)[0])

    def _replay(self, contender: Captured, count: int) -> tuple[list[float], float]:
        """The microseconds of each of `count` replays, and those from the end of one to the end of the next."""
        events = [[self.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(WARM_UPS + count)]
        for start, end in events:
            self._junk.zero_()  # also keeps the GPU busy while the host queues the replay
            start.record()
            contender.replay()
            end.record()
        self.cuda.synchronize()
        period = 1e3 * events[WARM_UPS - 1][1].elapsed_time(events[-1][1]) / count
        return [1e3 * start.elapsed_time(end) for start, end in events[WARM_UPS:]], period
