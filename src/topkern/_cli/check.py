"""`topkern check`."""

from collections import defaultdict
from typing import Annotated

import typer

from topkern import _ops
from topkern._cli.output import CommandFailed, count, print_table, progress, say
from topkern._core import settings
from topkern._core.device import describe_device
from topkern._measure import machine
from topkern._measure.check import Check, plan_checks, run_checks
from topkern._measure.timing import timer_for
from topkern._measure.workers import Failure


def check(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="NAME", help="Only the operations, kernels or cases whose names begin so."),
    ] = None,
    jobs: Annotated[int | None, typer.Option(min=0, max=64, metavar="N", help="Use N child processes.")] = None,
    soak: Annotated[
        int | None, typer.Option(min=1, max=10**8, metavar="N", help="Also replay each check N times, bit for bit.")
    ] = None,
    tactics: Annotated[bool, typer.Option("--tactics", help="Check every tactic, not only the default.")] = False,
) -> None:
    """Check every kernel that this device can run."""
    if settings.current().debug:
        raise ValueError("TOPKERN_DEBUG must be off for check, whose cases hold invalid indices on purpose")
    device = machine.find_device()
    timer_for(device)  # refuses a device whose calls cannot be captured
    checks = _select(plan_checks(_ops.checks(), describe_device(device), tactics), names or [])
    if jobs is None:
        jobs = machine.affordable_processes(device, gib_each=3) if device.type == "cuda" else 0
    say(f"topkern on {machine.device_line(device)}")
    if machine.allocator_is_off():
        say("PYTORCH_NO_CUDA_MEMORY_CACHING is set, so no graph is captured.")
    answers = dict(progress(run_checks(_ops.checks, checks, device, jobs, soak or 0), len(checks), "Checking"))

    kernels = defaultdict(list)
    for item in checks:
        kernels[item.operation, item.kernel].append(answers[item])
    rows = [["operation", "kernel", "passed", "largest error", ""]]
    for (operation, kernel), results in sorted(kernels.items()):
        errors = [result for result in results if not isinstance(result, Failure)]
        largest = "-" if not errors else f"{max(errors):.1e}" if max(errors) else "0"
        verdict = "ok" if len(errors) == len(results) else "FAILED"
        rows.append([operation, kernel, f"{len(errors)}/{len(results)}", largest, verdict])
    print_table("<<>><", rows)

    failures = defaultdict(list)
    for item in checks:
        if isinstance(answer := answers[item], Failure):
            failures[item.kernel, answer.reason].append(item.label)
    for (kernel, reason), cases in failures.items():
        say(f"{kernel} on {', '.join(cases)}: {reason}", lead="FAILED ")
    if failures:
        failed = {item.kernel for item in checks if isinstance(answers[item], Failure)}
        say("To run without the kernels that failed:")
        print(f"export TOPKERN_AVOID={','.join(sorted(failed | settings.current().avoided))}")  # whole, for pasting
        raise CommandFailed(f"{sum(map(len, failures.values()))} of {count(len(checks), 'check')} failed")
    has_graphs = device.type == "cuda" and not machine.allocator_is_off()
    replay = "a graph's replay on other values" if has_graphs else "other values in the same tensors"
    say(f"{count(len(checks), 'check')} passed: the reference, repeated bits, and {replay}.")
    if soak:
        say(f"Each gave the verified bits in {count(soak, 'replay' if has_graphs else 'further call')}.")


def _select(checks: list[Check], names: list[str]) -> list[Check]:
    def matches(item: Check, name: str) -> bool:
        return any(part.lower().startswith(name.lower()) for part in (item.operation, item.kernel, item.case))

    for name in names:
        if not any(matches(item, name) for item in checks):
            public = {item.operation for item in checks if not item.operation.startswith("_")}
            known = ", ".join([*sorted(public), *sorted({item.kernel for item in checks})])
            raise ValueError(f"nothing that runs here begins with {name!r}; the operations and kernels are {known}")
    return [item for item in checks if not names or any(matches(item, name) for name in names)]
