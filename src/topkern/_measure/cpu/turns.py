"""Timing calls in turns, each on empty caches and with no other library's threads spinning."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from topkern._measure.timing import Thunk

MOST_ROUNDS = 21
LONG_US = 250_000  # a first call of this length has little to warm up, and counts
BEHIND = 1.5  # a call that takes this many times its rival's is not repeated
LONG_BEHIND = 1.2  # likewise for long calls, whose times vary less
LONGEST_SPIN = 0.5  # seconds; threads that never sleep are not waited for


@dataclass
class Contender:
    team: str  # topkern, or a peer
    route: str
    call: Thunk
    wake: Thunk | None = None  # if its threads are not PyTorch's
    is_peer: bool = True
    result: Any = None  # of its first call
    calls_us: list[float] = field(default_factory=list)

    @property
    def samples(self) -> list[float]:
        return self.calls_us if self.calls_us[0] >= LONG_US else self.calls_us[1:]

    @property
    def least_us(self) -> float:
        return min(self.calls_us)


def settle() -> None:
    """Wait until this process's other threads sleep. Pools spin for a while after a job."""
    end = time.perf_counter() + LONGEST_SPIN
    while time.perf_counter() < end:
        busy = time.process_time()
        time.sleep(0.005)  # longer than a tick, at which the others' time is counted
        if time.process_time() - busy < 0.001:
            return


@dataclass(frozen=True)
class Turns:
    evict: Thunk
    settle: Thunk = settle
    clock: Callable[[], float] = time.perf_counter

    def race(self, contenders: Sequence[Contender], rounds: int, seconds: float, most: int = MOST_ROUNDS) -> None:
        """At least `rounds` calls each, and more while `seconds` last; fewer for those that are far behind."""
        end, running = self.clock() + seconds, contenders
        for done in range(most):
            if done >= rounds and self.clock() >= end:
                break
            for contender in running:
                self._time(contender)
            running = [contender for contender in running if not _is_behind(contender, contenders)]

    def _time(self, contender: Contender) -> None:
        """The eviction leaves PyTorch's threads awake, as in a running model. Another pool is woken in their place."""
        self.evict()
        if contender.wake is not None:
            self.settle()
            contender.wake()
        start = self.clock()
        result = contender.call()
        contender.calls_us.append(1e6 * (self.clock() - start))
        if contender.result is None:
            contender.result = result
        if contender.wake is not None:
            self.settle()


def _is_behind(contender: Contender, contenders: Sequence[Contender]) -> bool:
    """Its rivals are its team's other routes and, if its calls are long, all peers."""
    is_long = contender.is_peer and contender.least_us >= LONG_US
    rivals = [other for other in contenders if other.team == contender.team or (is_long and other.is_peer)]
    margin = LONG_BEHIND if is_long else BEHIND
    return bool(contender.samples) and contender.least_us > margin * min(other.least_us for other in rivals)
