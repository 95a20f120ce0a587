"""`topkern bench`."""

import contextlib
import dataclasses
import enum
import functools
import importlib.util
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from topkern import _ops
from topkern._cli.bench_cpu import run_layers
from topkern._cli.files import check_writable
from topkern._cli.output import CommandFailed, TextTable, count, duration, figure, progress, rate_of, say, say_ceilings
from topkern._core.backends import BACKENDS
from topkern._core.device import Device, describe_device
from topkern._core.dispatch import UnsupportedError
from topkern._measure import machine, plot
from topkern._measure.bench import Bench, PlannedRow, Row, Runner, plan_entries, select
from topkern._measure.cpu.run import CpuBench
from topkern._measure.cpu.workloads import Workload, workloads
from topkern._measure.peers import check_bundle
from topkern._measure.roofline import Ceilings
from topkern._storage.files import write_atomically
from topkern._testing.case import Case

BackendName = enum.Enum("BackendName", {name: name for name in reversed(BACKENDS)}, type=str)  # type: ignore[misc]


def bench(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="CASE", help="Such as moe-small-1 or SP1-fp8; moe, mxfp4 or SP1 for all such."),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Leave out the slowest parts.")] = False,
    backend: Annotated[BackendName | None, typer.Option(help="Force one back end.")] = None,
    threads: Annotated[int | None, typer.Option(min=1, max=1024, metavar="N", help="On a CPU, use N threads.")] = None,
    bundle: Annotated[
        Path | None, typer.Option("--peers", metavar="DIR", help="Time the peers of this bundle.")
    ] = None,
    json_file: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write every figure.")] = None,
    plot_file: Annotated[Path | None, typer.Option("--plot", metavar="FILE", help="Draw a .png, .svg or .pdf.")] = None,
) -> None:
    """Verify and time the benchmark cases."""
    device = machine.find_device()
    facts, full = describe_device(device), device.type == "cuda"
    if full and machine.allocator_is_off():
        raise ValueError("PYTORCH_NO_CUDA_MEMORY_CACHING must be off for bench, which times CUDA graphs")
    if full and threads is not None:
        raise ValueError('--threads is for a CPU; CUDA_VISIBLE_DEVICES="" hides the GPU')
    shapes, layers = _choose(names or [], full, quick)
    cases = shapes + [layer.case for layer in layers]
    _check_outputs(json_file, plot_file)
    if bundle is not None:
        check_bundle(bundle, facts, [case.name for case in cases])
    entries = plan_entries(cases, facts, backend and backend.value, bundle is not None)
    if not any(entry.kernel for entry in entries):
        raise no_kernel_for(cases[0], facts, entries[0].forced)

    titles, rows = {layer.case.name: layer.title for layer in layers}, list[Row]()
    with _using_threads(threads):
        title, used = f"topkern on {machine.device_line(device)}", torch.get_num_threads()
        say(title)
        if variables := machine.variables():
            say(" ".join(variables), lead="Settings: ")
        if shapes:
            run = Bench(functools.partial(_ops.benchmarks, full=full), device, quick, bundle)
            ceilings, rows = _run_shapes(run, [entry for entry in entries if entry.case not in titles])
        if layers:
            chosen = [entry for entry in entries if entry.case in titles]
            ceilings, more = run_layers(CpuBench(workloads, used, quick), chosen, titles)
            rows += more
    _print_failures(rows)

    is_reduced = bool(shapes) and not full
    if json_file is not None:
        head: dict[str, Any] = {"device": facts.name, "arch": facts.arch, "versions": machine.versions()}
        head |= {"settings": variables}
        head |= {"threads": None if full else used, "full_size": not is_reduced, "ceilings": ceilings._asdict()}
        record = head | {"rows": [_record(row, titles.get(row.case)) for row in rows]}
        write_atomically(json_file, f"{json.dumps(record, indent=2, default=str)}\n".encode())
    if plot_file is not None and any(row.ours.us for row in rows):
        title += "\nsizes reduced for a CPU" * is_reduced
        write_atomically(plot_file, plot.draw(rows, title, plot_file.suffix[1:].lower(), titles))
    # A peer that was not asked for cannot fail the command.
    failed = [row.case for row in rows if row.ours.failure or (bundle and row.peer and row.peer.failure)]
    if failed:
        raise CommandFailed(f"{len(failed)} of {count(len(rows), 'row')} failed: {', '.join(dict.fromkeys(failed))}")


def _choose(names: list[str], full: bool, quick: bool) -> tuple[list[Case], list[Workload]]:
    """The GPU's cases, which a CPU runs at reduced sizes and only by name; and the CPU's own, in their order."""
    shapes, layers = _ops.benchmarks(full=full), [] if full else workloads()
    if not (names or full):
        return [], [layer for layer in layers if not (layer.is_extra or (quick and layer.is_slow))]
    chosen = select(shapes + [layer.case for layer in layers], names)
    return [case for case in chosen if case in shapes], [layer for layer in layers if layer.case in chosen]


@contextlib.contextmanager
def _using_threads(threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _run_shapes(run: Bench, entries: list[PlannedRow]) -> tuple[Ceilings, list[Row]]:
    full, rows, has_peers = run.device.type == "cuda", [], any(entry.peer for entry in entries)
    header = ["case", "kernel", "time", "rate", "roof", "vs peer" if has_peers else "error"]
    widest = ["1000 us", "1000 TFLOP/s", "100%", "1.00x FlashMLA" if has_peers else "1.0e-03"]
    mark = "" if full else "*"
    table = TextTable("<<>>><", [header, *([entry.case + mark, entry.kernel or "", *widest] for entry in entries)])
    processes = machine.affordable_processes(run.device, gib_each=12) if full else 0
    with Runner(run, processes) as runner:
        if processes:
            list(progress(runner.compile(entries), sum(entry.kernel is not None for entry in entries), "Compiling"))
        ceilings = runner.ceilings()
        say_ceilings(ceilings)
        if not full:
            say("* Sizes are reduced for a CPU. These times say nothing about a GPU.")
        say()
        table.print(header)
        for entry in entries:
            rows.append(runner.measure(entry, ceilings))
            table.print([entry.case + mark, *_cells(rows[-1], has_peers)])
    say()
    say("roof: the least time that the ceilings allow, over the time taken.")
    if any(row.peer for row in rows):
        say("vs peer: the peer's time over ours; above 1, ours is faster.")
    return ceilings, rows


def no_kernel_for(case: Case, device: Device, backend: str | None) -> UnsupportedError:
    why = machine.explain_case(case, device, backend=backend).declined
    return UnsupportedError(f"no kernel takes {case.name}: {'; '.join(f'{k}: {v}' for k, v in why.items())}")


def _check_outputs(json_file: Path | None, plot_file: Path | None) -> None:
    if json_file is not None:
        check_writable("--json", json_file)
    if plot_file is None:
        return
    check_writable("--plot", plot_file)
    if plot_file.suffix[1:].lower() not in plot.FORMATS:
        raise ValueError(f"--plot must end in {' or '.join(f'.{end}' for end in plot.FORMATS)}, got {plot_file}")
    if json_file is not None and json_file.resolve() == plot_file.resolve():
        raise ValueError(f"--json and --plot must be two files, got {plot_file} for both")
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("--plot needs matplotlib: pip install matplotlib")


def _cells(row: Row, has_peers: bool) -> list[str]:
    """Those after the case's name. The last is the ratio to the peer or, in a run with no peer, the error."""
    kernel, us = row.ours.name or "none", row.ours.us
    if us is None:
        return [kernel, "FAILED" if row.ours.failure else "-"]
    amount, unit = (row.flops, "FLOP/s") if row.bound == "compute" else (row.nbytes, "B/s")
    share = f"{row.roofline:.0%}" if row.floor_us >= 0.0995 * us else f"{row.roofline:.1%}"
    last = "-" if has_peers else f"{row.ours.error:.1e}" if row.ours.error else "0"
    if row.peer is not None:
        last = "peer failed" if row.peer.failure else f"{figure(row.ratio() or 0)}x {row.peer.name}"
    return [kernel, duration(us), rate_of(1e6 * amount / us, unit), share, last]


def _print_failures(rows: list[Row]) -> None:
    if any(row.ours.name is None for row in rows):
        say("none: no kernel of the forced back end takes the case; topkern info says why.")
    for row in rows:
        for side in (row.ours, *row.peers) if row.peers else (row.ours, row.peer):
            if side is not None and side.failure:
                took = f" (it took {duration(side.us)})" if side.us else ""
                say(f"{row.case}, {side.name}: {side.failure}{took}", lead="FAILED ")


def _record(row: Row, title: str | None) -> dict[str, Any]:
    ratios = {"roofline": row.roofline, "ratio": row.ratio(), "sustained_ratio": row.ratio("sustained_us")}
    return dataclasses.asdict(row) | ratios | {"title": title}
