"""`topkern info`."""

from typing import Annotated

import typer

import topkern
from topkern import _ops
from topkern._cli.output import say
from topkern._core import settings
from topkern._core.device import Device, describe_device
from topkern._core.operation import OPERATIONS
from topkern._measure import machine
from topkern._testing.case import Case


def info(
    everything: Annotated[bool, typer.Option("--all", help="Add every kernel, with its reason to decline.")] = False,
) -> None:
    """Show the device, versions and the kernel of each operation."""
    settings.current()  # refuses a wrong variable before anything is printed
    device = machine.find_device()
    facts = {"device": machine.device_line(device)}
    versions = machine.versions().items()
    facts["versions"] = ", ".join(f"{name} {version}" if version else f"no {name}" for name, version in versions)
    if variables := machine.variables():
        facts["settings"] = " ".join(variables)
    for name, fact in facts.items():
        say(fact, lead=f"{name:10}")
    # The choice depends on the call, so each operation is shown on its most realistic cases.
    sources = _ops.benchmarks(full=True), _ops.compiled(), _ops.checks()
    for name in sorted(OPERATIONS if everything else OPERATIONS.keys() & topkern.__all__):
        cases = next((found for source in sources if (found := [c for c in source if c.operation.name == name])), [])
        if everything:
            print(f"\n{name}")
            _print_kernels(cases, describe_device(device))
        else:
            kernels = {machine.explain_case(case, describe_device(device)).kernel: None for case in cases}
            say(", ".join(kernel or "none for some calls" for kernel in kernels), lead=f"  {name:20}")


def _print_kernels(cases: list[Case], device: Device) -> None:
    """Each kernel's fate, with the cases that it applies to unless it applies to all."""
    explanations = {case.name: machine.explain_case(case, device) for case in cases}
    size = max(len(kernel.name) for operation in OPERATIONS.values() for kernel in operation.kernels)
    for kernel in cases[0].operation.kernels if cases else ():
        fates: dict[str, list[str]] = {}
        for case, choice in explanations.items():
            if choice.kernel == kernel.name:
                fates.setdefault("chosen", []).append(case)
            elif kernel.name in choice.declined:
                fates.setdefault(f"declined: {choice.declined[kernel.name]}", []).append(case)
        lead = f"  {kernel.name:{size}}  "
        for fate, names in (fates or {"not needed: a kernel above is chosen": list(explanations)}).items():
            say(fate if len(names) == len(cases) else f"{fate} ({', '.join(names)})", lead=lead)
            lead = " " * len(lead)
