"""Keeping the caller's PyTorch state from a kernel: autograd, autocast, matmul precision and the current device."""

import contextlib
import threading
from typing import Any

import torch

from topkern._core import unstable
from topkern._core.backends import Backend
from topkern._core.plan import Run

_MATMULS: tuple[Any, ...] = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


class _FullPrecision:
    """FP32 products in FP32. The flags are the process's, so the first thread in sets them and the last restores."""

    def __init__(self) -> None:
        self.lock, self.users, self.undo = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            self.users += 1
            given = [(flags, flags.fp32_precision) for flags in _MATMULS]
            if any(precision not in ("none", "ieee") for _, precision in given):
                self.undo.callback(_restore, given)
                # PyTorch has an older flag too, and raises wherever the two disagree.
                with contextlib.suppress(RuntimeError):
                    self.undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                    torch.set_float32_matmul_precision("highest")
                for flags in _MATMULS:
                    flags.fp32_precision = "ieee"

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                self.undo.close()


def _restore(given: list[tuple[Any, str]]) -> None:
    for flags, precision in given:
        flags.fp32_precision = "none"  # a flag that followed `torch.backends.fp32_precision` goes on following it
        if flags.fp32_precision != precision:
            flags.fp32_precision = precision


full_precision = _FullPrecision()


def shielded(run: Run, backend: Backend, device: torch.device) -> Run:
    def run_plainly(args: Any) -> None:
        with torch.inference_mode(), unstable.without_autocast(), full_precision:
            run(args)

    def run_on_device(args: Any) -> None:
        if torch.cuda.current_device() == device.index:
            return run(args)
        with torch.cuda.device(device):
            return run(args)

    if not backend.is_compiled:
        return run_plainly
    return run_on_device if device.type == "cuda" and torch.cuda.device_count() > 1 else run
