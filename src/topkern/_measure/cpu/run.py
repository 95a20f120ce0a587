"""Measuring the CPU's cases in a child process, which a peer may crash without ending the run."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType

import torch

from topkern._core import settings
from topkern._explain import explain
from topkern._measure.bench import PlannedRow, Row, Side
from topkern._measure.cpu.memory import memory
from topkern._measure.cpu.tasks import Task
from topkern._measure.cpu.turns import LONG_US, Contender, Turns
from topkern._measure.cpu.workloads import Workload, weights_of
from topkern._measure.roofline import Ceilings, measure_ceilings
from topkern._measure.timing import Timing, WallTimer
from topkern._measure.workers import Failure, Worker, one_line
from topkern._testing.case import Inputs, Sampler, WrongResult

PEERS = "kt", "ggml", "pytorch"
READ = "plain read"
WRONG = 0.1  # requantising costs a peer a few percent; with more error than this it has computed something else
HOPELESS = 6.0  # a route that takes this many times its peer's best is left out of the rest of the series

_hopeless: set[tuple[str, str, str]] = set()  # series, peer and route
_last_routes: dict[tuple[str, str], str] = {}  # by series and peer


def peer(name: str) -> ModuleType:
    return importlib.import_module(name if "." in name else f"{__package__}.{name}")


@dataclass(frozen=True)
class CpuBench:
    """What all rows of a run share. It is sent to the child, so its members must pickle."""

    source: Callable[[], list[Workload]]
    threads: int
    quick: bool = False

    def workload(self, name: str) -> Workload:
        return next(workload for workload in self.source() if workload.case.name == name)

    def ceilings(self) -> Ceilings:
        torch.set_num_threads(self.threads)
        return measure_ceilings(torch.device("cpu"), WallTimer(0.03), memory().gbps)

    def measure(self, entry: PlannedRow, ceilings: Ceilings, peers: Sequence[str]) -> Row:
        torch.set_num_threads(self.threads)
        workload = self.workload(entry.case)
        if not workload.has_weights:
            weights_of.cache_clear()
        case, turns = workload.case, Turns(memory().evict)
        inputs = case.inputs(Sampler("cpu"))
        row = Row(case.name, entry.forced, Side(entry.kernel), flops=case.flops, nbytes=case.nbytes)
        (row.floor_us, row.bound), task = ceilings.floor(case), workload.task(inputs)
        contenders = [c for name in peers for c in self._finalists(peer(name), task, workload.series, turns, row)]
        contenders += _reads(inputs, case.nbytes) if workload.is_a_read else []
        ours = Contender("topkern", "", functools.partial(case.function, **inputs), is_peer=False)
        with settings.override(backend=entry.forced):
            row.tactic = explain(case.function, **inputs).tactic
            with settings.override(compile_only=True):
                ours.call()
            if workload.is_extra and workload.is_a_read and not self.quick:
                turns.race([ours, *contenders], rounds=3, seconds=10, most=200)  # a few such brief calls say little
            else:
                turns.race([ours, *contenders], rounds=3, seconds=0.3 if self.quick else 0.8)
        try:
            row.ours = _timed(row.ours, ours, case.verify(inputs, ours.result))
        except WrongResult as wrong:
            row.ours.failure = str(wrong)
        for team in dict.fromkeys(contender.team for contender in contenders):
            best = min((c for c in contenders if c.team == team), key=lambda c: Timing.of(c.samples))
            if team == READ:
                row.read_us = Timing.of(best.samples).us
            else:
                row.peers.append(_judged(best, task))
        row.peer = min((side for side in row.peers if not side.failure), key=lambda side: side.us or 0, default=None)
        return row

    def _finalists(self, module: ModuleType, task: Task, series: str, turns: Turns, row: Row) -> list[Contender]:
        """The routes that are worth their time and memory at full size. If there is none, `row` says why."""
        try:
            routes = {
                name: make for name, make in module.routes(task).items() if (series, module.NAME, name) not in _hopeless
            }
            names = _scout(module, task, list(routes), series, turns) if len(routes) > 1 else list(routes)
            return [Contender(module.NAME, name, routes[name](), module.waker(name)) for name in names]
        except Exception as error:
            row.peers.append(Side(module.NAME, failure=one_line(error)))
            return []


def _scout(module: ModuleType, task: Task, names: list[str], series: str, turns: Turns) -> list[str]:
    """Race the routes on a sample of the task. One that raises there is not for this CPU or this version."""
    routes, scouts, errors = module.routes(task.sample()), [], []
    for name in names:
        try:
            scouts.append(Contender(module.NAME, name, routes[name](), module.waker(name)))
            turns.race(scouts[-1:], rounds=1, seconds=0)
        except Exception as error:
            errors.append(error)
            scouts = [scout for scout in scouts if scout.calls_us]
    if not scouts:
        raise errors[0]
    # One call says little, unless it is long: the first may load code and touch new memory.
    slowest = max(HOPELESS * min(scout.least_us for scout in scouts), LONG_US)
    turns.race([scout for scout in scouts if scout.least_us <= slowest], rounds=2, seconds=0.15)
    best = min(scout.least_us for scout in scouts)
    _hopeless.update((series, module.NAME, scout.route) for scout in scouts if scout.least_us > HOPELESS * best)
    last, loyalty = _last_routes.get((series, module.NAME)), getattr(module, "LOYALTY", 0)
    kept = [scout.route for scout in scouts if scout.route == last and scout.least_us <= loyalty * best]
    finalists = kept or [scout.route for scout in scouts if scout.least_us <= task.MARGIN * best]
    _last_routes[series, module.NAME] = finalists[0]
    return finalists


def _reads(inputs: Inputs, nbytes: int) -> list[Contender]:
    """Of as many bytes as the case reads, from its own weights."""
    data = inputs["w13"].view(-1).view(torch.uint8)[: nbytes // 4 * 4]
    return [Contender(READ, name, call, is_peer=False) for name, call in memory().readers(data).items()]


def _timed(side: Side, contender: Contender, error: float) -> Side:
    us, spread = Timing.of(contender.samples)
    return replace(side, error=error, us=us, spread=spread, least_us=min(contender.samples))


def _judged(contender: Contender, task: Task) -> Side:
    error = task.error(contender.result)
    failure = None if error <= WRONG else f"its result is off by {error:.3g}"
    return _timed(Side(contender.team, route=contender.route, failure=failure), contender, error)


class CpuRunner(contextlib.AbstractContextManager["CpuRunner"]):
    """A peer that ends the child is left out of the rest of the run."""

    def __init__(self, bench: CpuBench, peers: Sequence[str] = PEERS) -> None:
        self.bench, self.worker = bench, Worker()
        self.holding: str | None = None  # the series whose weights the child has
        self.peers = [name for name in peers if peer(name).is_installed()]
        self.missing = [peer(name).NAME for name in peers if name not in self.peers]

    def __exit__(self, *error: object) -> None:
        self.worker.stop()

    def ceilings(self) -> Ceilings:
        if isinstance(answer := self.worker.run(self.bench.ceilings), Failure):
            raise OSError(f"could not measure the device's ceilings: {answer.reason}")
        return answer

    def _make_room(self, case: str) -> None:
        """Another layer's weights need a new child, since neither malloc nor every peer gives memory back."""
        workload = self.bench.workload(case)
        if workload.has_weights:
            if self.holding not in (None, workload.series):
                self.worker.stop()
            self.holding = workload.series

    def measure(self, entry: PlannedRow, ceilings: Ceilings) -> Row:
        if entry.kernel is None:
            return Row(entry.case, entry.forced, Side(None))

        self._make_room(entry.case)

        def run(peers: list[str]) -> Row | Failure:
            return self.worker.run(functools.partial(self.bench.measure, entry, ceilings, peers))

        if not isinstance(failure := run(self.peers), Failure):
            return failure
        if isinstance(row := run([]) if self.peers else failure, Failure):
            return Row(entry.case, entry.forced, Side(entry.kernel, failure=row.reason, details=row.details))
        kept, failed = list[str](), []
        for name in self.peers:
            if isinstance(answer := run([*kept, name]), Failure):
                failed.append(Side(peer(name).NAME, failure=answer.reason, details=answer.details))
            else:
                row, kept = answer, [*kept, name]
        self.peers = kept
        return replace(row, peers=[*row.peers, *failed])
