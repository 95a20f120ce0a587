"""An operation's arguments are a NamedTuple. Its annotations give the type checks, the key of plans and the schema."""

import functools
import math
import struct
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from topkern._core.checks import FLOATS, FP32_MAX, Namer, check_device, check_dtype, check_finite, check_tensor

Scale = float | Tensor | None
"""A descale. A kernel gets a Python float that FP32 holds exactly, or a one-element tensor on its own device."""

_PLAIN: dict[type, tuple[str, str, tuple[type, ...]]] = {  # its name in a schema and in an error; what passes
    int: ("SymInt", "an int", (int, np.integer, torch.SymInt)),
    float: ("float", "a number", (float, int, np.floating, np.integer, torch.SymFloat, torch.SymInt)),
    bool: ("bool", "a bool", (bool, np.bool_)),
    str: ("str", "a str", (str,)),
    torch.dtype: ("ScalarType", "a torch.dtype", (torch.dtype,)),
}
_library = torch.library.Library("topkern", "FRAGMENT")


class Field(NamedTuple):
    name: str
    takes_tensor: bool
    plain: type | None  # the type that it takes beside tensors, or instead
    optional: bool
    is_result: bool
    is_written: bool
    varies: bool  # a float that kernels read at each call
    default: Any
    is_scale: bool  # these two are no properties, which torch 2.10 cannot always trace
    is_twofold: bool  # the schema has a tensor and a plain value for it, of which one is given


def fields_of(arguments: Any, results: Sequence[str], updates: Sequence[str], varying: Sequence[str]) -> list[Field]:
    fields = []
    for name, annotation in typing.get_type_hints(arguments).items():
        kinds = typing.get_args(annotation) or (annotation,)
        plain = next((kind for kind in kinds if kind in _PLAIN), None)
        is_scale, takes_both = Tensor in kinds and plain is float, Tensor in kinds and plain is not None
        field = Field(
            name, takes_tensor=Tensor in kinds, plain=plain, optional=type(None) in kinds or name in results,
            is_result=name in results, is_written=name in (*results, *updates), varies=is_scale or name in varying,
            default=arguments._field_defaults.get(name), is_scale=is_scale, is_twofold=takes_both or name in varying,
        )  # fmt: skip
        fields.append(field)
    return fields


def key_source(field: Field) -> str:
    """The source of an argument's terms in the key of plans, which holds all that a plan may depend on."""
    x = field.name
    terms = tensor = f"{x}.shape, {x}.stride(), {x}.dtype, {x}.device, {x}.data_ptr() & 15, {x}.is_neg()"
    if field.plain:
        terms = f"type({x}), signature.sign({x})" if field.varies else f"type({x}), {x}"
    if field.plain and field.takes_tensor:
        terms = f"({tensor}) if issubclass(type({x}), Tensor) else ({terms})"
    return f"None if {x} is None else ({terms})" if field.optional else terms


@functools.lru_cache(typed=True)
def sign(number: Any) -> Any:
    """A changing float's term in the key of plans: its sign, or the value itself if that is zero or invalid."""
    is_ordinary = isinstance(number, (float, np.floating)) and 0 < abs(float(number)) <= FP32_MAX
    return math.copysign(1, number) if is_ordinary else number


@functools.lru_cache
def round_to_fp32(value: float) -> float:
    return value * math.inf if abs(float(value)) > FP32_MAX else struct.unpack("f", struct.pack("f", value))[0]


def normalise(fields: Sequence[Field], values: Sequence[Any], name: Namer) -> list[Any]:
    """Check types and devices, and turn NumPy scalars into Python's. The first argument decides the device."""
    result = [_normalise(name(field.name), field, value) for field, value in zip(fields, values, strict=True)]
    for field, value in zip(fields, result, strict=True):
        if isinstance(value, Tensor) and not (field.is_scale and value.is_cpu):
            check_device(name(field.name), value, name(fields[0].name), result[0].device)
    return result


def _normalise(name: str, field: Field, value: Any) -> Any:
    if value is None and field.optional:
        return None
    if field.plain is not None and isinstance(value, np.ndarray) and torch.compiler.is_compiling():
        # This is how torch.compile shows a NumPy scalar.
        value = torch.as_tensor(value) if field.is_scale else value.item()
    if field.plain is None or (field.takes_tensor and isinstance(value, Tensor)):
        check_tensor(name, value)
        if field.is_scale:
            check_dtype(name, value, (*FLOATS, torch.float64))
            if value.numel() != 1:
                raise ValueError(f"{name} must have one element, got shape {list(value.shape)}")
        return value
    _, wanted, accepted = _PLAIN[field.plain]
    if not isinstance(value, accepted) or (isinstance(value, bool) and field.plain is not bool):
        raise TypeError(f"{name} must be {wanted}{' or a tensor' * field.takes_tensor}, got {type(value).__name__}")
    if isinstance(value, np.generic):
        value = value.item()
    if field.plain is float and isinstance(value, (int, float)):
        check_finite(name, value)
        value = float(value)
    return value


def register(name: str, fields: Sequence[Field], run: Callable[..., Any]) -> list[Any]:
    """Define `torch.ops.topkern.<name>`, which returns nothing and writes into tensors that it is given.

    Returns its default overload, and one that torch.compile keeps out of CUDA graphs.
    """

    def implementation(*flat: Any) -> None:
        run(*_from_schema(fields, flat), _directly=True)

    parameters = []
    for i, field in enumerate(fields):
        mark = "?" if field.optional or field.is_twofold else ""
        if field.takes_tensor or field.varies:
            parameters.append(f"Tensor{f'(a{i}!)' if field.is_written else ''}{mark} {field.name}")
        if field.plain:
            parameters.append(f"{_PLAIN[field.plain][0]}{mark} {field.name}{'_value' if field.is_twofold else ''}")
    for overload, tags in ((name, ()), (f"{name}.uncaptured", (torch.Tag.cudagraph_unsafe,))):
        _library.define(f"{overload}({', '.join(parameters)}) -> ()", tags=tags)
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
        flat += [value] if not field.is_twofold else [value, None] if isinstance(value, Tensor) else [None, value]
    return flat


def _from_schema(fields: Sequence[Field], flat: Sequence[Any]) -> list[Any]:
    rest, values = iter(flat), []
    for field in fields:
        value = next(rest)
        if field.is_twofold:
            number = next(rest)
            value = number if value is None else value if field.takes_tensor else value.item()
        values.append(value)
    return values
