"""`autotune`: calls are recorded as they run, and tuned when the block ends."""

import contextlib
import math
import numbers
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from topkern._core.checks import check_int
from topkern._core.device import is_capturing
from topkern._core.operation import Call
from topkern._core.plan import Run
from topkern._measure.timing import timer_for
from topkern._measure.workers import Worker, attempt
from topkern._storage.files import as_path
from topkern._testing.outline import Outline
from topkern._tuning import ranks, store, trials
from topkern._tuning.file import Entry, identity, text_of
from topkern._tuning.keys import is_tunable, key_of, may_be_tuned, why_stale
from topkern._tuning.recording import recording, with_batch

IsFresh = Callable[[Entry], bool]


class OutOfTime(Exception):
    """Raised in place of a job that would start after the time limit."""


def refuse_capture(args: Any = None) -> None:
    if is_capturing():
        raise RuntimeError("topkern cannot tune while a CUDA graph is captured: capture after autotune() has ended")


def known(key: dict[str, Any], is_fresh: IsFresh) -> Entry | None:
    """The shipped table does not count: whoever asks for tuning gets their own measurement."""
    return next((entry for entry, _ in store.find(store.own(), key) if is_fresh(entry)), None)


def _freshness(outline: Outline) -> IsFresh:
    return lambda entry: not why_stale(entry, outline)


def is_known(outline: Outline) -> bool:
    return known(key_of(outline), _freshness(outline)) is not None


class Session:
    """One run of the tuner, with one file or none.

    `wants` tells by name which operations to record. `isolate` is by default true on a GPU.
    """

    def __init__(
        self, path: Path | None, *, seconds: float = math.inf, group: Any = None,
        wants: Callable[[str], bool] = lambda operation: True,
        batch_sizes: Callable[[Outline], Iterable[int]] = lambda outline: (), make_timer: trials.MakeTimer = timer_for,
        isolate: bool | None = None, clock: Callable[[], float] = time.monotonic,
    ) -> None:  # fmt: skip
        self.path, self.seconds, self.group, self.wants, self.batch_sizes = path, seconds, group, wants, batch_sizes
        self.make_timer, self.isolate, self.clock = make_timer, isolate, clock
        self.outlines: dict[str, Outline] = {}
        self.settled: dict[str, Entry] = {}
        self.out_of_time = 0  # calls that were left for that reason
        self.is_saved = False
        self.board = ranks.Board(is_used=group is None)

    @contextlib.contextmanager
    def running(self) -> Iterator["Session"]:
        """Record the block's calls, then tune them. If the block raises, as when a server stops, they are stored."""
        refuse_capture()
        self.load()
        try:
            with self.recording():
                yield self
        except BaseException:
            if self.settled or self.outlines:
                self.save(with_untuned=True)
            raise
        for _ in self.tune():
            pass

    def recording(self) -> contextlib.AbstractContextManager[None]:
        return recording(self._records, self.record)

    def _records(self, call: Call) -> bool:
        name = call.operation.name
        return may_be_tuned(call) and self.wants(name) and is_tunable(name)

    def load(self) -> None:
        if self.path is not None:
            store.adopt(store.read_or_warn(self.path), store.tuned_in(self.path))

    def record(self, outline: Outline) -> Run | None:
        """Returns what must precede each run of the call: a graph must not hold a choice that is about to change."""
        if not outline.has_work:
            return None
        if self._note(outline):
            for size in self.batch_sizes(outline):
                self._note(with_batch(outline, size))
        return None if self.seconds == 0 or is_known(outline) else refuse_capture

    def _note(self, outline: Outline) -> bool:
        """Of a bucket's calls, the first is tuned."""
        return outline.has_work and self.outlines.setdefault(text_of(key_of(outline)), outline) is outline

    def settle(self, wanted: Entry, is_fresh: IsFresh, measure: Callable[[], Entry | None]) -> Entry | None:
        """The entry for `wanted`'s key: another rank's, a known one, or as a last resort a new one."""
        posted = self.board.look(wanted)
        entry = posted if posted and is_fresh(posted) else known(wanted["key"], is_fresh) or measure()
        if entry is None:
            return None
        entry = binding if is_fresh(binding := self.board.post(entry)) else entry
        self.settled[identity(entry)] = entry
        store.adopt([entry], store.UNSAVED)
        return entry

    def tune(self) -> Iterator[tuple[Outline, Entry | None, bool]]:
        """Yield each call with its entry, and whether that was measured now. What is left is stored as recorded."""
        refuse_capture()
        end = self.clock() + self.seconds
        outlines = sorted(self.outlines.values(), key=lambda outline: not is_known(outline))
        try:
            with Worker() as worker:
                for outline in outlines:
                    is_new = not is_known(outline)
                    entry = self._settle_call(outline, worker, end)
                    if entry and is_new:
                        self.save()  # a run that is killed keeps what it has found
                    yield outline, entry, is_new
            if self.group is not None:
                agreed = ranks.exchange(list(self.settled.values()), store.own_entries(), self.group)
                self.settled = {identity(entry): entry for entry in agreed}
        finally:
            trials.release()
            self.save(with_untuned=True)

    def _settle_call(self, outline: Outline, worker: Worker, end: float) -> Entry | None:
        on_gpu = outline.device.type == "cuda"

        def run(job: Callable[[], Any]) -> Any:
            if self.clock() >= end:
                raise OutOfTime
            return worker.run(job) if (on_gpu if self.isolate is None else self.isolate) else attempt(job)

        def measure() -> Entry | None:
            if on_gpu:
                torch.cuda.empty_cache()  # the child needs the room
            try:
                return trials.tune_call(outline, run, self.make_timer)
            except OutOfTime:
                self.out_of_time += 1
                return None

        return self.settle(trials.untuned_entry(outline), _freshness(outline), measure)

    def save(self, with_untuned: bool = False) -> None:
        untuned = map(trials.untuned_entry, self.outlines.values() if with_untuned else ())
        entries = [*self.settled.values(), *(entry for entry in untuned if identity(entry) not in self.settled)]
        self.is_saved = self.path is not None and store.store_or_warn(self.path, entries)
        store.adopt(entries, store.tuned_in(self.path) if self.path and self.is_saved else store.UNSAVED)


def file_for(cache: Any) -> Path:
    return store.users_file() if cache is None else as_path("cache", cache)


def seconds_of(name: str, minutes: Any) -> float:
    if minutes is None:
        return math.inf
    if isinstance(minutes, bool) or not isinstance(minutes, numbers.Real):
        raise TypeError(f"{name} must be a number, got {type(minutes).__name__}")
    if not float(minutes) >= 0:
        raise ValueError(f"{name} must be at least 0, got {minutes}")
    return 60 * float(minutes)


def sizes_of(name: str, sizes: Any) -> tuple[int, ...]:
    """Ascending, each once."""
    if not isinstance(sizes, Iterable) or isinstance(sizes, (str, bytes)):
        raise TypeError(f"{name} must be a sequence of ints, got {type(sizes).__name__}")
    return tuple(sorted({check_int(name, size, 1) for size in sizes}))


@contextlib.contextmanager
def autotune(
    cache: str | os.PathLike[str] | None = None,
    *,
    minutes: float | None = None,
    batch_sizes: Iterable[int] = (),
    group: Any = None,
) -> Iterator[None]:
    """Record this thread's calls, and when the block ends tune each one's shape bucket on made-up inputs.

    The winners are written to a file, and later calls use them. What the file already holds is not tuned again.

    Args:
        cache: the JSON file. By default TOPKERN_TUNING_FILE, else tuning.json under TOPKERN_CACHE_DIR or in the
            user's cache folder.
        minutes: start no trial after this long. The calls that are left are stored for `topkern tune --recorded`.
        batch_sizes: also tune each call at these numbers of tokens or requests.
        group: a process group, all of whose ranks must end the block. They then hold the same entries. Without
            one, ranks agree on the calls that they both made, and none waits for another.
    """
    sizes = sizes_of("batch_sizes", batch_sizes)
    ranks.check_group(group)
    seconds = seconds_of("minutes", minutes)
    with Session(file_for(cache), seconds=seconds, group=group, batch_sizes=lambda outline: sizes).running():
        yield
