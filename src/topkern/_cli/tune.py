"""`topkern tune`."""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from topkern import _ops
from topkern._cli.bench import BackendName, no_kernel_for
from topkern._cli.output import CommandFailed, count, duration, print_table, progress, say
from topkern._core import settings
from topkern._core.device import describe_device
from topkern._measure import machine
from topkern._measure.bench import plan_entries, select
from topkern._measure.cpu.workloads import workloads
from topkern._measure.timing import timer_for
from topkern._measure.workers import Failure, attempt
from topkern._testing.case import Case
from topkern._testing.outline import Outline
from topkern._tuning import file as tuning_file
from topkern._tuning.file import Entry, UnusableFile, text_of
from topkern._tuning.keys import device_key, is_tunable, key_of
from topkern._tuning.recording import batch_of, from_record
from topkern._tuning.session import Session, file_for, seconds_of


def tune(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="CASE", help="Such as SP1-fp8, or SP1 for its variants.")
    ] = None,
    minutes: Annotated[float | None, typer.Option(metavar="N", help="Start no trial after N minutes.")] = None,
    cache: Annotated[Path | None, typer.Option(metavar="FILE", help="The tuning file, if not the usual one.")] = None,
    recorded: Annotated[bool, typer.Option("--recorded", help="Tune the calls that the file records.")] = False,
    backend: Annotated[BackendName | None, typer.Option(help="Force one back end.")] = None,
    merge: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Only add this file's entries to the tuning file.")
    ] = None,
) -> None:
    """Search tactics and store the winners. A second run goes on where the first stopped."""
    if merge:
        if names or recorded or backend or minutes is not None:
            raise ValueError("--merge tunes nothing, and takes no other argument than --cache")
        return _merge(merge, file_for(cache))
    if settings.current().batch_invariant:
        raise ValueError("TOPKERN_BATCH_INVARIANT must be off for tune: batch-invariant calls are never tuned")
    if recorded and (names or backend):
        raise ValueError("--recorded takes no CASE and no --backend: the file names the calls")
    device, path = machine.find_device(), file_for(cache)
    timer_for(device)  # refuses a device whose calls cannot be captured
    session = Session(path, seconds=seconds_of("--minutes", minutes))
    full = device.type == "cuda"
    shapes, layers = _ops.benchmarks(full=full), [] if full or not names else [layer.case for layer in workloads()]
    cases = [] if recorded else select(shapes + layers, names or [])
    with warnings.catch_warnings(record=True) as notes:
        warnings.filterwarnings("always", "topkern: ")
        stored = _open(path, must_exist=recorded, to_write=True)
        session.load()
        calls = _recorded_calls(stored, device) if recorded else _case_calls(cases, device, backend and backend.value)
        for _, outline in calls:
            session.record(outline)
        say(f"topkern on {machine.device_line(device)}")
        steps = progress(session.tune(), len(session.outlines), "Tuning")
        found = {text_of(key_of(outline)): (entry, is_new) for outline, entry, is_new in steps}

    _print_table([(name, *found[text_of(key_of(outline))]) for name, outline in calls])
    if not full and any(case in shapes for case in cases):
        say("Sizes are reduced for a CPU. These times say nothing about a GPU.")
    for note in notes:
        if (text := str(note.message)).startswith("topkern: "):
            say(text.removeprefix("topkern: "), lead="WARNING ")
    _conclude(session, list(found.values()))


def _open(path: Path, must_exist: bool, to_write: bool) -> list[Entry]:
    """The command's work is the file, so one that cannot be used is refused before any trial."""
    try:
        if must_exist and not path.exists():
            raise UnusableFile("does not exist")
        entries = tuning_file.read(path)
        if to_write:
            tuning_file.check_writable(path)
        return entries
    except UnusableFile as error:
        raise ValueError(f"the tuning file {path} {error}. It is left as it is") from None


def _merge(sources: list[Path], path: Path) -> None:
    entries = [entry for source in sources for entry in _open(source, must_exist=True, to_write=False)]
    _open(path, must_exist=False, to_write=True)
    try:
        tuning_file.add(path, entries)
    except UnusableFile as error:
        raise OSError(f"the tuning file {path} {error}") from None
    print(f"Merged {count(len(entries), 'call')} into {path}")


def _case_calls(cases: list[Case], device: torch.device, backend: str | None) -> list[tuple[str, Outline]]:
    """Each case's call as `bench` makes it. Nothing is allocated or run."""
    facts, by_name = describe_device(device), {case.name: case for case in cases}
    entries, calls = plan_entries(cases, facts, backend, has_bundle=False), []
    for entry in filter(lambda entry: entry.kernel, entries):
        call = machine.call_of(by_name[entry.case], facts, backend=entry.forced)
        if is_tunable(call.operation.name):
            calls.append((entry.case, Outline.of(call)._replace(device=device)))
    if not calls:
        raise no_kernel_for(cases[0], facts, entries[0].forced)
    return calls


def _recorded_calls(entries: list[Entry], device: torch.device) -> list[tuple[str, Outline]]:
    """Those of this device. A tuned entry records its call too, and is tuned again once it is stale."""
    _ops.checks()  # imports the operations that only a shim uses
    facts, calls = describe_device(device), {}
    for entry in entries:
        if entry["key"].get("device") != device_key(facts) or "call" not in entry:
            continue
        name = entry["key"]["operation"]
        outline = attempt(functools.partial(from_record, name, entry["call"], facts, device))
        if isinstance(outline, Failure):
            warnings.warn(f"topkern: a recorded call of {name!r:.60} is skipped ({outline.reason})", stacklevel=1)
        else:
            calls[text_of(key_of(outline))] = f"{name} x{batch_of(outline)}", outline
    return list(calls.values())


def _shown(value: Any, show: Callable[[float], str]) -> str:
    """A figure comes from a file, and may be anything."""
    return show(value) if isinstance(value, (int, float)) and 0 < value < 1e15 else "-"


def _print_table(results: list[tuple[str, Entry | None, bool]]) -> None:
    rows = [["call", "kernel", "default", "tuned", "gain", ""]]
    for name, entry, is_new in results:
        if entry is None:
            rows.append([name, "-", "-", "-", "-", "not tuned"])
            continue
        times = [_shown(entry.get(field), duration) for field in ("default_us", "us")]
        gain = "-" if "-" in times else _shown(entry["default_us"] / entry["us"], "{:.2f}x".format)
        rows.append([name, entry["kernel"], *times, gain, "" if is_new else "stored"])
    print_table("<<>>><", rows)


def _conclude(session: Session, results: list[tuple[Entry | None, bool]]) -> None:
    new = [entry for entry, is_new in results if entry and is_new]
    missing = sum(entry is None for entry, _ in results)
    say(f"{count(len(new), 'call')} tuned, {len(results) - len(new) - missing} already stored.")
    print(f"The tuning file is {session.path}")
    if session.out_of_time:
        say(f"Time ran out with {count(session.out_of_time, 'call')} left. The same command goes on from here.")
    if failed := missing - session.out_of_time + sum("rejected" in entry for entry in new):
        raise CommandFailed(f"{count(failed, 'call')} of {len(results)} had a failure or a wrong result")
    if not session.is_saved:
        raise CommandFailed(f"the winners could not be written to {session.path}")
