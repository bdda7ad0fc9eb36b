"""Which checkpoint a path means, however it is spelled."""

from __future__ import annotations

import codecs
import re

from parallel_device._checkpoints import manifest
from parallel_device._checkpoints.folder import Folder
from pdev_core.base.errors import CheckpointError

_STEP = re.compile(r"step-(0|[1-9][0-9]*)")
_TENSORFLOW_SUFFIX = re.compile(r"\.(index|meta|data-\d{5}-of-\d{5})$")
_LATEST = re.compile(rb'^model_checkpoint_path: *"(.*)"', re.MULTILINE)


def step_folder(directory: Folder, step: int) -> Folder:
    return directory.child(f"step-{step}")


def step_numbers(directory: Folder) -> list[int]:
    return sorted(int(match[1]) for name in directory.names() if (match := _STEP.fullmatch(name)))


def folder_of(path: Folder) -> Folder:
    """One of our checkpoints may be named by its manifest."""
    parent, name = path.split()
    return parent if name == manifest.MANIFEST else path


def find_ours(path: Folder) -> Folder | None:
    folder = folder_of(path)
    return folder if manifest.exists(folder) else None


def find_tensorflows(path: Folder) -> tuple[Folder, str] | None:
    """The folder and prefix of the checkpoint that is named by its prefix, a file or its folder."""
    parent, name = path.split()
    for prefix in (name, _TENSORFLOW_SUFFIX.sub("", name)):
        if parent.size(f"{prefix}.index") is not None:
            return parent, prefix
    if name in ("checkpoint", "saved_model.pb") and parent.size(name) is not None:
        path = parent
    names = path.names()
    if "saved_model.pb" in names:
        return find_tensorflows(path.child("variables"))
    prefixes = [name.removesuffix(".index") for name in names if name.endswith(".index")]
    if len(prefixes) > 1 and "checkpoint" in names and (latest := _latest_prefix(path)) in prefixes:
        return path, latest
    if len(prefixes) > 1:
        raise CheckpointError(
            f"{path.url()} holds several TensorFlow checkpoints: {', '.join(prefixes)}. Name one "
            f"of them, as in CheckpointReader({path.url(prefixes[-1])!r})."
        )
    return (path, prefixes[0]) if prefixes else None


def _latest_prefix(folder: Folder) -> str:
    """The prefix in TensorFlow's `checkpoint` file, whose path may be from before a move."""
    match = _LATEST.search(folder.read_whole("checkpoint"))
    try:
        path = codecs.decode(match[1] if match else b"", "unicode_escape").encode("latin-1")
        return re.split(r"[/\\]", path.decode())[-1]
    except UnicodeError:
        return ""


def not_found(path: Folder) -> CheckpointError:
    steps = [step for step in step_numbers(path) if manifest.exists(step_folder(path, step))]
    if steps:
        return CheckpointError(
            f"{path.url()} holds a CheckpointManager's steps. Use the manager, or name one of "
            f"them, such as {step_folder(path, steps[-1]).url()}."
        )
    return CheckpointError(
        f"there is no checkpoint at {path.url()}: {manifest.MANIFEST} is missing, and so is a "
        "TensorFlow .index file. Check the path, and that a save to it has finished."
    )


def our_checkpoint(path: Folder) -> Folder:
    if folder := find_ours(path):
        return folder
    if find_tensorflows(path):
        raise CheckpointError(
            f"{path.url()} is a TensorFlow checkpoint, which has no tree. Read its arrays with "
            "pdev.CheckpointReader."
        )
    raise not_found(path)
