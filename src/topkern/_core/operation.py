"""The path of a call: check, choose a kernel, run. After the first call with a signature it is one look-up."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling  # noqa: F401

from topkern._core import settings, signature
from topkern._core.backends import KERNEL_NAMES
from topkern._core.checks import Namer, Names, Shapes, check_dtype
from topkern._core.device import describe_device, is_capturing
from topkern._core.dispatch import RULE, Choice, Explanation, Kernel, UnsupportedError, did_not_fit, why_not
from topkern._core.memo import Memo
from topkern._core.memory import check_written, rows_are_aligned
from topkern._core.plan import Plan, Run
from topkern._core.problem import Problem
from topkern._core.settings import Settings, fingerprint  # noqa: F401
from topkern._core.shield import shielded
from topkern._core.unstable import count_dispatch_modes, in_func_transform, is_profiling  # noqa: F401

Args = TypeVar("Args", bound=tuple[Any, ...])
Chooser = Callable[["Call", dict[str, str]], Iterator[Choice]]
"""Lists the ways to run a call, best first, and notes why each kernel that it passes over declined."""
Interceptor = Callable[["Call", Callable[["Call"], Any]], Any]
"""Gets each call of a new signature, and the function that goes on with it. Returns the completed arguments."""

OPERATIONS: dict[str, "Operation[Any]"] = {}

# Every call pays for this function, so each operation gets its own, with no loop and no packing of arguments.
# PyTorch's dispatcher costs as much as a launch, so a call goes through it only when someone is watching.
_RUN = """
def bound_to(_operation):
    def run({fields}, names=None, _directly=False):
        if (is_compiling() or is_profiling() or count_dispatch_modes()) and not _directly:
            return _operation.through_dispatcher([{fields}], names)
        _key = _plan = None
        try:
            _key = fingerprint(), {terms}
            _plan, _key = _operation.plans[_key], None  # freed while it is still in the processor's cache
        except (KeyError, AttributeError, RuntimeError, TypeError):  # a new signature, or a bad argument
            pass
        return _operation.first_run(_key, [{fields}], names) if _plan is None else _plan.execute([{fields}])
    return run
"""


def by_rule(call: "Call", declined: dict[str, str]) -> Iterator[Choice]:
    for kernel in call.operation.kernels:
        if reason := why_not(kernel, call.problem, call.settings):
            declined[kernel.name] = reason
        elif call.settings.tactic is not None:
            yield Choice(kernel, call.settings.tactic, "forced")
        else:
            yield from (Choice(kernel, tactic, RULE) for tactic in kernel.tactics(call.problem))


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
        return Plan(self.operation.fields, self.args, self.problem).complete(list(self.args))

    def run(self, keep: Callable[[Plan], None] = lambda plan: None) -> Any:
        """Run the first choice that fits the device, and hand its plan to `keep`."""
        plan, declined, misfit = Plan(self.operation.fields, self.args, self.problem), dict[str, str](), None
        for choice in self.choose(self, declined):
            can_run = choice.kernel.traits.is_compiled or not self.settings.compile_only
            if can_run and plan.has_work and self.problem.device.arch != "meta":
                plan.run = self._prepare(choice, plan.complete(list(self.args)))
            try:
                result = plan.execute(list(self.args))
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

        def run_steps(args: Any) -> None:
            for step in steps:
                step(args)

        return run_steps if len(steps) > 1 else steps[0]


class Operation(Generic[Args]):
    """One entry of `torch.ops.topkern`. `run` takes what `bind` does and a shim's `names`, and returns them complete.

    Args:
        arguments: a NamedTuple of the inputs and the results.
        describe: checks shapes, dtypes and plain values. torch.compile must be able to trace it.
        results: the arguments that are allocated.
        buffers: results that a caller may also give, at any strides.
        updates: those that are changed in place.
        varying: floats that kernels read at each call, as they do descales. Only their sign may shape a plan.
        kernels: modules of the package that defines `arguments`, best first.
        audit: checks values on the device, for TOPKERN_DEBUG=1.
    """

    chooser: ClassVar[Chooser] = by_rule  # the package replaces it with one that tries a stored choice first

    def __init__(
        self, name: str, arguments: type[Args], describe: Callable[[Args, Shapes], Problem], *, kernels: Sequence[str],
        results: Sequence[str] = (), buffers: Sequence[str] = (), updates: Sequence[str] = (),
        varying: Sequence[str] = (), audit: Callable[[Args, Namer], None] | None = None,
    ) -> None:  # fmt: skip
        self.name, self.describe, self.audit = name, describe, audit
        self.buffers, self.results, self.writes = buffers, (*buffers, *results), (*updates, *buffers, *results)
        self.arguments: Any = arguments
        self.package = arguments.__module__.rpartition(".")[0]
        self.kernels = tuple(Kernel(self.package, kernel) for kernel in kernels)
        self.fields = signature.fields_of(arguments, self.results, updates, varying)
        terms, made = ", ".join(map(signature.key_source, self.fields)), dict[str, Any]()
        exec(_RUN.format(fields=", ".join(field.name for field in self.fields), terms=terms), globals(), made)
        self.run: Callable[..., Args] = made["bound_to"](self)
        self.run.__defaults__ = (*(field.default for field in self.fields), None, False)
        self.plans = Memo[Plan]()
        self.operator, self.uncaptured_operator = signature.register(name, self.fields, self.run)
        OPERATIONS[name] = self
        KERNEL_NAMES.update(kernels)

    def bind(self, *args: Any, **named: Any) -> Args:
        """A field that is left out takes its default, or None."""
        defaults = {field.name: field.default for field in self.fields[len(args) :]}
        return self.arguments(*args, **{**defaults, **named})

    def first_run(self, key: Any, values: list[Any], names: Names) -> Args:
        if any(isinstance(x, Tensor) and x.is_neg() for x in values):
            return self._run_resolved(self.arguments(*values), names)
        plans = self.plans  # if it is replaced meanwhile, this plan is dropped with the rest

        def keep(plan: Plan) -> None:
            plans[key] = plan.for_types_of(values)

        proceed = functools.partial(Call.run, keep=keep)
        call = self.resolve(values, settings.current(), names)
        for interceptor in call.settings.interceptors:
            proceed = functools.partial(interceptor, proceed=proceed)
        return proceed(call)

    def _run_resolved(self, args: Args, names: Names) -> Args:
        """Kernels read memory, and that of a lazily negated view, such as `z.conj().imag`, lacks its sign."""
        done: Any = self.run(*[x.resolve_neg() if isinstance(x, Tensor) else x for x in args], names, _directly=True)
        written = {name: x for name in self.writes if (x := getattr(args, name)) is not None and x.is_neg()}
        return done._replace(**{name: x.copy_(getattr(done, name)) for name, x in written.items()})

    def resolve(self, args: Sequence[Any], now: Settings, names: Names = None) -> Call:
        if in_func_transform() or torch.jit.is_tracing():
            raise UnsupportedError(f"{self.name} cannot run under torch.func or torch.jit.trace; use torch.compile")
        given, problem = self.check(args, names)
        for name in self.writes:
            check_written(name, getattr(given, name))
        matrices = {name: x for name, x in given._asdict().items() if isinstance(x, Tensor) and x.dim() > 1}
        problem = dataclasses.replace(
            problem,
            device=now.device or describe_device(given[0].device),
            batch_invariant=now.batch_invariant or problem.batch_invariant,
            unaligned=tuple(name for name, x in matrices.items() if not rows_are_aligned(x)),
        )
        before = (functools.partial(self._audit, Shapes(names).name),) if now.debug else ()
        return Call(self, given, problem, now, Operation.chooser, before)

    def _audit(self, name: Namer, args: Args) -> None:
        if self.audit and not (args[0].is_cuda and is_capturing()):
            self.audit(args, name)

    def check(self, args: Sequence[Any], names: Names = None) -> tuple[Any, Problem]:
        shapes = Shapes(names)
        given = self.arguments(*signature.normalise(self.fields, args, shapes.name))
        problem = self.describe(given, shapes)
        for name, (shape, dtype) in problem.outputs().items():
            if (x := getattr(given, name)) is not None:
                check_dtype(name, x, (dtype,))
                # torch.compile can decide `<` for a size that came as a NumPy scalar, and cannot decide `!=`.
                if x.dim() != len(shape) or any(a < b or a > b for a, b in zip(x.shape, shape, strict=True)):
                    raise ValueError(f"{name} must have shape {list(shape)}, got {list(x.shape)}")
                if name not in self.buffers and not x.is_contiguous():  # only `torch.ops` can bring one
                    raise ValueError(f"{name} must be contiguous, got strides {x.stride()}")
        return given, problem

    def through_dispatcher(self, args: Sequence[Any], names: Names) -> Args:
        given, problem = self.check(args, names)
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
