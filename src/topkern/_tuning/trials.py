"""Verifying and timing one candidate on made-up inputs. On a GPU all of this runs in a child process."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from topkern._core.dispatch import Choice
from topkern._core.errors import UnsupportedError, WrongResult
from topkern._core.memory import rows_are_aligned, twin
from topkern._core.operation import OPERATIONS
from topkern._core.settings import Settings, override
from topkern._core.tuning import Form, Outline
from topkern._core.tuning_file import text_of
from topkern._measure.timing import Timer, Timing
from topkern._testing.case import Case, Inputs, Sampler
from topkern._tuning.outlines import to_record

MakeTimer = Callable[[torch.device], Timer]


class Measured(NamedTuple):
    timing: Timing
    error: float


def case_for(outline: Outline, ragged: bool) -> Case:
    """The family's case, with the call's own dtypes, alignment and omissions."""
    case = outline.tuning.case(outline, ragged)

    def inputs(sample: Sampler) -> Inputs:
        fitted = {}
        for name, x in case.inputs(sample).items():
            wanted = outline.arguments.get(name, x)
            if isinstance(x, Tensor) and isinstance(wanted, Form):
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
        forced = Settings(kernel=self.choice.kernel.name, tactic=self.choice.tactic, device=self.outline.problem.device)
        with override(**forced._replace(trial=True, poisoned=self.poisoned)._asdict()):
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


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@contextlib.contextmanager
def _plainly(device: torch.device) -> Iterator[None]:
    """Whatever state of PyTorch's or of topkern's the caller is in."""
    with on_device(device), torch.no_grad(), torch._C._DisableAutocast(), override(**Settings(trial=True)._asdict()):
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


def screen(outline: Outline, choice: Choice, make_timer: MakeTimer) -> Measured | str | None:
    """Its time and error; or what is wrong with its result; or None if it does not fit the GPU."""
    with _plainly(outline.device):
        try:
            error = max(_verify(outline, choice, ragged) for ragged in (True, False))
        except WrongResult as wrong:
            release()  # it may have written into its inputs too
            return str(wrong)
        except UnsupportedError as refusal:
            if "does not fit" in str(refusal):
                return None
            raise
    return Measured(race(outline, [choice], make_timer)[0], error)


def race(outline: Outline, choices: Sequence[Choice], make_timer: MakeTimer) -> list[Timing]:
    with _plainly(outline.device):
        case, shared = _inputs(outline, False)
        timer, inputs = make_timer(outline.device), _with_fresh_targets(outline, shared)
        return timer.burst([timer.capture(Trial(choice, outline, case, inputs)) for choice in choices])
