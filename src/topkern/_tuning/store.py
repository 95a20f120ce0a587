"""The tuned entries that this process knows: those it took up, then the user's file, then the shipped table.

A file is read when first needed, and again only on request, so choices do not change under a running server.
"""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from topkern._core.device import Device
from topkern._core.memo import Memo
from topkern._core.operation import OPERATIONS
from topkern._storage.files import as_path, cache_folder
from topkern._tuning import file
from topkern._tuning.file import Entry, UnusableFile, identity, is_tuned, text_of

SHIPPED = Path(__file__).parents[1] / "tuned"
UNSAVED = "tuned in this process"

Found = tuple[Entry, str]  # with the words that say where it came from


class Table:
    def __init__(self, entries: Iterable[Entry] = (), origin: str = "") -> None:
        self.operations: set[str] = set()
        self.by_key: dict[str, dict[str, Found]] = {}
        self.add(entries, origin)

    def add(self, entries: Iterable[Entry], origin: str) -> None:
        for entry in filter(is_tuned, entries):
            self.operations.add(entry["key"]["operation"])
            text = text_of(entry["key"])
            self.by_key[text] = {**self.by_key.get(text, {}), identity(entry): (entry, origin)}

    def entries(self) -> list[Entry]:
        return [entry for by_triton in list(self.by_key.values()) for entry, _ in by_triton.values()]


runner_choices = Memo[Any]()  # for users' runners what plans are for operations
_adopted = Table()
_files: dict[Path, Table] = {}
_warned: set[Path] = set()


def users_file() -> Path:
    if chosen := os.environ.get("TOPKERN_TUNING_FILE"):
        return as_path("TOPKERN_TUNING_FILE", chosen)
    return cache_folder() / "tuning.json"


def shipped_file(device: Device) -> Path:
    return SHIPPED / f"{'-'.join(re.findall('[a-z0-9]+', device.name.lower()))}.json"


def tuned_in(path: Path) -> str:
    return f"tuned, in {path}"


def warn_once(path: Path, error: UnusableFile) -> None:
    if path not in _warned:
        _warned.add(path)
        outcome = "It is left as it is: what it would hold takes the defaults, and new winners last for this process"
        warnings.warn(f"topkern: the tuning file {path} {error}. {outcome}", RuntimeWarning, stacklevel=2)


def read_or_warn(path: Path) -> list[Entry]:
    try:
        return file.read(path)
    except UnusableFile as error:
        warn_once(path, error)
        return []


def store_or_warn(path: Path, entries: Iterable[Entry]) -> bool:
    try:
        file.add(path, entries)
    except UnusableFile as error:
        warn_once(path, error)
        return False
    return True


def _file(path: Path, origin: str) -> Table:
    if path not in _files:
        _files[path] = Table(read_or_warn(path), origin)
    return _files[path]


def own() -> list[Table]:
    path = users_file()
    return [_adopted, _file(path, tuned_in(path))]


def own_entries() -> list[Entry]:
    """For each key, the entry in use."""
    return list({identity(entry): entry for table in reversed(own()) for entry in table.entries()}.values())


def for_device(device: Device) -> list[Table]:
    return [*own(), _file(shipped_file(device), f"the shipped table for {device.name}")]


def find(tables: Iterable[Table], key: dict[str, Any]) -> Iterator[Found]:
    text = text_of(key)
    for table in tables:
        yield from table.by_key.get(text, {}).values()


def adopt(entries: Iterable[Entry], origin: str) -> None:
    """Use these from now on, in every thread, before any other."""
    _adopted.add(entries, origin)
    _changed()


def forget(only: Callable[[dict[str, Any]], bool] | None = None) -> None:
    """Drop all that was read or taken up; or, given a test of keys, only the entries that pass it."""
    if only is None:
        _adopted.by_key.clear()
        _adopted.operations.clear()
        _files.clear()
        _warned.clear()
    else:
        for table in own():
            for entry in table.entries():
                if only(entry["key"]):
                    table.by_key.pop(text_of(entry["key"]), None)
    _changed()


def _changed() -> None:
    runner_choices.clear()
    for operation in OPERATIONS.values():
        operation.plans = Memo()


def load_tuning(path: str | os.PathLike[str]) -> None:
    """Use the entries of a tuning file in this process from now on, before any others. Nothing is tuned or written.

    A file that is missing or cannot be used gives one warning.
    """
    load(as_path("path", path))


def load(path: Path) -> bool:
    """Returns whether the file had entries."""
    if not os.path.exists(path):
        warn_once(path, UnusableFile("does not exist"))
    adopt(entries := read_or_warn(path), tuned_in(path))
    return bool(entries)
