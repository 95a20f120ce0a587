"""Choices that hold for a block of code in one thread, or for the process through the environment."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from topkern._core.backends import BACKENDS, KERNEL_NAMES
from topkern._core.device import Device
from topkern._core.unstable import environment


class Settings(NamedTuple):
    backend: str | None = None
    batch_invariant: bool = False
    debug: bool = False
    avoided: frozenset[str] = frozenset()  # kernels and back ends that dispatch passes over
    kernel: str | None = None  # forced, whatever its back end
    tactic: Any = None  # forced
    device: Device | None = None  # dispatch and compile as if for this one
    compile_only: bool = False  # kernels are compiled and loaded, and nothing runs
    ignores_environment: bool = False
    interceptors: tuple[Any, ...] = ()


_scoped: ContextVar[Settings] = ContextVar("topkern_settings", default=Settings())  # noqa: B039
scoped = _scoped.get  # the settings without those of the environment
_BACKEND, _INVARIANT, _DEBUG, _AVOID = (
    os.environ.encodekey(f"TOPKERN_{name}") for name in ("BACKEND", "BATCH_INVARIANT", "DEBUG", "AVOID")
)


def fingerprint() -> tuple[Any, ...]:
    """Cheap hashable values that differ whenever `current()` does."""
    read = environment.get
    return scoped(), read(_BACKEND), read(_INVARIANT), read(_DEBUG), read(_AVOID)


def forced_backend() -> str | None:
    return scoped().backend or os.environ.get("TOPKERN_BACKEND") or None


def current() -> Settings:
    own = scoped()
    if own.ignores_environment:
        return own
    if (backend := forced_backend()) is not None:
        _check_backend("TOPKERN_BACKEND", backend)
    return own._replace(
        backend=backend,
        batch_invariant=own.batch_invariant or _flag("TOPKERN_BATCH_INVARIANT"),
        debug=own.debug or _flag("TOPKERN_DEBUG"),
        avoided=own.avoided | _avoided(),
    )


@contextlib.contextmanager
def override(**changes: Any) -> Iterator[None]:
    token = _scoped.set(_scoped.get()._replace(**changes))
    try:
        yield
    finally:
        _scoped.reset(token)


def use_backend(backend: str) -> contextlib.AbstractContextManager[None]:
    """Run this thread's calls on "torch", "cpu", "triton" or "gluon" kernels only.

    A call that the back end cannot take raises `UnsupportedError`; nothing falls back.
    """
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a str, got {type(backend).__name__}")
    _check_backend("backend", backend)
    return override(backend=backend)


def batch_invariant() -> contextlib.AbstractContextManager[None]:
    """Make a request's bits independent of what shares its batch, for this thread's calls."""
    return override(batch_invariant=True)


def _check_backend(name: str, backend: str) -> None:
    if backend not in BACKENDS:
        best, *others = map(repr, BACKENDS)
        raise ValueError(f"{name} must be {', '.join(reversed(others))} or {best}, got {backend!r}")


def _avoided() -> frozenset[str]:
    names = frozenset(os.environ.get("TOPKERN_AVOID", "").replace(",", " ").split())
    if unknown := names - KERNEL_NAMES - BACKENDS.keys():
        known = ", ".join([*BACKENDS, *sorted(KERNEL_NAMES)])
        raise ValueError(f"TOPKERN_AVOID must be names of back ends or kernels ({known}), got {min(unknown)!r}")
    return names


def _flag(name: str) -> bool:
    text = os.environ.get(name, "").lower()
    if text not in ("", "0", "false", "1", "true"):
        raise ValueError(f"{name} must be 0 or 1, got {os.environ[name]!r}")
    return text in ("1", "true")
