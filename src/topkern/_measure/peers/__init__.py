"""Other libraries' kernels, for timing beside ours. Their code comes from a bundle: see benchmarks/build_peers.py.

An adapter is a module of this package with:

    NAME                                    as the table shows it
    FILES                                   what it needs in the bundle
    BUILD                                   names what it loads, if that clashes with others: a process holds only one
    prepare(case, inputs, bundle) -> Rival  does, untimed, whatever an engine does once a step: padding, schedules
"""

import importlib
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType

from topkern._core.device import Device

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


def adapter(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def peer_for(case: str, device: Device, has_bundle: bool) -> str | None:
    """The adapter to time beside `case`, if it can run."""
    name = next((name for pattern, name in PEERS.items() if fnmatchcase(case, pattern)), None)
    if name is None or device.capability < 80 or (adapter(name).FILES and not has_bundle):
        return None
    return name


def check_bundle(bundle: Path, device: Device, cases: list[str]) -> None:
    """Refuse, before anything is timed, a bundle that lacks what the cases need or that cannot run."""
    hint = "python benchmarks/build_peers.py builds one"
    if not bundle.is_dir():
        raise ValueError(f"--peers must be a folder that holds the peers' bundle, got {str(bundle)!r}; {hint}")
    if device.arch != "sm90":
        raise ValueError(f"--peers needs a Hopper GPU (sm90), and this is {device.arch}")
    needed = {file for case in cases if (name := peer_for(case, device, True)) for file in adapter(name).FILES}
    if missing := sorted(file for file in needed if not (bundle / file).is_file()):
        raise ValueError(f"the bundle {bundle} lacks {', '.join(missing)}; {hint}")
