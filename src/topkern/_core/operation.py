"""The path of a call: check, choose a kernel, run. After the first call with a signature it is one look-up."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from topkern._core import settings, signature, tables
from topkern._core.backends import KERNEL_NAMES
from topkern._core.checks import check_dtype
from topkern._core.device import describe_device, is_capturing
from topkern._core.dispatch import Choice, Kernel, choices, did_not_fit, why_not
from topkern._core.errors import UnsupportedError
from topkern._core.explain import Explained, Explanation
from topkern._core.memory import check_written, rows_are_aligned
from topkern._core.plan import Plan, Run, guarded, poison_results, preceded
from topkern._core.problem import Problem
from topkern._core.settings import Settings
from topkern._core.tuning import Form, Outline, Tuning, stored_choice, tunings_of

Args = TypeVar("Args", bound=tuple[Any, ...])

OPERATIONS: dict[str, "Operation[Any]"] = {}
MOST_PLANS = 4096  # an operation forgets its plans at this count; compiled kernels stay

_PLAIN = {bool, int, float, str}
_library = torch.library.Library("topkern", "FRAGMENT")
_is_compiling = torch.compiler.is_compiling
_is_profiling = torch.autograd._profiler_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack


class Operation(Generic[Args]):
    """One entry of `torch.ops.topkern`.

    `arguments` is a NamedTuple of the inputs, then the results. `describe` checks shapes, dtypes and values, and must
    be traceable by torch.compile. `results` names what is allocated when left out, and `updates` what is changed in
    place. `kernels` are modules of the package that defines `arguments`, best first. `audit` checks values on the
    device, for TOPKERN_DEBUG=1. The tuner passes over an operation that is not `tunable`.
    """

    def __init__(
        self,
        name: str,
        arguments: type[Args],
        describe: Callable[[Args], Problem],
        *,
        results: Sequence[str] = (),
        updates: Sequence[str] = (),
        kernels: Sequence[str],
        audit: Callable[[Args], None] | None = None,
        tunable: bool = True,
    ) -> None:
        self.name, self.describe, self.writes, self.audit = name, describe, (*updates, *results), audit
        self.arguments: Any = arguments
        self.results, self.tunable = tuple(results), tunable
        self.fields = signature.fields_of(arguments, results)
        self.kernels = tuple(Kernel(arguments.__module__.rpartition(".")[0], kernel) for kernel in kernels)
        self.plans: dict[tuple[Any, ...], Plan] = {}
        _library.define(signature.schema(name, self.fields, self.writes))
        _library.impl(name, self._from_dispatcher, "CompositeExplicitAutograd")
        torch.library.register_fake(f"topkern::{name}", lambda *flat: None, lib=_library)
        self.operator = getattr(torch.ops.topkern, name).default
        OPERATIONS[name] = self
        KERNEL_NAMES.update(kernels)
        tables.on_change.append(self._forget_plans)

    def _forget_plans(self) -> None:
        self.plans = {}

    def __call__(self, *args: Any) -> Args:
        """Run on the fields of `arguments`, in order, with None for each result to allocate. Returns them complete."""
        # PyTorch's dispatcher costs as much as a launch, so a call goes through it only when someone is watching.
        if _is_compiling() or ((_is_profiling() or _dispatch_modes()) and not settings.current().explaining):
            return self._through_dispatcher(args)
        return self._run(args)

    def _run(self, args: Sequence[Any]) -> Args:
        key = settings.fingerprint()
        for x in args:
            if x is None:
                key.append(None)
            elif type(x) in _PLAIN:  # asked first, as isinstance is slow to refuse
                key += type(x), x
            elif isinstance(x, Tensor):
                if x.is_neg():
                    return self._run_resolved(args)
                try:
                    key += x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15
                except RuntimeError:  # no strides or no memory: the checks say which
                    return self._first_run(None, args)
            else:
                key += type(x), x
        try:
            plan = self.plans.get(frozen := tuple(key))
        except TypeError:  # an unhashable argument: the checks name it
            return self._first_run(None, args)
        return self._first_run(frozen, args) if plan is None else plan(args)

    def _run_resolved(self, args: Sequence[Any]) -> Args:
        """Kernels read memory, and that of a lazily negated view, such as `z.conj().imag`, lacks its sign."""
        done: Any = self._run([x.resolve_neg() if isinstance(x, Tensor) else x for x in args])
        given = self.arguments(*args)
        written = {name: x for name in self.writes if (x := getattr(given, name)) is not None and x.is_neg()}
        return done._replace(**{name: x.copy_(getattr(done, name)) for name, x in written.items()})

    def _first_run(self, key: tuple[Any, ...] | None, args: Sequence[Any]) -> Args:
        plans = self.plans  # if the tables change meanwhile, this plan is dropped with the rest
        given, problem = self.check(args)
        for name in self.writes:
            check_written(name, getattr(given, name))
        now, device = settings.current(), given[0].device
        matrices = {name: x for name, x in given._asdict().items() if isinstance(x, Tensor) and x.dim() > 1}
        problem = dataclasses.replace(
            problem,
            device=now.device or describe_device(device),
            batch_invariant=now.batch_invariant,
            unaligned=tuple(name for name, x in matrices.items() if not rows_are_aligned(x)),
        )
        declined: dict[str, str] = {}
        ways = self._ways(given, problem, now, declined)
        if now.explaining:
            raise Explained(self._explain(problem, next(ways, None), declined))
        plan = Plan(self.arguments, self.fields, given, problem)
        is_real = plan.has_work and problem.device.arch != "meta"
        watch = self._announce(given, problem, now) if is_real else None
        for choice in ways:
            if is_real and not (now.dry or (now.compile_only and not choice.kernel.traits.is_compiled)):
                run = self._prepare(choice, problem, plan.complete(given), now)
                plan.run = run if watch is None else preceded(run, watch)
            try:
                result = plan(given)
            except Exception as error:
                if not did_not_fit(error):
                    raise
                declined[choice.kernel.name] = f"does not fit this GPU ({error})"
                continue
            if len(plans) >= MOST_PLANS:
                plans.clear()
            if key is not None:
                plans[key] = plan
            return result
        raise UnsupportedError(f"no kernel takes this call of {self._explain(problem, None, declined)}")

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

    def run_once(self, args: Sequence[Any]) -> Args:
        """As a call, but its plan is not kept."""
        return self._first_run(None, args)

    @property
    def tuning(self) -> Tuning | None:
        return tunings_of(self.kernels[0].package).get(self.name) if self.tunable else None

    def _announce(self, given: Args, problem: Problem, now: Settings) -> Run | None:
        """Tell `warmup` and the tuner of a new call. Returns what the tuner wants run before it, each time."""
        for listener in now.listeners:
            listener(self, given, problem, now)
        if not (now.recorders and self._is_tunable(problem, now) and self.tuning):
            return None
        watches = [record(self.outline(given, problem, now)) for record in now.recorders]
        return next(filter(None, watches), None)

    def _is_tunable(self, problem: Problem, now: Settings) -> bool:
        """Tactics sum in different orders, so a choice by batch size would break batch invariance."""
        is_forced = now.kernel is not None or now.tactic is not None
        return self.tunable and not (problem.batch_invariant or is_forced or self.name in now.untuned)

    def outline(self, given: Any, problem: Problem, now: Settings) -> Outline:
        arguments = {
            # A scale may be a number or a tensor, to the same effect.
            field.name: x if not isinstance(x, Tensor) else 1.0 if field.is_scale else Form(tuple(x.shape), x.dtype)
            for field, x in zip(self.fields, given, strict=True)
            if field.name not in self.results
        }
        takers = tuple(kernel for kernel in self.kernels if not why_not(kernel, problem, now))
        return Outline(self.name, problem, arguments, takers, now.backend, given[0].device)

    def _ways(self, given: Args, problem: Problem, now: Settings, declined: dict[str, str]) -> Iterator[Choice]:
        """A tuned choice if there is one, then those of the kernels' own rules."""
        stored: Choice | str = ""
        if self._is_tunable(problem, now):
            known = [table for table in tables.for_device(problem.device) if self.name in table.operations]
            if known and self.tuning and (outline := self.outline(given, problem, now)).kernels:
                stored = stored_choice(outline, known)
        if isinstance(stored, Choice):
            for kernel in self.kernels[: self.kernels.index(stored.kernel)]:
                declined[kernel.name] = why_not(kernel, problem, now) or "lost when this call was tuned"
            yield stored
            stored = ""
        for choice in choices(self.kernels, problem, now, declined):
            yield choice._replace(source=f"{choice.source}; {stored}") if stored else choice

    def _prepare(self, choice: Choice, problem: Problem, example: Args, now: Settings) -> Run:
        run = choice.kernel.module.prepare(problem, choice.tactic, example)
        run = guarded(run, choice.kernel.traits, example[0].device)
        if now.poisoned:
            run = preceded(run, functools.partial(poison_results, tuple(problem.outputs())))
        if now.debug and (audit := self.audit) is not None:
            run = preceded(run, lambda args: None if args[0].is_cuda and is_capturing() else audit(args))
        return run

    def _explain(self, problem: Problem, choice: Choice | None, declined: dict[str, str]) -> Explanation:
        where = f"{problem.device.name} ({problem.device.arch})"
        if choice is None:
            return Explanation(self.name, where, None, None, {}, None, declined)
        kernel = choice.kernel
        return Explanation(
            self.name, where, kernel.name, kernel.backend, choice.tactic._asdict(), choice.source, declined
        )

    def _through_dispatcher(self, args: Sequence[Any]) -> Args:
        given, problem = self.check(args)
        outputs, values = problem.outputs(), []
        for field, value in zip(self.fields, given, strict=True):
            if value is None and field.name in outputs:
                shape, dtype = outputs[field.name]
                value = torch.empty(shape, dtype=dtype, device=given[0].device)
            values.append(value)
        with torch.no_grad():
            self.operator(*signature.to_schema(self.fields, values))
        return self.arguments(*values)

    def _from_dispatcher(self, *flat: Any) -> None:
        self._run(signature.from_schema(self.fields, flat))
