"""Machine code on disk, for the next run. Whatever goes wrong here only costs a compilation.

A file is written whole and then renamed, and starts with a digest of its key and its code. So
processes and hosts can share the folder with no lock.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

MOST_FILES = 2000  # Each has a few kilobytes.
_DIGEST_BYTES = 32


def key_of(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _check_private(status: os.stat_result) -> None:
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError("another user could have put code there")


def _folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(home, "parallel-device")
    if not folder.is_absolute():
        raise FileNotFoundError("the user has no cache folder")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    _check_private(folder.stat())
    return folder


def read(key: str) -> bytes | None:
    with suppress(OSError), open(_folder() / key, "rb") as file:
        _check_private(os.fstat(file.fileno()))
        digest, code = file.read(_DIGEST_BYTES), file.read()
        if digest == _digest(key, code):
            with suppress(OSError):
                os.utime(file.fileno())  # What is in use is the last to go.
            return code
    return None


def write(key: str, code: bytes) -> None:
    with suppress(OSError):
        folder = _folder()
        if len(names := os.listdir(folder)) >= MOST_FILES:
            paths = sorted((folder / name for name in names), key=os.path.getmtime)
            for path in paths[: -MOST_FILES * 3 // 4]:
                path.unlink(missing_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder) as draft:
            draft.write(_digest(key, code) + code)
            draft.flush()
            os.replace(draft.name, folder / key)
