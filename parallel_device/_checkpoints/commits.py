"""How a folder goes from one checkpoint to the next, so that a crash leaves one of them whole.

Each save has a random id, which is in the names of all its files, so it never touches an earlier
save's. It writes its data files, and then a *draft* of the manifest. It is *committed* when the
draft becomes the manifest, and only then are the earlier files removed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from parallel_device._checkpoints import manifest
from parallel_device._checkpoints.folder import Folder
from parallel_device._checkpoints.locking import locked
from parallel_device._checkpoints.manifest import MANIFEST, draft_name, is_draft, save_id_of
from pdev_core.base.errors import CheckpointError
from pdev_core.base.sites import warn


def replace(folder: Folder, save_id: str, write_data: Callable[[Folder], dict[str, Any]]) -> None:
    """`write_data` writes this save's data files, and returns the content of its manifest."""
    folder.create()
    with locked(folder):
        with tidying():
            _clear_leftovers(folder)  # first, since they may be what fills the disk
        before = folder.names()
        try:
            text = _write_draft(folder, write_data(folder))
        except BaseException:
            with suppress(CheckpointError):
                _discard(folder, save_id)
            raise
        try:
            _commit(folder, save_id, text)
            with tidying():
                _clear_replaced(folder, save_id, before)
        except BaseException:
            if folder.is_local:  # elsewhere, a write that seemed to fail may yet take effect
                with suppress(CheckpointError):
                    _clear_leftovers(folder)
            raise


def _write_draft(folder: Folder, content: dict[str, Any]) -> bytes:
    """For a save whose data files are written. Only one that can be read may replace another."""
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


def _commit(folder: Folder, save_id: str, text: bytes) -> None:
    """Make a draft the manifest. If this raises, either may be the folder's checkpoint."""
    if folder.is_local:
        folder.rename(draft_name(save_id), MANIFEST)
    else:
        folder.write(MANIFEST, [text])


@contextmanager
def tidying() -> Iterator[None]:
    """Around the removal of what no checkpoint needs, which is no reason for a save to fail."""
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


def _clear_replaced(folder: Folder, save_id: str, before: Sequence[str]) -> None:
    """After a commit. Files that have come since `before` was listed are another saver's."""
    draft = [] if folder.is_local else [draft_name(save_id)]
    _remove_files(folder, [*draft, *filter(save_id_of, before)])


def _discard(folder: Folder, save_id: str) -> None:
    """Remove a save that was never committed."""
    _remove_files(folder, [name for name in folder.names() if save_id_of(name) == save_id])


def remove(folder: Folder) -> None:
    folder.remove(MANIFEST)  # first, so that what a crash leaves is not taken for a checkpoint
    folder.sync()
    _remove_files(folder, _own_files(folder))


def _own_files(folder: Folder) -> list[str]:
    return list(filter(save_id_of, folder.names()))


def _remove_files(folder: Folder, names: Sequence[str]) -> None:
    """As many as can be. Drafts go first, so that a crash leaves none whose data is gone."""
    errors = []
    for name in sorted(names, key=is_draft, reverse=True):
        try:
            folder.remove(name)
        except CheckpointError as error:
            errors.append(error)
    if errors:
        raise errors[0]
