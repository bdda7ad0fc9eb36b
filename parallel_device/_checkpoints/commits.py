"""How a folder goes from one checkpoint to the next, so that a crash leaves one of them whole.

Each save has a random id, which is in the names of all its files, so it never touches an earlier
save's. It writes its data files, and then a *draft* of the manifest. It is *committed* when the
draft becomes the manifest, and only then are the earlier files removed.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from parallel_device._checkpoints import manifest
from parallel_device._checkpoints.folder import Folder
from parallel_device._checkpoints.manifest import MANIFEST, draft_name, is_draft, save_id_of
from pdev_core.base.errors import CheckpointError
from pdev_core.base.sites import warn
from pdev_core.runtime.system import linux

_thread_locks: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_thread_locks_guard = threading.RLock()
_held: set[str] = set()


@contextmanager
def locked(folder: Folder) -> Iterator[None]:
    """Keep out other threads, and on a local disk other processes. A crash frees the lock."""
    key = os.path.realpath(folder.url()) if folder.is_local else folder.url()
    with _thread_locks_guard:
        lock = _thread_locks.setdefault(key, threading.RLock())
    with lock, ExitStack() as stack:
        if key in _held:
            raise CheckpointError(
                f"cannot save to {folder.url()} inside another save to it, as from a signal "
                "handler. Set a flag there, and save when the running save has returned."
            )
        stack.callback(_held.discard, key)
        _held.add(key)
        if folder.is_local:
            with suppress(OSError):  # some network filesystems have no locks
                descriptor = stack.enter_context(folder.descriptor())
                linux.flock(descriptor, "EX")
                # Closing is not enough if a forked child has the descriptor too.
                stack.callback(linux.flock, descriptor, "UN")
        yield


def replace(folder: Folder, save_id: str, write_data: Callable[[Folder], dict[str, Any]]) -> None:
    """`write_data` writes this save's data files, and returns the content of its manifest."""
    folder.create()
    with locked(folder):
        with tidying():
            _clear_leftovers(folder)  # first, since they may be what fills the disk
        replaced = _own_files(folder)  # Files that come later may be another saver's.
        try:
            text = _write_draft(folder, write_data(folder))
        except BaseException:
            with suppress(CheckpointError):
                _remove_files(folder, [x for x in folder.names() if save_id_of(x) == save_id])
            raise
        try:
            if folder.is_local:
                folder.rename(draft_name(save_id), MANIFEST)
            else:
                folder.write(MANIFEST, [text])
                replaced.append(draft_name(save_id))
            with tidying():
                _remove_files(folder, replaced)
        except BaseException:  # Either the old manifest or the new one may now be in place.
            if folder.is_local:  # elsewhere, a write that seemed to fail may yet take effect
                with suppress(CheckpointError):
                    _clear_leftovers(folder)
            raise


def _write_draft(folder: Folder, content: dict[str, Any]) -> bytes:
    """Check that the save can be read, since it is to replace another, and write its draft."""
    text, draft = manifest.to_text(content), draft_name(content["id"])
    url = folder.url(draft)
    for file in manifest.parse(text, url).files.values():
        if folder.size(file.name) != file.size:
            raise CheckpointError(
                f"cannot write {folder.url(file.name)}: it was removed or changed during the save. "
                "Let one process save to a folder at a time."
            )
    folder.sync()
    folder.write(draft, [text])
    return text


@contextmanager
def tidying() -> Iterator[None]:
    """Turn a failure to remove files that no checkpoint needs into a warning."""
    try:
        yield
    except CheckpointError as error:
        warn(f"old checkpoint files are left, for the next save to remove: {error}")


def _clear_leftovers(folder: Folder) -> None:
    """Remove the files of saves that did not finish, or that were replaced."""
    names = _own_files(folder)
    try:
        current = manifest.read(folder) if manifest.exists(folder) else None
    except CheckpointError:
        return  # there is no telling which files it needs
    if current and not current.files.keys() <= set(names):
        return  # a cache may have given an earlier manifest, and then the others are the checkpoint
    save_id = current.id if current else None
    if others := [name for name in names if save_id_of(name) != save_id]:
        folder.sync()  # the save that replaced them may have ended before its rename was synced
        _remove_files(folder, others)


def remove(folder: Folder) -> None:
    folder.remove(MANIFEST)  # first, so that what a crash leaves is not taken for a checkpoint
    folder.sync()
    _remove_files(folder, _own_files(folder))


def _own_files(folder: Folder) -> list[str]:
    return list(filter(save_id_of, folder.names()))


def _remove_files(folder: Folder, names: Sequence[str]) -> None:
    """Go on after an error. Drafts go first, so that a crash leaves none whose data is gone."""
    errors = []
    for name in sorted(names, key=is_draft, reverse=True):
        try:
            folder.remove(name)
        except CheckpointError as error:
            errors.append(error)
    if errors:
        raise errors[0]
