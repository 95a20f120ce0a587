"""What tuning knows of a call: its outline, its key, and whether a stored entry suits it.

Each family's `tuning.py` has `TUNING`, a `Tuning` for each of its operations by name. An operation that has none, such
as one that only a shim uses, always takes its defaults.
"""

import dataclasses
import hashlib
import importlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from topkern._core import tables
from topkern._core.backends import why_not_triton
from topkern._core.checks import INDICES
from topkern._core.device import Device
from topkern._core.dispatch import Choice, Kernel
from topkern._core.launch import next_power_of_2
from topkern._core.tuning_file import Entry, plain
from topkern._storage.sources import sources_of

if TYPE_CHECKING:
    from topkern._testing.case import Case


class Form(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Outline(NamedTuple):
    """A call without its data. It pickles, and keeps nothing of the caller's alive."""

    operation: str
    problem: Any
    arguments: dict[str, Any]  # by name, less the results: a Form, a plain value or None
    kernels: tuple[Kernel, ...]  # those that take it, best first
    backend: str | None  # if forced
    device: torch.device

    @property
    def tuning(self) -> "Tuning":
        return tunings_of(self.kernels[0].package)[self.operation]


class Tuning(NamedTuple):
    case: Callable[[Outline, bool], "Case"]  # made-up inputs of the same sizes: typical ones, or if True ragged ones
    bucketed: tuple[str, ...]  # fields or properties of the Problem; of a tuple, its first element
    axes: Mapping[str, str]  # the leading dimensions of arguments: b the batch, l a length, p one in pages, . another
    ignored: tuple[str, ...] = ()  # fields that do not bear on the choice

    @property
    def batched(self) -> list[str]:
        """The arguments that have a batch: the queries or the hidden states, then the small ones that go with them."""
        return [name for name, axes in self.axes.items() if "b" in axes]


def tunings_of(package: str) -> Mapping[str, Tuning]:
    try:
        return importlib.import_module(f"{package}.tuning").TUNING
    except ModuleNotFoundError as error:
        if error.name != f"{package}.tuning":
            raise
        return {}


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
    problem, tuning = outline.problem, outline.tuning
    dtypes = {name: x.dtype for name, x in outline.arguments.items() if isinstance(x, Form)}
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


def stored_choice(outline: Outline, known: list[tables.Table]) -> Choice | str:
    """The first entry that suits the call; else why the first one found does not, if there is one."""
    refusals = []
    for entry, origin in tables.find(known, key_of(outline)):
        if not (reason := why_stale(entry, outline)):
            kernel = next(kernel for kernel in outline.kernels if kernel.name == entry["kernel"])
            # Only what the kernel itself offers for this very call ever runs. A field that is newer than the entry
            # takes the value that the kernel lists first.
            for tactic in kernel.tactics(outline.problem):
                if entry["tactic"].items() <= plain(tactic).items():
                    return Choice(kernel, tactic, origin)
        refusals.append(f"the stored entry is ignored, as {reason or 'its tactic does not suit this call'}")
    return refusals[0] if refusals else ""
