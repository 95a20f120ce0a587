"""`topkern bench`."""

import dataclasses
import enum
import functools
import importlib.util
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from topkern import _ops
from topkern._cli.files import check_writable
from topkern._cli.output import CommandFailed, Table, count, progress, say
from topkern._core.backends import BACKENDS, GLUON
from topkern._core.case import Case
from topkern._core.device import Device, describe_device
from topkern._core.errors import UnsupportedError
from topkern._core.files import write_atomically
from topkern._measure import machine, plot
from topkern._measure.bench import Bench, Entry, Row, Runner, plan_entries, select
from topkern._measure.peers import check_bundle
from topkern._measure.roofline import Ceilings

Backend = enum.Enum("Backend", {name: name for name in reversed(BACKENDS)}, type=str)  # type: ignore[misc]


def bench(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="CASE", help="Such as SP1-fp8, or SP1 for its variants.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Leave out the timing under sustained load.")] = False,
    backend: Annotated[Backend | None, typer.Option(help="Force one back end.")] = None,
    bundle: Annotated[
        Path | None, typer.Option("--peers", metavar="DIR", help="Time the peers of this bundle.")
    ] = None,
    json_file: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write every figure.")] = None,
    plot_file: Annotated[Path | None, typer.Option("--plot", metavar="FILE", help="Draw a .png, .svg or .pdf.")] = None,
) -> None:
    """Verify and time the benchmark cases."""
    device = machine.find_device()
    facts, full = describe_device(device), device.type == "cuda"
    source = functools.partial(_ops.benchmarks, full=full)
    if full and machine.allocator_is_off():
        raise ValueError("PYTORCH_NO_CUDA_MEMORY_CACHING must be off for bench, which times CUDA graphs")
    cases = select(source(), names or [])
    _check_outputs(json_file, plot_file)
    if bundle is not None:
        check_bundle(bundle, facts, [case.name for case in cases])
    entries = plan_entries(cases, facts, backend and backend.value, bundle is not None)
    if not any(entry.kernel for entry in entries):
        raise no_kernel_for(cases[0], facts, entries[0].forced)

    title, rows = f"topkern on {machine.device_line(device)}", []
    say(title)
    if variables := machine.variables():
        say(" ".join(variables), lead="Settings: ")
    processes = machine.affordable_processes(device, gib_each=12) if full else 0
    with Runner(Bench(source, device, quick, bundle), processes) as runner:
        if processes:
            list(progress(runner.compile(entries), sum(entry.kernel is not None for entry in entries), "Compiling"))
        ceilings = runner.ceilings()
        say(_ceilings_line(ceilings), lead="Measured ceilings: ")
        if not full:
            say("* Sizes are reduced for a CPU. These times say nothing about a GPU.")
        say()
        table = _Rows(entries, mark="" if full else "*")
        for entry in entries:
            rows.append(runner.measure(entry, ceilings))
            table.print(rows[-1])
    _print_notes(rows)

    if json_file is not None:
        head = {"device": facts.name, "arch": facts.arch, "versions": machine.versions(), "settings": variables}
        record = head | {"full_size": full, "ceilings": ceilings._asdict(), "rows": [_record(row) for row in rows]}
        write_atomically(json_file, f"{json.dumps(record, indent=2, default=str)}\n".encode())
    if plot_file is not None and any(row.ours.us for row in rows):
        title += "" if full else "\nsizes reduced for a CPU"
        write_atomically(plot_file, plot.draw(rows, title, plot_file.suffix[1:].lower()))
    # A peer that was not asked for cannot fail the command.
    failed = [row.case for row in rows if row.ours.failure or (bundle and row.peer and row.peer.failure)]
    if failed:
        raise CommandFailed(f"{len(failed)} of {count(len(rows), 'row')} failed: {', '.join(dict.fromkeys(failed))}")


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


def _ceilings_line(ceilings: Ceilings) -> str:
    fp8 = f", {_rate(ceilings.fp8_tflops * 1e12, 'FLOP/s')} in FP8" if ceilings.fp8_tflops else ""
    return f"{_rate(ceilings.matmul_tflops * 1e12, 'FLOP/s')}{fp8}, {_rate(ceilings.read_gbps * 1e9, 'B/s')} read"


class _Rows:
    """The table. Its last column is the ratio to the peer or, in a run with no peer, the error."""

    def __init__(self, entries: list[Entry], mark: str) -> None:
        self.mark, self.has_peers = mark, any(entry.peer for entry in entries)
        header = ["case", "kernel", "time", "rate", "roof", "vs peer" if self.has_peers else "error"]
        widest = ["1000 us", "1000 TFLOP/s", "100%", "1.00x FlashMLA" if self.has_peers else "1.0e-03"]
        self.table = Table("<<>>><", [header, *([e.case + mark, e.kernel or "", *widest] for e in entries)])
        self.table.print(header)

    def print(self, row: Row) -> None:
        cells, us = [row.case + self.mark, row.ours.name or "none"], row.ours.us
        if us is None:
            return self.table.print([*cells, "FAILED" if row.ours.failure else "-"])
        rate = _rate(1e6 * row.flops / us, "FLOP/s") if row.bound == "compute" else _rate(1e6 * row.nbytes / us, "B/s")
        share = f"{row.roofline:.0%}" if row.floor_us >= 0.0995 * us else f"{row.roofline:.1%}"
        last = "-" if self.has_peers else f"{row.ours.error:.1e}" if row.ours.error else "0"
        if row.peer is not None:
            last = "peer failed" if row.peer.failure else f"{_figure(row.ratio() or 0)}x {row.peer.name}"
        self.table.print([*cells, duration(us), rate, share, last])


def _figure(value: float) -> str:
    """At least three digits."""
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def duration(us: float) -> str:
    return f"{_figure(us)} us" if us < 9999 else f"{_figure(us / 1e3)} ms" if us < 9999e3 else f"{us / 1e6:.0f} s"


def _rate(per_second: float, unit: str) -> str:
    prefix, size = ("T", 1e12) if per_second >= 1e12 else ("G", 1e9) if per_second >= 1e9 else ("M", 1e6)
    return f"{_figure(per_second / size)} {prefix}{unit}"


def _print_notes(rows: list[Row]) -> None:
    say()
    say("roof: the least time that the ceilings allow, over the time taken.")
    if any(row.peer for row in rows):
        say("vs peer: the peer's time over ours; above 1, ours is faster.")
    if any(row.forced == GLUON.name and row.ours.name for row in rows):
        say('Gluon kernels were forced, as with use_backend("gluon").')
    if any(row.ours.name is None for row in rows):
        say("none: no kernel of the forced back end takes the case; topkern info says why.")
    for row in rows:
        for side in (row.ours, row.peer):
            if side is not None and side.failure:
                took = f" (it took {duration(side.us)})" if side.us else ""
                say(f"{row.case}, {side.name}: {side.failure}{took}", lead="FAILED ")


def _record(row: Row) -> dict[str, Any]:
    ratios = {"roofline": row.roofline, "ratio": row.ratio(), "sustained_ratio": row.ratio("sustained_us")}
    return dataclasses.asdict(row) | ratios
