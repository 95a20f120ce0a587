"""Plain text that reads alike in a terminal of 80 columns and in a pipe, and a progress bar for terminals alone."""

import contextlib
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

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


class Table:
    """Its widths are fixed beforehand, so that a row can be printed as soon as it is known."""

    def __init__(self, alignments: str, rows: Iterable[Sequence[str]]) -> None:
        """`rows` are the widest to expect; `alignments` has < or > for each column."""
        self.alignments = alignments
        self.widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        self.gap = "  " if sum(self.widths) + 2 * (len(self.widths) - 1) <= width() else " "

    def print(self, cells: Sequence[str]) -> None:
        padded = (f"{cell:{side}{size}}" for cell, side, size in zip(cells, self.alignments, self.widths, strict=False))
        print(printable(self.gap.join(padded).rstrip()), flush=True)


def progress(steps: Iterable[T], total: int, doing: str) -> Iterator[T]:
    columns = doing, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True)
    with bar if sys.stderr.isatty() else contextlib.nullcontext():
        task = bar.add_task(doing, total=total)
        for step in steps:
            bar.advance(task)
            yield step


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
