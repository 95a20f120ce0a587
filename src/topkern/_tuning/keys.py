"""The key under which a call's winner is stored, and whether a stored entry still suits the call."""

import dataclasses
import hashlib
import importlib
from collections.abc import Iterator
from typing import Any

from topkern._core.backends import why_not_triton
from topkern._core.checks import INDICES
from topkern._core.device import Device
from topkern._core.dispatch import Choice, Kernel, why_not
from topkern._core.launch import next_power_of_2
from topkern._core.operation import OPERATIONS, Call, by_rule
from topkern._storage.sources import sources_of
from topkern._testing.made_up import Tuning
from topkern._testing.outline import Outline, TensorSpec
from topkern._tuning import store
from topkern._tuning.file import Entry, plain


def is_tunable(operation: str) -> bool:
    return operation in _tunings_beside(operation)


def tuning_of(operation: str) -> Tuning:
    return _tunings_beside(operation)[operation]


def _tunings_beside(operation: str) -> dict[str, Tuning]:
    return getattr(importlib.import_module(f"{OPERATIONS[operation].package}.cases"), "TUNING", {})


def bucket(size: int) -> int:
    """The next power of two; from 32 to 4096, where tiles fill and waves begin, also the steps halfway between."""
    top = next_power_of_2(size)
    return top * 3 // 4 if 32 < size <= 4096 and size <= top * 3 // 4 else top


def buckets_to(size: int) -> list[int]:
    """Every bucket from the smallest to that of `size`."""
    found = [1]
    while found[-1] < size:
        found.append(bucket(found[-1] + 1))
    return found


def device_key(device: Device) -> dict[str, Any]:
    return {"name": device.name, "arch": device.arch} | ({"processors": device.processors} if device.is_gpu else {})


def key_of(outline: Outline) -> dict[str, Any]:
    """For storing and for look-up alike. A field at its default is left out, so adding one keeps old keys valid."""
    problem, tuning = outline.problem, tuning_of(outline.operation)
    dtypes = {name: x.dtype for name, x in outline.arguments.items() if isinstance(x, TensorSpec)}
    # Indices and a token's weights or scales are aligned or not by the sizes alone, and no trial is given a result.
    large = {name for name, dtype in dtypes.items() if dtype not in INDICES}.difference(tuning.batched[1:])
    problem = dataclasses.replace(problem, unaligned=tuple(name for name in problem.unaligned if name in large))
    fields = {
        field.name: value
        for field in dataclasses.fields(problem)
        if field.name not in ("device", *tuning.ignored, *tuning.bucketed)
        and (value := getattr(problem, field.name)) != field.default
    }
    sizes = {name: getattr(problem, name) for name in tuning.bucketed}
    key = {
        "operation": outline.operation,
        "device": device_key(problem.device),
        "kernels": [kernel.name for kernel in outline.kernels],
        "buckets": {name: (bucket(n[0]), *n[1:]) if isinstance(n, tuple) else bucket(n) for name, n in sizes.items()},
        "fields": fields,
        "dtypes": dtypes,
    }
    return plain(key)


def triton_version(device: Device) -> str | None:
    return importlib.import_module("triton").__version__ if device.is_gpu and not why_not_triton() else None


def source_hash(kernel: Kernel) -> str:
    return digest(sources_of(kernel.module))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def why_stale(entry: Entry, outline: Outline) -> str | None:
    kernel = next((kernel for kernel in outline.kernels if kernel.name == entry["kernel"]), None)
    if kernel is None:
        return "its kernel does not take this call"
    if entry.get("triton") != triton_version(outline.problem.device):
        return "it was measured with another version of Triton"
    if entry.get("source_hash") != source_hash(kernel):
        return "its kernel's source has changed"
    return None


def _stored_choice(outline: Outline, known: list[store.Table]) -> Choice | str:
    """The first entry that suits the call; else why the first one found does not, if there is one."""
    refusals = []
    for entry, origin in store.find(known, key_of(outline)):
        if not (reason := why_stale(entry, outline)):
            kernel = next(kernel for kernel in outline.kernels if kernel.name == entry["kernel"])
            # Only what the kernel itself offers for this very call ever runs. A field that is newer than the entry
            # takes the value that the kernel lists first.
            for tactic in kernel.tactics(outline.problem):
                if entry["tactic"].items() <= plain(tactic).items():
                    return Choice(kernel, tactic, origin)
        refusals.append(f"the stored entry is ignored, as {reason or 'its tactic does not suit this call'}")
    return refusals[0] if refusals else ""


def may_be_tuned(call: Call) -> bool:
    """Tactics sum in different orders, so a choice by batch size would break batch invariance."""
    is_forced = call.settings.kernel is not None or call.settings.tactic is not None
    return call.choose is tuned_first and not (call.problem.batch_invariant or is_forced)


def tuned_first(call: Call, declined: dict[str, str]) -> Iterator[Choice]:
    """Dispatch's chooser: a stored winner if one suits the call, then the choices of the kernels' own rules."""
    name, kernels, note = call.operation.name, call.operation.kernels, ""
    tables = store.for_device(call.problem.device) if may_be_tuned(call) else []
    known = [table for table in tables if name in table.operations]
    if known and is_tunable(name) and (outline := Outline.of(call)).kernels:
        if isinstance(stored := _stored_choice(outline, known), str):
            note = stored
        else:
            for kernel in kernels[: kernels.index(stored.kernel)]:
                declined[kernel.name] = why_not(kernel, call.problem, call.settings) or "lost when this call was tuned"
            yield stored
    for choice in by_rule(call, declined):
        yield choice._replace(source=f"{choice.source}; {note}") if note else choice
