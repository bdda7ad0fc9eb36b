"""A folder on any of fsspec's filesystems. Whatever goes wrong in it is a `CheckpointError`."""

from __future__ import annotations

import errno
import mmap
import os
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from pdev_core.base import storage
from pdev_core.base.errors import CheckpointError
from pdev_core.runtime.system import linux

PathLike = str | os.PathLike[str]
Bytes = bytes | bytearray | memoryview

PIECE_BYTES = 4 << 20  # the most that is read, written or passed on at once
_LEAST_UPLOAD, _MOST_UPLOADS = 8 << 20, 9000  # S3 takes a file in at most 10,000 parts


def damaged(url: str, how: str) -> CheckpointError:
    return CheckpointError(f"{url} {how}. Copy the checkpoint again, or use an earlier one.")


class Folder:
    def __init__(self, fs: Any, path: str) -> None:
        self._fs, self._path = fs, path.rstrip("/") or path
        self.is_local = isinstance(fs, LocalFileSystem)
        self._downloads: dict[str, mmap.mmap | None] = {}  # None where ranges can be read in place

    def __reduce__(self) -> tuple[type[Folder], tuple[Any, str]]:
        return Folder, (self._fs, self._path)

    @classmethod
    def at(cls, path: PathLike) -> Folder:
        if not isinstance(path, (str, os.PathLike)):
            raise TypeError(f"the path comes first, as a str or Path, not a {type(path).__name__}")
        if not str(path):
            raise CheckpointError("the path is empty. Name a folder, or '.' for the present one.")
        try:
            return cls(*storage.locate(path))
        except Exception as error:
            raise CheckpointError(f"cannot open {path}: {error}") from error

    def child(self, name: str) -> Folder:
        return Folder(self._fs, self._join(name))

    def split(self) -> tuple[Folder, str]:
        """The folder that holds this path, and its name there."""
        parent, slash, name = self._path.rpartition("/")
        return Folder(self._fs, parent or slash), name

    def url(self, name: str = "") -> str:
        path = self._join(name)
        return path if self.is_local else str(self._fs.unstrip_protocol(path))

    def _join(self, name: str) -> str:
        return f"{self._path.rstrip('/')}/{name}" if name and self._path else self._path or name

    @contextmanager
    def _trying(self, verb: str, name: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each filesystem has errors of its own
            if verb == "read" and isinstance(error, FileNotFoundError):
                raise damaged(self.url(name), "is missing, or a save has replaced it") from error
            room = ", and that there is room" if verb == "write" else ""
            raise CheckpointError(
                f"cannot {verb} {self.url(name)}: {type(error).__name__}: {error}. Check the path "
                f"and your access to it{room}."
            ) from error

    # For a device that may or may not see the same files

    def packed(self) -> bytes:
        """Plain pickle names a filesystem's class, so one that only the caller has stays there."""
        if not isinstance(self._fs, MemoryFileSystem):
            with suppress(Exception):
                return pickle.dumps(self)
        return b""

    @staticmethod
    def reach(packed: bytes, sizes: dict[str, int]) -> Folder | None:
        """The folder, if this process finds these files in it."""
        with suppress(Exception):
            folder: Folder = pickle.loads(packed)
            if all(folder.size(name) == size for name, size in sizes.items()):
                return folder
        return None

    # Reading

    def names(self) -> list[str]:
        with self._trying("list"), suppress(FileNotFoundError, NotADirectoryError):
            self._fs.invalidate_cache(self._path)
            paths = [path.rstrip("/") for path in self._fs.ls(self._path, detail=False)]
            return sorted(path.rpartition("/")[2] for path in paths if path != self._path)
        return []

    def size(self, name: str) -> int | None:
        """None if there is no such file."""
        with self._trying("read", name), suppress(FileNotFoundError, NotADirectoryError):
            self._fs.invalidate_cache(self._join(name))
            info = self._fs.info(self._join(name))
            return None if info["type"] == "directory" else int(info["size"])
        return None

    def is_link(self) -> bool:
        return self.is_local and os.path.islink(self._path)

    def read_whole(self, name: str) -> bytes:
        with self._trying("read", name):
            return bytes(storage.uncached(self._fs).cat_file(self._join(name)))

    def _download(self, name: str) -> mmap.mmap | None:
        if name not in self._downloads:
            if (copy := storage.download_if_unseekable(self._fs, self._join(name))) is None:
                self._downloads[name] = None
            else:
                with copy:
                    self._downloads[name] = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
        return self._downloads[name]

    def read(self, name: str, start: int, stop: int) -> bytes:
        with self._trying("read", name):
            if (whole := self._download(name)) is not None:
                data = whole[start:stop]
            else:
                data = self._fs.cat_file(self._join(name), start=start, end=stop)
        if len(data) != stop - start:
            raise damaged(self.url(name), "is cut short")
        return data

    def read_into(self, name: str, start: int, target: memoryview) -> None:
        if not self.is_local:
            target[:] = self.read(name, start, start + len(target))
            return
        with self._trying("read", name), self._fs.open(self._join(name), "rb") as file:
            file.seek(start)
            count = file.readinto(target)  # This saves a copy.
        if count != len(target):
            raise damaged(self.url(name), "is cut short")

    # Writing. When a call returns, a local change is on the disk.

    def create(self) -> None:
        with self._trying("write"):
            if not self._fs.isdir(self._path):
                parent = self.split()[0]
                if self.is_local:
                    parent.create()
                storage.make_folder(self._fs, self._path)
                parent.sync()

    def write(self, name: str, pieces: Iterable[Bytes], about_bytes: int = 0) -> None:
        # `pieces` may come from a device, whose errors must stay as they are.
        with self._trying("write", name):
            upload = max(_LEAST_UPLOAD, about_bytes // _MOST_UPLOADS)
            file = self._fs.open(self._join(name), "wb", block_size=upload)
        try:
            for piece in pieces:
                with self._trying("write", name):
                    file.write(piece)
                    if self.is_local:
                        linux.start_writing_back(file, len(piece))
        except BaseException:
            with suppress(Exception):
                file.close()
            raise
        with self._trying("write", name):
            try:
                if self.is_local:
                    file.flush()
                    os.fsync(file.fileno())
            finally:
                file.close()

    def sync(self) -> None:
        """Put the folder's list of names on the disk."""
        if self.is_local and linux.HAS_FILE_LOCKS:
            with self._trying("write"), self.descriptor() as descriptor:
                try:
                    os.fsync(descriptor)
                except OSError as error:
                    if error.errno != errno.EINVAL:  # That means that it cannot sync a folder.
                        raise

    def rename(self, old: str, new: str) -> None:
        with self._trying("write", new):
            self._fs.mv(self._join(old), self._join(new))
        self.sync()

    def remove(self, name: str) -> None:
        with self._trying("remove", name), suppress(FileNotFoundError):
            self._fs.rm_file(self._join(name))

    def remove_if_empty(self) -> None:
        if not self.names():
            with suppress(OSError):  # an object store has no folder to remove
                self._fs.rmdir(self._path)

    @contextmanager
    def descriptor(self) -> Iterator[int]:
        """Open a local folder as a file."""
        descriptor = os.open(self._path, os.O_RDONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
