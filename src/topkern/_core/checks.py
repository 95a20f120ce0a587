"""Argument checks. Each message names the argument, what came and what is wanted."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
INDICES = (torch.int32, torch.int64)
INT32_MAX = 2**31 - 1
FP32_MAX = 3.4028234663852886e38

Names = Mapping[str, str] | None  # what a shim's caller knows an operation's arguments as
Namer = Callable[[str], str]  # gives the caller's name for an argument


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_dtype(name: str, x: Tensor | torch.dtype, allowed: Sequence[torch.dtype], why: str = "") -> None:
    if (given := x.dtype if isinstance(x, Tensor) else x) not in allowed:
        wanted = " or ".join([dtype_name(dtype) for dtype in allowed])
        raise TypeError(f"{name} must be {wanted}{' ' + why if why else ''}, got {dtype_name(given)}")


def check_tensor(name: str, x: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.layout is not torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got {'a nested one' if x.is_nested else x.layout}")


def check_device(name: str, x: Tensor, source: str, device: torch.device) -> None:
    if x.device != device:
        raise ValueError(f"{name} must be on {device} like {source}, got {x.device}")


class Shapes:
    """Binds named dimensions across the arguments of one call: `shapes.check("q", q, "t h d", FLOATS)`."""

    def __init__(self, names: Names = None) -> None:
        self.names = names or {}
        self.sizes: dict[str, int] = {}
        self.sources: dict[str, str] = {}

    def __getitem__(self, dimension: str) -> int:
        return self.sizes[dimension]

    def name(self, argument: str) -> str:
        return self.names.get(argument, argument)

    def bind(self, dimension: str, size: int, source: str) -> None:
        self.sizes[dimension], self.sources[dimension] = size, source

    def check(self, name: str, x: Tensor | None, pattern: str, dtypes: Sequence[torch.dtype]) -> None:
        """`pattern` holds names and literal sizes. An argument that was left out passes."""
        if x is None:
            return
        name, dimensions = self.name(name), pattern.split()
        check_dtype(name, x, dtypes)
        if x.dim() != len(dimensions):
            raise _wrong_shape(name, x, dimensions, "")
        for dimension, size in zip(dimensions, x.shape, strict=True):
            if dimension.isdigit():
                if size != int(dimension):
                    raise _wrong_shape(name, x, dimensions, "")
            elif dimension not in self.sizes:
                self.bind(dimension, size, name)
            elif size != self.sizes[dimension]:
                note = f" with {dimension} = {self.sizes[dimension]} as in {self.sources[dimension]}"
                raise _wrong_shape(name, x, dimensions, note)


def _wrong_shape(name: str, x: Tensor, dimensions: list[str], note: str) -> ValueError:
    return ValueError(f"{name} must have shape [{', '.join(dimensions)}]{note}, got {list(x.shape)}")


def check_range(name: str, value: int, low: int, high: int = INT32_MAX) -> None:
    if value < low:
        raise ValueError(f"{name} must be at least {low}, got {value}")
    if value > high:
        raise ValueError(f"{name} must be at most {high}, got {value}")


def check_int(name: str, value: Any, low: int = 0, high: int = INT32_MAX) -> int:
    """For a count that no operation checks. A bool is refused, since it is usually a flag in the wrong place."""
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral, torch.SymInt)):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    check_range(name, value, low, high)  # type: ignore[arg-type]
    return value if isinstance(value, torch.SymInt) else int(value)  # type: ignore[return-value]


def check_finite(name: str, value: float) -> None:
    if not -FP32_MAX <= value <= FP32_MAX:
        raise ValueError(f"{name} must be finite in FP32, got {value}")
