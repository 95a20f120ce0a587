"""Replacing an engine's functions: all of them, or none."""

import functools
import importlib
import importlib.metadata
import inspect
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

logger = logging.getLogger("topkern.engines")


class Redirect(NamedTuple):
    module: str
    replacement: Callable[..., Any]  # has the name and the signature of the engine's function
    placeholder: str | None = None  # the name of a function that stands here when the engine's kernels are not built

    @property
    def name(self) -> str:
        return self.replacement.__name__

    def is_placeholder(self, function: Any) -> bool:
        return getattr(function, "__name__", "") == self.placeholder


def take_over(engine: str, routes: Sequence[Redirect]) -> bool:
    """Whether it did. Both outcomes are warnings, since an engine may drop other libraries' lesser records."""
    try:
        version, originals = importlib.metadata.version(engine), _originals(routes)
    except Exception as reason:  # importing an engine's module can fail in any way
        logger.warning("topkern changed nothing in %s: %s", engine, reason)
        return False
    pending = [
        (route, x) for route, x in zip(routes, originals, strict=True) if inspect.unwrap(x) is not route.replacement
    ]
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == engine]
    for route, original in pending:
        replacement = _announcing(route)
        # Modules that are already loaded hold the function by name. A placeholder stands for many, so its name decides.
        for module in modules:
            for name, value in list(getattr(module, "__dict__", {}).items()):
                if value is original and (name == route.name or not route.is_placeholder(original)):
                    setattr(module, name, replacement)
    if pending:
        names = ", ".join(f"{route.module}.{route.name}" for route, _ in pending)
        logger.warning("topkern took over in %s %s: %s", engine, version, names)
    return True


def _announcing(route: Redirect) -> Callable[..., Any]:
    """The engine chooses its own back ends, so only a call shows that a replacement is in use."""
    is_first = True

    @functools.wraps(route.replacement)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_first
        if not torch.compiler.is_compiling() and is_first:
            is_first = False
            logger.warning("topkern got its first call of %s.%s", route.module, route.name)
        return route.replacement(*args, **kwargs)

    return call


def _originals(routes: Sequence[Redirect]) -> list[Any]:
    originals = [getattr(importlib.import_module(route.module), route.name) for route in routes]
    for route, original in zip(routes, originals, strict=True):
        wanted, found = plain_signature(route.replacement), plain_signature(original)
        if found != wanted and not route.is_placeholder(original):
            raise ValueError(f"{route.module}.{route.name} must take {wanted}, but takes {found}")
    return originals


def plain_signature(function: Callable[..., Any]) -> str:
    """Names, order and defaults."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))
