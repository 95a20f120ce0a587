"""Tuning one call of an operation on made-up inputs. On a GPU the trials run in a child process."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from topkern._core import settings, unstable
from topkern._core.dispatch import RULE, Choice, UnsupportedError, did_not_fit
from topkern._core.memory import rows_are_aligned, twin
from topkern._core.operation import OPERATIONS
from topkern._measure.tensors import poison_results
from topkern._measure.timing import Timer, Timing
from topkern._measure.workers import Failure
from topkern._testing.case import Case, Inputs, Sampler, WrongResult
from topkern._testing.outline import Outline, TensorSpec
from topkern._tuning.file import Entry, plain, text_of
from topkern._tuning.keys import key_of, source_hash, triton_version, tuning_of
from topkern._tuning.recording import to_record
from topkern._tuning.search import Measured, Wrong, search, warn

MakeTimer = Callable[[torch.device], Timer]
RunJob = Callable[[Callable[[], Any]], Any]
"""Gives a job's answer, or a Failure."""


def candidates(outline: Outline) -> list[Choice]:
    """The default first. A tactic that drops a fence could pass every trial and still race, so it is left out."""
    offered = ((kernel, tactic) for kernel in outline.kernels for tactic in kernel.tactics(outline.problem))
    return [Choice(kernel, tactic, RULE) for kernel, tactic in offered if getattr(tactic, "fenced", True)]


def untuned_entry(outline: Outline) -> Entry:
    return {"key": key_of(outline), "triton": triton_version(outline.problem.device), "call": to_record(outline)}


def tune_call(outline: Outline, run: RunJob, make_timer: MakeTimer) -> Entry | None:
    """None, after a warning, if nothing could be measured."""
    if isinstance(answer := run(functools.partial(prepare, outline)), Failure):
        warn(f"a call of {outline.operation} is not tuned, as its inputs could not be made ({answer.reason})")
        return None
    choices, passed_over = candidates(outline), set()

    def screen_one(i: int) -> Any:
        if (kernel := choices[i].kernel) in passed_over:
            return None
        answer = run(functools.partial(screen, outline, choices[i], make_timer))
        if isinstance(answer, Failure) and answer.hung:
            passed_over.add(kernel)
        if isinstance(answer, Measured) and kernel.traits.is_compiled:  # PyTorch's would lose, and slowly
            passed_over.update(other for other in outline.kernels if not other.traits.is_compiled)
        return answer

    labels = [f"{outline.operation}, {choice.kernel.name} with {plain(choice.tactic)}" for choice in choices]
    verdict = search(
        labels,
        screen_one,
        lambda places: run(functools.partial(race, outline, [choices[i] for i in places], make_timer)),
    )
    if verdict.winner is None:
        warn(f"a call of {outline.operation} is not tuned, as {verdict.why_none}")
        return None
    best = choices[verdict.winner]
    found = {"kernel": best.kernel.name, "tactic": best.tactic, "source_hash": source_hash(best.kernel)}
    rejected = [
        {"kernel": choices[i].kernel.name, "tactic": choices[i].tactic, "reason": reason}
        for i, reason in verdict.rejected.items()
    ]
    found |= verdict.figures | ({"rejected": rejected} if rejected else {})
    return plain({"key": None} | found | untuned_entry(outline))  # the key leads its line in the file


def case_for(outline: Outline, ragged: bool) -> Case:
    """The family's case, with the call's own dtypes, alignment and omissions."""
    case, arguments = tuning_of(outline.operation).case(outline, ragged), outline.arguments

    def inputs(sample: Sampler) -> Inputs:
        fitted = {}
        for name, x in case.inputs(sample).items():
            wanted = arguments.get(name, x)
            if isinstance(x, Tensor) and isinstance(wanted, TensorSpec):
                is_bytes = x.element_size() == wanted.dtype.itemsize == 1  # a packed cache, under any dtype
                x = x.view(wanted.dtype) if is_bytes else x.to(wanted.dtype)
                x = _misaligned(x) if name in outline.problem.unaligned else _aligned(x)
            if wanted is not None or x is None:
                fitted[name] = x
        return fitted

    return replace(case, inputs=inputs)


def _misaligned(x: Tensor) -> Tensor:
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x) if rows_are_aligned(x) else x


def _aligned(x: Tensor) -> Tensor:
    if x.dim() < 2 or rows_are_aligned(x):
        return x
    width = x.shape[-1] + -x.shape[-1] % (16 // x.element_size())
    return x.new_empty(*x.shape[:-1], width)[..., : x.shape[-1]].copy_(x)


@dataclass
class Trial:
    """A call that takes one candidate, whatever the caller's settings are."""

    choice: Choice
    outline: Outline
    case: Case
    inputs: Inputs
    poisoned: bool = False

    def __call__(self) -> Any:
        forced = settings.Settings(
            kernel=self.choice.kernel.name, tactic=self.choice.tactic, device=self.outline.problem.device,
            interceptors=(poison_results,) if self.poisoned else (),
        )  # fmt: skip
        with only_settings(forced):
            return self.case.function(**self.inputs)


_made: dict[tuple[str, bool], tuple[Case, Inputs]] = {}  # the latest outline's, shared by its candidates


def release() -> None:
    _made.clear()


def _inputs(outline: Outline, ragged: bool) -> tuple[Case, Inputs]:
    name = text_of([outline.operation, str(outline.device), to_record(outline)])
    if (made := _made.get((name, ragged))) is None:
        if (name, not ragged) not in _made:
            release()
        case = case_for(outline, ragged)
        made = _made[name, ragged] = case, case.inputs(Sampler(outline.device, seed=int(ragged)))
    return made


def only_settings(chosen: settings.Settings) -> contextlib.AbstractContextManager[None]:
    """Whatever the enclosing blocks and the environment say."""
    return settings.override(**chosen._replace(ignores_environment=True)._asdict())


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@contextlib.contextmanager
def _plainly(device: torch.device) -> Iterator[None]:
    """Whatever state of PyTorch's or of topkern's the caller is in."""
    with on_device(device), torch.no_grad(), unstable.without_autocast(), only_settings(settings.Settings()):
        yield


def prepare(outline: Outline) -> None:
    """Make the inputs. A failure here is no candidate's fault."""
    with _plainly(outline.device):
        for ragged in (True, False):
            _inputs(outline, ragged)


def _with_fresh_targets(outline: Outline, inputs: Inputs) -> Inputs:
    """Copies of what the call writes, so that no candidate lives off the work of the one before it."""
    writes = OPERATIONS[outline.operation].writes
    return inputs | {name: twin(x).copy_(x) for name in writes if (x := inputs.get(name)) is not None}


def _verify(outline: Outline, choice: Choice, ragged: bool) -> float:
    case, shared = _inputs(outline, ragged)
    inputs = _with_fresh_targets(outline, shared)
    return case.verify(inputs, Trial(choice, outline, case, inputs, poisoned=True)())


def screen(outline: Outline, choice: Choice, make_timer: MakeTimer) -> Measured | Wrong | None:
    """Its time and error; or what is wrong with its result; or None if it does not fit the GPU."""
    with _plainly(outline.device):
        try:
            error = max(_verify(outline, choice, ragged) for ragged in (True, False))
        except WrongResult as wrong:
            release()  # it may have written into its inputs too
            return Wrong(str(wrong))
        except UnsupportedError as refusal:
            if did_not_fit(refusal.__cause__):
                return None
            raise
    return Measured(race(outline, [choice], make_timer)[0], error)


def race(outline: Outline, choices: Sequence[Choice], make_timer: MakeTimer) -> list[Timing]:
    with _plainly(outline.device):
        case, shared = _inputs(outline, False)
        timer, inputs = make_timer(outline.device), _with_fresh_targets(outline, shared)
        return timer.burst([timer.capture(Trial(choice, outline, case, inputs)) for choice in choices])
