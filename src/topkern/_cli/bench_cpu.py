"""The table of `topkern bench` for the CPU's own cases: a heading for each, then a line for each contender."""

import statistics

from topkern._cli.output import TextTable, figure, say, say_ceilings
from topkern._measure.bench import PlannedRow, Row, Side
from topkern._measure.cpu.run import PEERS, CpuBench, CpuRunner
from topkern._measure.roofline import Ceilings

BUSY_SPREAD = 0.15  # on a quiet machine it is a few percent
WIDEST = ["  kt-kernel", "BF16 as FP32 transposed", "1000 ms", "1.0e-03", "1.00 plain reads"]


def run_layers(bench: CpuBench, entries: list[PlannedRow], titles: dict[str, str]) -> tuple[Ceilings, list[Row]]:
    rows, table = [], TextTable("<<>><", [WIDEST])
    peers = [name for name in PEERS if not (bench.quick and name == "kt")]  # it is slow to load a layer
    with CpuRunner(bench, peers) as runner:
        ceilings = runner.ceilings()
        say_ceilings(ceilings)
        if runner.missing:
            say(f"{' and '.join(runner.missing)} (benchmarks/install_cpu_peers.sh)", lead="Not installed: ")
        say()
        table.print(["", "kernel or route", "time", "error", "speed-up"])
        for entry in entries:
            say(f"{titles[entry.case]} ({entry.case})")
            rows.append(runner.measure(entry, ceilings))
            _print_row(table, rows[-1])
    say()
    say("Each call starts with cold caches, and each peer takes its fastest route.")
    say("speed-up: the peer's time over topkern's. The one marked * is against the fastest peer.")
    say("error: the relative distance from FP64; for the indexer, the share of wrong keys.")
    if any(row.read_us for row in rows):
        say("plain reads: topkern's time over that of only reading the weights.")
    if statistics.median(row.ours.spread or 0 for row in rows) > BUSY_SPREAD:
        say("Times varied widely, so other work was probably running, and a peer may have missed its best route.")
    return ceilings, rows


def _print_row(table: TextTable, row: Row) -> None:
    us = row.ours.us
    reads = f"{figure(us / row.read_us)} plain reads" if us and row.read_us else ""
    table.print(["  topkern", row.ours.name or "none", *_cells(row.ours), reads])
    for side in sorted(row.peers, key=lambda side: (side.failure is not None, side.us or 0)):
        ratio = f"{figure(side.us / us)}x{' *' * (side == row.peer)}" if us and side.us and not side.failure else ""
        table.print([f"  {side.name}", side.route or "", *_cells(side), ratio])


def _cells(side: Side) -> list[str]:
    if side.failure or side.us is None:
        return ["FAILED" if side.failure else "-", ""]
    return [f"{figure(side.us / 1e3)} ms", f"{side.error:.1e}" if side.error else "0"]
