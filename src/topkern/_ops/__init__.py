"""One folder for each family of operations."""

import importlib
from pathlib import Path

from topkern._testing.case import Case


def _collect(kind: str, *args: bool) -> list[Case]:
    families = sorted(path.parent.name for path in Path(__file__).parent.glob("*/cases.py"))
    modules = (importlib.import_module(f"{__name__}.{family}.cases") for family in families)
    return [case for module in modules if hasattr(module, kind) for case in getattr(module, kind)(*args)]


def checks() -> list[Case]:
    return _collect("checks")


def benchmarks(full: bool) -> list[Case]:
    return _collect("benchmarks", full)


def compiled() -> list[Case]:
    return _collect("compiled")
