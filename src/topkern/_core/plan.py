"""Everything about a call that follows from its signature, worked out once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from topkern._core.memory import allocator, copy_of, share_memory, span, twin, write_back
from topkern._core.problem import Problem
from topkern._core.signature import Field, round_to_fp32

Run = Callable[[Any], None]


def skip(args: Any) -> None:
    """The run of a call with nothing to compute."""


def _read_descale(x: Tensor) -> float:
    return round_to_fp32(x.item())


class Plan:
    """Completes a caller's arguments into a kernel's, and runs it. It keeps no tensor."""

    def __init__(self, fields: Sequence[Field], given: Any, problem: Problem) -> None:
        self.make, self.fields, device = functools.partial(tuple.__new__, type(given)), fields, given[0].device
        self.run: Run = skip
        outputs = problem.outputs()
        present = [(i, field, x) for i, (field, x) in enumerate(zip(fields, given, strict=True)) if x is not None]
        tensors = [(i, field, x) for i, field, x in present if isinstance(x, Tensor) and x.device == device]
        numbers = [(i, field, x) for i, field, x in present if not (isinstance(x, Tensor) and x.device == device)]
        self.constants = [(i, x) for i, field, x in numbers if not field.varies]
        # A descale must round alike whether it is a number or a tensor.
        self.variables = [
            (i, _read_descale if isinstance(x, Tensor) else round_to_fp32 if field.is_scale else float)
            for i, field, x in numbers
            if field.varies
        ]
        self.missing = [
            (i, allocator(*outputs[field.name], device))
            for i, field in enumerate(fields)
            if field.name in outputs and given[i] is None
        ]
        self.spans = [(i, span(x)) for i, _, x in tensors if x.numel() and not x.is_meta]
        self.written = [(i, size) for i, size in self.spans if fields[i].is_written]
        self.has_work = not outputs or any(0 not in shape for shape, _ in outputs.values())

    def for_types_of(self, args: Sequence[Any]) -> "Plan":
        """Convert only the numbers that this caller gives in another type than kernels take, such as NumPy's."""
        self.constants = [(i, x) for i, x in self.constants if type(x) is not type(args[i])]
        return self

    def complete(self, args: Sequence[Any]) -> Any:
        values = list(args)
        for i, constant in self.constants:
            values[i] = constant
        for i, convert in self.variables:
            values[i] = convert(values[i])
        for i, allocate in self.missing:
            values[i] = allocate()
        return self.make(values)

    def __call__(self, args: Sequence[Any]) -> Any:
        complete = self.complete(args)
        if self.written and (overlaps := self._overlaps(complete)):
            self._run_through_copies(complete, overlaps)
        else:
            self.run(complete)
        return complete

    def _overlaps(self, args: Sequence[Any]) -> list[tuple[int, int]]:
        """The places of each written tensor and of any other that shares a byte with it."""
        found = []
        for i, size in self.written:
            start = args[i].data_ptr()
            for j, other in self.spans:
                if j != i and -other < args[j].data_ptr() - start < size and share_memory(args[i], args[j]):
                    found.append((i, j))
        return found

    def _run_through_copies(self, args: Sequence[Any], overlaps: list[tuple[int, int]]) -> None:
        """Kernels write while they still read. So a result is written aside, and beside an update the input is."""
        values, results = list(args), set()
        for i, j in overlaps:
            written, other = self.fields[i], self.fields[j]
            if other.is_written and written.is_result == other.is_result:
                raise ValueError(f"{written.name} and {other.name} are both written, so they must not share memory")
            if written.is_result:
                results.add(i)
            elif not other.is_result:
                values[j] = copy_of(args[j])
        for i in results:
            values[i] = twin(args[i])
        self.run(self.make(values))
        for i in results:
            write_back(args[i], values[i])
