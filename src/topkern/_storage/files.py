"""Where topkern keeps its files, and writing one whole or not at all."""

import contextlib
import functools
import hashlib
import os
import secrets
import shutil
from pathlib import Path
from typing import Any


def as_path(name: str, path: Any) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"{name} must be a str or a path, got {type(path).__name__}")
    if not (text := os.fsdecode(path)) or "\0" in text:
        raise ValueError(f"{name} must name a file, got {text!r}")
    return Path(os.path.expanduser(text)).absolute()


def cache_folder() -> Path:
    return as_path("TOPKERN_CACHE_DIR", os.environ.get("TOPKERN_CACHE_DIR") or _users_folder())


@functools.cache
def _users_folder() -> str:
    import platformdirs

    return platformdirs.user_cache_dir("topkern", appauthor=False)


def write_atomically(path: Path, data: bytes) -> None:
    """A link is followed, and a file that is replaced keeps its owner, group and permissions."""
    target = path.resolve()
    draft = target.with_name(f"{_draft_prefix(target)}{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)  # before the data, which may be private
                give_to_owner_of(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)


def give_to_owner_of(model: Path, path: Path) -> None:
    """Only the superuser can. Anyone else keeps the group, and is refused if the owner would lose access."""
    wanted, present = model.stat(), path.stat()
    if (wanted.st_uid, wanted.st_gid) == (present.st_uid, present.st_gid):
        return
    try:
        os.chown(path, wanted.st_uid, wanted.st_gid, follow_symlinks=False)
    except PermissionError:
        with contextlib.suppress(PermissionError):
            os.chown(path, -1, wanted.st_gid, follow_symlinks=False)
        is_shared = wanted.st_mode & 0o6 == 0o6 or (
            wanted.st_mode & 0o60 == 0o60 and path.stat().st_gid == wanted.st_gid
        )
        if wanted.st_uid != present.st_uid and not is_shared:
            raise


def remove_drafts(target: Path) -> None:
    """Those that killed writers left. The caller must hold a lock that every writer of `target` takes."""
    for draft in target.parent.glob(f"{_draft_prefix(target)}{'[0-9a-f]' * 16}"):
        with contextlib.suppress(OSError):
            draft.unlink()


def _draft_prefix(target: Path) -> str:
    return f".topkern-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:8]}-"
