"""Calling a kernel again and again at little cost."""

import struct
import sys
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from topkern._core.device import Device
from topkern._core.settings import scoped
from topkern._vector import compiler, scratch
from topkern._vector.kernel import CpuFunction
from topkern._vector.values import Float

LEAST_SHARED_WORK = 1 << 16  # below it, waking the other threads costs more than they save
LEAST_USUAL_ADDRESS = 1 << 38  # a tensor without memory gives its offset, which is less


class Launch:
    """A kernel compiled for `device`, with its keyword arguments bound.

    Calls pass tensors with the shapes, strides and dtypes of those in `example`, which a plan's signature ensures.
    `work` is a rough count of multiply-adds, and `most_threads` bounds the scratch that threads have of their own.
    With meta tensors, or under `compile_only`, a call does nothing.
    """

    def __init__(
        self, kernel: CpuFunction, device: Device, example: Sequence[Any], *, work: int,
        most_threads: int = sys.maxsize, **bound: Any,
    ) -> None:  # fmt: skip
        arguments = dict(zip(kernel.passed, example, strict=True)) | bound
        if arguments.keys() != kernel.roles.keys():
            raise TypeError(f"{kernel.name} takes {list(kernel.roles)}, got {list(arguments)}")
        pieces = [x for name in kernel.roles if isinstance(x := arguments[name], scratch.Scratch)]
        self.layout, self.most_threads = scratch.ScratchLayout(pieces), most_threads if work >= LEAST_SHARED_WORK else 1
        fixed = list(kernel.fixed_words(arguments, iter(self.layout.places)))
        self.fixed = struct.pack(f"{len(fixed)}q", *fixed)
        self.is_float = [kernel.roles[name] is Float for name in kernel.passed]
        self.is_tensor = [x is not None and not is_float for x, is_float in zip(example, self.is_float, strict=True)]
        self.names = list(compress(kernel.passed, self.is_tensor))
        addresses = ["8x" if x is None else "Q" for x in compress(example, [not flag for flag in self.is_float])]
        self.pack = struct.Struct(f"qQ{''.join(addresses)}{sum(self.is_float)}d").pack
        has_memory = all(x.is_cpu for x in example if isinstance(x, Tensor))
        self.entry = compiler.entry_of(kernel, kernel.variant(arguments), device.vector_unit)
        self.runs = has_memory and not scoped().compile_only

    def __call__(self, *args: Any) -> None:
        if self.runs:
            threads = min(torch.get_num_threads(), self.most_threads)
            _memory, address = self.layout.reserve(threads)
            self.entry(self.pack(threads, address, *self.words(args)) + self.fixed)

    def words(self, args: Sequence[Any]) -> list[Any]:
        """The tensors' addresses, and then the `Float`s."""
        words: list[Any] = [*map(Tensor.data_ptr, compress(args, self.is_tensor))]
        if min(words) < LEAST_USUAL_ADDRESS:  # a plan's signature does not tell whether a tensor has memory
            for name, x in zip(self.names, compress(args, self.is_tensor), strict=True):
                if x.data_ptr() == x.storage_offset() * x.itemsize and x.numel():
                    kind = type(x).__name__
                    raise TypeError(f"{name} must have memory of its own, got a fake, wrapped or freed {kind}")
        for x in compress(args, self.is_float):
            words.append(x.item() if isinstance(x, Tensor) else 0.0 if x is None else x)
        return words
