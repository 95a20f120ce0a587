"""An operation's arguments are a NamedTuple. Its annotations give the type checks and the `torch.ops` schema."""

import functools
import math
import struct
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from topkern._core.checks import FLOATS, FP32_MAX, check_dense, check_dtype, check_finite

Scale = float | Tensor | None
"""A descale. A kernel gets a Python float that FP32 holds exactly, or a one-element tensor on its own device."""

_SCHEMA_TYPES = {int: "SymInt", float: "float", bool: "bool", str: "str"}
_ACCEPTED: dict[type, tuple[type, ...]] = {
    int: (int, np.integer, torch.SymInt),
    float: (float, int, np.floating, np.integer, torch.SymFloat, torch.SymInt),
    bool: (bool, np.bool_),
    str: (str,),
}
_PHRASES = {int: "an int", float: "a number", bool: "a bool", str: "a str"}
_library = torch.library.Library("topkern", "FRAGMENT")


class Field(NamedTuple):
    name: str
    takes_tensor: bool
    plain: type | None  # int, float, bool or str
    optional: bool
    is_result: bool
    is_written: bool
    varies: bool  # a float that kernels read at each call

    @property
    def is_scale(self) -> bool:
        return self.takes_tensor and self.plain is float

    @property
    def has_two_slots(self) -> bool:
        """In the schema: a tensor, then a plain value. One of them is given."""
        return self.varies or (self.takes_tensor and self.plain is not None)


def fields_of(
    arguments: type, results: Sequence[str], updates: Sequence[str] = (), varying: Sequence[str] = ()
) -> tuple[Field, ...]:
    fields = []
    for name, annotation in typing.get_type_hints(arguments).items():
        kinds = typing.get_args(annotation) or (annotation,)
        plain = next((kind for kind in kinds if kind in _SCHEMA_TYPES), None)
        optional, is_written = type(None) in kinds or name in results, name in (*results, *updates)
        varies = name in varying or (Tensor in kinds and plain is float)
        fields.append(Field(name, Tensor in kinds, plain, optional, name in results, is_written, varies))
    return tuple(fields)


@functools.lru_cache
def round_to_fp32(value: float) -> float:
    return value * math.inf if abs(float(value)) > FP32_MAX else struct.unpack("f", struct.pack("f", value))[0]


def normalise(fields: Sequence[Field], values: Sequence[Any]) -> list[Any]:
    """Check types and devices, and turn NumPy scalars into Python's. The first argument decides the device."""
    result = [_normalise(field, value) for field, value in zip(fields, values, strict=True)]
    device = result[0].device
    for field, value in zip(fields, result, strict=True):
        if isinstance(value, Tensor) and value.device != device and not (field.is_scale and value.is_cpu):
            raise ValueError(f"{field.name} must be on {device} like {fields[0].name}, got {value.device}")
    return result


def _normalise(field: Field, value: Any) -> Any:
    if value is None and field.optional:
        return None
    if field.plain is not None and isinstance(value, np.ndarray) and torch.compiler.is_compiling():
        # This is how torch.compile shows a NumPy scalar.
        value = torch.as_tensor(value) if field.is_scale else value.item()
    if field.takes_tensor and isinstance(value, Tensor):
        check_dense(field.name, value)
        if field.is_scale:
            check_dtype(field.name, value, (*FLOATS, torch.float64))
            if value.numel() != 1:
                raise ValueError(f"{field.name} must have one element, got shape {list(value.shape)}")
        return value
    if field.plain is None or not _is_a(field.plain, value):
        wanted = ([_PHRASES[field.plain]] if field.plain else []) + (["a tensor"] if field.takes_tensor else [])
        raise TypeError(f"{field.name} must be {' or '.join(wanted)}, got {type(value).__name__}")
    if isinstance(value, np.generic):
        value = value.item()
    if field.plain is float and isinstance(value, (int, float)):
        check_finite(field.name, value)
        value = float(value)
    return value


def _is_a(kind: type, value: Any) -> bool:
    return isinstance(value, _ACCEPTED[kind]) and (kind is bool or not isinstance(value, bool))


def register(name: str, fields: Sequence[Field], run: Callable[[list[Any]], Any]) -> list[Any]:
    """Define `torch.ops.topkern.<name>`, which returns nothing and writes into tensors that it is given.

    Returns its default overload, and one that torch.compile keeps out of CUDA graphs.
    """

    def implementation(*flat: Any) -> None:
        run(_from_schema(fields, flat))

    slots = []
    for i, field in enumerate(fields):
        mark = "?" if field.optional or field.has_two_slots else ""
        if field.takes_tensor or field.varies:
            slots.append(f"Tensor{f'(a{i}!)' if field.is_written else ''}{mark} {field.name}")
        if field.plain:
            slots.append(f"{_SCHEMA_TYPES[field.plain]}{mark} {field.name}{'_value' if field.has_two_slots else ''}")
    for overload, tags in ((name, ()), (f"{name}.uncaptured", (torch.Tag.cudagraph_unsafe,))):
        _library.define(f"{overload}({', '.join(slots)}) -> ()", tags=tags)
        _library.impl(overload, implementation, "CompositeExplicitAutograd")
        torch.library.register_fake(f"topkern::{overload}", lambda *flat: None, lib=_library)
    packet = getattr(torch.ops.topkern, name)
    return [packet.default, packet.uncaptured]


def to_schema(fields: Sequence[Field], values: Sequence[Any]) -> list[Any]:
    flat: list[Any] = []
    for field, value in zip(fields, values, strict=True):
        if field.varies and torch.compiler.is_dynamo_compiling() and isinstance(value, float):
            # As a float, a number that changes would be traced anew for each of its values.
            is_constant = torch.fx.experimental.symbolic_shapes.has_static_value(value)
            value = value if is_constant else torch.ones((), dtype=torch.float64, device="cpu") * value
        flat += [value] if not field.has_two_slots else [value, None] if isinstance(value, Tensor) else [None, value]
    return flat


def _from_schema(fields: Sequence[Field], flat: Sequence[Any]) -> list[Any]:
    rest, values = iter(flat), []
    for field in fields:
        value = next(rest)
        if field.has_two_slots:
            number = next(rest)
            value = number if value is None else value if field.takes_tensor else value.item()
        values.append(value)
    return values
