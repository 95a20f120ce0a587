"""Checks for the arguments that a shim reads itself, before an operation sees them."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from topkern._core.checks import check_dense


def check_tensor(name: str, x: Any, pattern: str = "") -> None:
    """Check that the argument is a tensor with as many dimensions as `pattern` names."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    check_dense(name, x)
    if pattern and x.dim() != pattern.count(" ") + 1:
        raise ValueError(f"{name} must have shape [{pattern.replace(' ', ', ')}], got {list(x.shape)}")


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (int, np.bool_)):
        raise TypeError(f"{name} must be a bool, got {type(value).__name__}")
    return bool(value)


def under_names(names: dict[str, str], function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Call one of our operations, and put the peer's argument names into its errors."""
    try:
        return function(*args, **options)
    except (TypeError, ValueError) as error:
        error.args = (re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error)),)
        raise
