"""Everything about a call that follows from its signature, worked out once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from topkern._core.backends import Backend
from topkern._core.memory import allocator, fill_with_poison, span, twin, write_back
from topkern._core.problem import Problem
from topkern._core.signature import Field, round_to_fp32

Run = Callable[[Any], None]


class Plan:
    """Completes a caller's arguments into a kernel's, and runs it. It keeps no tensor."""

    def __init__(self, arguments: Any, fields: Sequence[Field], given: Sequence[Any], problem: Problem) -> None:
        self.make, self.device = functools.partial(tuple.__new__, arguments), given[0].device
        self.run: Run = skip
        outputs = problem.outputs()
        # The caller's numbers may be NumPy's, and a scale must round alike however it is given.
        self.numbers = [
            (i, round_to_fp32(value) if field.is_scale else value)
            for i, (field, value) in enumerate(zip(fields, given, strict=True))
            if field.plain and value is not None and not isinstance(value, Tensor)
        ]
        tensors = [(i, x) for i, x in enumerate(given) if isinstance(x, Tensor)]
        self.host_scales = [i for i, x in tensors if x.device != self.device]
        self.missing = [
            (i, allocator(*outputs[field.name], self.device))
            for i, field in enumerate(fields)
            if field.name in outputs and given[i] is None
        ]
        self.supplied = [(i, span(x)) for i, x in tensors if fields[i].name in outputs]
        self.inputs = [(i, span(x)) for i, x in tensors if fields[i].name not in outputs]
        self.has_work = not outputs or any(0 not in shape for shape, _ in outputs.values())

    def complete(self, args: Sequence[Any]) -> Any:
        values = list(args)
        for i, number in self.numbers:
            values[i] = number
        for i in self.host_scales:
            values[i] = round_to_fp32(values[i].item())
        for i, allocate in self.missing:
            values[i] = allocate()
        return self.make(values)

    def __call__(self, args: Sequence[Any]) -> Any:
        complete = self.complete(args)
        if self.supplied and self._writes_over_an_input(complete):
            self._run_through_copies(complete)
        else:
            self.run(complete)
        return complete

    def _writes_over_an_input(self, args: Sequence[Any]) -> bool:
        for i, size in self.supplied:
            start = args[i].data_ptr()
            for j, other_size in self.inputs:
                if isinstance(args[j], Tensor) and -other_size < args[j].data_ptr() - start < size:
                    return self.device.type != "meta"
        return False

    def _run_through_copies(self, args: Sequence[Any]) -> None:
        """Kernels write results while others still read, so a result that shares memory with an input goes aside."""
        values = list(args)
        for i, _ in self.supplied:
            values[i] = twin(args[i])
        self.run(self.make(values))
        for i, _ in self.supplied:
            write_back(args[i], values[i])


def skip(args: Any) -> None:
    """The run of a call with nothing to compute."""


def preceded(run: Run, first: Run) -> Run:
    def run_both(args: Any) -> None:
        first(args)
        run(args)

    return run_both


def poison_results(names: Sequence[str], args: Any) -> None:
    for name in names:
        fill_with_poison(getattr(args, name))


def guarded(run: Run, backend: Backend, device: torch.device) -> Run:
    """Shield a kernel from the caller's PyTorch state: autograd, autocast and the current device."""
    if not backend.is_compiled:

        def run_plainly(args: Any) -> None:
            with torch.inference_mode(), torch._C._DisableAutocast():
                run(args)

        return run_plainly
    if device.type == "cuda" and torch.cuda.device_count() > 1:

        def run_on_device(args: Any) -> None:
            if torch.cuda.current_device() == device.index:
                return run(args)
            with torch.cuda.device(device):
                return run(args)

        return run_on_device
    return run
