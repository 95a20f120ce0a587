"""Everything about a call that follows from its signature, worked out once."""

import functools
import itertools
import operator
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
        self.places = [i for i, _, x in tensors if x.numel() and not x.is_meta]
        self.pick = operator.itemgetter(*self.places or [0])
        # Each pair of those of which one is written, with the distances between which their spans meet.
        self.pairs = [
            (a, b, -span(given[j]), span(given[i]))
            for (a, i), (b, j) in itertools.combinations(enumerate(self.places), 2)
            if fields[i].is_written or fields[j].is_written
        ]
        self.has_work = not outputs or any(0 not in shape for shape, _ in outputs.values())

    def for_types_of(self, args: Sequence[Any]) -> "Plan":
        """Convert only the numbers that this caller gives in another type than kernels take, such as NumPy's."""
        self.constants = [(i, x) for i, x in self.constants if type(x) is not type(args[i])]
        self.variables = [(i, convert) for i, convert in self.variables if convert is not type(args[i])]
        return self

    def complete(self, values: list[Any]) -> Any:
        """Changes `values` in place."""
        for i, constant in self.constants:
            values[i] = constant
        for i, convert in self.variables:
            values[i] = convert(values[i])
        for i, allocate in self.missing:
            values[i] = allocate()
        return self.make(values)

    def execute(self, values: list[Any]) -> Any:
        complete = self.complete(values)
        if self.pairs:
            tensors = self.pick(values)
            starts = [*map(Tensor.data_ptr, tensors)]
            for a, b, low, high in self.pairs:
                if low < starts[b] - starts[a] < high and share_memory(tensors[a], tensors[b]):
                    self._run_through_copies(complete)
                    return complete
        self.run(complete)
        return complete

    def _run_through_copies(self, args: Sequence[Any]) -> None:
        """Kernels write while they still read. So a result goes to a temporary, or an update's input is copied."""
        values, results = list(args), set()
        pairs = [(self.places[a], self.places[b]) for a, b, *_ in self.pairs]
        for pair in [(i, j) for i, j in pairs if share_memory(args[i], args[j])]:
            j, i = sorted(pair, key=lambda i: self.fields[i].is_result + self.fields[i].is_written)
            written, other = self.fields[i], self.fields[j]
            if other.is_written and written.is_result == other.is_result:
                raise ValueError(f"{other.name} and {written.name} are both written, so they must not share memory")
            if written.is_result:
                results.add(i)
            else:
                values[j] = copy_of(args[j])
        for i in results:
            values[i] = twin(args[i])
        self.run(self.make(values))
        for i in results:
            write_back(args[i], values[i])
