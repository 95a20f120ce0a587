"""Launching a Triton or Gluon kernel again and again at little cost to the host."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

from topkern._core.device import Device
from topkern._core.settings import scoped
from topkern._core.unstable import direct_launcher


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def previous_power_of_2(n: int) -> int:
    return 1 << max(n.bit_length() - 1, 0)


def dependent(device: Device) -> dict[str, bool]:
    """Options that let a kernel start early where that is possible. It must then call `wait_for_producer`."""
    return {"launch_pdl": True} if device.dependent_launch else {}


class _Constant(str):
    """A dataclass as a kernel's constant. While a compile hook is set, as in vLLM, Triton writes constants as JSON."""

    def __new__(cls, facts: Any) -> "_Constant":
        self = super().__new__(cls, repr(facts))
        vars(self).update(getattr(facts, "__dict__", {}), _facts=facts)  # a field may have the name of a str method
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._facts, name)


class Launch:
    """A kernel with its grid, its trailing arguments and its options bound, all by keyword.

    Calls pass the leading arguments: tensors and floats. Their dtypes and alignment must not change from call to
    call, which a plan's signature ensures. So after the first call Triton's own look-up is skipped.
    """

    def __init__(self, kernel: Any, grid: Sequence[int], /, **fixed: Any) -> None:
        self.kernel, self.grid, self.fixed = kernel, (*grid, 1, 1)[:3], fixed
        self.call: Callable[..., None] = self._through_triton

    __call__: Any = property(operator.attrgetter("call"))  # spares each launch a Python frame

    def _through_triton(self, *leading: Any) -> None:
        if 0 in self.grid:
            return
        options: dict[str, Any] = {"enable_fp_fusion": True}  # Triton 3.10 fuses multiplies and adds only if asked
        options |= {name: _Constant(x) if dataclasses.is_dataclass(x) else x for name, x in self.fixed.items()}
        if scoped().compile_only:
            if (compiled := self.kernel.run(*leading, grid=self.grid, warmup=True, **options)) is not None:
                compiled[self.grid]  # builds the launcher and loads the code, or raises if it does not fit
        elif (compiled := self.kernel[self.grid](*leading, **options)) is not None:  # None from the interpreter
            trailing = tuple(self.fixed[name] for name in self.kernel.arg_names[len(leading) :])
            self.call = direct_launcher(compiled, self.grid, trailing)
