"""Checks for the arguments that a shim reads itself, before an operation sees them."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from topkern._core.checks import check_dense, check_range


def check_tensor(name: str, x: Any, pattern: str = "") -> None:
    """Check that the argument is a tensor with as many dimensions as `pattern` names."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    check_dense(name, x)
    if pattern and x.dim() != pattern.count(" ") + 1:
        raise ValueError(f"{name} must have shape [{pattern.replace(' ', ', ')}], got {list(x.shape)}")


def check_count(name: str, value: Any, least: int = 0) -> None:
    """Check an int. A bool is refused, since the builds of a peer differ in the order of their flags and counts."""
    if isinstance(value, bool) or not isinstance(value, (int, np.integer, torch.SymInt)):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    check_range(name, value, least)  # type: ignore[arg-type]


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
