"""Saving, comparing and replacing the values of a case's tensors, whatever their strides and dtypes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from topkern._core.operation import Call
from topkern._testing.case import Inputs


def tensors_in(result: Any) -> list[Tensor]:
    if isinstance(result, (tuple, list)):
        return [x for part in result for x in tensors_in(part)]
    return [result] if isinstance(result, Tensor) else []


def bits(x: Tensor) -> Tensor:
    """A copy of the elements as bytes, in which a NaN equals itself."""
    return x.clone(memory_format=torch.contiguous_format).view(-1).as_strided((x.numel(),), (1,)).view(torch.uint8)


def memory(x: Tensor) -> Tensor:
    """The whole storage behind `x`, as bytes: the gaps between its elements too."""
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())


def poison(result: Any) -> None:
    """Fill with NaN, or with a number that no index has, so that an element that is not written shows."""
    for x in tensors_in(result):
        x.fill_(torch.nan if x.is_floating_point() else torch.iinfo(x.dtype).max)


def poison_results(call: Call, proceed: Callable[[Call], Any]) -> Any:
    """An interceptor that poisons a call's results before its kernel runs."""
    names = tuple(call.problem.outputs())
    return proceed(call._replace(before=(*call.before, lambda args: poison([getattr(args, name) for name in names]))))


def refill(inputs: Inputs, other: Inputs, device: torch.device) -> None:
    """Copy the values of `other` into the tensors of `inputs`. Numbers and host scales stay: a graph holds those."""
    for name, x in inputs.items():
        if isinstance(x, Tensor) and x.device.type == device.type:
            if _layout(x) != _layout(other[name]):
                raise ValueError(f"the case lays {name} out differently for another seed")
            memory(x).copy_(memory(other[name]))


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype, x.storage_offset(), x.untyped_storage().nbytes()
