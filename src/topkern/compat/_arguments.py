"""Checks for the arguments that a shim reads itself, before an operation sees them."""

from typing import Any

import numpy as np

from topkern._core.checks import check_tensor


def check_rank(name: str, x: Any, pattern: str) -> None:
    """Check that the argument is a tensor with as many dimensions as `pattern` names."""
    check_tensor(name, x)
    if x.ndim != pattern.count(" ") + 1:
        raise ValueError(f"{name} must have shape [{pattern.replace(' ', ', ')}], got {list(x.shape)}")


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (int, np.bool_)):
        raise TypeError(f"{name} must be a bool, got {type(value).__name__}")
    return bool(value)
