"""The tuning file: JSON with a format, a version and a list of entries. docs/tuning.md defines version 1.

Whatever a reader does not understand, in the file or in an entry, it skips, and keeps when it writes.
"""

import contextlib
import json
import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from topkern._core.checks import dtype_name
from topkern._storage.files import give_to_owner_of, remove_drafts, write_atomically

FORMAT, VERSION = "topkern-tuning", 1
MOST_BYTES = 64 << 20
LOCK_SECONDS = 30.0

Entry = dict[str, Any]
"""Has a `key`. One without a `kernel` is a call that was recorded and is not yet tuned."""


class UnusableFile(ValueError):
    """The message says why, as the rest of a sentence about the file."""


def plain(value: Any) -> Any:
    """`value` as it comes back from the file."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {str(name): plain(x) for name, x in value.items()}
    if isinstance(value, (tuple, list)):
        return [plain(x) for x in value]
    if isinstance(value, float):
        return _number(value)
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    return value if value is None or isinstance(value, (int, str)) else repr(value)


def _number(value: str | float) -> float:
    """JSON does not tell 1 from 1.0, and tools that rewrite it turn either into the other."""
    number = float(value)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def text_of(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def is_entry(item: Any) -> bool:
    key = item.get("key") if isinstance(item, dict) else None
    return isinstance(key, dict) and isinstance(key.get("operation"), str)


def is_tuned(entry: Entry) -> bool:
    return isinstance(entry.get("kernel"), str) and isinstance(entry.get("tactic"), dict)


def identity(entry: Entry) -> str:
    """A file holds one entry for each. Installations with different Tritons may share a file."""
    return text_of([entry["key"], entry.get("triton")])


def parse(data: bytes) -> dict[str, Any]:
    if not data.strip():
        return {"format": FORMAT, "version": VERSION, "entries": []}
    try:
        document = json.loads(data, parse_float=_number)
    except (ValueError, RecursionError) as error:
        raise UnusableFile(f"is not valid JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT or _is_deep(document):
        raise UnusableFile("is not one of topkern's")
    if (version := document.get("version")) != VERSION or version is True:
        raise UnusableFile(f"has format version {version!r:.40}, and this topkern reads version {VERSION}")
    if not isinstance(document.get("entries"), list):
        raise UnusableFile("has no list of entries")
    return document


def _is_deep(value: Any, levels: int = 64) -> bool:
    """What barely parses would overflow the stack in a later step."""
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return levels == 0 or any(_is_deep(part, levels - 1) for part in parts)


def _load(path: Path) -> dict[str, Any]:
    try:
        facts = path.stat()
        if not stat.S_ISREG(facts.st_mode):
            raise UnusableFile("is not a regular file")
        if facts.st_size > MOST_BYTES:
            raise UnusableFile(f"is larger than {MOST_BYTES >> 20} MiB")
        return parse(path.read_bytes())
    except FileNotFoundError:
        return parse(b"")
    except OSError as error:
        raise UnusableFile(f"cannot be read ({error.strerror})") from None


def read(path: Path) -> list[Entry]:
    """A file that is missing or empty has no entries."""
    return [item for item in _load(path)["entries"] if is_entry(item)]


def check_writable(path: Path) -> None:
    """Makes the file's folder if need be."""
    try:
        # The mode counts too, since the superuser may write anything.
        if path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
            raise UnusableFile("is read-only")
        (folder := path.resolve().parent).mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise UnusableFile("is in a read-only folder")
    except OSError as error:
        raise UnusableFile(f"cannot be written ({error})") from None


def add(path: Path, entries: Iterable[Entry]) -> None:
    """Merge `entries` into the file as it is now, under a lock. A recorded call never replaces a tuned one."""
    from filelock import FileLock

    entries = list(entries)
    try:
        if not _merge(_load(path), entries) and path.exists() and path.stat().st_size:
            return
        check_writable(path)
        target = path.resolve()
        with FileLock(lock := Path(f"{target}.lock"), timeout=LOCK_SECONDS):
            if target.exists() and lock.exists():
                with contextlib.suppress(OSError):  # the file's owner must be able to take the lock too
                    give_to_owner_of(target, lock)
            remove_drafts(target)
            document = _load(path)
            _merge(document, entries)
            if len(data := _format(document)) > MOST_BYTES:
                raise UnusableFile(f"would grow past {MOST_BYTES >> 20} MiB")
            write_atomically(target, data)
    except (OSError, NotImplementedError) as error:  # the second: a file system without locks
        raise UnusableFile(f"cannot be written ({error})") from None


def _merge(document: dict[str, Any], entries: list[Entry]) -> bool:
    """Returns whether anything changed."""
    items, changed = document["entries"], False
    places = {identity(item): i for i, item in enumerate(items) if is_entry(item)}
    for entry in entries:
        place = places.setdefault(identity(entry), len(items))
        if place == len(items) or (items[place] != entry and (is_tuned(entry) or not is_tuned(items[place]))):
            items[place : place + 1], changed = [entry], True
    return changed


def _format(document: dict[str, Any]) -> bytes:
    """One entry a line, for grep and diff."""
    head = json.dumps({name: value for name, value in document.items() if name != "entries"})
    lines = ",\n".join(json.dumps(item) for item in document["entries"])
    return f'{head[:-1]}, "entries": [\n{lines}\n]}}\n'.encode()
