"""Other libraries' kernels, for timing beside ours. Their code comes from a bundle: see benchmarks/build_peers.py.

An adapter is `cudnn.py` here, or a module of benchmarks/peer_adapters that the bundle holds a copy of. It has:

    NAME                                    as the table shows it
    FILES                                   what it needs in the bundle
    BUILD                                   names what it loads, if that clashes with others: a process holds only one
    prepare(case, inputs, bundle) -> Rival  does, untimed, whatever an engine does once a step: padding, schedules
"""

import importlib
import sys
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from topkern._core.device import Device

BUILT_IN = "cudnn"  # needs no bundle
ADAPTERS = "adapters"  # the bundle's folder that holds the package peer_adapters
# The first pattern that matches a case's name gives its adapter.
PEERS = {
    "SP?-fp8*": "q8kv8",
    "SP[36]-*": "vllm",
    "SP?-*": "flash_mla",
    "DD?-*": "flash_mla",
    "SD?-*": "flash_mla",
    "M[ABCS]-*": "sglang_moe",
    "IX?-*": "deep_gemm",
    "Q?-*": "cudnn",
    "KS?-*": "cudnn",
}


class Rival(NamedTuple):
    call: Callable[[], Any]  # what is timed
    verify: Callable[[Any], float]  # the call's result -> its error; raises WrongResult
    name: str | None = None  # in place of the adapter's NAME, if it chose among several


def adapter(name: str, bundle: Path | None) -> ModuleType:
    if bundle is not None and (folder := str(bundle.absolute() / ADAPTERS)) not in sys.path:
        sys.path.append(folder)
    return importlib.import_module("topkern._measure.cudnn" if name == BUILT_IN else f"peer_adapters.{name}")


def peer_for(case: str, device: Device, has_bundle: bool) -> str | None:
    """The adapter to time beside `case`, if it can run."""
    name = next((name for pattern, name in PEERS.items() if fnmatchcase(case, pattern)), None)
    if name is None or device.capability < 80 or not (has_bundle or name == BUILT_IN):
        return None
    return name


def check_bundle(bundle: Path, device: Device, cases: list[str]) -> None:
    """Refuse, before anything is timed, a bundle that lacks what the cases need or that cannot run."""
    hint = "python benchmarks/build_peers.py builds one"
    if not bundle.is_dir():
        raise ValueError(f"--peers must be a folder that holds the peers' bundle, got {str(bundle)!r}; {hint}")
    if device.arch != "sm90":
        raise ValueError(f"--peers needs a Hopper GPU (sm90), and this is {device.arch}")
    if not (bundle / ADAPTERS).is_dir():
        raise ValueError(f"the bundle {bundle} lacks its adapters; python benchmarks/build_peers.py {bundle} adds them")
    names = filter(None, (peer_for(case, device, True) for case in cases))
    needed = {file for name in names for file in adapter(name, bundle).FILES}
    if missing := sorted(file for file in needed if not (bundle / file).is_file()):
        raise ValueError(f"the bundle {bundle} lacks {', '.join(missing)}; {hint}")
