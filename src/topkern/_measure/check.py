"""Every kernel that a device can run, on every check case that it takes."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from topkern._core.backends import BACKENDS, backend_of
from topkern._core.device import Device
from topkern._core.settings import override
from topkern._measure import machine
from topkern._measure.soak import soak_case
from topkern._measure.tensors import bits, memory, poison, refill, tensors_in
from topkern._measure.timing import Timer, WallTimer, timer_for
from topkern._measure.workers import DEADLINE_SECONDS, Failure, attempt, hangs_after, run_in_parallel
from topkern._testing.case import Case, Inputs, Sampler, WrongResult

HANG_SECONDS = 20.0  # for one compiled call, on a GPU that other children share

Source = Callable[[], list[Case]]
"""Lists cases. Those hold closures, so a child process is given their source and a name."""


class Check(NamedTuple):
    operation: str
    kernel: str
    case: str
    tactic: Any = None  # None is the default one

    @property
    def label(self) -> str:
        fields = {} if self.tactic is None else self.tactic._asdict()
        return " ".join([self.case, *(f"{name}={value}" for name, value in fields.items())])

    @property
    def kind(self) -> str:
        return f"{self.operation}'s {self.kernel}"


def plan_checks(cases: Sequence[Case], device: Device, all_tactics: bool = False) -> list[Check]:
    """Each kernel is forced by name, which also reaches those that dispatch would pass over.

    The best back end comes first. Kernels take turns, so that one that hangs holds few children.
    """
    turns: dict[str, Iterator[int]] = defaultdict(itertools.count)
    order = list(BACKENDS)
    checks = [
        Check(case.operation.name, kernel.name, case.name, tactic)
        for case in cases
        for kernel in machine.takers(case, device)
        for tactic in [None, *(machine.tactics_of(case, kernel, device)[1:] if all_tactics else ())]
    ]
    return sorted(checks, key=lambda check: (order.index(backend_of(check.kernel).name), next(turns[check.kernel])))


def run_checks(
    source: Source, checks: Sequence[Check], device: torch.device, processes: int, soak: int = 0
) -> Iterator[tuple[Check, float | Failure]]:
    """Yield each check with its error or its failure. With no processes, they run in this one, with no deadline."""
    jobs = [functools.partial(run_check, source, check, device, soak) for check in checks]
    if processes:
        deadline = DEADLINE_SECONDS * (1 + soak / 10_000)
        answers = run_in_parallel(jobs, [check.kind for check in checks], processes, deadline)
    else:
        answers = ((i, attempt(job)) for i, job in enumerate(jobs))
    for i, answer in answers:
        yield checks[i], Failure(answer) if isinstance(answer, str) else answer


def run_check(source: Source, check: Check, device: torch.device, soak: int = 0) -> float | str:
    """A wrong result is an answer, not a failure of the job: it leaves the process fit for the next."""
    case = next(case for case in source() if case.name == check.case)
    timer = WallTimer() if machine.allocator_is_off() else timer_for(device)
    try:
        with override(kernel=check.kernel, tactic=check.tactic):
            if device.type == "cuda" and backend_of(check.kernel).is_compiled:
                call_watched(case, case.inputs(Sampler(device)))
            error = check_case(case, device, timer)
            return max(error, soak_case(case, device, timer, soak)) if soak else error
    except WrongResult as wrong:
        return str(wrong)


def call_watched(case: Case, inputs: Inputs) -> None:
    """Compile first, and then run under a short deadline, so that a hang on a GPU shows early."""
    with override(compile_only=True):
        case.function(**inputs)
    with hangs_after(HANG_SECONDS):
        case.function(**inputs)
        torch.cuda.synchronize()


def check_case(case: Case, device: torch.device, timer: Timer) -> float:
    """Return the larger error of an eager call and a replay on other values. Raises WrongResult."""
    inputs = case.inputs(Sampler(device))
    call = functools.partial(case.function, **inputs)
    tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
    written = [x for name, x in tensors.items() if name in case.operation.writes]
    saved = {name: memory(x).clone() for name, x in tensors.items()}

    result = call()
    error = case.verify(inputs, result)
    first = [bits(x) for x in tensors_in([result, written])]
    may_change = {x.untyped_storage().data_ptr() for x in written}
    for name, x in tensors.items():
        if x.untyped_storage().data_ptr() not in may_change and not torch.equal(memory(x), saved[name]):
            raise WrongResult(f"the call changed its input {name}")

    for _ in range(3 if device.type == "cuda" else 1):
        poison(result)  # the allocator may hand this memory to the next call
        del result
        for name, x in tensors.items():
            memory(x).copy_(saved[name])
        result = call()
        if not all(torch.equal(bits(x), y) for x, y in zip(tensors_in([result, written]), first, strict=True)):
            raise WrongResult("the same call gave other bits")

    captured = timer.capture(call)
    poison(captured.result)
    refill(inputs, case.inputs(Sampler(device, seed=1)), device)
    captured.replay()
    try:
        return max(error, case.verify(inputs, captured.result))
    except WrongResult as wrong:
        raise WrongResult(f"replayed on other values, {wrong}") from None
