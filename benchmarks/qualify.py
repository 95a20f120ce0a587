"""Check every kernel and time every case against its peer and its target, within a time limit.

    python benchmarks/qualify.py [--peers DIR] [--seconds 540] [--json FILE]
    python benchmarks/qualify.py --judge FILE      hold what `topkern bench --json FILE` wrote against the targets

Each result is printed as it comes. What was not reached is counted, and the next run goes on with it.
docs/performance.md has the rest.
"""

import argparse
import dataclasses
import functools
import hashlib
import json
import sys
import time
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

import topkern
from topkern import _ops
from topkern._cli.files import check_writable
from topkern._core.device import Device, describe_device
from topkern._measure import machine, peers
from topkern._measure.bench import Bench, PlannedRow, Runner, plan_entries
from topkern._measure.check import Check, Source, plan_checks, run_check
from topkern._measure.workers import OUT_OF_TIME, Failure, Pool
from topkern._storage.files import write_atomically

TARGETS = json.loads(Path(__file__).with_name("targets.json").read_text())
FIRST = ("SP*-fp8", "DD*", "Q?-*", "MA-*")  # the headline cases, in case the time runs out
NEAR_A_READ = 1.1  # the goal "read": at most this many times a plain read of the case's bytes, or "goal_reads"
CHECKS_END, COMPILING_ENDS, TIMING_ENDS = 0.4, 0.6, 0.97  # shares of the time; a phase that ends early passes it on


class Results:
    """What has passed or been timed with this code on this machine. A failure is shown, and is tried again."""

    def __init__(self, path: Path, machine_line: str, has_bundle: bool) -> None:
        check_writable("--json", path)
        sources = sorted(Path(topkern.__file__).parent.rglob("*.py"))
        code = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
        self.path, self.run = path, {"machine": machine_line, "code": code, "peers": has_bundle}
        earlier = self._read() if path.exists() else {}
        resumes = earlier.get("qualifying") == self.run
        self.errors: dict[str, float] = earlier["errors"] if resumes else {}
        self.rows: dict[str, dict[str, Any]] = earlier["rows"] if resumes else {}
        self.failures: dict[str, Failure] = {}

    def _read(self) -> dict[str, Any]:
        try:
            earlier = json.loads(self.path.read_bytes())
            if all(isinstance(earlier[key], dict) for key in ("qualifying", "errors", "rows")):
                return earlier
        except (ValueError, TypeError, KeyError):
            pass
        raise ValueError(f"--json names {self.path}, which this script did not write")

    def save(self) -> None:
        failures = {name: failure._asdict() for name, failure in self.failures.items()}
        record = {"qualifying": self.run, "errors": self.errors, "rows": self.rows, "failures": failures}
        write_atomically(self.path, json.dumps(record, indent=1, default=str).encode())

    def is_timed(self, entry: PlannedRow) -> bool:
        """Our time is kept when only the peer failed, and the case stays open."""
        return entry.case in self.rows and (entry.peer is None or self.rows[entry.case]["ratio"] is not None)

    def fail(self, name: str, failure: Failure) -> None:
        if failure.reason != OUT_OF_TIME.reason:
            self.failures[name] = failure
            print(f"FAILED {name}: {failure.reason}", flush=True)


def label(check: Check) -> str:
    return f"{check.kind} on {check.case}"


def ordered_entries(source: Source, device: Device, bundle: Path | None) -> list[PlannedRow]:
    def place(entry: PlannedRow) -> tuple[int, bool, str]:
        rank = next((i for i, pattern in enumerate(FIRST) if fnmatchcase(entry.case, pattern)), len(FIRST))
        return rank, entry.peer is None, build_of(entry, bundle)  # a change of the peers' build costs a new process

    return sorted(plan_entries(source(), device, None, bundle is not None), key=place)


def build_of(entry: PlannedRow, bundle: Path | None) -> str:
    return (entry.peer and peers.adapter(entry.peer, bundle).BUILD) or ""


def check_all(source: Source, checks: list[Check], device: torch.device, pool: Pool, results: Results) -> None:
    checks = [check for check in checks if label(check) not in results.errors]
    jobs = [functools.partial(run_check, source, check, device) for check in checks]
    for i, answer in pool.run(jobs, [check.kind for check in checks]):
        if isinstance(answer, (str, Failure)):
            results.fail(label(checks[i]), Failure(answer) if isinstance(answer, str) else answer)
        else:
            results.errors[label(checks[i])] = answer
            print(f"passed {label(checks[i])}", flush=True)


def compile_all(bench: Bench, entries: list[PlannedRow], pool: Pool, results: Results) -> None:
    jobs = [functools.partial(bench.first_call, entry) for entry in entries]
    for i, answer in pool.run(jobs, [str(entry.kernel) for entry in entries]):
        if isinstance(answer, Failure):
            results.fail(entries[i].case, answer)


def time_all(runner: Runner, entries: list[PlannedRow], results: Results) -> None:
    ceilings = runner.run(runner.bench.ceilings) if entries else None
    if isinstance(ceilings, Failure):
        return results.fail("the device's ceilings", ceilings)
    for entry in entries:
        row = runner.measure(entry, ceilings)
        if row.ours.failure:
            results.fail(entry.case, Failure(row.ours.failure, row.ours.details or ""))
            continue
        if row.peer and row.peer.failure:
            results.fail(f"{entry.case}, {row.peer.name}", Failure(row.peer.failure, row.peer.details or ""))
        read_us = None
        if target_of(entry.case).get("goal") == "read":
            read_us = runner.run(functools.partial(runner.bench.plain_read_us, row.nbytes))
            if isinstance(read_us, Failure):
                results.fail(f"{entry.case}, a plain read", read_us)
                read_us = None
        figures = {"ratio": row.ratio(), "roofline": row.roofline, "read_us": read_us}
        results.rows[entry.case] = dataclasses.asdict(row) | figures
        print_rows([results.rows[entry.case]])
        results.save()


def target_of(case: str) -> dict[str, Any]:
    return next((target for pattern, target in TARGETS.items() if fnmatchcase(case, pattern)), {})


def verdict(row: dict[str, Any]) -> str:
    target, ratio = target_of(row["case"]), row["ratio"]
    if target and "least" not in target:  # no peer takes the case
        return _against_a_read(row, target)
    if not target or ratio is None:
        return ""
    if named := [peer for peer in row.get("peers", ()) if peer["name"] == target.get("against") and peer["us"]]:
        ratio = named[0]["us"] / row["ours"]["us"]
    against = f"{ratio:.2f}x {target['against']}, " if named else ""
    least = f"{against}least {target['least']} {'met' if ratio >= target['least'] else 'MISSED'}"
    if target["goal"] != "read":
        return f"{least}; goal {target['goal']} {'met' if ratio >= target['goal'] else 'missed'}"
    return f"{least}; {_against_a_read(row, target)}" if row["read_us"] else least


def _against_a_read(row: dict[str, Any], target: dict[str, Any]) -> str:
    if not row["read_us"]:
        return ""
    reads, goal, most = (
        row["ours"]["us"] / row["read_us"],
        target.get("goal_reads", NEAR_A_READ),
        target.get("most_reads"),
    )
    bound = f"most {most} {'met' if reads <= most else 'MISSED'}, " if most else ""
    return f"{reads:.2f} plain reads, {bound}goal {goal} {'met' if reads <= goal else 'missed'}"


def print_rows(rows: list[dict[str, Any]]) -> None:
    for row in rows:
        ratio = f"{row['ratio']:.2f}x {row['peer']['name']}" if row["ratio"] else ""
        ours = f"{row['case']:<20} {row['ours']['name']:<16} {row['ours']['us']:>9.1f} us {row['roofline']:>4.0%}"
        print(f"{ours}  {ratio}  {verdict(row)}".rstrip(), flush=True)


def judge(path: Path) -> int:
    """The exit status: 1 for a case that failed or missed its least ratio."""
    try:
        rows = json.loads(path.read_bytes())["rows"]
        failed = [row["case"] for row in rows if row["ours"]["failure"]]
    except (ValueError, TypeError, KeyError):
        raise ValueError(f"--judge names {path}, which topkern bench did not write") from None
    print_rows([row for row in rows if row["ours"]["us"]])
    for case in failed:
        print(f"FAILED {case}")
    return 1 if failed or any("MISSED" in verdict(row) for row in rows) else 0


def report(checks: list[Check], entries: list[PlannedRow], results: Results) -> int:
    """The exit status: 1 for a failure or a missed least ratio, else 3 if work is left."""
    print()
    for kernel in dict.fromkeys(check.kernel for check in checks):
        passed = [label(check) in results.errors for check in checks if check.kernel == kernel]
        timed = [entry.case in results.rows for entry in entries if entry.kernel == kernel]
        counts = f"{sum(passed)} of {len(passed)} checks passed, {sum(timed)} of {len(timed)} cases timed"
        print(f"{kernel}: {counts}{'; ready' if all(passed + timed) else ''}")
    rows = [results.rows[entry.case] for entry in entries if entry.case in results.rows]
    print_rows(rows)
    for name, failure in results.failures.items():
        print(f"FAILED {name}: {failure.reason}")
    left = len(checks) - len(results.errors) + sum(not results.is_timed(entry) for entry in entries)
    print(f"{left} checks and cases are open; run this again to go on." if left else "Everything was reached.")
    return 1 if results.failures or any("MISSED" in verdict(row) for row in rows) else 3 if left else 0


def qualify(check_source: Source, bench: Bench, path: Path, seconds: float, start: float) -> int:
    device, facts, has_bundle = bench.device, describe_device(bench.device), bench.bundle is not None
    if bench.bundle is not None:
        peers.check_bundle(bench.bundle, facts, [case.name for case in bench.source()])
    entries, checks = ordered_entries(bench.source, facts, bench.bundle), plan_checks(check_source(), facts)
    results = Results(path, machine.device_line(device), has_bundle)
    print(f"topkern on {results.run['machine']}", flush=True)
    open_entries = [entry for entry in entries if not results.is_timed(entry)]

    def pool(gib_each: int, share: float) -> Pool:
        processes = machine.affordable_processes(device, gib_each) if facts.is_gpu else 1
        return Pool(processes, until=start + share * seconds)

    # SGLang and DeepGEMM compile with nvcc when first used, which is slow, so they begin at once.
    compiling = [entry for entry in open_entries if build_of(entry, bench.bundle) == "sglang"]
    with Pool(2, until=start + COMPILING_ENDS * seconds) as for_peers:
        jobs = [functools.partial(bench.peers_first_call, entry) for entry in compiling]
        peers_compiled = for_peers.run(jobs, [str(entry.peer) for entry in compiling])
        with pool(4, CHECKS_END) as checkers:
            check_all(check_source, checks, device, checkers, results)
        results.save()
        if facts.is_gpu:
            with pool(12, COMPILING_ENDS) as compilers:
                compile_all(bench, open_entries, compilers, results)
        list(peers_compiled)  # a peer's failure shows again when it is timed
    with Runner(bench, processes=1, until=start + TIMING_ENDS * seconds) as runner:
        time_all(runner, [entry for entry in open_entries if entry.case not in results.failures], results)
    results.save()
    return report(checks, entries, results)


def main(argv: list[str] | None = None) -> int:
    start = time.monotonic() - time.process_time()  # importing torch counts too
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", type=Path, metavar="DIR", help="the peers' bundle")
    parser.add_argument("--seconds", type=float, default=540)
    parser.add_argument("--json", type=Path, default=Path("qualify.json"), metavar="FILE", help="keeps the results")
    parser.add_argument("--judge", type=Path, metavar="FILE", help="run nothing, and judge this result of bench")
    options = parser.parse_args(argv)
    if not 0 < options.seconds < float("inf"):
        parser.error(f"--seconds must be above 0, got {options.seconds:g}")
    device = machine.find_device()
    bench = Bench(functools.partial(_ops.benchmarks, full=device.type == "cuda"), device, True, options.peers)
    try:
        if options.judge:
            return judge(options.judge)
        return qualify(_ops.checks, bench, options.json, options.seconds, start)
    except (ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
