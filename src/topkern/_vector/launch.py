"""Calling a kernel again and again at little cost."""

import struct
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from topkern._core.device import Device
from topkern._core.settings import scoped
from topkern._vector import compiler, scratch
from topkern._vector.kernel import Kernel
from topkern._vector.values import Float

LEAST_SHARED_WORK = 1 << 16  # below it, waking the other threads costs more than they save


class Launch:
    """A kernel compiled for `device`, with its keyword arguments bound.

    Calls pass tensors with the shapes, strides and dtypes of those in `example`, which a plan's signature ensures.
    `work` is a rough count of multiply-adds, and `most_threads` bounds the scratch that threads have of their own.
    With meta tensors, or under `compile_only`, a call does nothing.
    """

    def __init__(
        self, kernel: Kernel, device: Device, example: Sequence[Any], *, work: int, most_threads: int = sys.maxsize,
        **bound: Any,
    ) -> None:  # fmt: skip
        arguments = dict(zip(kernel.passed, example, strict=True)) | bound
        if arguments.keys() != kernel.roles.keys():
            raise TypeError(f"{kernel.name} takes {list(kernel.roles)}, got {list(arguments)}")
        pieces = [x for name in kernel.roles if isinstance(x := arguments[name], scratch.Scratch)]
        self.layout, self.most_threads = scratch.Layout(pieces), most_threads if work >= LEAST_SHARED_WORK else 1
        fixed = list(kernel.fixed_words(arguments, iter(self.layout.places)))
        self.fixed = struct.pack(f"{len(fixed)}q", *fixed)
        self.names = kernel.passed
        self.is_float = [kernel.roles[name] is Float for name in kernel.passed]
        self.pack = struct.Struct("qQ" + "".join("d" if is_float else "Q" for is_float in self.is_float)).pack
        has_memory = all(x.is_cpu for x in example if isinstance(x, Tensor))
        self.entry = compiler.entry_of(kernel, kernel.variant(arguments), device.vector_unit)
        self.runs = has_memory and not scoped().compile_only

    def __call__(self, *args: Any) -> None:
        if self.runs:
            threads = min(torch.get_num_threads(), self.most_threads)
            _memory, address = self.layout.reserve(threads)
            self.entry(self.pack(threads, address, *self.words(args)) + self.fixed)

    def words(self, args: Sequence[Any]) -> list[Any]:
        return [
            0 if x is None else _address(name, x) if not is_float else x.item() if isinstance(x, Tensor) else x
            for x, name, is_float in zip(args, self.names, self.is_float, strict=True)
        ]


def _address(name: str, x: Tensor) -> int:
    """Checked at each call, since a plan's signature does not tell whether a tensor has memory."""
    address = x.data_ptr()
    if address == x.storage_offset() * x.itemsize and x.numel():
        raise TypeError(f"{name} must have memory of its own, got a fake, wrapped or freed {type(x).__name__}")
    return address
