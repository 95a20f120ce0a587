"""Outlines as the tuning file holds them, and at other batch sizes."""

import dataclasses
import math
from typing import Any

import torch

from topkern._core.device import Device
from topkern._core.operation import OPERATIONS
from topkern._core.settings import Settings, current
from topkern._core.tuning import Form, Outline
from topkern._core.tuning_file import plain

TOKENS = "b."  # the axes of [..., width], all of whose leading dimensions count tokens


def to_record(outline: Outline) -> dict[str, Any]:
    """In terms of the arguments, which outlast any Problem's fields."""
    given = {name: x for name, x in outline.arguments.items() if x is not None}
    return plain({"arguments": given, "unaligned": outline.problem.unaligned, "backend": outline.backend})


def from_record(operation: str, record: Any, facts: Device, device: torch.device) -> Outline:
    """Checks the arguments as a call would. A record that is not one, or that nothing here can run, raises."""
    arguments = {
        name: Form(tuple(x["shape"]), getattr(torch, x["dtype"])) if isinstance(x, dict) else x
        for name, x in record["arguments"].items()
    }
    outline = _outline(operation, arguments, tuple(record["unaligned"]), record["backend"], facts, device)
    if not (has_work(outline) and OPERATIONS[operation].tuning):
        raise ValueError("it has no work, or no kernel takes it here")
    return outline


def batch_of(outline: Outline) -> int:
    """From the first argument that has one: the queries, or the hidden states."""
    name = outline.tuning.batched[0]
    shape, axes = outline.arguments[name].shape, outline.tuning.axes[name]
    if axes == TOKENS:
        return math.prod(shape[:-1])
    return next((size for axis, size in zip(_named(shape, axes), shape, strict=True) if axis == "b"), 1)


def with_batch(outline: Outline, batch: int) -> Outline:
    arguments, problem = dict(outline.arguments), outline.problem
    unaligned = set(problem.unaligned)
    for name, axes in outline.tuning.axes.items():
        if isinstance(x := arguments[name], Form):
            arguments[name] = x._replace(shape=resized(x.shape, axes, {"b": batch}))
            # A packed tensor stays packed, and then one row is aligned at a width at which two are not.
            if _has_odd_rows(x) == (name in unaligned) != _has_odd_rows(arguments[name]):
                unaligned ^= {name}
    in_order = tuple(name for name in arguments if name in unaligned)
    return _outline(outline.operation, arguments, in_order, outline.backend, problem.device, outline.device)


def _has_odd_rows(x: Form) -> bool:
    return math.prod(x.shape[:-1]) > 1 and x.shape[-1] * x.dtype.itemsize % 16 != 0


def resized(shape: tuple[int, ...], axes: str, sizes: dict[str, int]) -> tuple[int, ...]:
    if axes == TOKENS and len(shape) > 2 and "b" in sizes:
        return (*[1] * (len(shape) - 2), sizes["b"], shape[-1])
    return tuple(sizes.get(axis, size) for axis, size in zip(_named(shape, axes), shape, strict=True))


def _named(shape: tuple[int, ...], axes: str) -> str:
    """`axes` may name the last dimension as a dot, so that a tensor of a lower rank keeps it."""
    return axes.rstrip(".")[: len(shape) - axes.endswith(".")].ljust(len(shape), ".")


def _outline(
    name: str, arguments: dict[str, Any], unaligned: tuple[str, ...], backend: str | None, facts: Device,
    device: torch.device,
) -> Outline:  # fmt: skip
    operation = OPERATIONS[name]
    values = [arguments.get(field.name) for field in operation.fields]
    given, problem = operation.check(
        [torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, Form) else x for x in values]
    )
    problem = dataclasses.replace(problem, device=facts, unaligned=unaligned)
    now = Settings(backend=backend, avoided=current().avoided)
    return operation.outline(given, problem, now)._replace(device=device)


def has_work(outline: Outline) -> bool:
    """An optional tensor may be empty; if one that is required is, there is nothing to measure."""
    required = (outline.arguments[field.name] for field in OPERATIONS[outline.operation].fields if not field.optional)
    is_empty = any(isinstance(x, Form) and 0 in x.shape for x in required)
    return bool(outline.kernels) and outline.device.type != "meta" and not is_empty
