"""Paths and fsspec's filesystems, for checkpoints, array files and saved graphs.

Here a name is only a name, where fsspec would take some for patterns or chains. fsspec is slow to
import, so the core imports this module only when it needs it.
"""

from __future__ import annotations

import inspect
import os
import tempfile
from contextlib import ExitStack, suppress
from typing import IO

import fsspec
from fsspec import AbstractFileSystem
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import tokenize

_HTTP = ("http://", "https://")


def locate(path: str | os.PathLike[str]) -> tuple[AbstractFileSystem, str]:
    """A filesystem and the path in it. Raises `FileNotFoundError` if its bucket does not exist."""
    name = os.fspath(path)
    if "://" not in name:
        return LocalFileSystem(), LocalFileSystem._strip_protocol(name)
    # After the last scheme, "::" is a chain only if that scheme opens another file, as zip does.
    start, _, last = name.rpartition("://")
    head, colons, tail = last.partition("::")
    if colons and not _opens_another_file(start.split("::")[-1]):
        files, inner = fsspec.url_to_fs(f"{start}://{head}_")  # "_" keeps a final slash in place
        inner = inner.removesuffix("_") + colons + tail
    else:
        files, inner = fsspec.url_to_fs(name)
    if _has_buckets(files):
        _require_bucket(uncached(files), files.split_path(inner)[0])
    return files, inner


def _opens_another_file(scheme: str) -> bool:
    return "fo" in inspect.signature(fsspec.get_filesystem_class(scheme).__init__).parameters


def _has_buckets(files: AbstractFileSystem) -> bool:
    """The filesystems for S3, Google Cloud and Azure split a path into a bucket and a key."""
    return hasattr(files, "split_path")


def _require_bucket(files: AbstractFileSystem, bucket: str) -> None:
    if files.exists(bucket):
        return
    try:
        with suppress(PermissionError):  # Credentials may be good for only a part of a bucket.
            files.ls(bucket)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"there is no bucket {bucket!r}. Check its spelling, or create it first."
        ) from None


def uncached(files: AbstractFileSystem) -> AbstractFileSystem:
    """The filesystem behind any caches, which would go on giving a file that has been replaced."""
    return uncached(files.fs) if isinstance(files, CachingFileSystem) else files


def with_fresh_cache(files: AbstractFileSystem, path: str) -> AbstractFileSystem:
    """The same filesystem, with a cache that holds only the present version of a file or folder.

    fsspec's caches know a file by its name alone, so each version gets a cache of its own.
    """
    source = uncached(files)
    if source is files or path.startswith(_HTTP):  # HTTP cannot list a folder, or be written to.
        return files
    if files.fs is not source:  # A cache inside this one would still be stale.
        return source
    source.invalidate_cache()
    try:
        details = source.info(path)
        if details["type"] == "directory":
            details = source.find(path, detail=True)
    except OSError:  # It is missing, or may not be listed.
        return source
    # fsspec reuses a filesystem, and so its temporary folder, only if all options are equal.
    options = {**files.storage_options, "version": tokenize(details)}
    if options.get("cache_storage", "TMP") != "TMP":
        options["cache_storage"] = os.path.join(files.storage[-1], options["version"])
    return type(files)(**options)


def make_folder(files: AbstractFileSystem, path: str) -> None:
    if not _has_buckets(files):  # Those need no folders, and `makedirs` would create a bucket.
        files.makedirs(path, exist_ok=True)


def move(files: AbstractFileSystem, old: str, new: str) -> None:
    files = uncached(files)
    # A filesystem with its own `mv` can rename. The generic one would expand globs.
    if type(files).mv is not AbstractFileSystem.mv:
        files.mv(old, new, **{"recursive": True} if files.isdir(old) else {})
        return
    for name in files.find(old):
        files.cp_file(name, new + name.removeprefix(old))
    remove(files, old)


def remove(files: AbstractFileSystem, path: str) -> None:
    for name in files.find(path):
        files.rm_file(name)
    for folder in sorted(files.find(path, withdirs=True), reverse=True):
        with suppress(OSError):
            files.rmdir(folder)


def download_if_unseekable(files: AbstractFileSystem, path: str) -> IO[bytes] | None:
    """A temporary copy, if the file is on an HTTP server that answers a range with all of it."""
    is_cached_whole = getattr(files, "local_file", False)
    if is_cached_whole or not path.startswith(_HTTP):
        return None
    source = uncached(files)
    with suppress(ValueError), source.open(path, "rb", cache_type="none") as file:
        file.seek(1)
        file.read(1)
        return None
    with ExitStack() as on_failure:
        copy = on_failure.enter_context(tempfile.TemporaryFile())
        source.get_file(path, copy)
        copy.seek(0)
        on_failure.pop_all()
    return copy


def open_seekable(files: AbstractFileSystem, path: str) -> IO[bytes]:
    return download_if_unseekable(files, path) or files.open(path, "rb")
