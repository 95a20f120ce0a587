"""Compiled code on disk. It is run, so it is taken only from where nobody else can write. Any fault costs a compile."""

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

from topkern._storage.files import cache_folder

_SEAL_BYTES = 32


def read(name: str, key: str) -> bytes | None:
    path = _path(name, key)
    try:
        if not _is_private(path.parent.stat()):
            return None
        with path.open("rb") as file:
            data = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    code = data[_SEAL_BYTES:]
    return code if data[:_SEAL_BYTES] == _seal(key, code) else None


def write(name: str, key: str, code: bytes) -> None:
    path = _path(name, key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(path.parent.stat()):
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
                try:
                    draft.write(_seal(key, code) + code)
                    draft.flush()
                    os.replace(draft.name, path)
                finally:
                    Path(draft.name).unlink(missing_ok=True)


def _path(name: str, key: str) -> Path:
    return cache_folder() / "cpu" / f"{name}-{_seal(key, b'').hex()[:32]}"


def _seal(key: str, code: bytes) -> bytes:
    """Leads the file, and shows that it is whole and is this key's."""
    return hashlib.sha256(key.encode() + code).digest()


def _is_private(facts: os.stat_result) -> bool:
    return facts.st_uid == os.geteuid() and not facts.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
