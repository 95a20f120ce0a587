"""Checks that speak of arguments by FlashInfer's names."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from topkern._core.checks import FLOATS, FP8, Shapes, check_device, check_finite, check_tensor
from topkern._core.dispatch import UnsupportedError
from topkern._core.memo import Memo

T = TypeVar("T")


def once_a_signature(check: Callable[..., T]) -> Callable[..., T]:
    """For checks that read only plain values and their tensors' shapes, dtypes and devices, and return no tensor.

    Repeating them would cost the host as long as a decode step's kernels run.
    """
    passed = Memo[T]()

    @functools.wraps(check)
    def remembering(*args: Any) -> T:
        if torch.compiler.is_compiling():
            return check(*args)
        parts: list[Any] = []
        for x in args:
            kind = type(x)
            is_tensor = x is not None and kind is not int and isinstance(x, Tensor)  # isinstance is slow to refuse
            parts += (x.shape, x.dtype, x.device, x.layout) if is_tensor else (kind, x)
        try:
            return passed[tuple(parts)]
        except (KeyError, TypeError):  # the second is an unhashable argument
            pass
        result = check(*args)
        with contextlib.suppress(TypeError):
            passed[tuple(parts)] = result
        return result

    return remembering


class Tensors(Shapes):
    """The tensors of one call, which share the device and the token count of `hidden_states`."""

    def __init__(self, hidden_states: Tensor) -> None:
        super().__init__()
        check_tensor("hidden_states", hidden_states)
        self.device = hidden_states.device
        self.check("hidden_states", hidden_states, "tokens hidden", (FP8, *FLOATS))

    def require(self, name: str, x: Any, pattern: str, dtypes: Sequence[torch.dtype]) -> None:
        check_tensor(name, x)
        check_device(name, x, "hidden_states", self.device)
        self.check(name, x, pattern, dtypes)

    def optional(self, name: str, x: Any, pattern: str, dtypes: Sequence[torch.dtype]) -> None:
        if present(x) is not None:
            self.require(name, x, pattern, dtypes)


def present(x: Any) -> Any:
    """FlashInfer writes "none" as an empty tensor too."""
    return None if x is None or (isinstance(x, Tensor) and x.numel() == 0) else x


def number_of(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, np.number, torch.SymFloat)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    check_finite(name, float(value))
    return float(value)


def refuse(name: str, value: Any, served: str) -> UnsupportedError:
    shown = "a tensor" if isinstance(value, Tensor) else repr(value)
    return UnsupportedError(f"{name} must be {served}, as topkern serves no other; got {shown}")
