"""Finding the best candidate for one call: each is verified and timed alone, then the finalists race."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from topkern._core.dispatch import RULE, Choice
from topkern._core.tuning import Outline, key_of, source_hash, triton_version
from topkern._core.tuning_file import Entry, plain
from topkern._measure.timing import Timing
from topkern._measure.workers import Failure
from topkern._tuning import trials
from topkern._tuning.outlines import to_record
from topkern._tuning.trials import MakeTimer, Measured

FINALISTS = 3  # beside the default
LEAST_GAIN = 0.03

RunJob = Callable[[Callable[[], Any]], Any]
"""Gives a job's answer, or a Failure."""


class OutOfTime(Exception):
    """Raised in place of a job that would start after the time limit."""


def warn(message: str) -> None:
    warnings.warn(f"topkern: {message}", RuntimeWarning, stacklevel=2)


def candidates(outline: Outline) -> list[Choice]:
    """The default first."""
    return [Choice(k, tactic, RULE) for k in outline.kernels for tactic in k.tactics(outline.problem)]


def finalists_of(timings: dict[int, Timing]) -> list[int]:
    """The first, and the fastest of the others."""
    first, *others = timings
    return [first, *sorted(others, key=lambda i: timings[i].us)[:FINALISTS]]


def winner(timings: Sequence[Timing]) -> int:
    """The first, unless another gains more than the noise."""
    best = min(range(len(timings)), key=lambda i: timings[i].us)
    noise = max(LEAST_GAIN, timings[0].spread, timings[best].spread)
    return best if timings[best].us * (1 + noise) < timings[0].us else 0


def recorded(outline: Outline) -> Entry:
    return {"key": key_of(outline), "triton": triton_version(outline.problem.device), "call": to_record(outline)}


def figures(timing: Timing, default: Timing | None) -> dict[str, Any]:
    return {
        "us": round(timing.us, 2),
        "spread": round(timing.spread, 4),
        "default_us": default and round(default.us, 2),
    }


def search(outline: Outline, run: RunJob, make_timer: MakeTimer) -> Entry | None:
    """None, after a warning, if nothing could be measured."""
    if isinstance(answer := run(functools.partial(trials.prepare, outline)), Failure):
        return _give_up(outline, f"its inputs could not be made ({answer.reason})")
    choices = candidates(outline)
    passed: dict[int, Measured] = {}
    rejected, hung = [], set()
    for i, choice in enumerate(choices):
        # Beside a compiled kernel that works, PyTorch's would lose, and take most of the time to do so.
        has_compiled = any(choices[j].kernel.traits.is_compiled for j in passed)
        if (has_compiled and not choice.kernel.traits.is_compiled) or choice.kernel in hung:
            continue
        answer = run(functools.partial(trials.screen, outline, choice, make_timer))
        if isinstance(answer, Measured):
            passed[i] = answer
        elif answer is not None:
            reason = f"failed: {answer.reason}" if isinstance(answer, Failure) else f"gave a WRONG RESULT: {answer}"
            warn(f"tuning {outline.operation}, {choice.kernel.name} with {plain(choice.tactic)} {reason}")
            rejected.append({"kernel": choice.kernel.name, "tactic": choice.tactic, "reason": reason})
            if isinstance(answer, Failure) and answer.hung:
                hung.add(choice.kernel)
    if not passed:
        return _give_up(outline, "no candidate passed")

    finalists = finalists_of({i: measured.timing for i, measured in passed.items()})
    timings, place = [passed[finalists[0]].timing], 0
    for _ in range(2 if len(finalists) > 1 else 0):  # a challenger must win twice, as a few samples hide the noise
        finalists = [finalists[0], finalists[place]] if place else finalists
        timings = run(functools.partial(trials.race, outline, [choices[i] for i in finalists], make_timer))
        if isinstance(timings, Failure):
            return _give_up(outline, f"its finalists could not be timed ({timings.reason})")
        if (place := winner(timings)) == 0:
            break
    best = choices[finalists[place]]
    found = {"kernel": best.kernel.name, "tactic": best.tactic, "source_hash": source_hash(best.kernel)}
    found |= figures(timings[place], timings[0] if finalists[0] == 0 else None)
    found |= {"error": passed[finalists[place]].error} | ({"rejected": rejected} if rejected else {})
    return plain({"key": None} | found | recorded(outline))  # the key leads its line in the file


def _give_up(outline: Outline, why: str) -> Entry | None:
    warn(f"a call of {outline.operation} is not tuned, as {why}")
    return None
