"""Timing the named cases, each verified first and interleaved with its peer."""

import contextlib
import functools
import gc
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from topkern._core import settings
from topkern._core.device import Device
from topkern._explain import explain
from topkern._measure import peers
from topkern._measure.check import Source, call_watched
from topkern._measure.machine import explain_case
from topkern._measure.roofline import Ceilings, measure_ceilings
from topkern._measure.tensors import poison
from topkern._measure.timing import Captured, Timer, timer_for
from topkern._measure.workers import DEADLINE_SECONDS, Failure, Worker, attempt, one_line, run_in_parallel
from topkern._testing.case import Case, Inputs, Sampler, WrongResult


class PlannedRow(NamedTuple):
    """One row of the table, before it is measured."""

    case: str
    kernel: str | None  # None if no kernel takes the case
    forced: str | None  # the back end, if dispatch is not free to choose
    peer: str | None


@dataclass
class Side:
    """What was measured of our kernel, or of the peer."""

    name: str | None
    error: float | None = None
    us: float | None = None
    spread: float | None = None
    sustained_us: float | None = None
    host_us: float | None = None
    failure: str | None = None
    details: str | None = None
    route: str | None = None  # the fastest of a CPU peer's ways
    least_us: float | None = None


@dataclass
class Row:
    case: str
    forced: str | None
    ours: Side
    peer: Side | None = None
    tactic: dict[str, Any] = field(default_factory=dict)
    flops: int = 0
    nbytes: int = 0
    floor_us: float = 0.0
    bound: str = "memory"
    peers: list[Side] = field(default_factory=list)  # all of a CPU's; `peer` is the fastest
    read_us: float | None = None  # of a plain read of `nbytes`

    @property
    def roofline(self) -> float | None:
        return self.floor_us / self.ours.us if self.ours.us else None

    def ratio(self, time: str = "us") -> float | None:
        """The peer's time over ours. A peer whose result is wrong gives none."""
        if self.peer is None or self.peer.failure or not getattr(self.ours, time):
            return None
        return getattr(self.peer, time) / getattr(self.ours, time)


def select(cases: Sequence[Case], names: Sequence[str]) -> list[Case]:
    """A name selects the case of that name, or else its variants, or else its family: "sp1-fp8", "sp1", "sp"."""
    chosen: dict[str, Case] = {}
    for name in names:
        found = [case for case in cases if case.name.lower() == name.lower()]
        found = found or [case for case in cases if case.name.lower().startswith(f"{name.lower()}-")]
        found = found or [case for case in cases if name and re.match(rf"{re.escape(name)}\d", case.name, re.I)]
        if not found:
            raise ValueError(f"no case is named {name!r}; the cases are {', '.join(case.name for case in cases)}")
        chosen |= {case.name: case for case in found}
    return list(chosen.values() if names else cases)


def plan_entries(cases: Sequence[Case], device: Device, backend: str | None, has_bundle: bool) -> list[PlannedRow]:
    backend = backend or settings.current().backend
    kernels = {case.name: explain_case(case, device, backend=backend).kernel for case in cases}
    return [PlannedRow(name, kernels[name], backend, peers.peer_for(name, device, has_bundle)) for name in kernels]


@dataclass(frozen=True)
class Bench:
    """What all rows of a run share. It is sent to child processes, so its members must pickle."""

    source: Source
    device: torch.device
    quick: bool = False
    bundle: Path | None = None
    make_timer: Callable[[torch.device], Timer] = timer_for

    def adapter(self, peer: str | None) -> ModuleType:
        return peers.adapter(str(peer), self.bundle)

    def ceilings(self) -> Ceilings:
        return measure_ceilings(self.device, self.make_timer(self.device))

    def first_call(self, entry: PlannedRow) -> None:
        """Fill Triton's cache on disk, and meet a hang or a crash where no peer can be the cause."""
        case = self._case(entry)
        with self._sharing_memory(), settings.override(backend=entry.forced):
            if self.device.type == "cuda":
                call_watched(case, case.inputs(Sampler(self.device)))
            else:
                case.function(**case.inputs(Sampler(self.device)))

    def peers_first_call(self, entry: PlannedRow) -> None:
        """Fill the caches on disk of a peer that compiles its kernels when they are used."""
        case = self._case(entry)
        with self._sharing_memory():
            self.adapter(entry.peer).prepare(case, case.inputs(Sampler(self.device)), self.bundle).call()

    def plain_read_us(self, nbytes: int) -> float:
        """A read of few bytes is far slower than the ceiling says."""
        values, timer = Sampler(self.device).uniform(nbytes // 4), self.make_timer(self.device)
        return timer.burst([timer.capture(values.sum)])[0].us

    def measure(self, entry: PlannedRow, ceilings: Ceilings) -> Row:
        self._free_memory()
        case, timer = self._case(entry), self.make_timer(self.device)
        inputs = case.inputs(Sampler(self.device))
        row = Row(case.name, entry.forced, Side(entry.kernel), flops=case.flops, nbytes=case.nbytes)
        row.floor_us, row.bound = ceilings.floor(case)
        with settings.override(backend=entry.forced):
            row.tactic = explain(case.function, **inputs).tactic
            ours = timer.capture(functools.partial(case.function, **inputs))
            _judge(row.ours, ours, functools.partial(case.verify, inputs))
            if row.ours.failure:
                return row
            contenders = [(row.ours, ours)]
            if entry.peer:
                row.peer = Side(self.adapter(entry.peer).NAME)
                contenders += self._peer(entry.peer, row.peer, case, inputs, timer)
            self._time(contenders, timer)
        return row

    def _peer(self, name: str, side: Side, case: Case, inputs: Inputs, timer: Timer) -> list[tuple[Side, Captured]]:
        try:
            rival = self.adapter(name).prepare(case, inputs, self.bundle)
            side.name = rival.name or side.name
            rival.call()
        except Exception as error:
            side.failure = one_line(error)
            return []
        captured = timer.capture(rival.call)
        _judge(side, captured, rival.verify)
        return [(side, captured)]

    def _time(self, contenders: list[tuple[Side, Captured]], timer: Timer) -> None:
        calls = [captured for _, captured in contenders]
        bursts, lasting = timer.burst(calls), None if self.quick else timer.sustained(calls)
        for i, (side, captured) in enumerate(contenders):
            side.us, side.spread = bursts[i]
            side.sustained_us = lasting[i].us if lasting else None
            side.host_us = timer.host_us(captured.call)

    def _case(self, entry: PlannedRow) -> Case:
        return next(case for case in self.source() if case.name == entry.case)

    @contextlib.contextmanager
    def _sharing_memory(self) -> Iterator[None]:
        """Ignore a lack of memory while several children share the GPU. The timed run has it alone."""
        try:
            yield
        except RuntimeError as error:  # PyTorch's own error, or the driver's when it loads a kernel
            if "out of memory" not in str(error):
                raise
        self._free_memory()

    def _free_memory(self) -> None:
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()


def _judge(side: Side, captured: Captured, verify: Callable[[Any], float]) -> None:
    """Judge what will be timed: on a GPU, the result of a replay."""
    if captured.graph is not None:
        poison(captured.result)
        captured.replay()
    try:
        side.error = verify(captured.result)
    except WrongResult as error:
        side.failure = str(error)


class Runner(contextlib.AbstractContextManager["Runner"]):
    """Measures in this process or, given `processes`, in children: several compile at once, and one at a time times."""

    def __init__(
        self, bench: Bench, processes: int = 0, deadline: float = DEADLINE_SECONDS, until: float = math.inf
    ) -> None:
        self.bench, self.processes, self.worker = bench, processes, Worker(deadline, until)
        self.run: Callable[[Callable[[], Any]], Any] = self.worker.run if processes else attempt
        self.failures: dict[PlannedRow, Failure] = {}
        self.build: str | None = None  # of the peer that the child may have loaded

    def __exit__(self, *error: object) -> None:
        self.worker.stop()

    def compile(self, entries: Sequence[PlannedRow]) -> Iterator[PlannedRow]:
        """Yield each entry when its first call has ended."""
        entries = [entry for entry in entries if entry.kernel and self.processes]
        jobs = [functools.partial(self.bench.first_call, entry) for entry in entries]
        kinds = [str(entry.kernel) for entry in entries]
        for i, answer in run_in_parallel(jobs, kinds, self.processes, self.worker.deadline) if jobs else ():
            if isinstance(answer, Failure):
                self.failures[entries[i]] = answer
            yield entries[i]

    def ceilings(self) -> Ceilings:
        answer = self.run(self.bench.ceilings)
        if isinstance(answer, Failure):
            raise OSError(f"could not measure the device's ceilings: {answer.reason}")
        return answer

    def measure(self, entry: PlannedRow, ceilings: Ceilings) -> Row:
        if entry.kernel is None:
            return Row(entry.case, entry.forced, Side(None))
        if entry in self.failures:
            return Row(entry.case, entry.forced, _failed(entry.kernel, self.failures[entry]))
        if entry.peer and (build := self.bench.adapter(entry.peer).BUILD):
            if self.build not in (None, build):
                self.worker.stop()
            self.build = build
        answer = self.run(functools.partial(self.bench.measure, entry, ceilings))
        if not isinstance(answer, Failure):
            return answer
        if entry.peer is None:
            return Row(entry.case, entry.forced, _failed(entry.kernel, answer))
        alone = self.measure(entry._replace(peer=None), ceilings)
        peer = _failed(self.bench.adapter(entry.peer).NAME, answer)
        return alone if alone.ours.failure else replace(alone, peer=peer)


def _failed(name: str, failure: Failure) -> Side:
    return Side(name, failure=failure.reason, details=failure.details)
