"""Telling which kernel a call would get, without running it."""

import inspect
from collections.abc import Callable
from typing import Any

from topkern._core.dispatch import Explanation
from topkern._core.operation import Call
from topkern._core.settings import override, scoped


def calls_of(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Call]:
    """The operations that `fn(*args, **kwargs)` calls. Their arguments are checked, and none of them runs."""
    calls: list[Call] = []

    def note(call: Call, proceed: Any) -> Any:
        calls.append(call._replace(settings=call.settings._replace(compile_only=False)))
        return call.skip()

    with override(interceptors=(note, *scoped().interceptors), compile_only=True):  # it comes after the others
        fn(*args, **kwargs)
    return calls


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Check the arguments of `fn(*args, **kwargs)` and report the kernel that it would get. No kernel runs.

    For a function that calls several operations, the first is reported.
    """
    is_ours = inspect.isfunction(fn) and fn.__module__.startswith(("topkern._ops.", "topkern.compat."))
    if not (is_ours and (calls := calls_of(fn, *args, **kwargs))):
        raise TypeError(f"fn must be one of topkern's operations, got {fn!r}")
    return calls[0].explain()
