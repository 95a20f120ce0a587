"""The path of a call: check, choose a kernel, run. After the first call with a signature it is one look-up."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from topkern._core import settings, signature
from topkern._core.backends import KERNEL_NAMES
from topkern._core.checks import FP32_MAX, check_dtype
from topkern._core.device import describe_device, is_capturing
from topkern._core.dispatch import Choice, Explanation, Kernel, did_not_fit, ranked_choices
from topkern._core.errors import UnsupportedError
from topkern._core.memo import Memo
from topkern._core.memory import check_written, rows_are_aligned
from topkern._core.plan import Plan, Run
from topkern._core.problem import Problem
from topkern._core.settings import Settings
from topkern._core.shield import shielded
from topkern._core.unstable import count_dispatch_modes, in_func_transform, is_profiling

Args = TypeVar("Args", bound=tuple[Any, ...])
Chooser = Callable[["Call", dict[str, str]], Iterator[Choice]]
"""Lists the ways to run a call, best first, and notes why each kernel that it passes over declined."""
Interceptor = Callable[["Call", Callable[["Call"], Any]], Any]
"""Gets each call of a new signature, and the function that goes on with it. Returns the completed arguments."""

OPERATIONS: dict[str, "Operation[Any]"] = {}

_FLOATS = {float, np.float16, np.float32, np.float64}
_is_compiling = torch.compiler.is_compiling


@functools.lru_cache
def _sign(number: float) -> float:
    """Zero, and what the checks refuse, stand for themselves."""
    return math.copysign(1, number) if 0 < abs(float(number)) <= FP32_MAX else number


def by_rule(call: "Call", declined: dict[str, str]) -> Iterator[Choice]:
    return ranked_choices(call.operation.kernels, call.problem, call.settings, declined)


def intercepted(interceptor: Interceptor) -> contextlib.AbstractContextManager[None]:
    """For this thread's calls. The innermost block's interceptor sees a call first."""
    return settings.override(interceptors=(*settings.scoped().interceptors, interceptor))


class Call(NamedTuple):
    """An operation's checked arguments, before a kernel is chosen."""

    operation: "Operation[Any]"
    args: Any
    problem: Any
    settings: Settings
    choose: Chooser
    before: tuple[Run, ...] = ()  # these run before the kernel, each time

    def explain(self) -> Explanation:
        choice = next(self.choose(self, declined := dict[str, str]()), None)
        return Explanation.of(self.operation.name, self.problem.device, choice, declined)

    def skip(self) -> Any:
        """Allocate the results, and run nothing."""
        return Plan(self.operation.fields, self.args, self.problem).complete(self.args)

    def run(self, keep: Callable[[Plan], None] = lambda plan: None) -> Any:
        """Run the first choice that fits the device, and hand its plan to `keep`."""
        plan, declined, misfit = Plan(self.operation.fields, self.args, self.problem), dict[str, str](), None
        for choice in self.choose(self, declined):
            can_run = choice.kernel.traits.is_compiled or not self.settings.compile_only
            if can_run and plan.has_work and self.problem.device.arch != "meta":
                plan.run = self._prepare(choice, plan.complete(self.args))
            try:
                result = plan(self.args)
            except Exception as error:
                if not did_not_fit(misfit := error):
                    raise
                declined[choice.kernel.name] = f"does not fit this GPU ({error})"
            else:
                keep(plan)
                return result
        refusal = Explanation.of(self.operation.name, self.problem.device, None, declined)
        raise UnsupportedError(f"no kernel takes this call of {refusal}") from misfit

    def _prepare(self, choice: Choice, example: Any) -> Run:
        run = choice.kernel.module.prepare(self.problem, choice.tactic, example)
        steps = [*self.before, shielded(run, choice.kernel.traits, example[0].device)]
        if self.settings.debug and (audit := self.operation.audit):
            steps.insert(0, lambda args: None if args[0].is_cuda and is_capturing() else audit(args))

        def run_steps(args: Any) -> None:
            for step in steps:
                step(args)

        return run_steps if len(steps) > 1 else steps[0]


class Operation(Generic[Args]):
    """One entry of `torch.ops.topkern`.

    Args:
        arguments: a NamedTuple of the inputs and the results.
        describe: checks shapes, dtypes and plain values. torch.compile must be able to trace it.
        results: the arguments that are allocated when left out.
        updates: those that are changed in place.
        varying: floats that kernels read at each call, as they do descales. Only their sign may shape a plan.
        kernels: modules of the package that defines `arguments`, best first.
        audit: checks values on the device, for TOPKERN_DEBUG=1.
    """

    chooser: ClassVar[Chooser] = by_rule

    def __init__(
        self, name: str, arguments: type[Args], describe: Callable[[Args], Problem], *, results: Sequence[str] = (),
        updates: Sequence[str] = (), varying: Sequence[str] = (), kernels: Sequence[str],
        audit: Callable[[Args], None] | None = None,
    ) -> None:  # fmt: skip
        self.name, self.describe, self.audit = name, describe, audit
        self.results, self.writes = tuple(results), (*updates, *results)
        self.arguments: Any = arguments
        self.package = arguments.__module__.rpartition(".")[0]
        self.kernels = tuple(Kernel(self.package, kernel) for kernel in kernels)
        self.fields = signature.fields_of(arguments, results, updates, varying)
        self.is_variable = [field.takes_tensor or field.varies for field in self.fields]
        self.is_constant = [not is_variable for is_variable in self.is_variable]
        self.plans = Memo[Plan]()
        self.operator, self.uncaptured_operator = signature.register(name, self.fields, self._run)
        OPERATIONS[name] = self
        KERNEL_NAMES.update(kernels)

    def __call__(self, *args: Any) -> Args:
        """Run on the fields of `arguments`, in order, with None for each result to allocate. Returns them complete."""
        # PyTorch's dispatcher costs as much as a launch, so a call goes through it only when someone is watching.
        if _is_compiling() or is_profiling() or count_dispatch_modes():
            return self._through_dispatcher(args)
        return self._run(args)

    def _run(self, args: Sequence[Any]) -> Args:
        key = [*settings.fingerprint(), *map(type, args), *compress(args, self.is_constant)]
        for x in compress(args, self.is_variable):
            if x is None:
                continue
            if type(x) in _FLOATS:
                key.append(_sign(x))
            elif not isinstance(x, Tensor):
                key.append(x)
            elif x.is_neg():
                return self._run_resolved(args)
            else:
                try:
                    key += x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15
                except RuntimeError:  # no strides or no memory: the checks say which
                    key.append(object())
        try:
            plan = self.plans[frozen := tuple(key)]
        except (KeyError, TypeError):  # the second is an unhashable argument, which the checks name
            plan = None
        return self._first_run(frozen, args) if plan is None else plan(args)

    def _run_resolved(self, args: Sequence[Any]) -> Args:
        """Kernels read memory, and that of a lazily negated view, such as `z.conj().imag`, lacks its sign."""
        done: Any = self._run([x.resolve_neg() if isinstance(x, Tensor) else x for x in args])
        given = self.arguments(*args)
        written = {name: x for name in self.writes if (x := getattr(given, name)) is not None and x.is_neg()}
        return done._replace(**{name: x.copy_(getattr(done, name)) for name, x in written.items()})

    def _first_run(self, key: tuple[Any, ...], args: Sequence[Any]) -> Args:
        # If `plans` is replaced meanwhile, this plan is dropped with the rest.
        plans = self.plans

        def keep(plan: Plan) -> None:
            plans[key] = plan.for_types_of(args)

        proceed = functools.partial(Call.run, keep=keep)
        call = self.resolve(args, settings.current())
        for interceptor in call.settings.interceptors:
            proceed = functools.partial(interceptor, proceed=proceed)
        return proceed(call)

    def resolve(self, args: Sequence[Any], now: Settings) -> Call:
        if in_func_transform() or torch.jit.is_tracing():
            raise UnsupportedError(f"{self.name} cannot run under torch.func or torch.jit.trace; use torch.compile")
        given, problem = self.check(args)
        for name in self.writes:
            check_written(name, getattr(given, name))
        matrices = {name: x for name, x in given._asdict().items() if isinstance(x, Tensor) and x.dim() > 1}
        problem = dataclasses.replace(
            problem,
            device=now.device or describe_device(given[0].device),
            batch_invariant=now.batch_invariant,
            unaligned=tuple(name for name, x in matrices.items() if not rows_are_aligned(x)),
        )
        return Call(self, given, problem, now, Operation.chooser)

    def check(self, args: Sequence[Any]) -> tuple[Any, Problem]:
        given = self.arguments(*signature.normalise(self.fields, args))
        problem = self.describe(given)
        for name, (shape, dtype) in problem.outputs().items():
            if (x := getattr(given, name)) is not None:
                check_dtype(name, x, (dtype,))
                # torch.compile can decide `<` for a size that came as a NumPy scalar, and cannot decide `!=`.
                if x.dim() != len(shape) or any(a < b or a > b for a, b in zip(x.shape, shape, strict=True)):
                    raise ValueError(f"{name} must have shape {list(shape)}, got {list(x.shape)}")
        return given, problem

    def _through_dispatcher(self, args: Sequence[Any]) -> Args:
        given, problem = self.check(args)
        outputs, values = problem.outputs(), []
        for field, value in zip(self.fields, given, strict=True):
            if value is None and field.name in outputs:
                shape, dtype = outputs[field.name]
                value = torch.empty(shape, dtype=dtype, device=given[0].device)
            values.append(value)
        with torch.no_grad():
            flat = signature.to_schema(self.fields, values)
            # A CUDA graph would keep the first value of a number that comes in a tensor on the host.
            reads_host = any(isinstance(x, Tensor) and x.device != given[0].device for x in flat)
            (self.uncaptured_operator if reads_host else self.operator)(*flat)
        return self.arguments(*values)
