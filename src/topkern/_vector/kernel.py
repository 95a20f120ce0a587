"""A kernel's parameters, and the words in which a call hands them over.

A call is a row of 64-bit words: the number of threads, the scratch's address, the address of each tensor that is
passed at each call, each `Float`, and then all that is fixed: sizes and strides, `Int`s, and the places of
`Scratch`es.
"""

import inspect
import itertools
import sys
import typing
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from topkern._core.checks import INDICES
from topkern._storage.sources import sources_of
from topkern._vector.arrays import Array, Floats, Indices, Rows
from topkern._vector.floats import STORAGE
from topkern._vector.scratch import Scratch
from topkern._vector.threads import thread
from topkern._vector.values import Float, Int, Pointer, Value

_ROLES = Array, Rows, Indices, Floats, Float, Int, Pointer

Variant = tuple[Any, ...]
"""All that is compiled in, for each parameter in order."""


class Form(NamedTuple):
    """What is compiled in of a tensor."""

    dtype: torch.dtype
    rank: int
    is_dense: bool


class CpuFunction:
    """A decorator. The body is traced anew for each variant."""

    def __init__(self, body: Callable[..., None]) -> None:
        self.body, self.name = body, body.__name__
        # Read now, while the files are those that were imported.
        self.sources = sources_of(sys.modules[body.__module__]) + inspect.getsource(body)
        self.roles: dict[str, Any] = {}
        self.passed: list[str] = []
        for name, parameter in inspect.signature(body).parameters.items():
            kinds = typing.get_args(parameter.annotation) or (parameter.annotation,)
            self.roles[name] = next((kind for kind in kinds if kind in _ROLES), None)
            if parameter.kind is not parameter.KEYWORD_ONLY:
                self.passed.append(name)

    def variant(self, arguments: dict[str, Any]) -> Variant:
        return tuple(_compiled_in(role, arguments[name]) for name, role in self.roles.items())

    def fixed_words(self, arguments: dict[str, Any], places: Iterator[tuple[int, int]]) -> Iterator[int]:
        for name, role in self.roles.items():
            x = arguments[name]
            if role is Floats:
                yield from _words_of_floats(x)
            elif x is None:
                continue
            elif role in (Array, Rows):
                yield from (*x.shape, *x.stride())
            elif role is Indices:
                yield from (*x.shape, *(stride * x.element_size() for stride in x.stride()), x.element_size())
            elif role is Int:
                yield x
            elif role is Pointer:
                yield from next(places)

    def trace(self, variant: Variant, words: Pointer) -> None:
        fixed = (words[i] for i in itertools.count(2 + len(self.passed)))
        order, arguments = sorted(self.passed, key=lambda name: self.roles[name] is Float), {}
        for (name, role), form in zip(self.roles.items(), variant, strict=True):
            if role is None or form is None:
                arguments[name] = form
            elif role is Float:
                arguments[name] = words.view("f64")[2 + order.index(name)].to("f32")
            elif role is Int:
                arguments[name] = next(fixed)
            elif role is Pointer:
                arguments[name] = Pointer.at(words[1] + next(fixed) + next(fixed) * thread()[0], form)
            else:
                arguments[name] = _array(role, form, words[2 + order.index(name)], fixed)
        self.body(**arguments)


def _words_of_floats(x: Tensor | None) -> list[int]:
    shape, strides = ([], []) if x is None else (list(x.shape), [step * x.element_size() for step in x.stride()])
    missing = [0] * (Floats.RANK - len(shape))
    return [*shape, *missing, *strides, *missing, -1 if x is None else Floats.DTYPES.index(x.dtype)]


def _compiled_in(role: Any, x: Any) -> Any:
    if role is Floats:
        return Form(torch.uint8, Floats.RANK, False)
    if role is None or x is None:
        return x
    if role in (Float, Int):
        return True
    if role is Pointer:
        assert isinstance(x, Scratch)
        return x.kind
    assert isinstance(x, Tensor) and (role is not Indices or x.dtype in INDICES)
    is_dense = role is Rows and (x.stride(-1) == 1 or x.shape[-1] <= 1)
    return Form(torch.uint8 if role is Indices else x.dtype, x.dim(), is_dense)


def _array(role: Any, form: Form, address: Value, fixed: Iterator[Value]) -> Array | Indices | Floats:
    shape, strides = ([next(fixed) for _ in range(form.rank)] for _ in range(2))
    facts = Pointer.at(address, STORAGE[form.dtype]), form.dtype, shape
    if role in (Indices, Floats):
        return role(Array(*facts, strides), next(fixed))
    return role(*facts, [*strides[:-1], 1] if form.is_dense else strides)
