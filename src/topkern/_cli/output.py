"""Text and figures that read alike in a terminal of 80 columns and in a pipe, and a progress bar for terminals."""

import contextlib
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from topkern._measure.roofline import Ceilings

T = TypeVar("T")


class CommandFailed(Exception):
    """A command ran, and what it found is a failure."""

    def format_message(self) -> str:
        return str(self)


def width() -> int:
    return max(shutil.get_terminal_size().columns, 40) if sys.stdout.isatty() else 80


def printable(text: str) -> str:
    """With control characters spelt out, so that text from a model or a file cannot drive the terminal."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str = "", lead: str = "") -> None:
    """Print `lead` and `text`, wrapped so that the text keeps its column."""
    wrapped = textwrap.fill(
        printable(text), width(), initial_indent=lead, subsequent_indent=" " * len(lead), break_on_hyphens=False
    )
    print(wrapped or lead.rstrip(), flush=True)


class TextTable:
    """Its widths are fixed beforehand, so that a row can be printed as soon as it is known."""

    def __init__(self, alignments: str, rows: Iterable[Sequence[str]]) -> None:
        """`rows` are the widest to expect; `alignments` has < or > for each column."""
        self.alignments = alignments
        self.widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        self.gap = "  " if sum(self.widths) + 2 * (len(self.widths) - 1) <= width() else " "

    def print(self, cells: Sequence[str]) -> None:
        padded = (f"{cell:{side}{size}}" for cell, side, size in zip(cells, self.alignments, self.widths, strict=False))
        print(printable(self.gap.join(padded).rstrip()), flush=True)


def print_table(alignments: str, rows: Sequence[Sequence[str]]) -> None:
    table = TextTable(alignments, rows)
    for row in [[], *rows, []]:
        table.print(row)


def progress(steps: Iterable[T], total: int, doing: str) -> Iterator[T]:
    columns = doing, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True)
    with bar if sys.stderr.isatty() else contextlib.nullcontext():
        yield from bar.track(steps, total)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def figure(value: float) -> str:
    """At least three digits."""
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def duration(us: float) -> str:
    return f"{figure(us)} us" if us < 9999 else f"{figure(us / 1e3)} ms" if us < 9999e3 else f"{us / 1e6:.0f} s"


def rate_of(per_second: float, unit: str) -> str:
    prefix, size = ("T", 1e12) if per_second >= 1e12 else ("G", 1e9) if per_second >= 1e9 else ("M", 1e6)
    return f"{figure(per_second / size)} {prefix}{unit}"


def say_ceilings(ceilings: Ceilings) -> None:
    fp8 = f", {rate_of(ceilings.fp8_tflops * 1e12, 'FLOP/s')} in FP8" if ceilings.fp8_tflops else ""
    rates = f"{rate_of(ceilings.matmul_tflops * 1e12, 'FLOP/s')}{fp8}, {rate_of(ceilings.read_gbps * 1e9, 'B/s')} read"
    say(rates, lead="Measured ceilings: ")
