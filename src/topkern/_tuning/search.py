"""Finding the best of several candidates: each is verified and timed alone, then the finalists race."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from topkern._measure.timing import Timing
from topkern._measure.workers import Failure

FINALISTS = 3  # beside the default
LEAST_GAIN = 0.03


class Measured(NamedTuple):
    timing: Timing
    error: float | None  # against the reference, if there is one


class Wrong(NamedTuple):
    how: str


class Verdict(NamedTuple):
    winner: int | None
    figures: dict[str, Any]  # the winner's, as the file holds them
    rejected: dict[int, str]  # each candidate that was wrong or failed, with the reason
    why_none: str = ""


def warn(message: str) -> None:
    warnings.warn(f"topkern: {message}", RuntimeWarning, stacklevel=2)


def search(
    labels: Sequence[str], screen: Callable[[int], Measured | Wrong | Failure | None],
    race: Callable[[list[int]], list[Timing] | Failure], tie_tolerance: float | None = None,
) -> Verdict:  # fmt: skip
    """Candidates are numbered as `labels` are, the default first. `screen` gives None for one to pass over.

    With a `tie_tolerance`, the earliest candidate within that share of the fastest wins, and there is no race.
    """
    passed, rejected = dict[int, Measured](), dict[int, str]()
    for i, label in enumerate(labels):
        if isinstance(answer := screen(i), Measured):
            passed[i] = answer
        elif answer is not None:
            reason = f"gave a WRONG RESULT: {answer.how}" if isinstance(answer, Wrong) else f"failed: {answer.reason}"
            rejected[i] = reason
            warn(f"tuning {label} {rejected[i]}")
    if not passed:
        return Verdict(None, {}, rejected, "no candidate passed")

    timings = {i: measured.timing for i, measured in passed.items()}
    first, *others = timings
    if tie_tolerance is not None:
        slowest = min(timing.us for timing in timings.values()) * (1 + tie_tolerance)
        best, others = next(i for i, timing in timings.items() if timing.us <= slowest), []
    else:
        best, others = first, sorted(others, key=lambda i: timings[i].us)[:FINALISTS]
    for _ in range(2 if others else 0):  # a challenger must win twice, as a few samples hide the noise
        if isinstance(raced := race([first, *others]), Failure):
            return Verdict(None, {}, rejected, f"its finalists could not be timed ({raced.reason})")
        timings = dict(zip([first, *others], raced, strict=True))
        if (best := _winner(timings)) == first:
            break
        others = [best]
    figures = {"us": round(timings[best].us, 2), "spread": round(timings[best].spread, 4)}
    default_us = round(timings[0].us, 2) if first == 0 else None
    return Verdict(best, {**figures, "default_us": default_us, "error": passed[best].error}, rejected)


def _winner(timings: dict[int, Timing]) -> int:
    """The first, unless another gains more than the noise."""
    first, best = next(iter(timings)), min(timings, key=lambda i: timings[i].us)
    noise = max(LEAST_GAIN, timings[first].spread, timings[best].spread)
    return best if timings[best].us * (1 + noise) < timings[first].us else first
