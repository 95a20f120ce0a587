"""A call without its data, from which the tuner and `warmup` make calls of other sizes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from topkern._core.dispatch import Kernel, why_not
from topkern._core.operation import OPERATIONS, Call
from topkern._core.settings import Settings

TOKENS = "*batch width"  # axes: all the leading dimensions together count the tokens


class TensorSpec(NamedTuple):
    """All that a compiled kernel can know of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...]
    offset: int = 0  # elements past a boundary of 16 bytes

    @classmethod
    def of(cls, x: Tensor) -> "TensorSpec":
        return cls(tuple(x.shape), x.dtype, x.stride(), x.data_ptr() % 16 // x.element_size())

    def resized(self, shape: Sequence[int]) -> "TensorSpec":
        """Laid out alike: what was packed stays packed, and padding stays."""
        steps, covered, new_covered = list(self.strides), 1, 1
        for i in sorted(range(len(steps)), key=lambda i: (self.strides[i], self.shape[i] > 1, -i)):
            if (step := self.strides[i]) > 0:
                steps[i] = new_covered if step == covered else max(step, new_covered)
                covered, new_covered = step * max(self.shape[i], 1), steps[i] * max(shape[i], 1)
        return self._replace(shape=tuple(shape), strides=tuple(steps))

    def empty(self, device: torch.device | str = "meta") -> Tensor:
        last = sum(max(n - 1, 0) * step for n, step in zip(self.shape, self.strides, strict=True))
        memory = torch.empty(self.offset + last + 1, dtype=self.dtype, device=device)
        return memory.as_strided(self.shape, self.strides, self.offset)


def axis_names(axes: str, rank: int) -> list[str]:
    """A name for each dimension. `axes` names the first ones, and after "..." the last; those come first if short."""
    first, _, last = (part.split() for part in axes.partition("..."))
    room = rank - len(last)
    return [*first[:room], *["_"] * (room - len(first)), *last]


def batch_in(shape: Sequence[int], axes: str) -> int:
    if axes == TOKENS:
        return math.prod(shape[:-1])
    return dict(zip(axis_names(axes, len(shape)), shape, strict=True)).get("batch", 1)


def shape_at(shape: Sequence[int], axes: str, sizes: Mapping[str, int]) -> tuple[int, ...]:
    """`shape`, with `sizes` in place of the dimensions that they name."""
    if axes == TOKENS:
        is_resized = "batch" in sizes and len(shape) > 1
        return (*[1] * (len(shape) - 2), sizes["batch"], shape[-1]) if is_resized else tuple(shape)
    return tuple(sizes.get(name, size) for name, size in zip(axis_names(axes, len(shape)), shape, strict=True))


class Outline(NamedTuple):
    """A call without its tensors' data. It pickles."""

    operation: str
    given: dict[str, Any]  # every argument by name: a TensorSpec, a plain value or None
    problem: Any
    kernels: tuple[Kernel, ...]  # those that take it, best first
    settings: Settings
    device: torch.device

    @classmethod
    def of(cls, call: Call) -> "Outline":
        device, now = call.args[0].device, call.settings._replace(interceptors=(), device=call.problem.device)
        given = {
            # A kernel gets a descale on the host as a number.
            name: x if not isinstance(x, Tensor) else TensorSpec.of(x) if x.device == device else 1.0
            for name, x in call.args._asdict().items()
        }
        takers = tuple(kernel for kernel in call.operation.kernels if not why_not(kernel, call.problem, now))
        return cls(call.operation.name, given, call.problem, takers, now, device)

    @property
    def arguments(self) -> dict[str, Any]:
        """The inputs. A descale is a number here, since a tensor takes the same tactic."""
        inputs = [(field, self.given[field.name]) for field in OPERATIONS[self.operation].fields if not field.is_result]
        return {field.name: 1.0 if field.is_scale and isinstance(x, TensorSpec) else x for field, x in inputs}

    @property
    def has_work(self) -> bool:
        """An optional tensor may be empty; if one that is required is, there is nothing to measure."""
        required = (self.given[field.name] for field in OPERATIONS[self.operation].fields if not field.optional)
        is_empty = any(isinstance(x, TensorSpec) and 0 in x.shape for x in required)
        return bool(self.kernels) and self.device.type != "meta" and not is_empty

    def call_at(self, axes: Mapping[str, str], sizes: Mapping[str, int]) -> Call:
        """The same call on meta tensors, with `sizes` for the dimensions that `axes` names."""
        operation = OPERATIONS[self.operation]
        made = {
            name: x.resized(shape_at(x.shape, axes.get(name, ""), sizes)).empty() if isinstance(x, TensorSpec) else x
            for name, x in self.given.items()
        } | dict.fromkeys(operation.results)
        for name, (shape, _) in operation.check(list(made.values()))[1].outputs().items():
            if supplied := self.given[name]:
                made[name] = supplied.resized(shape).empty() if len(shape) == len(supplied.shape) else None
        return operation.resolve(list(made.values()), self.settings)
